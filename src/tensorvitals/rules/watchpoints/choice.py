"""The signals and the steps that a watchpoint looks at."""

import operator
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.errors import UsageError
from tensorvitals.records import SIGNALS

_END = 2**62
_SPAN = re.compile(r"\s*(\d+)\s*(?:(-)\s*(\d+)?\s*(?:/\s*(\d+)\s*)?)?")


def checked_signals(signals: Any) -> tuple[str, ...] | None:
    if signals is None:
        return None
    is_several = isinstance(signals, Iterable) and not isinstance(signals, str)
    listed = list(signals) if is_several else [signals]
    for one in listed or [listed]:
        if not isinstance(one, str) or one not in SIGNALS:
            raise UsageError(f"There is no signal {one!r}. Choose from: {', '.join(SIGNALS)}.")
    return tuple(signal for signal in SIGNALS if signal in listed)


class ChosenSteps:
    """`text` is the choice in a form that JSON can hold, and that this class takes again."""

    def __init__(self, steps: Any) -> None:
        try:
            spans = [range(_END)] if steps is None else _spans(steps)
            if not spans or not all(span and 0 <= span[0] <= span[-1] < _END for span in spans):
                raise ValueError(steps)
        except (TypeError, ValueError):
            raise UsageError(
                f"steps={steps!r} chooses no steps. They count from 0: give a number, a range, "
                "a list, or text such as '0,5-8' or '100-'."
            ) from None
        self.text = None if steps is None else ",".join(map(_text, spans))
        self._spans = np.array([(span[0], span[-1], span.step) for span in spans], np.int64)

    def has(self, steps: NDArray[np.int64] | int) -> NDArray[np.bool_]:
        at, (first, last, stride) = np.asarray(steps)[..., None], self._spans.T
        return np.asarray(((first <= at) & (at <= last) & ((at - first) % stride == 0)).any(-1))

    def has_any(self, first: int, last: int) -> bool:
        starts, ends, strides = self._spans.T
        earliest = np.maximum(starts, first)
        return bool((earliest + (starts - earliest) % strides <= np.minimum(ends, last)).any())


def _spans(steps: Any) -> list[range]:
    if isinstance(steps, slice):
        return [
            range(steps.start or 0, _END if steps.stop is None else steps.stop, steps.step or 1)
        ]
    if isinstance(steps, range):
        return [steps if steps.step > 0 else steps[::-1]]
    if isinstance(steps, str):
        return [_span(part) for part in steps.split(",")]
    listed = list(steps) if np.iterable(steps) else [steps]
    if any(isinstance(step, bool) for step in listed):
        raise TypeError(steps)
    return [range(step, step + 1) for step in map(operator.index, listed)]


def _span(text: str) -> range:
    if not (match := _SPAN.fullmatch(text)):
        raise ValueError(text)
    first, dash, last, stride = match.groups()
    return range(
        int(first), _END if dash and not last else int(last or first) + 1, int(stride or 1)
    )


def _text(span: range) -> str:
    if span[0] == span[-1]:
        return str(span[0])
    last = "" if span.stop >= _END else span[-1]
    return f"{span[0]}-{last}" + (f"/{span.step}" if span.step > 1 else "")
