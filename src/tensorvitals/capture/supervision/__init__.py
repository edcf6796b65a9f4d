"""Records what the loss was given: the batch's tokens and masks, and the targets."""
