"""Measures dumped tensors, for conditions that their statistics cannot decide."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.errors import ReadError
from tensorvitals.core.records import SeriesKey, TensorDump
from tensorvitals.core.saved_tensor import SavedTensor, decode
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.rules.engine.block import Floats

# The calls of each series in one step.
StepTensors = dict[SeriesKey, list[SavedTensor]]
DumpSource = Callable[[int], StepTensors]
# Chunks of a tensor. For a comparison, each is paired with the same chunk a step earlier.
Chunks = Iterable[list[Floats]]

MAX_HELD_BYTES = 512 * 2**20  # of one step
_CHUNK_VALUES = 2**20  # values; bounds the copies in float64
_NOT_HELD = (
    "the step's dump is too large to be held while training, so only `check` can evaluate it"
)


class Measured(NamedTuple):
    """A quantity computed from a dumped tensor of `size` values."""

    size: int
    value: float


class Unmeasured(NamedTuple):
    """The reason that a tensor could not be measured."""

    why: str = ""  # empty if no dump was requested
    is_reshaped: bool = False


def source_of(read: Callable[[], Iterable[SavedTensor]]) -> DumpSource:
    """Return a lookup of a recorded run's tensors by step. The index is built on first use."""

    @functools.cache
    def index() -> dict[int, StepTensors]:
        by_step: dict[int, StepTensors] = {}
        for one in read():
            series = SeriesKey(one.name, one.signal, one.slot, one.mode)
            by_step.setdefault(one.step, {}).setdefault(series, []).append(one)
        return by_step

    return lambda step: index().get(step, {})


class DumpMeasurer:
    """Computes a watchpoint's elementwise quantity from dumped tensors.

    Offline, tensors are read from `source` as needed. In a live run they arrive long before their
    block is checked, so each is measured when its step ends, and then released.
    """

    def __init__(self, measure: Callable[[Chunks], float], compares: bool) -> None:
        self.source: DumpSource | None = None
        self._measure = measure
        self._compares = compares
        self._held: dict[int, StepTensors] = {}
        self._held_bytes: dict[int, int] = {}
        self._results: dict[int, dict[SeriesKey, Measured | Unmeasured]] = {}

    def hold(self, item: TensorDump) -> None:
        size = self._held_bytes.get(item.step, 0) + (0 if item.data is None else item.data.nbytes)
        data: Any = item.data if size <= MAX_HELD_BYTES else None
        if data is not None:
            self._held_bytes[item.step] = size
        tensor = SavedTensor(
            name=item.series.name,
            signal=item.series.signal,
            step=item.step,
            missing=item.missing or (_NOT_HELD if data is None else None),
            _load=None if data is None else lambda: decode(data, item.dtype, item.shape),
        )
        self._held.setdefault(item.step, {}).setdefault(item.series, []).append(tensor)

    def step_ends(self, step: int, is_selected: bool) -> None:
        # Closing a run ends its last step again, after the previous step has been released.
        if is_selected and step in self._held and step not in self._results:
            self._results[step] = {one: self._result(step, one) for one in self._held[step]}
        for old in [old for old in self._held if old <= step - self._compares]:
            del self._held[old]
            self._held_bytes.pop(old, None)

    def forget_results(self) -> None:
        self._results.clear()

    def has_step(self, step: int) -> bool:
        return step in self._results if self.source is None else bool(self.source(step))

    def result(self, step: int, series: SeriesKey) -> Measured | Unmeasured:
        if self.source is None:
            return self._results[step].get(series, Unmeasured())
        return self._result(step, series)

    @ignore_float_errors
    def _result(self, step: int, series: SeriesKey) -> Measured | Unmeasured:
        steps = (step, step - 1) if self._compares else (step,)
        sides = [self._of_step(one).get(series, []) for one in steps]
        if not all(sides):
            return Unmeasured()
        for tensor in (tensor for side in sides for tensor in side if not tensor.has_value()):
            return Unmeasured(tensor.missing or "")
        try:
            calls = [[_reals(tensor.value()) for tensor in side] for side in sides]
        except ReadError as error:
            return Unmeasured(str(error).rstrip("."))
        if len({tuple(array.shape for array in side) for side in calls}) > 1:
            return Unmeasured(is_reshaped=True)
        if not (size := sum(array.size for array in calls[0])):
            return Unmeasured()
        return Measured(size, self._measure(_chunks(calls)))

    def _of_step(self, step: int) -> StepTensors:
        return self._held.get(step, {}) if self.source is None else self.source(step)


def _reals(value: Any) -> NDArray[Any]:
    """Return the values as an array. A complex tensor becomes pairs of reals, as in statistics."""
    array = np.asarray(value)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _chunks(sides: list[list[NDArray[Any]]]) -> Iterator[list[Floats]]:
    for arrays in zip(*sides, strict=True):
        flat = [array.reshape(-1) for array in arrays]
        for start in range(0, flat[0].size, _CHUNK_VALUES):
            yield [array[start : start + _CHUNK_VALUES].astype(np.float64) for array in flat]
