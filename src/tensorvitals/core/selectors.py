"""Parses the `steps` and `signals` arguments of readers, dumps, profiles and watchpoints."""

import difflib
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import SIGNALS

END = 2**62  # past every step, with room for arithmetic in int64

_SPAN = re.compile(r"(\d+)(?:\s*(-)\s*(\d+)?)?")
_SIGNAL_NAME = re.compile(r"[a-z][a-z0-9_]*")


def parse_spans(steps: Any) -> list[range]:
    """Return ascending, non-empty ranges that stop by `END`. Only a single range has a stride."""
    try:
        spans = [range(END)] if steps is None else _spans(steps)
        if any(span and span[0] < 0 for span in spans):
            raise ValueError(steps)
    except (TypeError, ValueError):
        raise invalid_steps_error(steps) from None
    clipped = (range(span.start, min(span.stop, END), min(span.step, END)) for span in spans)
    return list(filter(None, clipped))


def spans_as_text(spans: list[range]) -> str:
    """Format ranges as text that `parse_spans` accepts."""
    return ",".join(map(_text, spans))


def invalid_steps_error(steps: Any) -> UsageError:
    return UsageError(
        f"steps={steps!r} chooses no steps. They count from 0: give a number, a range, "
        "a slice, a list, or text such as '0,5-8', '100-' or '0-900/100'."
    )


def parse_signals(signals: Any, known: Sequence[str] = SIGNALS) -> set[str]:
    """Return one signal or several as a set. Raise UsageError for one that is not in `known`."""
    listed = _as_list(signals)
    for one in listed:
        if not isinstance(one, str) or one not in known:
            raise no_signal(one, known)
    return set(listed)


def no_signal(given: Any, known: Sequence[str] = SIGNALS) -> UsageError:
    return UsageError(f"There is no signal {given!r}. Choose from: {', '.join(known)}.")


def parse_future_signals(signals: Any) -> tuple[str, ...]:
    """Like `parse_signals`, before the run is known: accept any name that a probe could have."""
    listed = _as_list(signals)
    known = (*SIGNALS, *dict.fromkeys(filter(is_probe_signal_name, listed)))
    chosen = parse_signals(listed, known)
    return tuple(signal for signal in known if signal in chosen)


def is_probe_signal_name(name: object) -> bool:
    """Return whether a probe may call its signal `name`.

    A fragment or a near miss of a built-in signal, such as "grad" or "weights", is reserved, so
    that it can be refused as a typo even where the run's probes are not known.
    """
    return (
        isinstance(name, str)
        and _SIGNAL_NAME.fullmatch(name) is not None
        and not any(name in signal for signal in SIGNALS)
        and not difflib.get_close_matches(name, SIGNALS, cutoff=0.9)
    )


def _as_list(signals: Any) -> list[Any]:
    return [signals] if isinstance(signals, str) or not np.iterable(signals) else list(signals)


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
