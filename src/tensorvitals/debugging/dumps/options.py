"""Which tensors to save, and when."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorvitals.analysis.selection import SignalChoice, StepChoice, parse_steps
from tensorvitals.core.errors import UsageError
from tensorvitals.core.module_names import is_under
from tensorvitals.core.records import SeriesKey
from tensorvitals.core.selectors import parse_signals
from tensorvitals.store.format.layout import NO_LIMIT
from tensorvitals.store.read.step_set import StepSet

DEFAULT_MAX_BYTES = 4 * 2**30


class Dump:
    """Chooses whole tensors to save. What is left out chooses all.

    `names` are glob patterns, which also take in what lies under the names they match. `steps` is a
    number, range, list, or text such as "0,5-8". A rank saves `max_bytes` at most: 4 GiB.
    """

    def __init__(
        self,
        names: str | Iterable[str] | None = None,
        *,
        signals: SignalChoice = None,
        steps: StepChoice = None,
        max_bytes: int | None = None,
    ) -> None:
        listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        self.names: list[Any] | None = None if names is None else list(listed)
        if not all(isinstance(name, str) for name in self.names or ()):
            raise UsageError(f'names takes patterns such as "blocks.*.attn", but got {names!r}.')
        is_size = isinstance(max_bytes, numbers.Real) and 1 <= float(max_bytes) < 2**63
        if max_bytes is not None and not is_size:
            raise UsageError(f"max_bytes takes a number of bytes above 0, but got {max_bytes!r}.")
        self.signals: set[str] | None = None if signals is None else parse_signals(signals)
        self.max_bytes: int | None = None if max_bytes is None else int(max_bytes)
        self.has_steps: bool = steps is not None
        self._steps: StepSet = parse_steps(list(steps) if isinstance(steps, Iterator) else steps)


def takes_step(dump: Dump, step: int) -> bool:
    at = np.array([step])
    return bool(dump._steps.touch(at, at)[0])


def has_steps_from(dump: Dump, step: int) -> bool:
    return bool(dump._steps.touch(np.array([step]), np.array([NO_LIMIT]))[0])


def takes(dump: Dump, series: SeriesKey) -> bool:
    is_named = dump.names is None or is_under(series.name, dump.names)
    return is_named and (dump.signals is None or series.signal in dump.signals)


def check_dump(dump: Any) -> Dump | None:
    if dump is None or isinstance(dump, Dump):
        return dump
    if isinstance(dump, bool):
        return Dump() if dump else None
    if not isinstance(dump, Mapping):
        return Dump(steps=dump)
    if unknown := sorted(map(str, dump.keys() - {"names", "signals", "steps", "max_bytes"})):
        raise UsageError(f"dump has no {unknown[0]!r}. It has names, signals, steps and max_bytes.")
    return Dump(**dump)
