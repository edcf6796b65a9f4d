"""Counts how often the samples of a loader's first batches recur. No fingerprint is stored."""

import dataclasses
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.backends import DeferredResult
from tensorvitals.capture.data.fingerprints import sample_fingerprints
from tensorvitals.capture.data.passes import LoaderInfo, LoaderPasses, Pass
from tensorvitals.capture.data.shared_noise import Excerpt, correlate_rows, excerpt_of
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.supervision.batch import named_tensors
from tensorvitals.core.checks import checked, not_applicable
from tensorvitals.core.records import Fact
from tensorvitals.stats.moments import MomentsBatch

_KIND = "repeated_samples"
_MAX_PASSES = 6
_MAX_INPUTS = 6
_MIN_BATCHES = 3
_MIN_SAMPLES = 8  # from each worker
_FIRST_BATCHES = 8  # of each pass, which are compared with those of the pass before
_WINDOW = 32  # batches of the first pass
_STREAM_WINDOW = 256  # where workers may shuffle the same stream, a sample recurs later

# The fingerprints of a batch's samples, by the name of the input.
Batch = dict[str, tuple[float, ...]]


@dataclasses.dataclass
class _Window:
    """The first batches of one pass."""

    source: Pass
    loader: LoaderInfo
    step: int
    length: int
    is_first: bool  # over its data set
    previous: "_Window | None"  # over the same data set, if there is one
    stage: int  # the loads before it
    taken: int = 0
    counted: int = 0
    is_compared: bool = False
    batches: list[Batch] = dataclasses.field(default_factory=list)
    continuous: set[str] = dataclasses.field(default_factory=set)  # inputs with many float values
    excerpts: list[Excerpt] = dataclasses.field(default_factory=list)  # of the first such input


class SampleRecurrence(StepListener):
    """Emits `sample_recurrence` for the start of the first pass, and `pass_start` for the next few.

    A batch counts once, however often the script uses it, so only the loader's own repeats show.
    A loader that is started again for each batch gives `loader_restarts`.
    """

    def __init__(self, passes: LoaderPasses, recorder: Recorder, batch_dim: int) -> None:
        self._passes = passes
        self._recorder = recorder
        self._batch_dim = batch_dim
        self._windows: dict[Pass, _Window] = {}
        self._after_ends: dict[Pass, _Window] = {}  # what was trained on with no loader running
        self._taken_at = (-1, 0)  # a step, and its number of backwards
        self._stage = 0
        self._has_restarts = False

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        source = self._passes.latest
        if source is None or not (source.untaken or source.is_exhausted):
            return
        # A trainer may fetch several batches ahead, and call the model twice on each.
        if self._taken_at == (step.number, step.backwards):
            return
        if source.untaken:
            self._taken_at = step.number, step.backwards
            source.untaken -= 1
            if source.restarted and not self._has_restarts:
                self._has_restarts = True
                data = {"loader": dataclasses.asdict(source.restarted)}
                self._emit(Fact("loader_restarts", step.number, data))
            window = self._windows.get(source) or self._open(source, step)
        else:
            window = self._after_ends.get(source) or self._open_after_end(source, step)
        if window is None or window.taken >= window.length:
            return
        self._taken_at = step.number, step.backwards
        window.taken += 1
        readings = {}
        excerpt = None
        # Unless they are shuffled, samples in the same row may rightly be alike.
        is_shuffled = window.loader.order == "shuffled"
        wants_excerpt = window.is_first and window.loader.workers > 1 and is_shuffled
        with torch_internals.unobserved():
            for name, tensor in self._batched(layer, inputs).items():
                fingerprints = sample_fingerprints(tensor, self._batch_dim)
                readings[name] = self._recorder.backend.measure_elements(fingerprints)
                values = tensor.numel() // tensor.shape[self._batch_dim]
                if tensor.is_floating_point() and values >= 8:
                    window.continuous.add(name)
                    if wants_excerpt and excerpt is None:
                        excerpt = self._recorder.backend.array(excerpt_of(tensor, self._batch_dim))
        self._recorder.after_sync(self._add, window, readings, excerpt)

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if (source := self._passes.latest) is None:
            return
        source.restarted = None  # validation may always take the first batch
        # One is left, since a teacher or a rollout may see a batch before it is trained on.
        if source.untaken > 1:
            source.untaken -= 1

    def before_close(self, step: Step, error: BaseException | None) -> None:
        if step.begun:
            self._recorder.after_sync(self._finish)

    def on_state_loaded(self, step: Step) -> None:
        self._stage += 1

    def _batched(self, layer: Layer, inputs: Any) -> dict[str, Tensor]:
        """Return the inputs with a row for each sample, unlike the offsets of packed documents."""
        found: dict[str, Tensor] = {}
        for _, name, tensor in named_tensors(layer.module, inputs):
            if tensor.ndim > self._batch_dim and not (tensor.is_complex() or tensor.is_quantized):
                found.setdefault(name, tensor)
        if not found:
            return found
        # The first input has samples, and so has the one with the most dimensions.
        tensors = list(found.values())
        sizes = {t.shape[self._batch_dim] for t in (tensors[0], max(tensors, key=Tensor.dim))}
        batched = [pair for pair in found.items() if pair[1].shape[self._batch_dim] in sizes]
        return dict(batched[:_MAX_INPUTS])

    def _open(self, source: Pass, step: Step) -> _Window | None:
        if len(self._windows) >= _MAX_PASSES or source.is_exhausted:
            return None
        if (loader := source.describe()) is None:
            return None
        windows = list(self._windows.values())
        same = [window for window in windows if window.source.dataset_id == source.dataset_id]
        previous = next(reversed(same or windows), None)  # a script may rebuild its data set
        if previous is not None:
            self._recorder.after_sync(self._conclude, previous)
            # After a load, as for the next fold or trial, the same order may be meant.
            previous = previous if previous.stage == self._stage else None
        if same:
            length = _FIRST_BATCHES
        elif loader.is_stream and loader.workers > 1 and len(windows) < 2:
            length = _STREAM_WINDOW
        else:
            length = max(_WINDOW, 4 * loader.workers)
        self._windows[source] = _Window(
            source, loader, step.number, length, not same, previous, self._stage
        )
        return self._windows[source]

    def _open_after_end(self, source: Pass, step: Step) -> _Window | None:
        """Begin to compare with a shuffled pass that has ended, as `itertools.cycle` replays it."""
        ended = self._windows.get(source)
        if ended is None or ended.loader.order != "shuffled":
            return None
        self._after_ends[source] = _Window(
            source, ended.loader, step.number, _FIRST_BATCHES, False, ended, self._stage
        )
        return self._after_ends[source]

    def _add(
        self,
        window: _Window,
        readings: dict[str, DeferredResult[MomentsBatch]],
        excerpt: DeferredResult[Excerpt] | None,
    ) -> None:
        batch = {}
        for name, read in readings.items():
            elements = read()
            batch[name] = tuple(elements[index].mean for index in range(len(elements)))
        window.batches.append(batch)
        if excerpt is not None:
            window.excerpts.append(excerpt())
        count = len(window.batches)
        if count == window.length or (count >= _FIRST_BATCHES and count.bit_count() == 1):
            self._conclude(window)
        if count == window.length:
            del window.batches[_FIRST_BATCHES:]
            window.excerpts.clear()

    def _finish(self) -> None:
        for window in self._windows.values():
            self._conclude(window)
        if not self._windows:
            reason = "the batches do not come from a DataLoader"
            self._emit(not_applicable(_KIND, self._recorder.step, "workers", reason))
        elif not any(window.is_compared for window in self._windows.values()):
            reason = "the steps were too few to compare two epochs"
            self._emit(not_applicable(_KIND, self._recorder.step, "epochs", reason))

    def _conclude(self, window: _Window) -> None:
        if len(window.batches) <= window.counted:
            return
        window.counted = len(window.batches)
        if window.is_first:
            self._emit_recurrence(window)
        if window.previous is not None and not window.is_compared:
            self._emit_pass_start(window, window.previous)

    def _emit_recurrence(self, window: _Window) -> None:
        step = self._recorder.step
        workers = window.loader.workers
        inputs: list[dict[str, Any]] = [
            {"name": name, "is_continuous": name in window.continuous}
            | count_recurrences([batch.get(name, ()) for batch in window.batches], workers)
            for name in window.batches[0]
        ]
        batches = len(window.batches)
        if any(counts["distinct"] < counts["samples"] for counts in inputs):
            data = {"since": window.step, "batches": batches, "inputs": inputs}
            loader = dataclasses.asdict(window.loader)
            self._emit(Fact("sample_recurrence", step, data | {"loader": loader}))
        if window.excerpts and (rows := correlate_rows(window.excerpts, workers)):
            data = {"since": window.step, "batches": batches, "workers": workers}
            self._emit(Fact("row_correlation", step, data | rows))
        if workers < 2:
            reason = f"with num_workers={workers}, no worker can repeat another"
            self._emit(not_applicable(_KIND, step, "workers", reason))
        elif not (window.loader.is_stream or window.loader.order):
            self._emit(not_applicable(_KIND, step, "workers", "the sampler may repeat on purpose"))
        elif not inputs or batches < 2 * workers or inputs[0]["samples"] < _MIN_SAMPLES * workers:
            reason = f"too few batches were seen ({batches}) to compare their samples"
            self._emit(not_applicable(_KIND, step, "workers", reason))
        else:
            detail = (
                f"the {workers} workers did not repeat each other in the first "
                f"{inputs[0]['samples']:,} samples"
            )
            self._emit(checked(_KIND, step, "workers", detail))

    def _emit_pass_start(self, window: _Window, previous: _Window) -> None:
        window.is_compared = True
        step = self._recorder.step
        distinct = {
            name: len({value for batch in window.batches for value in batch.get(name, ())})
            for name in window.batches[0]
        }
        # An input with few values, such as the batch's place in the epoch, may repeat by design.
        repeats = {
            name: _repeated_run(window.batches, previous.batches[:_FIRST_BATCHES], name)
            for name, count in distinct.items()
            if count > max(distinct.values()) / 2
        }
        name = max(repeats, key=lambda name: len(repeats[name]), default="")
        run = repeats.get(name, [])
        is_replayed = window.source is previous.source
        data = {
            "since": window.step,
            "is_replayed": is_replayed,
            "loader": dataclasses.asdict(window.loader),
            "input": name,
            "same_batches": len(run),
            "same_samples": len(set().union(*run)),
            "batches": len(window.batches),
            "is_same_epoch": not is_replayed
            and window.source.shares_sampler(previous.source)
            and window.loader.epoch == previous.loader.epoch,
            "previous_batches": previous.source.given,
            "previous_is_exhausted": previous.source.is_exhausted,
        }
        self._emit(Fact("pass_start", step, data))
        if is_replayed:
            return
        if window.loader.order == "fixed" or len(window.batches) < _MIN_BATCHES:
            reason = "the epochs are not shuffled, or too short to compare"
            self._emit(not_applicable(_KIND, step, "epochs", reason))
        else:
            detail = f"the first {len(window.batches)} batches of two epochs were compared"
            self._emit(checked(_KIND, step, "epochs", detail))

    def _emit(self, fact: Fact) -> None:
        self._recorder.sink.add_fact(fact)


def count_recurrences(batches: Sequence[Sequence[float]], workers: int) -> dict[str, Any]:
    """Count the equal samples of one input. The workers take turns to make the batches."""
    seen_in: dict[float, list[int]] = defaultdict(list)
    for index, batch in enumerate(batches):
        for fingerprint in batch:
            seen_in[fingerprint].append(index)
    repeated = [indices for indices in seen_in.values() if len(indices) > 1]
    by_worker = (Counter(index % max(workers, 1) for index in indices) for indices in repeated)
    first_repeat = min((indices[1] for indices in repeated), default=len(batches))
    return {
        "samples": sum(map(len, batches)),
        "distinct": len(seen_in),
        "repeated": len(repeated),
        "pairs": sum(math.comb(len(indices), 2) for indices in repeated),
        "pairs_in_one_worker": sum(math.comb(n, 2) for c in by_worker for n in c.values()),
        # Once from each worker, in consecutive batches.
        "in_step": sum(
            indices == list(range(indices[0], indices[0] + workers)) for indices in repeated
        ),
        "median_lag": statistics.median_low([i[1] - i[0] for i in repeated] or [0]),
        "new_after_repeats": sum(i[0] > first_repeat + workers for i in seen_in.values()),
    }


def _repeated_run(now: list[Batch], before: list[Batch], name: str) -> list[tuple[float, ...]]:
    """Return the distinct batches with which both passes begin. The first may have been missed."""
    best: list[tuple[float, ...]] = []
    for skipped in (0, 1):
        pairs = list(zip(now[skipped:], before, strict=False))
        if all(name in one and one[name] == other.get(name) for one, other in pairs):
            best = max(best, list(dict.fromkeys(one[name] for one, _ in pairs)), key=len)
    return best
