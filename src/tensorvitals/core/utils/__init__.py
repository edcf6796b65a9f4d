"""Helpers that are not particular to this product."""
