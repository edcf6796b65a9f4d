"""Records the weights' gradients as backward leaves them, and their global norm."""

import functools
import math
import weakref
from collections import defaultdict
from itertools import compress, repeat
from operator import is_not
from typing import Any

from torch import Tensor

from tensorvitals.capture import parallel
from tensorvitals.capture.backends import AsyncBackend, DeferredResult, Number, Tensors, for_ops
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.histograms import Counts, HistogramCollector
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import ShardedTensorRefs
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.records import GRAD_NORM, part_grad_norm
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Moments, MomentsBatch
from tensorvitals.torch_internals import backward_id, hooked_after_accumulation

_ABSENT: weakref.ref[Any] = weakref.ref(set())  # dead at once, so it gives None
_CONSUMED = "left out where gradients were consumed inside backward, as by an optimizer in a hook"
_PARTIAL = "left out where a gradient was a partial sum over ranks"
_ONLY_NORMS = "without the Triton kernel, steps that read no layers keep only the global norm"
_UNREADABLE = "left out where a gradient could not be read"


class WeightGradients(StepListener):
    """Records each weight's gradient, and the global norm, before any clipping.

    Clipping comes before the optimizer's hooks, so gradients are read after every backward. The
    step's last backward is not known in advance, so each reading replaces the previous one, and
    the rows are recorded when the optimizer steps.
    """

    def __init__(
        self,
        config: WatchConfig,
        optimizers: list[OptimizerHook],
        recorder: Recorder,
        detector: NonFiniteDetector,
        checks_every_step: bool,
    ) -> None:
        self._parameters = config.model_index.parameters
        self._optimizers = optimizers
        self._recorder = recorder
        self._detector = detector
        self._wanted = checks_every_step or "weight_grad" in config.settings.signals
        self._config = config
        self._series = config.series_of("weight_grad", recorder)
        self._batch: MomentsBatch | None = None
        self._gap_in_batch: str | None = None  # why the batch gives no global norm
        self._read: list[weakref.ref[Any]] | None = None
        self._histograms: dict[int, Counts] = {}
        self._squares: dict[OptimizerHook | None, float] = {}  # sums, of recorded rows
        self._shard_squares: defaultdict[str, float] = defaultdict(float)  # the same, by shard
        self._norm_logged = False
        self._has_norm = True  # false once a gradient of this step is known to be missing
        self._hooked: list[int] = []  # weights whose gradient a hook may consume in backward

    def on_model_change(self) -> None:
        self._series = self._config.series_of("weight_grad", self._recorder)
        if self._read is not None:
            self._read += [_ABSENT] * (len(self._series) - len(self._read))

    def on_backward_end(self, step: Step) -> None:
        if step.is_checked:
            self.read(step, self._recorder.scale)

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        if step.is_checked and optimizer is not None and self._is_reading_stale():
            self.read(step, self._recorder.backend.number(optimizer.gradient_scale()))
        if step.records_gradients and not (optimizer and optimizer.has_closure):
            self.record(optimizer)

    def after_update(self, step: Step, optimizer: OptimizerHook, was_skipped: Number) -> None:
        if step.records_gradients and optimizer.has_closure:  # which may have run many times
            self.record(optimizer)

    def on_step_end(self, step: Step) -> None:
        self._read = None
        recorder = self._recorder
        recorder.backend.after_sync(self._finish, step.records_gradients, recorder.details)

    def latest(self) -> MomentsBatch | None:
        """Return the statistics of this step's gradients. Call this through `after_sync`."""
        return self._batch

    def read(self, step: Step, scale: Number) -> None:
        """Measure all gradients, also of layers that were left out, so that the norm is global."""
        if not self._wanted:
            return
        recorder = self._recorder
        gradients = self._current()
        self._read = [_ABSENT if g is None else weakref.ref(g) for g in gradients]
        gap = self._gap(gradients)
        self._hooked = hooked_after_accumulation(self._parameters.tensors())
        backend = recorder.backend
        if not step.recorded and isinstance(backend, AsyncBackend) and backend.reads_with_ops():
            recorder.gap_reasons["", "weight_grad"] = _ONLY_NORMS
            reading = backend.norms(gradients, scale)
        else:
            reading = backend.measure(gradients, scale)
        histograms = {}
        if (details := recorder.details) is not None:
            for series, gradient in zip(self._series, gradients, strict=True):
                if series < 0 or gradient is None:
                    continue
                if counts := details.take_histogram(gradient, scale):
                    histograms[series] = counts
        backend.after_sync(self._keep_reading, reading, histograms, recorder.is_scaled, gap)
        if recorder.dumper is not None:
            recorder.run_guarded(
                recorder.dumper.hold_gradients, self._series, gradients, for_ops(scale)
            )

    def are_finite(self) -> bool:
        """Measure the gradients again: the loop may have cleared or fixed them since backward."""
        return not measure_all(self._current()).flags

    def record(self, optimizer: OptimizerHook | None) -> None:
        """Record the latest reading of the gradients that belong to `optimizer`."""
        self._recorder.backend.after_sync(self._record_rows, optimizer, self._recorder.details)
        if (dumper := self._recorder.dumper) is not None:
            indices = sorted(self._param_indices(optimizer))
            dumper.release_gradients([self._series[index] for index in indices])

    def _is_reading_stale(self) -> bool:
        """Return whether the optimizer is getting gradients that were not read.

        Clipping and unscaling work in place, so new tensors were assigned by hand. An optimizer
        that steps inside backward comes before the reading at the end of backward.
        """
        if self._read is None or backward_id() != -1:
            return True
        gradients = self._current()
        is_new = map(is_not, gradients, map(weakref.ref.__call__, self._read))
        return any(gradient is not None for gradient in compress(gradients, is_new))

    def _keep_reading(
        self,
        read: DeferredResult[MomentsBatch],
        histograms: dict[int, Counts],
        is_scaled: bool,
        gap: str | None,
    ) -> None:
        self._detector.gradients_read_at = self._recorder.step
        batch = read()
        self._batch = batch
        self._histograms = histograms
        self._gap_in_batch = gap or (_UNREADABLE if batch.failures else None)
        if batch.flags:
            index = batch.flagged()[-1]  # backward reaches the last layers first
            ref = self._parameters.refs[index]
            self._detector.saw_weight_gradient(ref, batch[index], is_scaled)
        elif batch.squares:
            self._detector.weights_are_nonfinite = False

    def _record_rows(
        self, optimizer: OptimizerHook | None, details: HistogramCollector | None
    ) -> None:
        if (batch := self._batch) is None:
            return
        series = self._series[: len(batch)]  # the model may have grown since the reading
        squares = batch.squares
        if batch.flags or len(self._optimizers) > 1:
            param_indices = self._param_indices(optimizer)
            series = [own if index in param_indices else -1 for index, own in enumerate(series)]
            squares = sum(_squares(batch[index]) for index in param_indices if index < len(batch))
        gap = self._gap_in_batch
        if self._hooked and self._were_consumed(batch):
            gap = _CONSUMED
            hooked = set(self._hooked)
            series = [-1 if index in hooked else own for index, own in enumerate(series)]
        if gap is not None:
            self._has_norm = False
            self._recorder.gap_reasons[GRAD_NORM, None] = gap
        self._recorder.merge(series, batch)
        if details is not None:
            for own in self._histograms.keys() & series:
                details.merge_histogram(own, self._histograms[own])
        if self._config.model_index.shards and optimizer not in self._squares:
            self._add_shard_squares(batch, optimizer)
        self._squares[optimizer] = squares
        if len(self._squares) >= len(self._optimizers):
            self._log_norm()

    def _add_shard_squares(self, batch: MomentsBatch, optimizer: OptimizerHook | None) -> None:
        """Sum the squares for each way of sharding, so that a reader can count replicas once."""
        shards = self._config.model_index.shards
        pairs = enumerate(zip(self._parameters.refs, self._parameters.tensors(), strict=True))
        shard_of = {index: shards.get(ref.name, "") for index, (ref, w) in pairs if w is not None}
        if len(set(shard_of.values())) > 1:
            for index in self._param_indices(optimizer) & shard_of.keys() & set(range(len(batch))):
                self._shard_squares[shard_of[index]] += _squares(batch[index])

    def _finish(self, recorded: bool, details: HistogramCollector | None) -> None:
        try:
            for optimizer in self._optimizers if recorded else ():
                if optimizer not in self._squares:
                    self._record_rows(optimizer, details)
        finally:
            self._batch = None
            self._histograms = {}
            self._squares = {}
            self._shard_squares.clear()
            self._norm_logged = False
            self._has_norm = True

    def _gap(self, gradients: Tensors) -> str | None:
        """Return why these are not the whole model's gradients, if that shows without a reading."""
        model_index = self._config.model_index
        if not isinstance(self._parameters, ShardedTensorRefs):
            return None
        if parallel.find_partial_gradients(model_index, gradients):
            return _PARTIAL
        if parallel.is_under_deepspeed(model_index):
            pairs = zip(self._parameters.tensors(), gradients, strict=True)
            if any(w is not None and w.requires_grad and g is None for w, g in pairs):
                return _CONSUMED
        return None

    def _were_consumed(self, batch: MomentsBatch) -> bool:
        """Whether every gradient that has a hook is gone, or cleared to zeros."""
        hooked = (batch[index] for index in self._hooked if index < len(batch))
        return all(moments.zeros == moments.size for moments in hooked)

    def _current(self) -> tuple[Tensor | None, ...]:
        return tuple(map(getattr, self._parameters.tensors(), repeat("grad"), repeat(None)))

    def _param_indices(self, optimizer: OptimizerHook | None) -> set[int]:
        """Return an optimizer's parameters. The last one also gets those that none holds."""
        if optimizer is not None and optimizer is not self._optimizers[-1]:
            return set(optimizer.param_indices())
        others = (index for other in self._optimizers[:-1] for index in other.param_indices())
        return set(range(len(self._series))).difference(others)

    def _log_norm(self) -> None:
        if self._has_norm and not self._norm_logged:
            self._norm_logged = True
            norm = math.sqrt(sum(self._squares.values()))
            add_metric = functools.partial(self._recorder.sink.add_metric, self._recorder.step)
            for shard, squares in self._shard_squares.items():
                add_metric(part_grad_norm(shard), math.sqrt(squares))
            add_metric(GRAD_NORM, norm)


def _squares(moments: Moments) -> float:
    return math.nan if moments.nans else math.inf if moments.infs else moments.squares
