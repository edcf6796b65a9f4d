"""Watchpoints: rules that compare selected tensors with the user's thresholds."""
