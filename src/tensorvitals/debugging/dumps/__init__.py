"""Saves whole tensors while a model trains."""
