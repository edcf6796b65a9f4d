"""Turns what the user logs into records: metrics, media, samples, averages and epochs."""
