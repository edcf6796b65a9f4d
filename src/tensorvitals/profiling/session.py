"""One deep profile, from the first of its steps to what is stored."""

import threading
import time
from collections.abc import Callable
from typing import Any

from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core import interrupts
from tensorvitals.core.utils.console import warn
from tensorvitals.profiling import events, perfetto, times
from tensorvitals.profiling.allreduce import AllReduceSection
from tensorvitals.profiling.annotations import RangeAnnotator
from tensorvitals.profiling.cost_section import CostSection
from tensorvitals.profiling.section import ProfileSection
from tensorvitals.store.format import profiles
from tensorvitals.torch_internals import profiler

SECTIONS: list[type[ProfileSection]] = [AllReduceSection, CostSection]


class ProfileSession:
    """Records from its construction until `stop`, which must run on the same thread."""

    def __init__(
        self,
        config: WatchConfig,
        watcher: Watcher,
        step: int,
        end_early: Callable[[], None],
        allow_in_process: bool,
    ) -> None:
        self.steps = range(step, step)  # the steps that have ended
        self.thread = threading.get_ident()
        self._config = config
        self._started_ns = time.time_ns()
        self._sections: list[ProfileSection] = []
        self._recorded: list[Any] = []
        weights = config.model_index.parameters.tensors()
        on_cuda = any(weight is not None and weight.is_cuda for weight in weights)
        self._recording = profiler.start(on_cuda)
        self._unmute = profiler.mute_warnings()
        self._stop_guarding = profiler.before_another_starts(end_early)
        self.annotator = RangeAnnotator(watcher.calls, watcher.own_work())
        for kind in SECTIONS:
            try:
                self._sections.append(kind(config.model_index.model, allow_in_process))
            except Exception as error:
                _warn_of(kind.section, error)

    def step_begins(self) -> None:
        self._notify_sections("step_begins")
        self.annotator.step_begins(self.steps.stop)

    def model_called(self, layer: Layer, inputs: Any) -> None:
        self.annotator.as_own(self._notify_sections)("model_called", layer.module, *inputs)
        self.annotator.model_called(layer.name)

    def step_ends(self) -> None:
        self.annotator.step_ends()
        self.steps = range(self.steps.start, self.steps.stop + 1)
        self._notify_sections("step_ends")

    def stop(self) -> None:
        self._stop_guarding()
        self._unmute()
        try:
            self.annotator.close()
        finally:
            if threading.get_ident() == self.thread:
                self._recorded = profiler.stop(self._recording)

    def result(self, request: str | None) -> profiles.PackedProfile:
        timeline = events.convert(self._recorded, self._started_ns, len(self.steps))
        similarity = self.annotator.similarity.key
        modules = [
            {"name": layer.name, "type": type(layer.module).__name__, "likeness": similarity(layer)}
            for layer in self._config.model_index.layers
        ]
        results = {"times": times.times(timeline, modules)}
        for collector in self._sections:
            try:
                if (result := collector.result(timeline)) is not None:
                    results[collector.section] = result
            except Exception as error:
                _warn_of(collector.section, error)
        shown = perfetto.for_viewing(timeline)
        return profiles.pack(self._started_ns, self.steps, request, results, shown)

    def close(self) -> None:
        self._notify_sections("close")

    def _notify_sections(self, event: str, *args: Any) -> None:
        for collector in self._sections.copy():
            try:
                getattr(collector, event)(*args)
            except Exception as error:
                _warn_of(collector.section, error)
                self._sections.remove(collector)
                if event != "close":
                    with interrupts.suppress(Exception):
                        collector.close()


def _warn_of(section: str, error: Exception) -> None:
    interrupts.reraise_interrupt(error)
    warn(
        f"the profile will lack its section {section!r} ({type(error).__name__}: {error}). "
        "Training continues, and so does the rest of the profile."
    )
