"""A run in which no step ends any more."""

from tensorvitals.rules.base import Rule


class Stall(Rule):
    """No step has ended for far longer than usual."""

    kind = "stall"
