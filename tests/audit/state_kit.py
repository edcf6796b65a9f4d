"""Helpers for the tests of loads, resumes, schedules and repeated samples."""

import pytest

import tensorvitals as vitals


def slow_after(count, values):
    """Return the values as parameters of a test, with all but the first few marked slow."""
    values = list(values)
    return values[:count] + [pytest.param(v, marks=pytest.mark.slow) for v in values[count:]]


def findings_of(run, kind):
    """Return the stored findings of a kind, once `check` has found the same offline."""
    stored = vitals.load(run.path).findings
    assert vitals.check(run.path) == stored
    return [finding for finding in stored if finding.kind == kind]


def verdict(run, kind):
    """Return the severity and the message of the one finding of a kind, or two Nones."""
    found = findings_of(run, kind)
    assert len(found) <= 1, found
    return (found[0].severity, found[0].message) if found else (None, None)
