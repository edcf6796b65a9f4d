"""Carries a run's records to the store, the rules and the writers."""
