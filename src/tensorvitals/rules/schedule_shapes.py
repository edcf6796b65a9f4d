"""Recognizes the courses that a learning rate takes when it is stepped at the wrong cadence."""

from typing import NamedTuple

import numpy as np

from tensorvitals.rules.engine.block import Floats

_MIN_SWING = 3  # steps; a shorter half cosine is a straight line


class Floor(NamedTuple):
    """A rate that has fallen, and stays down from the index `since`."""

    since: int
    drops: int
    peak: float


class Stairs(NamedTuple):
    """A rate that has only ever risen, by `height` every `interval` steps."""

    rises: int
    interval: int
    height: float
    is_even: bool  # all rises have that height


def find_floor(rates: Floats) -> Floor | None:
    """Return where the rate settled at a tenth of its peak or less, or all but vanished."""
    top = int(rates.argmax())
    peak = float(rates[top])
    last = rates[-1]
    if peak <= 0 or not -1e-6 * peak <= last <= 0.1001 * peak:
        return None
    is_down = rates <= 1e-3 * peak if last <= 1e-6 * peak else rates == last
    since = int(np.flatnonzero(~is_down)[-1]) + 1
    return Floor(since, int((np.diff(rates[top : since + 1]) < 0).sum()), peak)


def cosine_rises(rates: Floats) -> list[range]:
    """Return where the rate climbs back along the half cosine that it has just fallen by.

    Warm restarts jump, and a cyclic rate is straight, or climbs in the same way from its start.
    """
    direction = np.sign(np.diff(rates))
    turns = [0, *(np.flatnonzero(np.diff(direction)) + 1).tolist(), len(rates) - 1]
    if len(turns) < 3 or np.diff(turns)[:-1].max() < _MIN_SWING:
        return []
    rises = []
    for index in np.flatnonzero(np.diff(turns[:64]) >= _MIN_SWING).tolist():
        first, last = turns[index : index + 2]
        if direction[first] > 0 and _is_half_cosine(rates[first : last + 1]):
            if not index:
                return []
            fall = rates[turns[index - 1] : first + 1]
            if abs(len(fall) - 1 - (last - first)) <= 1 and _is_half_cosine(fall):
                rises.append(range(first, last))
    return rises


def find_stairs(rates: Floats) -> Stairs | None:
    """Return the stairs of a warm-up that advances at even intervals, and has not ended."""
    changes = np.diff(rates)
    at = np.flatnonzero(changes)
    if len(at) < 2 or (changes < 0).any():
        return None
    intervals = np.diff(at)
    if np.ptp(intervals) > 1 or len(rates) - at[-1] > intervals.max() + 2:
        return None
    heights = changes[at]
    is_even = bool(np.ptp(heights[-3:]) <= 0.02 * heights[-1])
    return Stairs(len(at), int(intervals[0]), float(heights[-1]), is_even)


def _is_half_cosine(rates: Floats) -> bool:
    if rates[-1] == rates[0]:
        return False
    progress = (rates - rates[0]) / (rates[-1] - rates[0])
    expected = (1 - np.cos(np.linspace(0, np.pi, len(rates)))) / 2
    # A turn that falls between two steps shifts the curve by a part of one.
    return bool(np.abs(progress - expected).max() < 0.04)
