"""Renders the sections of `tensorvitals profile`."""
