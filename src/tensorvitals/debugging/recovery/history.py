"""Decides when a snapshot is taken, and which ones are kept."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals.capture.backends import DeferredResult
from tensorvitals.capture.model_index import ModelIndex
from tensorvitals.capture.recorder import Recorder
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.records import NEGATIVE_INF
from tensorvitals.core.utils import formatting
from tensorvitals.core.utils.console import warn
from tensorvitals.debugging.incidents.options import Recovery
from tensorvitals.debugging.recovery.outliers import RecentRange
from tensorvitals.debugging.recovery.snapshot import Snapshot, TrainingState, is_plain
from tensorvitals.debugging.recovery.storage import Storage
from tensorvitals.stats.moments import MomentsBatch

MAX_SNAPSHOTS = 5
_MIN_INTERVAL = 50  # updates
_TIME_FRACTION = 0.02
_REACH = 8  # intervals for which an old snapshot is worth its memory
MARGIN = 10  # steps by which damage may precede its first sign

# Round figures for fast hardware, on which a copy weighs most: FLOPS, the bytes a second of its own
# memory, and those of a copy to the host.
_GPU = 3e14, 2.7e12, 2e10
_CPU = 5e11, 3e10, 5e9
_DISK_BYTES_PER_SECOND = 1e9
_SECONDS_PER_WEIGHT = 50e-6  # of the host, for the launches of a layer
_UPDATE_PASSES = 7  # over a weight's bytes


@dataclass(eq=False)
class SavedStep:
    """The state with which `step` began."""

    step: int
    snapshot: Snapshot
    recent: RecentRange
    loss_scale: Tensor | None
    is_healthy: bool = False  # training went on from it for an interval, and the loss did not rise


class SnapshotHistory:
    """Keeps a few snapshots: recent ones close together, and older ones further apart.

    Attributes:
        saved: The snapshots, oldest first.
        capacity: How many this rank has room for, or 0 once it has given up on snapshots.
        interval: The updates between snapshots that this rank's share of the time allows.
        newest_is_nonfinite: Whether the latest snapshot holds NaN or Inf on this rank.
    """

    def __init__(
        self, options: Recovery, model_index: ModelIndex, recorder: Recorder, world_size: int
    ) -> None:
        self.saved: list[SavedStep] = []
        self.capacity = MAX_SNAPSHOTS
        self.interval = options.snapshot_every or _MIN_INTERVAL
        self.newest_is_nonfinite = False
        self._is_interval_given = options.snapshot_every is not None
        self._model_index = model_index
        self._recorder = recorder
        self._storage = Storage(options, world_size)
        self._streams: dict[torch.device, Any] = {}

    def plan(self, state: TrainingState, tokens: int) -> None:
        """Work out the capacity and the interval for the state as it is now."""
        if not self.capacity:
            return
        tensors = state.updated()
        if not all(map(is_plain, tensors)):
            self._give_up("a weight or an optimizer's state is sparse, quantized or a subclass")
            return
        size = state.size()
        on_gpu = any(tensor.is_cuda for tensor in tensors)
        footprint = self._storage.footprint(size, on_gpu)
        try:
            budget = self._storage.budget()
        except OSError as error:
            reraise_interrupt(error)
            self._give_up(f"their folder cannot be used ({error})")
            return
        self.capacity = min(budget // footprint, MAX_SNAPSHOTS)
        if self.capacity < 2:
            self._give_up(
                f"two of {formatting.size(footprint)} each do not fit their budget of "
                f"{formatting.size(budget)} (see vitals.Recovery's max_bytes and folder)"
            )
        elif not self._is_interval_given:
            self.interval = self._affordable_interval(state, size, tokens, on_gpu)

    def take(
        self,
        state: TrainingState,
        step: int,
        recent: RecentRange,
        loss_scale: Tensor | None,
        capacity: int,
        interval: int,
    ) -> None:
        """Add a snapshot. `capacity` and `interval` are those on which all ranks agree."""
        if self.saved and step - self.saved[-1].step >= interval // 2:
            self.saved[-1].is_healthy = self._has_stayed_low(recent, step, interval)
        while len(self.saved) >= capacity:
            self.drop(self._least_useful(step, interval))
        tensors = state.updated()
        gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
        # The first snapshot may be smaller, since an optimizer has no state before its first step.
        reserve = capacity - len(self.saved) - 1 if self.saved else 0
        try:
            self._streams = {gpu: self._streams.get(gpu) or torch.cuda.Stream(gpu) for gpu in gpus}
            buffer = self._storage.take(state.size(), bool(gpus), reserve)
            snapshot = Snapshot(state, buffer, self._streams)
        except (RuntimeError, OSError, MemoryError) as error:
            reraise_interrupt(error)
            self._give_up(f"taking one failed ({error})")
            return
        self.saved.append(SavedStep(step, snapshot, copy.deepcopy(recent), loss_scale))
        backend = self._recorder.backend
        for device in {tensor.device for tensor in tensors}:
            floats = (t for t in tensors if t.device == device and t.is_floating_point())
            self._recorder.after_sync(self._check_values, backend.measure(tuple(floats)))

    def before(self, first_sign: int) -> SavedStep | None:
        """Return the latest snapshot from well before a step, or else the oldest."""
        earlier = [saved for saved in self.saved if saved.step <= first_sign - MARGIN]
        return next(iter(earlier[-1:] or self.saved), None)

    def drop(self, saved: SavedStep) -> None:
        self.saved.remove(saved)
        saved.snapshot.finish()
        self._storage.give_back(saved.snapshot.buffer)

    def clear(self) -> None:
        while self.saved:
            self.drop(self.saved[-1])

    def close(self) -> None:
        """Free all memory, and take no more snapshots."""
        self.capacity = 0
        self.clear()
        self._storage.release()

    def _check_values(self, read: DeferredResult[MomentsBatch]) -> None:
        self.newest_is_nonfinite |= bool(read().flags & ~NEGATIVE_INF)  # -inf may be a mask

    def _has_stayed_low(self, recent: RecentRange, step: int, interval: int) -> bool:
        """Compare the loss with that at the newest snapshot, and at the last healthy one."""
        healthy = [s for s in self.saved if s.is_healthy and step - s.step < 4 * _REACH * interval]
        return not any(recent.is_above(s.recent) for s in (*healthy[-1:], self.saved[-1]))

    def _least_useful(self, step: int, interval: int) -> SavedStep:
        """Choose the snapshot to drop. The latest that is known to be healthy always stays."""
        saved = self.saved
        kept = next((one for one in reversed(saved) if one.is_healthy), saved[0])

        def gap_left(at: int) -> float:
            if at == 0:
                return 0.0 if step - saved[1].step >= _REACH * interval else math.inf
            following = saved[at + 1].step if at + 1 < len(saved) else step
            return (following - saved[at - 1].step) / (step - saved[at].step + 1)

        return saved[min((at for at in range(len(saved)) if saved[at] is not kept), key=gap_left)]

    def _affordable_interval(
        self, state: TrainingState, size: int, tokens: int, on_gpu: bool
    ) -> int:
        """Estimate it from counts, and never from a clock, so that a run can be repeated."""
        flops, memory_speed, copy_speed = _GPU if on_gpu else _CPU
        if self._storage.folder is not None:
            copy_speed = _DISK_BYTES_PER_SECOND
        parameters = self._model_index.parameters
        products = sum(
            weight.numel()
            for ref, weight in zip(parameters.refs, parameters.tensors(), strict=True)
            if weight is not None
            and not nn.parameter.is_lazy(weight)
            and not isinstance(ref.layer.module, nn.Embedding | nn.EmbeddingBag)
        )
        weights = state.updated()[: len(state.weights)]
        update = _UPDATE_PASSES * sum(weight.nbytes for weight in weights) / memory_speed
        step = max(6 * tokens * products / flops + update, _SECONDS_PER_WEIGHT * (len(weights) + 1))
        return max(math.ceil(size / copy_speed / step / _TIME_FRACTION), _MIN_INTERVAL)

    def _give_up(self, reason: str) -> None:
        self.capacity = 0
        warn(
            f'on_fault="recover" keeps no snapshots: {reason}. It still skips bad batches and '
            "lowers the learning rate, but cannot undo damage to the weights."
        )
