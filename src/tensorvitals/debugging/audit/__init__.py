"""Experiments that ask the model what its outputs depend on. `auditor.py` schedules them."""
