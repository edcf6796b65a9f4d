"""Writes a run folder from the training process."""
