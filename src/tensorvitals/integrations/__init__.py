"""Watching without a call of `watch`: unmodified scripts, and the callbacks of trainers."""
