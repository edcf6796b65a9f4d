"""Hooks, the step clock and coverage: everything that touches the model while it trains."""
