"""Facts about what a training starts from: checkpoints, initial values and the schedule."""
