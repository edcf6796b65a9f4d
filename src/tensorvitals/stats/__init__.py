"""Computes tensor statistics: with a C kernel, Triton kernels, or torch ops as the fallback."""
