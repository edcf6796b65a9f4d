"""Feeds records to the rules, and links their findings to root causes."""
