"""Tensors to numbers: the C kernel, and the torch reference that serves where it cannot."""
