"""Profiles a few steps in depth, and works out what a model costs."""
