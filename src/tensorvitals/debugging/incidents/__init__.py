"""Diagnoses a faulty step: replays it to find the op, tests the cause, saves it, and acts on it."""
