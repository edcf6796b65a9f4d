"""The hooks on modules, tensors and optimizers, and the wrappers of torch functions."""
