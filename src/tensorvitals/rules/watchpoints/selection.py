"""Parses the signals and the steps that a watchpoint selects."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core import selectors


def checked_signals(signals: Any) -> tuple[str, ...] | None:
    if signals is None:
        return None
    if not (chosen := selectors.parse_future_signals(signals)):
        raise selectors.no_signal(signals)
    return chosen


class ChosenSteps:
    """A selection of steps. `text` is its form for JSON, which the constructor also accepts."""

    def __init__(self, steps: Any) -> None:
        if not (spans := selectors.parse_spans(steps)):
            raise selectors.invalid_steps_error(steps)
        self.text = None if steps is None else selectors.spans_as_text(spans)
        self._spans = np.array([(span[0], span[-1], span.step) for span in spans], np.int64)

    def has(self, steps: NDArray[np.int64] | int) -> NDArray[np.bool_]:
        at = np.asarray(steps)[..., None]
        (first, last, stride) = self._spans.T
        return np.asarray(((first <= at) & (at <= last) & ((at - first) % stride == 0)).any(-1))

    def has_any(self, first: int, last: int) -> bool:
        starts, ends, strides = self._spans.T
        earliest = np.maximum(starts, first)
        return bool((earliest + (starts - earliest) % strides <= np.minimum(ends, last)).any())
