"""Reads other tools' logs. Each format's module produces a `Log`, which `reader` serves."""
