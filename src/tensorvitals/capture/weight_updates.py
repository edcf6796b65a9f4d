"""Measures each weight's update: on a sample where that is representative, and else in full."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import SGD

from tensorvitals.capture.backends import DeferredResult, Tensors
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.recorder import Recorder
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Moments, MomentsBatch
from tensorvitals.stats.updates import SAMPLE_VALUES, copy_values, subtract_from
from tensorvitals.torch_internals import local_shard

# Values that are copied across one optimizer step, over all weights: 32 MiB in float32.
MAX_COPIED_VALUES = 2**23
# A sample is 256 runs of 16 values. These limits require the change to reach about a dozen runs.
_MIN_EFFECTIVE_VALUES = 128
_MIN_NONZERO_FRACTION = 1 / 16
_MIN_EFFECTIVE_FRACTION = 1 / 64


class Updates(NamedTuple):
    """The statistics of each weight's update."""

    batch: MomentsBatch
    unreliable: list[int]  # the indices whose sample is not representative


# Takes the statistics of the weights as the step began, and those of their gradients.
PendingUpdates = Callable[[MomentsBatch | None, MomentsBatch | None], Updates]


class WeightUpdates:
    """Measures updates. Call `before` and `after` around a step, with the same weights."""

    def __init__(self, config: WatchConfig, recorder: Recorder) -> None:
        self._parameters = config.model_index.parameters
        self._recorder = recorder
        # Adaptive optimizers even out a gradient whose magnitude lies in a few rows.
        self._follows_gradient = any(isinstance(item, SGD) for item in config.optimizers)
        self._sparse: list[int] = []  # the weights to copy, in order of priority
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # each weight with its copy
        self._moving: set[int] = set()  # the weights whose latest sample changed
        self.model_changed()

    def model_changed(self) -> None:
        self._sparse += [
            index
            for index, ref in enumerate(self._parameters.refs)
            if isinstance(ref.layer.module, nn.Embedding | nn.EmbeddingBag)
            and index not in self._sparse
        ]

    def before(self, weights: Tensors) -> None:
        self._recorder.backend.sample(weights)
        self._copies = {}
        room = MAX_COPIED_VALUES
        for index in self._sparse:
            weight = weights[index]
            if weight is None or not SAMPLE_VALUES < _size(weight) <= room:
                continue
            if (copy := copy_values(weight)) is not None:
                self._copies[index] = weight, copy
                room -= len(copy)

    def after(self, weights: Tensors) -> PendingUpdates:
        """Take the readings. Call the result through `after_sync`."""
        backend = self._recorder.backend
        read_samples = backend.changes(weights)
        copies = self._copies
        self._copies = {}
        copied = list(copies)
        differences = tuple([subtract_from(weight, copy) for weight, copy in copies.values()])
        read_whole = backend.measure(differences) if copied else None
        read_after = self._weights_after(weights)

        def finish(at_start: MomentsBatch | None, gradients: MomentsBatch | None) -> Updates:
            batch = read_samples()
            exact = [] if read_whole is None else _replace(batch, copied, read_whole())
            unreliable = []
            for index, size in enumerate(batch.sizes()):
                if size != SAMPLE_VALUES or index in exact:
                    continue
                sample = batch[index]
                if sample.zeros == size:
                    self._moving.discard(index)
                    is_reliable = _are_same_bits(_entry(at_start, index), read_after(index))
                else:
                    self._moving.add(index)
                    is_reliable = self._is_representative(sample, _entry(gradients, index))
                if not is_reliable and _size(weights[index]) > SAMPLE_VALUES:
                    unreliable.append(index)
            self._sparse += [index for index in unreliable if index not in self._sparse]
            return Updates(batch, unreliable)

        return finish

    def _weights_after(self, weights: Tensors) -> Callable[[int], Moments]:
        """Return a function that measures a weight, to confirm that it has not changed.

        A device's weights have changed again by the time their samples are read, so those that
        were not moving are measured now.
        """
        if not self._recorder.is_deferred:
            return lambda index: measure_all((weights[index],))[0]
        still = [
            None if index in self._moving or _size(weight) <= SAMPLE_VALUES else weight
            for index, weight in enumerate(weights)
        ]
        read: DeferredResult[MomentsBatch] = self._recorder.backend.measure(tuple(still))
        return lambda index: read()[index]

    def _is_representative(self, sample: Moments, gradient: Moments | None) -> bool:
        if sample.flags:
            return True  # a NaN must be reported, however rare
        if _effective_values(sample) < _MIN_EFFECTIVE_VALUES:
            return False
        # Weight decay moves every value a little, so a sample that misses the trained rows can
        # still look dense. The gradient, which is measured in full, shows that they are few.
        if gradient is None or gradient.flags or gradient.zeros == gradient.size:
            return True
        if gradient.size - gradient.zeros < _MIN_NONZERO_FRACTION * gradient.size:
            return False
        needed = _MIN_EFFECTIVE_FRACTION * gradient.size
        return not self._follows_gradient or _effective_values(gradient) >= needed


def _size(weight: Tensor | None) -> int:
    return 0 if weight is None or nn.parameter.is_lazy(weight) else local_shard(weight).numel()


def _entry(batch: MomentsBatch | None, index: int) -> Moments | None:
    return batch[index] if batch is not None and index < len(batch) else None


def _replace(batch: MomentsBatch, indices: list[int], whole: MomentsBatch) -> list[int]:
    """Put the full measurements in place of the samples', and return the indices that have one."""
    measured = {index: whole[at] for at, index in enumerate(indices) if whole[at].calls}
    for index, moments in measured.items():
        batch.put(index, moments)
    return list(measured)


def _are_same_bits(before: Moments | None, after: Moments) -> bool:
    return before is not None and after.calls > 0 and before.fingerprint == after.fingerprint


def _effective_values(moments: Moments) -> float:
    """Return how many values of equal magnitude would give the same ratio of L1 to L2 norm."""
    squares = moments.squares
    return moments.abs_sum * moments.abs_sum / squares if squares else 0.0
