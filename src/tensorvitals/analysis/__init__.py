"""Reads and analyzes recorded runs. Nothing in this package imports torch."""
