"""Rules that hold chosen tensors against thresholds of the user's."""
