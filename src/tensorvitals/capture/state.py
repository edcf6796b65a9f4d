"""Records the model's own tensors: weights, their updates, and buffers."""

from torch import Tensor

from tensorvitals.capture.plan import Plan
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.sentry import Sentry
from tensorvitals.records import NEGATIVE_INF
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Batch, Moments
from tensorvitals.stats.updates import UpdateMeter

Tensors = tuple[Tensor | None, ...]


class StateReader:
    def __init__(self, plan: Plan, recorder: Recorder, sentry: Sentry) -> None:
        self._parameters, self._buffers = plan.inventory.parameters, plan.inventory.buffers
        self._signals, self._recorder, self._sentry = plan.settings.signals, recorder, sentry
        self._series = {
            signal: plan.series_of(signal, recorder) for signal in ("weight", "update", "buffer")
        }
        self._sees_all_weights = -1 not in self._series["weight"]
        self._meter = UpdateMeter()
        self._updating: Tensors = ()
        # Counts of NaN and Inf by index. Some models hold -inf on purpose; only a rise is news.
        self._bad_weights: dict[int, int] | None = None
        self._bad_at_first = 0
        self._bad_buffers: dict[int, int] = {}  # their flags
        if "buffer" in self._signals:
            self.forget_bad_buffers()

    def read_weights(self, record: bool = True) -> None:
        if "weight" not in self._signals:
            return
        weights = self._chosen(self._parameters.tensors(), "weight")
        batch = measure_all(weights)
        if record:
            self._record("weight", weights, batch)
        counts = _bad_counts(batch)
        if self._bad_weights is None:
            self._bad_at_first = sum(counts.values())
        elif counts:
            last_update = self._recorder.sink.step - record
            self._report_worse_weights({index: batch[index] for index in counts}, last_update)
        if self._sees_all_weights and sum(counts.values()) <= self._bad_at_first:
            self._sentry.damaged = False  # a checkpoint was loaded, say
        self._bad_weights = counts

    def before_update(self, share: list[int]) -> None:
        """`share` holds the indices of the parameters that the optimizer is about to move."""
        if "update" in self._signals:
            self._updating = self._updated(share)
            self._meter.before(self._updating)

    def after_update(self) -> None:
        if not self._updating:
            return
        weights, self._updating = self._updating, ()
        batch = self._meter.after(weights)
        self._recorder.merge(self._series["update"], batch)
        if batch.flags and not self._sentry.damaged:
            # A weight that holds -inf on purpose also gives a NaN difference.
            whole = {index: measure_all((weights[index],))[0] for index in batch.flagged()}
            self._report_worse_weights(whole, self._recorder.sink.step)

    def read_buffers(self, record: bool) -> None:
        if "buffer" not in self._signals or not self._buffers.places:
            return
        buffers = self._floating_buffers()
        batch = measure_all(buffers)
        if record:
            self._record("buffer", buffers, batch)
        earlier, self._bad_buffers = self._bad_buffers, _flags(batch)
        for index, flags in self._bad_buffers.items():
            place, moments = self._buffers.places[index], batch[index]
            is_reset = not (moments.nans or moments.finite or place.layer.is_builtin)  # best = inf
            # -inf is a mask, built on first use.
            if flags & ~earlier.get(index, 0) & ~NEGATIVE_INF and not is_reset:
                self._sentry.saw_buffer(place, moments)
                return

    def forget_bad_buffers(self) -> None:
        """Take them as they are: at the start, or when they have been put back."""
        self._bad_buffers = _flags(measure_all(self._floating_buffers()))

    def _report_worse_weights(self, weights: dict[int, Moments], step: int) -> None:
        known = self._bad_weights or {}
        for index, moments in weights.items():
            if moments.nans + moments.infs > known.get(index, 0):
                self._sentry.saw_weight(self._parameters.places[index], moments, step)
                return

    def _record(self, signal: str, tensors: Tensors, batch: Batch) -> None:
        series = self._series[signal]
        self._recorder.merge(series, batch)
        if (details := self._recorder.details) is not None:
            for index, tensor in enumerate(tensors):
                if tensor is not None and index not in batch.failures:
                    details.add_histogram(series[index], tensor)

    def _chosen(self, tensors: Tensors, signal: str) -> Tensors:
        series = self._series[signal]
        if -1 not in series:
            return tensors
        return tuple([t if s >= 0 else None for t, s in zip(tensors, series, strict=True)])

    def _updated(self, share: list[int]) -> Tensors:
        weights = self._chosen(self._parameters.tensors(), "update")
        updated: list[Tensor | None] = [None] * len(weights)
        for index in share:
            if (weight := weights[index]) is not None and weight.requires_grad:
                updated[index] = weight
        return tuple(updated)

    def _floating_buffers(self) -> Tensors:
        buffers = self._chosen(self._buffers.tensors(), "buffer")
        return tuple([b if b is not None and b.is_floating_point() else None for b in buffers])


def _flags(batch: Batch) -> dict[int, int]:
    return {index: batch[index].flags for index in batch.flagged()}


def _bad_counts(batch: Batch) -> dict[int, int]:
    return {index: batch[index].nans + batch[index].infs for index in batch.flagged()}
