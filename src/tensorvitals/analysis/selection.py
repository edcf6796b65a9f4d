"""Validates the filters for names, signals, steps and ranks, and converts them for `RunSource`."""

import fnmatch
import functools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import MODES, SIGNALS
from tensorvitals.core.saved_tensor import SavedTensor
from tensorvitals.core.selectors import parse_signals, parse_spans
from tensorvitals.store.format import schemas
from tensorvitals.store.format.layout import NO_LIMIT
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

StepChoice = int | range | slice | Iterable[int] | str | None
RankChoice = int | Iterable[int] | None
SignalChoice = str | Iterable[str] | None


class LabelFilter:
    """Selects rows by name, signal and mode. None selects all."""

    def __init__(
        self,
        name: str | None,
        signal: SignalChoice = None,
        mode: str | None = None,
        signals: Sequence[str] = SIGNALS,
    ):
        if name is not None and not isinstance(name, str):
            raise UsageError(f"name must be a name or a glob such as 'blocks.*', not {name!r}.")
        if mode is not None and mode not in MODES:
            raise UsageError(f"mode must be 'train', 'eval', or None for both, not {mode!r}.")
        self._name = name
        self._has_seen_exact_name = False
        self._tests: dict[str, Callable[[str], bool]] = {}
        if name is not None:
            self._tests["name"] = functools.cache(self._matches_name)
        if signal is not None:
            self._tests["signal"] = parse_signals(signal, signals).__contains__
        if mode is not None:
            self._tests["mode"] = {mode}.__contains__

    def keep(self, rows: pa.RecordBatch) -> Column:
        chosen = np.ones(rows.num_rows, bool)
        for column, test in self._tests.items():
            chosen &= where_label(rows[column], test)
        return chosen

    def narrow(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Keep only the exact matches of the name, if any file had one.

        Call this after reading all files. "heads[0]" is a glob only if nothing has that exact name.
        """
        if not self._has_seen_exact_name:
            return rows
        is_exact = where_label(rows["name"], lambda name: name == self._name)
        return rows if is_exact.all() else schemas.take(rows, np.flatnonzero(is_exact))

    def has_name(self, name: str) -> bool:
        return self._name is None or self._matches_name(name)

    def _matches_name(self, name: str) -> bool:
        self._has_seen_exact_name |= name == self._name
        return name == self._name or fnmatch.fnmatchcase(name, self._name or "")


def parse_steps(steps: StepChoice) -> StepSet:
    if steps is None:
        return ALL_STEPS
    spans = parse_spans(steps)
    if len(spans) == 1:
        return StepSet.between(spans[0][0], spans[0][-1], spans[0].step)
    firsts, lasts = (np.array([span[end] for span in spans], np.int64) for end in (0, -1))
    return StepSet.of_spans(firsts, lasts)


def parse_ranks(ranks: RankChoice) -> set[int] | None:
    if ranks is None:
        return None
    try:
        return set(_nonnegative_ints(ranks))
    except (TypeError, ValueError):
        raise UsageError(f"ranks must be a number from 0, or several, not {ranks!r}.") from None


def text_matcher(argument: str, query: str, regex: bool) -> Callable[[str], bool]:
    try:
        search = re.compile(query if regex else re.escape(query)).search
        search("")
    except (re.error, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{argument}={query!r} cannot be searched for: {error}.") from None
    return lambda text: search(text) is not None


def tensor_matcher(
    query: str, regex: bool, signal: SignalChoice, slots: RankChoice
) -> Callable[[SavedTensor], bool]:
    has_name = text_matcher("query", query, regex)
    try:
        places = None if slots is None else set(_nonnegative_ints(slots))
    except (TypeError, ValueError):
        raise UsageError(f"slots must be a number from 0, or several, not {slots!r}.") from None
    signals = set(SIGNALS) if signal is None else parse_signals(signal)
    return lambda tensor: (
        tensor.signal in signals
        and (places is None or tensor.slot in places)
        and has_name(tensor.name)
    )


def _nonnegative_ints(values: Any) -> list[int]:
    numbers = [operator.index(v) for v in (values if np.iterable(values) else [values])]
    if any(number < 0 for number in numbers):
        raise ValueError(values)
    return [min(number, NO_LIMIT) for number in numbers]


def where_label(labels: pa.Array, test: Callable[[str], bool]) -> Column:
    """Return a mask of the rows of a dictionary column whose label passes `test`."""
    passes = np.array([test(text) for text in labels.dictionary.to_pylist()], bool)
    return passes[schemas.to_numpy(labels)]
