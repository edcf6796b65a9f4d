"""Records the model's own tensors: weights, their updates, and buffers."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from torch import Tensor, nn

from tensorvitals.capture.backends import DeferredResult, Number, Tensors, for_ops
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.frozen_weights import FrozenWeights
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.weight_updates import PendingUpdates, WeightUpdates
from tensorvitals.core.records import NEGATIVE_INF, UPDATE_EXTREMES
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Moments, MomentsBatch

CheckBatch = Callable[[DeferredResult[MomentsBatch], bool], None]

_requires_grad = attrgetter("requires_grad")

# With every="auto", a buffer with this many values is read only with the layers.
_MANY_VALUES = 2**20

_FROZEN = "recorded only in steps with histograms, and when they change (every=1 records all)"
_SAMPLED = "left out for large weights, whose update is measured on a sample of 4,096 values"
_TOO_UNEVEN = (
    "left out where its change was too uneven to measure on a sample, until that was noticed or "
    "while there was no room for a copy"
)


class ParameterRecorder(StepListener):
    """Records weights, updates and buffers, and reports new NaN or Inf in them to the detector."""

    def __init__(
        self,
        config: WatchConfig,
        recorder: Recorder,
        detector: NonFiniteDetector,
        gradients: DeferredResult[MomentsBatch | None],
        checks_every_step: bool,
    ) -> None:
        self._checks_every_step = checks_every_step
        self._gradients = gradients
        self._parameters = config.model_index.parameters
        self._buffers = config.model_index.buffers
        self._signals = config.settings.signals
        self._recorder = recorder
        self._detector = detector
        self._config = config
        self._choose_series()
        self._updates = WeightUpdates(config, recorder)
        self._at_start: MomentsBatch | None = None  # the weights, as the step began
        self._weights_read_in = -1  # a step
        self._updating: Tensors = ()
        # Counts of NaN and Inf by index. Some models hold -inf on purpose; only a rise counts.
        self._bad_weights: dict[int, int] | None = None
        self._bad_at_first = 0
        self._bad_buffers: dict[int, int] = {}  # their flags, by index
        self._buffers_read_in = -1  # a step
        self._is_small: list[bool] | None = None  # by buffer, until the next step that is read
        self._is_auto = config.settings.budget is not None
        self._frozen = FrozenWeights()
        if "buffer" in self._signals:
            self.reset_buffer_baseline()

    def on_model_change(self) -> None:
        self._choose_series()
        self._updates.model_changed()
        self._frozen = FrozenWeights()
        self._is_small = None
        # A new tensor may hold Inf on purpose, as a quantization observer's range does.
        backend = self._recorder.backend
        weights = _only(self._chosen(self._parameters.tensors(), "weight"), self._parameters.added)
        buffers = _only(self._floating_buffers(), self._buffers.added)
        backend.after_sync(
            self._accept_as_baseline, backend.measure(weights), backend.measure(buffers)
        )

    def on_step_begin(self, step: Step) -> None:
        if not step.recorded:
            return
        recorder = self._recorder
        is_thorough = recorder.details is not None or recorder.dumper is not None
        self.read_weights(record=True, skips_frozen=not is_thorough)
        if is_thorough and self._is_auto:
            self._find_frozen()

    def before_update(self, step: Step, optimizer: OptimizerHook) -> None:
        if step.recorded and "update" in self._signals:
            self._updating = self._updated(optimizer)
            self._updates.before(self._updating)
            if (dumper := self._recorder.dumper) is not None:
                series = self._series["update"]
                self._recorder.run_guarded(dumper.hold_weights, series, self._updating)

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        self.read_buffers(step)

    def after_update(self, step: Step, optimizer: OptimizerHook, was_skipped: Number) -> None:
        weights = self._updating
        self._updating = ()
        if weights and step.recorded:
            pending = self._updates.after(weights, optimizer.optimizer)
            self._recorder.backend.after_sync(self._check_updates, pending, was_skipped)
            if (dumper := self._recorder.dumper) is not None and not for_ops(was_skipped):
                dumper.save_updates(self._series["update"], weights)

    def before_close(self, step: Step, error: BaseException | None) -> None:
        if step.begun and self._recorder.is_deferred:
            self.read_buffers(step)

    def on_step_end(self, step: Step) -> None:
        if step.is_last and step.ended:  # no later step will show what the last update did
            self.read_weights(record=False)
        if step.begun:
            self.read_buffers(step)

    def read_weights(self, record: bool, skips_frozen: bool = False) -> None:
        if "weight" in self._signals:
            weights = self._chosen(self._parameters.tensors(), "weight")
            if skips_frozen:
                weights = self._frozen.without_unchanged(weights)
            self._read("weight", weights, record, self._check_weights)

    def read_buffers(self, step: Step) -> None:
        """Read the buffers, at most once per step."""
        if self._buffers_read_in != step.number and step.is_checked:
            self._buffers_read_in = step.number
            if "buffer" in self._signals and self._buffers.refs:
                if step.recorded or self._checks_every_step:
                    buffers = self._floating_buffers()
                    self._is_small = None
                else:
                    buffers = self._small_buffers()
                self._read("buffer", buffers, step.recorded, self._check_buffers)

    def reset_buffer_baseline(self) -> None:
        """Accept the buffers' current NaN and Inf: at the start, or after they were restored."""
        self._bad_buffers = _flags(measure_all(self._floating_buffers()))

    def _choose_series(self) -> None:
        signals = ("weight", "update", "buffer")
        self._series = {
            signal: self._config.series_of(signal, self._recorder) for signal in signals
        }
        self._sees_all_weights = -1 not in self._series["weight"]

    def _find_frozen(self) -> None:
        # The shards of FSDP1 and ZeRO-3 do not show whether they are trained.
        weights = () if self._config.model_index.is_flattened else self._parameters.tensors()
        frozen = self._frozen
        if frozen.find(weights):
            self._recorder.gap_reasons["frozen weights", None] = _FROZEN
            self._recorder.after_sync(lambda: frozen.compare(self._at_start))

    def _merge(self, signal: str, batch: MomentsBatch, left_out: Sequence[int] = ()) -> None:
        series = self._series[signal][: len(batch)]  # the model may have grown since the reading
        for index in left_out:
            series[index] = -1
        self._recorder.merge(series, batch)

    def _accept_as_baseline(
        self, weights: DeferredResult[MomentsBatch], buffers: DeferredResult[MomentsBatch]
    ) -> None:
        self._bad_buffers |= _flags(buffers())
        if self._bad_weights is not None:
            counts = _bad_counts(weights())
            self._bad_weights |= counts
            self._bad_at_first += sum(counts.values())

    def _read(self, signal: str, tensors: Tensors, record: bool, check: CheckBatch) -> None:
        backend = self._recorder.backend
        details = self._recorder.details
        backend.after_sync(check, backend.measure(tensors), record)
        dumper = self._recorder.dumper
        if record and (details is not None or dumper is not None):
            for series, tensor in zip(self._series[signal], tensors, strict=True):
                if tensor is not None and details is not None:
                    details.add_histogram(series, tensor)
                if tensor is not None and dumper is not None:
                    self._recorder.run_guarded(dumper.save, series, tensor)

    def _check_weights(self, read: DeferredResult[MomentsBatch], record: bool) -> None:
        batch = read()
        self._at_start = batch
        if record:
            self._merge("weight", batch)
        counts = _bad_counts(batch)
        if self._bad_weights is None:
            self._bad_at_first = sum(counts.values())
        elif counts:
            last_update = self._recorder.step - record
            bad = {index: batch[index] for index in counts}
            self._report_worse_weights(bad, last_update, self._weights_read_in)
        self._weights_read_in = self._recorder.step
        if self._bad_weights:
            counts |= _of_unread(self._bad_weights, batch)
        if self._sees_all_weights and sum(counts.values()) <= self._bad_at_first:
            self._detector.weights_are_nonfinite = False  # a checkpoint was loaded, say
        self._bad_weights = counts

    def _check_updates(self, pending: PendingUpdates, was_skipped: Number) -> None:
        if float(was_skipped):
            return
        batch, unreliable, sampled = pending(self._at_start, self._gradients())
        self._merge("update", batch, unreliable)
        if sampled:
            self._recorder.gap_reasons[UPDATE_EXTREMES, None] = _SAMPLED
        for index in unreliable:
            self._recorder.gap_reasons[self._parameters.refs[index].name, "update"] = _TOO_UNEVEN
        # With deferred reads the weights have changed since, and the next step will read them.
        if (
            batch.flags
            and not self._detector.weights_are_nonfinite
            and not self._recorder.is_deferred
        ):
            # A weight that holds -inf on purpose also gives a NaN difference.
            weights = self._parameters.tensors()
            whole = {index: measure_all((weights[index],))[0] for index in batch.flagged()}
            self._report_worse_weights(whole, self._recorder.step, self._recorder.step)

    def _check_buffers(self, read: DeferredResult[MomentsBatch], record: bool) -> None:
        batch = read()
        if record:
            self._merge("buffer", batch)
        earlier = self._bad_buffers
        self._bad_buffers = _flags(batch)
        if earlier:
            self._bad_buffers |= _of_unread(earlier, batch)
        for index, flags in self._bad_buffers.items():
            ref = self._buffers.refs[index]
            moments = batch[index]
            # A custom buffer may be filled with Inf on purpose, as in `best_loss = inf`.
            is_reset = not (moments.nans or moments.finite or ref.layer.is_builtin)
            # -inf is a mask, built on first use.
            if flags & ~earlier.get(index, 0) & ~NEGATIVE_INF and not is_reset:
                self._detector.saw_buffer(ref, moments)
                return

    def _report_worse_weights(self, weights: dict[int, Moments], step: int, read_at: int) -> None:
        known = self._bad_weights or {}
        for index, moments in weights.items():
            if moments.nans + moments.infs > known.get(index, 0):
                self._detector.saw_weight(self._parameters.refs[index], moments, step, read_at)
                return

    def _chosen(self, tensors: Tensors, signal: str) -> Tensors:
        series = self._series[signal]
        if -1 not in series:
            return tensors
        return tuple([t if s >= 0 else None for t, s in zip(tensors, series, strict=True)])

    def _updated(self, optimizer: OptimizerHook) -> Tensors:
        held = set(map(id, filter(_requires_grad, optimizer.held())))
        weights = self._chosen(self._parameters.tensors(), "update")
        if held.issuperset(map(id, weights)):
            return weights
        return tuple([weight if id(weight) in held else None for weight in weights])

    def _floating_buffers(self) -> Tensors:
        buffers = self._chosen(self._buffers.tensors(), "buffer")
        return tuple([b if b is not None and b.is_floating_point() else None for b in buffers])

    def _small_buffers(self) -> Tensors:
        if self._is_small is None:
            self._is_small = [0 < _count(b) < _MANY_VALUES for b in self._floating_buffers()]
        pairs = zip(self._buffers.tensors(), self._is_small, strict=True)
        return tuple([buffer if is_small else None for buffer, is_small in pairs])


def _only(tensors: Tensors, indices: list[int]) -> Tensors:
    wanted = set(indices)
    return tuple([tensor if index in wanted else None for index, tensor in enumerate(tensors)])


def _count(tensor: Tensor | None) -> int:
    return 0 if tensor is None or nn.parameter.is_lazy(tensor) else tensor.numel()


def _of_unread(known: dict[int, int], batch: MomentsBatch) -> dict[int, int]:
    """Return what is known of the tensors that a reading left out."""
    return {at: value for at, value in known.items() if at < len(batch) and not batch[at].calls}


def _flags(batch: MomentsBatch) -> dict[int, int]:
    return {index: batch[index].flags for index in batch.flagged()}


def _bad_counts(batch: MomentsBatch) -> dict[int, int]:
    return {index: batch[index].nans + batch[index].infs for index in batch.flagged()}
