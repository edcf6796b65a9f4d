"""Analyzes where a run spent its time and memory, and suggests what to change."""
