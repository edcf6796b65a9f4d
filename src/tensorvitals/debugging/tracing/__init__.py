"""Runs the user's code a second time, where the training cannot notice."""
