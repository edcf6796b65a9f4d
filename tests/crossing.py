"""Parametrizes a test with a cross product, of which the default suite runs a small part."""

import itertools

import pytest

FIXTURES = ("either_engine", "either_sandbox")


def cross(**axes):
    """Mark as slow each case that leaves the first value of more than one axis.

    The default suite thus meets every value, and the full suite every combination.
    """
    cases = []
    for choice in itertools.product(*map(enumerate, axes.values())):
        indices, values = zip(*choice, strict=True)
        is_slow = sum(index > 0 for index in indices) > 1
        cases.append(pytest.param(*values, marks=[pytest.mark.slow] * is_slow))
    indirect = [name for name in axes if name in FIXTURES]
    return pytest.mark.parametrize(tuple(axes), cases, indirect=indirect)


def slow(*values):
    """Return a case that only the full suite runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
