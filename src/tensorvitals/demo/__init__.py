"""A small character transformer with a classic masking bug, which real text triggers."""
