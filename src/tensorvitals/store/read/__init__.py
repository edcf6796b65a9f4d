"""Reads a run folder, live or finished."""
