"""Gathers evidence about the labels over the inspected steps, and emits it as facts."""
