"""Records the weights' gradients as backward leaves them, and their global norm."""

import math
import weakref

from torch import Tensor

from tensorvitals.capture import parallel
from tensorvitals.capture.backends import Number, Pending, Tensors, for_ops
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.histograms import Counts, HistogramCollector
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.model_index import ShardedTensorRefs
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.recorder import Recorder
from tensorvitals.core.records import GRAD_NORM
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Moments, MomentsBatch
from tensorvitals.torch_internals import backward_id, runs_code_after_accumulation

_CONSUMED = "left out where gradients were consumed inside backward, as by an optimizer in a hook"
_PARTIAL = "left out where a gradient was a partial sum over ranks"
_UNREADABLE = "left out where a gradient could not be read"


class WeightGradients:
    """Clipping comes before the optimizer's hooks, so gradients are read after every backward.

    Nobody knows which backward is the last, so each reading replaces the one before, and the
    rows are entered when the optimizer steps.
    """

    def __init__(
        self,
        config: WatchConfig,
        optimizers: list[OptimizerHook],
        recorder: Recorder,
        detector: NonFiniteDetector,
        always: bool,
    ) -> None:
        self._parameters = config.model_index.parameters
        self._optimizers = optimizers
        self._recorder = recorder
        self._detector = detector
        self._wanted = always or "weight_grad" in config.settings.signals
        self._config = config
        self._series = config.series_of("weight_grad", recorder)
        self._batch: MomentsBatch | None = None
        self._gap_in_batch: str | None = None  # why it gives no global norm
        self._read: list[weakref.ref[Tensor] | None] | None = None
        self._histograms: dict[int, Counts] = {}
        self._squares: dict[OptimizerHook | None, float] = {}  # of what was entered
        self._norm_logged = False
        self._has_norm = True  # false once a gradient of this step is known to be missing from it
        self._hooked: list[int] = []  # weights whose gradient a hook may consume in backward

    def model_changed(self) -> None:
        self._series = self._config.series_of("weight_grad", self._recorder)
        if self._read is not None:
            self._read += [None] * (len(self._series) - len(self._read))

    def latest(self) -> MomentsBatch | None:
        """Return the statistics of this step's gradients. Call this in a stage."""
        return self._batch

    def read(self, scale: Number) -> None:
        """Those of layers that were left out are read too, or the norm would not be global."""
        if not self._wanted:
            return
        recorder = self._recorder
        gradients = self._current()
        self._read = [None if g is None else weakref.ref(g) for g in gradients]
        gap = self._gap(gradients)
        self._hooked = self._find_hooked()
        reading = recorder.backend.measure(gradients, scale)
        histograms = {}
        if (details := recorder.details) is not None:
            for series, gradient in zip(self._series, gradients, strict=True):
                if series < 0 or gradient is None:
                    continue
                if counts := details.take_histogram(gradient, scale):
                    histograms[series] = counts
        recorder.backend.after_sync(self._take, reading, histograms, recorder.is_scaled, gap)
        if recorder.dumper is not None:
            recorder.dumper.hold_gradients(self._series, gradients, for_ops(scale))

    def read_if_replaced(self, optimizer: OptimizerHook) -> None:
        """Clipping and unscaling work in place, so new tensors were set by hand.

        An optimizer that steps inside backward comes before the reading at its end.
        """
        if (
            self._read is None
            or backward_id() != -1
            or any(
                gradient is not None and (read is None or read() is not gradient)
                for read, gradient in zip(self._read, self._current(), strict=True)
            )
        ):
            self.read(self._recorder.backend.number(optimizer.gradient_scale()))

    def are_finite(self) -> bool:
        """As they stand now: the loop may have cleared or cleaned them since backward."""
        return not measure_all(self._current()).flags

    def enter(self, optimizer: OptimizerHook | None) -> None:
        self._recorder.backend.after_sync(self._enter, optimizer, self._recorder.details)
        if (dumper := self._recorder.dumper) is not None:
            dumper.release_gradients(
                [self._series[at] for at in sorted(self._param_indices(optimizer))]
            )

    def step_ends(self, recorded: bool) -> None:
        self._read = None
        self._recorder.backend.after_sync(self._finish, recorded, self._recorder.details)

    def _take(
        self,
        read: Pending[MomentsBatch],
        histograms: dict[int, Counts],
        is_scaled: bool,
        gap: str | None,
    ) -> None:
        self._detector.gradients_read_at = self._recorder.step
        batch = self._batch = read()
        self._histograms = histograms
        self._gap_in_batch = gap or (_UNREADABLE if batch.failures else None)
        if batch.flags:
            index = batch.flagged()[-1]  # backward reaches the last layers first
            ref = self._parameters.refs[index]
            self._detector.saw_weight_gradient(ref, batch[index], is_scaled)
        elif batch.squares:
            self._detector.weights_are_nonfinite = False

    def _enter(self, optimizer: OptimizerHook | None, details: HistogramCollector | None) -> None:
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
        self._squares[optimizer] = squares
        if len(self._squares) >= len(self._optimizers):
            self._log_norm()

    def _finish(self, recorded: bool, details: HistogramCollector | None) -> None:
        try:
            for optimizer in self._optimizers if recorded else ():
                if optimizer not in self._squares:
                    self._enter(optimizer, details)
        finally:
            self._batch = None
            self._histograms = {}
            self._squares = {}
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

    def _find_hooked(self) -> list[int]:
        return [
            index
            for index, weight in enumerate(self._parameters.tensors())
            if weight is not None and weight.requires_grad and runs_code_after_accumulation(weight)
        ]

    def _were_consumed(self, batch: MomentsBatch) -> bool:
        """Whether every gradient that has a hook is gone, or cleared to zeros."""
        hooked = (batch[index] for index in self._hooked if index < len(batch))
        return all(moments.zeros == moments.size for moments in hooked)

    def _current(self) -> tuple[Tensor | None, ...]:
        weights = self._parameters.tensors()
        if len(set(map(id, weights))) < len(weights):  # absent, or tied after we were attached
            first = {id(weight): index for index, weight in reversed(list(enumerate(weights)))}
            weights = tuple(w if first[id(w)] == index else None for index, w in enumerate(weights))
        return tuple([None if weight is None else weight.grad for weight in weights])

    def _param_indices(self, optimizer: OptimizerHook | None) -> set[int]:
        """The last optimizer also stands for the parameters that none of them holds."""
        if optimizer is not None and optimizer is not self._optimizers[-1]:
            return set(optimizer.param_indices())
        others = (index for other in self._optimizers[:-1] for index in other.param_indices())
        return set(range(len(self._series))).difference(others)

    def _log_norm(self) -> None:
        if self._has_norm and not self._norm_logged:
            self._norm_logged = True
            norm = math.sqrt(sum(self._squares.values()))
            self._recorder.sink.add_metric(self._recorder.step, GRAD_NORM, norm)


def _squares(moments: Moments) -> float:
    return math.nan if moments.nans else math.inf if moments.infs else moments.squares
