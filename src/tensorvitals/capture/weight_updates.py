"""Measures each weight's update: on a sample where that is representative, and else in full."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from tensorvitals.capture.backends import DeferredResult, Tensors
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.recorder import Recorder
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Moments, MomentsBatch
from tensorvitals.stats.updates import SAMPLE_VALUES, FullUpdateMeter
from tensorvitals.torch_internals import local_shard

# Values that are copied across one optimizer step, over all weights: 32 MiB in float32.
MAX_COPIED_VALUES = 2**23
# A sample is 256 runs of 16 values. Its error is small only if most runs hold part of the change.
_MIN_EFFECTIVE_VALUES = 0.4 * SAMPLE_VALUES
_MIN_EFFECTIVE_FRACTION = 1 / 16  # of a gradient, for an optimizer like Adam
_MAX_DIRECTION_ERROR = 0.05  # of the RMS of a direction's sample
_MAX_ROUNDING_ERROR = 0.02  # between an update and the scaled direction that stands for it
_MIN_BETA = 0.8


class Updates(NamedTuple):
    """The statistics of each weight's update."""

    batch: MomentsBatch
    unreliable: list[int]  # the indices whose sample is not representative
    sampled: list[int]  # the indices that are estimates, and so have no min and max


class _Direction(NamedTuple):
    """The statistics of the gradient or momentum that an optimizer steps along."""

    whole: Moments
    sample: Moments  # at the same positions as the update's
    rate: float  # the update is `-rate` times the direction, if the optimizer is SGD; else NaN


# Takes the statistics of the weights as the step began, and those of their gradients.
PendingUpdates = Callable[[MomentsBatch | None, MomentsBatch | None], Updates]


class WeightUpdates:
    """Measures updates. Call `before` and `after` around a step, with the same weights."""

    def __init__(self, config: WatchConfig, recorder: Recorder) -> None:
        self._parameters = config.model_index.parameters
        self._recorder = recorder
        self._sparse: list[int] = []  # the weights to copy, in order of priority
        self._copied: list[int] = []  # those for which there was room in this step
        self._copies = FullUpdateMeter()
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
        sampled = list(weights)
        copied = {}
        room = MAX_COPIED_VALUES
        for index in self._sparse:
            weight = weights[index]
            if weight is not None and SAMPLE_VALUES < (size := _size(weight)) <= room:
                copied[index] = weight
                sampled[index] = None
                room -= size
        self._copied = list(copied)
        if copied:
            self._copies.before(tuple(copied.values()))
        self._recorder.backend.sample(tuple(sampled))

    def after(self, weights: Tensors, optimizer: Optimizer) -> PendingUpdates:
        """Take the readings. Call the result through `after_sync`."""
        backend = self._recorder.backend
        read_samples = backend.changes(weights)
        copied = self._copied
        read_whole = self._copies.after(backend.measure) if copied else None
        read_after = self._weights_after(weights)
        read_direction = self._directions(weights, optimizer, copied)

        def finish(at_start: MomentsBatch | None, gradients: MomentsBatch | None) -> Updates:
            batch = read_samples()
            if read_whole is not None:
                batch.put_all(copied, read_whole())
            sizes = batch.sizes()
            unreliable = [index for index in copied if not sizes[index]]
            sampled = []
            for index, size in enumerate(sizes):
                if size != SAMPLE_VALUES or _size(weights[index]) <= size:
                    continue
                sample = batch[index]
                if sample.zeros == size:
                    self._moving.discard(index)
                    is_reliable = _are_same_bits(_entry(at_start, index), read_after(index))
                else:
                    self._moving.add(index)
                    direction = read_direction(index)
                    if direction is not None and (whole := _from_direction(sample, direction)):
                        batch.put(index, whole)
                        continue
                    is_reliable = _is_representative(sample, direction, _entry(gradients, index))
                if not is_reliable:
                    unreliable.append(index)
                elif sample.zeros < size:
                    sampled.append(index)
            self._sparse += [index for index in unreliable if index not in self._sparse]
            batch.leave_out_extremes(sampled)
            return Updates(batch, unreliable, sampled)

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

    def _directions(
        self, weights: Tensors, optimizer: Optimizer, copied: list[int]
    ) -> Callable[[int], _Direction | None]:
        """Return a function that gives a weight's direction, or None if updates are evened out."""
        if _evens_out_updates(optimizer):
            return lambda index: None
        directions = tuple(
            [
                None if weight is None or index in copied else _direction_of(weight, optimizer)
                for index, weight in enumerate(weights)
            ]
        )
        read_whole = functools.cache(self._recorder.backend.measure(directions))
        read_samples = functools.cache(self._recorder.backend.measure_samples(directions))
        rate_of = {
            id(weight): group["lr"]
            for group in (optimizer.param_groups if isinstance(optimizer, SGD) else ())
            if not (isinstance(group["lr"], Tensor) or group.get("maximize"))
            for weight in group["params"]
        }
        rates = [rate_of.get(id(weight), math.nan) for weight in weights]
        return lambda index: _Direction(read_whole()[index], read_samples()[index], rates[index])


def _evens_out_updates(optimizer: Optimizer) -> bool:
    """Return whether it averages and normalizes gradients as Adam does, which bounds each step."""
    betas = (group.get("betas", (0.0,))[0] for group in optimizer.param_groups)
    return all(isinstance(beta, float) and beta >= _MIN_BETA for beta in betas)


def _direction_of(weight: Tensor, optimizer: Optimizer) -> Tensor | None:
    """Return a sampled weight's momentum, or else its gradient, if that has the weight's layout."""
    if _size(weight) <= SAMPLE_VALUES:
        return None
    momentum = optimizer.state.get(weight, {}).get("momentum_buffer")
    direction = momentum if isinstance(momentum, Tensor) else weight.grad
    if direction is None or not direction.layout == weight.layout == torch.strided:
        return None
    return direction if direction.shape == weight.shape else None


def _from_direction(sample: Moments, direction: _Direction) -> Moments | None:
    """Return the whole update's statistics, if its sample shows it to be the scaled direction."""
    whole, seen, rate = direction
    pairs = (_rms(sample), _rms(seen)), (-sample.min, seen.max), (-sample.max, seen.min)
    if whole.flags or sample.flags or not seen.calls:
        return None
    if not all(math.isclose(a, rate * b, rel_tol=_MAX_ROUNDING_ERROR) for a, b in pairs):
        return None
    rounded_away = max(sample.zeros - seen.zeros, 0) / (seen.size - seen.zeros)
    # Weight decay moves values whose gradient is zero.
    still_zero = min(sample.zeros / seen.zeros, 1) if seen.zeros else 1
    return whole.divided(-1 / rate)._replace(
        zeros=round(still_zero * whole.zeros + rounded_away * (whole.size - whole.zeros)),
        min=-rate * whole.max,
        max=-rate * whole.min,
        abs_sum=rate * whole.abs_sum,
        fingerprint=sample.fingerprint,
    )


def _is_representative(
    sample: Moments, direction: _Direction | None, gradient: Moments | None
) -> bool:
    if sample.flags:
        return True  # a NaN must be reported, however rare
    if _effective_values(sample) < _MIN_EFFECTIVE_VALUES:
        return False
    # A sample that misses the few rows which move most can still look even, as under weight decay.
    # Only a tensor that is measured in full shows those rows.
    if direction is not None and direction.whole.calls:
        rms = _rms(direction.whole)
        return abs(_rms(direction.sample) - rms) <= _MAX_DIRECTION_ERROR * rms
    if gradient is None or gradient.flags or gradient.zeros == gradient.size:
        return True
    return _effective_values(gradient) >= _MIN_EFFECTIVE_FRACTION * gradient.size


def _rms(moments: Moments) -> float:
    return math.sqrt(moments.squares / moments.finite) if moments.finite else 0.0


def _size(weight: Tensor | None) -> int:
    if type(weight) is nn.Parameter:
        return weight.numel()
    return 0 if weight is None or nn.parameter.is_lazy(weight) else local_shard(weight).numel()


def _entry(batch: MomentsBatch | None, index: int) -> Moments | None:
    return batch[index] if batch is not None and index < len(batch) else None


def _are_same_bits(before: Moments | None, after: Moments) -> bool:
    return before is not None and after.calls > 0 and before.fingerprint == after.fingerprint


def _effective_values(moments: Moments) -> float:
    """Return how many values of equal magnitude would give the same ratio of L1 to L2 norm."""
    squares = moments.squares
    return moments.abs_sum * moments.abs_sum / squares if squares else 0.0
