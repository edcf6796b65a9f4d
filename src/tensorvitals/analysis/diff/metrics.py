"""Compares the numbers that two runs logged."""

import re

import numpy as np

from tensorvitals.analysis.diff.growth import GapGrowth
from tensorvitals.analysis.diff.names import NameMatcher
from tensorvitals.analysis.diff.pairing import Pairs, Readers, pair_up, ranks_to_compare, windows
from tensorvitals.analysis.diff.result import METRIC, Compared, Difference
from tensorvitals.analysis.diff.tolerance import NOISE, Tolerance, distance, relative, size
from tensorvitals.core import metric_roles
from tensorvitals.core.records import (
    GRAD_NORM,
    GRAD_SCALE,
    LEARNING_RATE,
    PART_GRAD_NORM,
    SHARD_GRAD_NORM,
    SYSTEM,
)
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.store.format import schemas
from tensorvitals.store.format.schemas import Column
from tensorvitals.store.read.step_set import StepSet

_TIMING = re.compile(
    r"(?<![a-z])(time|timestamp|runtime|elapsed|duration|eta|ms|secs?|seconds?|throughput|mfu)"
    r"(?![a-z])|/s$",
    re.IGNORECASE,
)


def is_loss(name: str) -> bool:
    return metric_roles.is_objective(name) or metric_roles.is_loss(name)


def is_learning_rate(name: str) -> bool:
    return name.startswith(LEARNING_RATE)


def steps_with_different_loss_scales(readers: Readers, pairs: Pairs) -> Column:
    """Return the steps, of those paired, in which the runs had different loss scales."""
    steps = np.unique(pairs.step)
    scales = np.ones((2, len(steps)))
    for side, reader in enumerate(readers):
        rows = reader.rows("metrics", StepSet.of_spans(steps, steps), [pairs.rank or 0])
        if GRAD_SCALE in (names := rows["name"].dictionary.to_pylist()):
            chosen = schemas.to_numpy(rows["name"]) == names.index(GRAD_SCALE)
            at = np.searchsorted(steps, schemas.to_numpy(rows["step"])[chosen])
            scales[side, at] = schemas.to_numpy(rows["value"])[chosen]
    differing: Column = steps[scales[0] != scales[1]]
    return differing


class MetricScan:
    """Finds each metric's first difference."""

    def __init__(
        self, readers: Readers, names: NameMatcher, tolerance: Tolerance, compared: Compared
    ) -> None:
        self.growths: list[GapGrowth] = []
        self._readers = readers
        self._names = names
        self._tolerance = tolerance
        self._compared = compared
        self._has_tensors = compared.tensors > 0
        self._numbers: dict[str, int] = {}
        self._labels: list[str] = []
        self._seen: tuple[set[int], set[int]] = (set(), set())
        self._firsts: dict[int, Difference] = {}
        for rank in ranks_to_compare(readers):
            self.growths.append(GapGrowth(rank))
            for window in windows(readers, rank, "metrics"):
                self._compare(rank, window)

    @property
    def firsts(self) -> list[Difference]:
        """The first differences by step. Within a step the loss leads, as the rest follows it."""
        return sorted(self._firsts.values(), key=lambda one: (one.step, not is_loss(one.name)))

    def decides(self, name: str) -> bool:
        """Return whether a difference in this metric counts towards the verdict."""
        if _TIMING.search(name) or name == GRAD_SCALE:
            return False
        return not self._has_tensors or is_loss(name) or is_learning_rate(name)

    def only_in(self, side: int) -> list[str]:
        return [self._labels[n] for n in sorted(self._seen[side] - self._seen[1 - side])]

    def has(self, name: str) -> bool:
        return any(self._labels[number] == name for number in self._seen[0])

    @ignore_float_errors
    def _compare(self, rank: int | None, window: range) -> None:
        left, right = (self._read(side, rank, window) for side in (0, 1))
        in_a, in_b = pair_up(*_keys(left, right))
        (step, number, a) = (column[in_a] for column in left)
        b = right[2][in_b]
        apart = distance(a, b)
        scale = size(a, b)
        if any(reader.imported_from for reader in self._readers):
            # TensorBoard event files store values as float32.
            apart[(a == b.astype(np.float32)) | (b == a.astype(np.float32))] = 0
        differs = self._tolerance.exceeded(apart, scale, NOISE if rank is None else 0)
        gap = relative(apart, scale)
        rows = np.flatnonzero(differs)
        for row in np.sort(rows[np.unique(number[rows], return_index=True)[1]]).tolist():
            known = self._firsts.get(number[row])
            if known is None or step[row] < known.step:
                self._firsts[int(number[row])] = Difference(
                    step=int(step[row]),
                    last_step=int(step[row]),
                    rank=rank,
                    name=self._labels[number[row]],
                    signal=METRIC,
                    gap=float(gap[row]),
                    evidence="value",
                    a={"value": float(a[row])},
                    b={"value": float(b[row])},
                )
        kept = np.flatnonzero(np.array([*map(self.decides, self._labels)], bool)[number])
        if len(kept):
            self._compared.metric_values += len(kept)
            self._compared.extend(int(step[kept[0]]), int(step[kept[-1]]))
            self.growths[-1].add(
                step[kept], differs[kept], gap[kept], lambda i: self._labels[number[kept[i]]]
            )

    def _read(self, side: int, rank: int | None, window: range) -> tuple[Column, Column, Column]:
        """Return steps, metric numbers and values. If `rank` is None, average over ranks."""
        steps = StepSet.between(window.start, window.stop - 1)
        rows = self._readers[side].rows("metrics", steps, None if rank is None else [rank])
        names = rows["name"].dictionary.to_pylist()
        codes = schemas.to_numpy(rows["name"])
        numbers = np.full(len(names), -1)
        for code in np.unique(codes).tolist():
            numbers[code] = self._number(names[code], side)
        kept = numbers[codes] >= 0
        step, value = (schemas.to_numpy(rows[column])[kept] for column in ("step", "value"))
        number = numbers[codes][kept]
        if rank is not None:
            return step, number, value
        _, at, group = np.unique([step, number], axis=1, return_index=True, return_inverse=True)
        return step[at], number[at], np.bincount(group.ravel(), value) / np.bincount(group.ravel())

    def _number(self, name: str, side: int) -> int:
        # The norm comes from the statistics, whose last digits vary with the number of threads.
        is_derived = self._has_tensors and (
            name in (GRAD_NORM, SHARD_GRAD_NORM) or name.startswith(PART_GRAD_NORM)
        )
        if name.startswith(SYSTEM) or is_derived:
            return -1
        key = name if side else self._names.metric_in_b(name)
        number = self._numbers.setdefault(key, len(self._labels))
        if number == len(self._labels):
            self._labels.append(name)
        elif not side:
            self._labels[number] = name
        self._seen[side].add(number)
        return number


def _keys(*sides: tuple[Column, Column, Column]) -> list[Column]:
    """Key each value by its step, its metric, and its position among that step's repeats."""
    steps = np.unique(np.concatenate([step for step, _, _ in sides]))
    width = max(int(number.max(initial=0)) for _, number, _ in sides) + 1
    most = max(len(step) for step, _, _ in sides)
    keys = []
    for step, number, _ in sides:
        key = np.searchsorted(steps, step) * width + number
        order = np.argsort(key, kind="stable")
        repeat = np.empty(len(key), np.int64)
        repeat[order] = np.arange(len(key)) - np.searchsorted(key[order], key[order])
        keys.append(key * most + repeat)
    return keys
