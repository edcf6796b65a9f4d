"""Records the weights' gradients as backward leaves them, and their global norm."""

import math
import weakref

from torch import Tensor

from tensorvitals.capture.details import Bins, occupied
from tensorvitals.capture.optimizers import OptimizerTap
from tensorvitals.capture.plan import Plan
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.sentry import Sentry
from tensorvitals.records import GRAD_NORM
from tensorvitals.stats.measure import histogram, measure_all
from tensorvitals.stats.moments import Batch, Moments


class WeightGradients:
    """Clipping comes before the optimizer's hooks, so gradients are read after every backward.

    Nobody knows which backward is the last, so each reading replaces the one before, and the
    rows are entered when the optimizer steps.
    """

    def __init__(
        self,
        plan: Plan,
        optimizers: list[OptimizerTap],
        recorder: Recorder,
        sentry: Sentry,
        always: bool,
    ) -> None:
        self._parameters, self._optimizers = plan.inventory.parameters, optimizers
        self._recorder, self._sentry = recorder, sentry
        self._wanted = always or "weight_grad" in plan.settings.signals
        self._series = plan.series_of("weight_grad", recorder)
        self._batch: Batch | None = None
        self._read: list[weakref.ref[Tensor] | None] = []
        self._histograms: dict[int, Bins] = {}
        self._squares: dict[OptimizerTap | None, float] = {}  # of what was entered
        self._norm_logged = False

    def read(self, scale: float) -> None:
        """Those of layers that were left out are read too, or the norm would not be global."""
        if not self._wanted:
            return
        gradients = self._current()
        self._read = [None if g is None else weakref.ref(g) for g in gradients]
        self._sentry.gradients_read_at = self._recorder.sink.step
        batch = self._batch = measure_all(gradients, scale)
        if self._recorder.details is not None:
            self._histograms = {
                series: occupied(histogram(gradient, scale))
                for index, (series, gradient) in enumerate(
                    zip(self._series, gradients, strict=True)
                )
                if series >= 0 and gradient is not None and index not in batch.failures
            }
        if batch.flags:
            index = batch.flagged()[-1]  # backward reaches the last layers first
            place = self._parameters.places[index]
            self._sentry.saw_weight_gradient(place, batch[index], self._recorder.is_scaled)
        elif batch.squares:
            self._sentry.damaged = False

    def read_if_replaced(self, scale: float) -> None:
        """Clipping and unscaling work in place, so new tensors were set by hand."""
        if self._batch is None or any(
            gradient is not None and (read is None or read() is not gradient)
            for read, gradient in zip(self._read, self._current(), strict=True)
        ):
            self.read(scale)

    def are_finite(self) -> bool:
        """As they stand now: the loop may have cleared or cleaned them since backward."""
        return not measure_all(self._current()).flags

    def enter(self, optimizer: OptimizerTap | None) -> None:
        if (batch := self._batch) is None:
            return
        series, squares = self._series, batch.squares
        if batch.flags or len(self._optimizers) > 1:
            share = self._share(optimizer)
            series = [own if index in share else -1 for index, own in enumerate(series)]
            squares = sum(_squares(batch[index]) for index in share)
        self._recorder.merge(series, batch)
        if (details := self._recorder.details) is not None:
            for own in self._histograms.keys() & series:
                details.merge_histogram(own, self._histograms[own])
        self._squares[optimizer] = squares
        if len(self._squares) >= len(self._optimizers):
            self._log_norm()

    def step_ends(self, recorded: bool) -> None:
        try:
            for optimizer in self._optimizers if recorded else ():
                if optimizer not in self._squares:
                    self.enter(optimizer)
        finally:
            self._batch, self._histograms, self._squares, self._read = None, {}, {}, []
            self._norm_logged = False

    def _current(self) -> tuple[Tensor | None, ...]:
        weights = self._parameters.tensors()
        if len(set(map(id, weights))) < len(weights):  # absent, or tied after we were attached
            first = {id(weight): index for index, weight in reversed(list(enumerate(weights)))}
            weights = tuple(w if first[id(w)] == index else None for index, w in enumerate(weights))
        return tuple([None if weight is None else weight.grad for weight in weights])

    def _share(self, optimizer: OptimizerTap | None) -> set[int]:
        """The last optimizer also stands for the parameters that none of them holds."""
        if optimizer is not None and optimizer is not self._optimizers[-1]:
            return set(optimizer.share())
        others = (index for other in self._optimizers[:-1] for index in other.share())
        return set(range(len(self._series))).difference(others)

    def _log_norm(self) -> None:
        if not self._norm_logged:
            self._norm_logged = True
            sink = self._recorder.sink
            sink.add_metric(sink.step, GRAD_NORM, math.sqrt(sum(self._squares.values())))


def _squares(moments: Moments) -> float:
    return math.nan if moments.nans else math.inf if moments.infs else moments.squares
