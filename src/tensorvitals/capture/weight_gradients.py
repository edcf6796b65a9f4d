"""Records the weights' gradients as backward leaves them, and their global norm."""

import math
import weakref

from torch import Tensor

from tensorvitals.capture.details import Counts, Details
from tensorvitals.capture.optimizers import OptimizerTap
from tensorvitals.capture.plan import Plan
from tensorvitals.capture.readers import Number, Reading, for_ops
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.sentry import Sentry
from tensorvitals.records import GRAD_NORM
from tensorvitals.stats.measure import measure_all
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
        self._read: list[weakref.ref[Tensor] | None] | None = None
        self._histograms: dict[int, Counts] = {}
        self._squares: dict[OptimizerTap | None, float] = {}  # of what was entered
        self._norm_logged = False

    def read(self, scale: Number) -> None:
        """Those of layers that were left out are read too, or the norm would not be global."""
        if not self._wanted:
            return
        recorder, gradients = self._recorder, self._current()
        self._read = [None if g is None else weakref.ref(g) for g in gradients]
        reading, histograms = recorder.reader.measure(gradients, scale), {}
        if (details := recorder.details) is not None:
            for series, gradient in zip(self._series, gradients, strict=True):
                if series < 0 or gradient is None:
                    continue
                if counts := details.take_histogram(gradient, scale):
                    histograms[series] = counts
        recorder.reader.then(self._take, reading, histograms, recorder.is_scaled)
        if recorder.dumper is not None:
            recorder.dumper.hold_gradients(self._series, gradients, for_ops(scale))

    def read_if_replaced(self, optimizer: OptimizerTap) -> None:
        """Clipping and unscaling work in place, so new tensors were set by hand."""
        if self._read is None or any(
            gradient is not None and (read is None or read() is not gradient)
            for read, gradient in zip(self._read, self._current(), strict=True)
        ):
            self.read(self._recorder.reader.number(optimizer.gradient_scale()))

    def are_finite(self) -> bool:
        """As they stand now: the loop may have cleared or cleaned them since backward."""
        return not measure_all(self._current()).flags

    def enter(self, optimizer: OptimizerTap | None) -> None:
        self._recorder.reader.then(self._enter, optimizer, self._recorder.details)
        if (dumper := self._recorder.dumper) is not None:
            dumper.release_gradients([self._series[at] for at in sorted(self._share(optimizer))])

    def step_ends(self, recorded: bool) -> None:
        self._read = None
        self._recorder.reader.then(self._finish, recorded, self._recorder.details)

    def _take(self, read: Reading[Batch], histograms: dict[int, Counts], is_scaled: bool) -> None:
        self._sentry.gradients_read_at = self._recorder.step
        batch = self._batch = read()
        self._histograms = histograms
        if batch.flags:
            index = batch.flagged()[-1]  # backward reaches the last layers first
            place = self._parameters.places[index]
            self._sentry.saw_weight_gradient(place, batch[index], is_scaled)
        elif batch.squares:
            self._sentry.damaged = False

    def _enter(self, optimizer: OptimizerTap | None, details: Details | None) -> None:
        if (batch := self._batch) is None:
            return
        series, squares = self._series, batch.squares
        if batch.flags or len(self._optimizers) > 1:
            share = self._share(optimizer)
            series = [own if index in share else -1 for index, own in enumerate(series)]
            squares = sum(_squares(batch[index]) for index in share)
        self._recorder.merge(series, batch)
        if details is not None:
            for own in self._histograms.keys() & series:
                details.merge_histogram(own, self._histograms[own])
        self._squares[optimizer] = squares
        if len(self._squares) >= len(self._optimizers):
            self._log_norm()

    def _finish(self, recorded: bool, details: Details | None) -> None:
        try:
            for optimizer in self._optimizers if recorded else ():
                if optimizer not in self._squares:
                    self._enter(optimizer, details)
        finally:
            self._batch, self._histograms, self._squares = None, {}, {}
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
            norm = math.sqrt(sum(self._squares.values()))
            self._recorder.sink.add_metric(self._recorder.step, GRAD_NORM, norm)


def _squares(moments: Moments) -> float:
    return math.nan if moments.nans else math.inf if moments.infs else moments.squares
