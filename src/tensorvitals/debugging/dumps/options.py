"""`vitals.Dump`, which selects the tensors to save and the steps at which to save them."""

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
    """Selects whole tensors to save during training. Pass it as `dump=` to `watch`.

    A dump takes the same tensors as the statistics, at the same moments, so it can save only what
    is recorded. `watch` refuses a choice that matches nothing.

    Args:
        names: Glob patterns of module or parameter names. A pattern also selects everything under
            the names that it matches. By default, all names.
        signals: The signals to save, such as "output" or "weight_grad". By default, all that are
            recorded. For the inputs of layers, also list "input" among the `signals` of `watch`.
        steps: A step, a range, a list, or text such as "0,5-8". By default, all steps.
        max_bytes: The most bytes that each rank saves over all of the run's dumps. By default,
            4 GiB.

    Raises:
        Error: An argument has the wrong type or value.

    Example:
        ```python
        dump = vitals.Dump("blocks.*.attn", signals="output", steps=range(9))
        vitals.watch(model, optimizer, dump=dump)
        ```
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


def selects_step(dump: Dump, step: int) -> bool:
    return step in dump._steps


def has_steps_from(dump: Dump, step: int) -> bool:
    return bool(dump._steps.touch(np.array([step]), np.array([NO_LIMIT]))[0])


def selects_series(dump: Dump, series: SeriesKey) -> bool:
    is_named = dump.names is None or is_under(series.name, dump.names)
    return is_named and (dump.signals is None or series.signal in dump.signals)


def check_dump(dump: Any) -> Dump | None:
    """Convert a `dump=` argument, which may also be a bool, steps or a dict, to a `Dump`."""
    if dump is None or isinstance(dump, Dump):
        return dump
    if isinstance(dump, bool):
        return Dump() if dump else None
    if not isinstance(dump, Mapping):
        return Dump(steps=dump)
    if unknown := sorted(map(str, dump.keys() - {"names", "signals", "steps", "max_bytes"})):
        raise UsageError(f"dump has no {unknown[0]!r}. It has names, signals, steps and max_bytes.")
    return Dump(**dump)
