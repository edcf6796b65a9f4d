"""Detects NaN and Inf, and finds the module that produced it."""
