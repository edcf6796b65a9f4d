"""Tracks memory use, and explains failed allocations."""
