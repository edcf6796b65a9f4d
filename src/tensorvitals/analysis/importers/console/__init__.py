"""Reads what a training script printed: `text` cleans it, `lines` finds the named numbers, `steps`
gives each line its step, and `reader` chooses the series."""
