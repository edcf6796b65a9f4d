"""Chooses the part of a cross product or a long list of cases that the default suite runs."""

import itertools
from collections import defaultdict

import pytest

FIXTURES = ("either_engine", "either_sandbox")
# With one of these, a test runs all its cases a second time.
VARIANTS = {"either_engine": "reference", "either_sandbox": "process", "any_reader": "once a step"}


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


def default_cases(items):
    """Return the tests that the default suite runs.

    Of a test marked `one_in(n)`, these are every nth case. Of a variant, a third as many.
    """
    cases = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("slow"):
            arguments = item.callspec.params if hasattr(item, "callspec") else {}
            variants = [name for name, value in VARIANTS.items() if arguments.get(name) == value]
            cases[(item.nodeid.partition("[")[0], *variants)].append(item)
    chosen = set()
    for (_, *variants), group in cases.items():
        marker = group[0].get_closest_marker("one_in")
        chosen.update(group[:: (marker.args[0] if marker else 1) * (3 if variants else 1)])
    return chosen
