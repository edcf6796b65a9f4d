"""Where a run spent its time and memory, and what to do about it."""
