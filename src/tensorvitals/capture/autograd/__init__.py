"""Reads facts from the autograd graph."""
