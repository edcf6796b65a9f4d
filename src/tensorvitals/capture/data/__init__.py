"""Facts about the order in which the training data arrives."""
