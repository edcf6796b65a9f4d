"""Samples CPU, memory, disk, network and GPU use, and logs them as metrics."""
