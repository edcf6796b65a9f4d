"""Watches a model as it trains: hooks report to a step machine, which calls listeners."""
