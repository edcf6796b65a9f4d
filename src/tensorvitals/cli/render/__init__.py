"""Formats the commands' results for the terminal."""
