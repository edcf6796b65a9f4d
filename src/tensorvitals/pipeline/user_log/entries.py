"""Checks the values of one `log` call, and classifies them as numbers, media or interval terms."""

import functools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import numpy as np

from tensorvitals.core import interrupts
from tensorvitals.core.errors import UsageError
from tensorvitals.core.media.base import Data, Loggable, is_tensor
from tensorvitals.core.media.histograms import Histogram
from tensorvitals.core.media.images import Image, is_pil_or_figure
from tensorvitals.core.media.kinds import Array, Text
from tensorvitals.core.secrets.redact import redact_name
from tensorvitals.pipeline.user_log.intervals import Average, AverageTerm, HistogramTerm, steps_in

# Starts reading a one-element tensor. On a GPU, `float` works on the result only later.
Read = Callable[[Any], SupportsFloat]
PlainNumbers = tuple[tuple[str, ...], tuple[float, ...]]  # names and values

_NUMBERS = {float, int, bool, np.float64, np.float32, np.float16, np.int64, np.int32}
_MAX_DEPTH = 16


@dataclass
class LogEntry:
    """The values of one `log` call, by kind.

    Attributes:
        numbers: The name and value of each metric.
        media: The name, kind and data of each media item.
        parts: The name, interval length and term of each value that is accumulated.
    """

    numbers: list[tuple[str, SupportsFloat]] = field(default_factory=list)
    media: list[tuple[str, str, Data]] = field(default_factory=list)
    parts: list[tuple[str, int, AverageTerm | HistogramTerm]] = field(default_factory=list)


def plain_numbers(given: Mapping[Any, Any], read: Read) -> PlainNumbers | None:
    """Return the names and values if all values are numbers, or else None.

    This is the fast path.
    """
    values = tuple(given.values())
    if operator.countOf(map(type, values), float) < len(values):
        try:
            if _NUMBERS.issuperset(map(type, values)):
                values = tuple(map(float, values))
            elif all(map(_is_one_number, values)):
                values = tuple([float(v if type(v) in _NUMBERS else read(v)) for v in values])
            else:
                return None
        except (ValueError, TypeError, RuntimeError, OverflowError) as error:
            interrupts.reraise_interrupt(error)
            return None  # `classify_values` says which value it is
    return _checked_names(tuple(given)), values


def classify_values(given: Mapping[Any, Any], read: Read) -> LogEntry:
    """Check and copy any values. The UsageError for an invalid one names its key."""
    entry = LogEntry()
    for given_name, value in _flattened(given, "", 0):
        name = redact_name(given_name)
        try:
            _add(entry, name, value, read)
        except (ValueError, TypeError, RuntimeError, OverflowError) as error:
            interrupts.reraise_interrupt(error)
            raise UsageError(f"Cannot log {name!r}: {str(error).rstrip('.')}.") from None
    return entry


def as_ids(ids: Any) -> list[int | str]:
    """Convert the argument of `set_sample_ids` to a list of integers and strings."""
    items = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(items, Iterable) or isinstance(items, str | bytes):
        raise UsageError(f"set_sample_ids takes one id for each sample, but got {ids!r}.")
    plain = (item.item() if hasattr(item, "item") else item for item in items)
    return [item if isinstance(item, int) else str(item) for item in plain]


def _is_one_number(value: Any) -> bool:
    return type(value) in _NUMBERS or (is_tensor(value) and value.numel() == 1)


def _flattened(given: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in given.items():
        # In a nested dict, a key may be the number of a class or a layer.
        is_index = prefix and isinstance(key, numbers.Integral)
        name = prefix + (str(key) if is_index else _checked_name(key, prefix))
        if not isinstance(value, Mapping):
            yield name, value
        elif depth < _MAX_DEPTH:
            yield from _flattened(value, f"{name}/", depth + 1)
        else:
            raise UsageError(
                f"Cannot log {name!r}: its dicts are nested too deeply, or in a cycle."
            )


def _add(entry: LogEntry, name: str, value: Any, read: Read) -> None:
    if (number := _number(value, read)) is not None:
        entry.numbers.append((name, number))
    elif isinstance(value, Average):
        mean = _number(value.value, read)
        weight = _number(value.weight, read)
        if mean is None or weight is None:
            raise ValueError(
                "an Average takes one number and one weight. Pass `.mean()` of several"
            )
        entry.parts.append((name, steps_in(value.over), AverageTerm(mean, weight)))
    elif isinstance(value, Histogram) and value.over is not None:
        entry.parts.append((name, steps_in(value.over), HistogramTerm(*value.read())))
    else:
        item = _loggable(value)
        entry.media.append((name, item.kind, item.to_data()))


def _number(value: Any, read: Read) -> SupportsFloat | None:
    if is_tensor(value):
        return read(value) if value.numel() == 1 and not value.is_complex() else None
    if hasattr(value, "item") and getattr(value, "size", None) == 1:
        value = value.item()
    if isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real):
        raise ValueError("it is complex. Log its real and imaginary parts, or its size")
    return float(value) if isinstance(value, numbers.Number) else None  # type: ignore[arg-type]


def _loggable(value: Any) -> Loggable:
    if isinstance(value, Loggable):
        return value
    if isinstance(value, str):
        return Text(value)
    if is_pil_or_figure(value):
        return Image(value)
    if isinstance(value, list | tuple) or hasattr(value, "__array__"):
        return Array(value)
    raise ValueError(
        f"it is a {type(value).__name__}. Pass a number, text, an array or tensor, a dict, a "
        "figure, or one of vitals.Image, Histogram, PRCurve, Embedding and Average"
    )


@functools.lru_cache(maxsize=256)
def _checked_names(names: tuple[Any, ...]) -> tuple[str, ...]:
    """Validate and mask the names. The cache also lets calls with equal names reuse one tuple."""
    return tuple(redact_name(_checked_name(name, "")) for name in names)


def _checked_name(name: Any, prefix: str) -> str:
    if not isinstance(name, str) or not name:
        within = f" in {prefix[:-1]!r}" if prefix else ""
        raise UsageError(f"A name must be text that is not empty, but got {name!r}{within}.")
    return str.__str__(name)  # for a str enum, this gives the value
