"""Saves a faulty step, runs it again to find the op, tests the cause, and acts on it."""
