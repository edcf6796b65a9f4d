"""Coordinates and compares the ranks of a job. Nothing here starts a collective."""
