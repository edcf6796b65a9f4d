"""Answers questions about a recorded run. Nothing here imports torch."""
