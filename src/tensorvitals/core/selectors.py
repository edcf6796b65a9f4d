"""Steps and signals as a user chooses them, for reading, dumps, profiles and watchpoints alike."""

import operator
import re
from typing import Any

import numpy as np

from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import SIGNALS

END = 2**62  # past every step, with room for arithmetic in int64

_SPAN = re.compile(r"(\d+)(?:\s*(-)\s*(\d+)?)?")


def parse_spans(steps: Any) -> list[range]:
    """Return rising ranges, none empty, that stop by `END`. Only a lone one can have a stride."""
    try:
        spans = [range(END)] if steps is None else _spans(steps)
        if any(span and span[0] < 0 for span in spans):
            raise ValueError(steps)
    except (TypeError, ValueError):
        raise invalid_steps_error(steps) from None
    held = (range(span.start, min(span.stop, END), min(span.step, END)) for span in spans)
    return list(filter(None, held))


def spans_as_text(spans: list[range]) -> str:
    """Return what JSON can hold, and `parse_spans` takes again."""
    return ",".join(map(_text, spans))


def invalid_steps_error(steps: Any) -> UsageError:
    return UsageError(
        f"steps={steps!r} chooses no steps. They count from 0: give a number, a range, "
        "a slice, a list, or text such as '0,5-8', '100-' or '0-900/100'."
    )


def parse_signals(signals: Any) -> set[str]:
    listed = [signals] if isinstance(signals, str) or not np.iterable(signals) else list(signals)
    for one in listed:
        if not isinstance(one, str) or one not in SIGNALS:
            raise no_signal(one)
    return set(listed)


def no_signal(given: Any) -> UsageError:
    return UsageError(f"There is no signal {given!r}. Choose from: {', '.join(SIGNALS)}.")


def _spans(steps: Any) -> list[range]:
    if isinstance(steps, slice):
        stop = END if steps.stop is None else steps.stop
        stride = steps.step
        if stop < 0 or (stride is not None and stride < 1):
            raise ValueError(steps)
        return [range(steps.start or 0, stop, stride or 1)]
    if isinstance(steps, range):
        return [steps if steps.step > 0 else steps[::-1]]
    if isinstance(steps, str):
        text, has_stride, stride = steps.partition("/")
        if has_stride and "-" in text:
            return [_span(text, int(stride))]
        return [_span(part, 1) for part in steps.split(",")]
    listed = list(steps) if np.iterable(steps) else [steps]
    if any(isinstance(step, bool) for step in listed):
        raise TypeError(steps)
    return [range(step, step + 1) for step in map(operator.index, listed)]


def _span(text: str, stride: int) -> range:
    if not (match := _SPAN.fullmatch(text.strip())) or stride < 1:
        raise ValueError(text)
    first, dash, last = match.groups()
    if last and int(last) < int(first):
        raise ValueError(text)
    return range(int(first), END if dash and not last else int(last or first) + 1, stride)


def _text(span: range) -> str:
    if span[0] == span[-1]:
        return str(span[0])
    last = "" if span.stop >= END else span[-1]
    return f"{span[0]}-{last}" + (f"/{span.step}" if span.step > 1 else "")
