"""General-purpose helpers that know nothing about runs or models."""
