"""One deep profile, from the first of its steps to what is stored."""

import threading
import time
from collections.abc import Callable
from typing import Any

from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.protocols import Watched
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
    """Records from when it is made until `stop`, which must come on the same thread."""

    def __init__(
        self,
        plan: WatchConfig,
        watched: Watched,
        step: int,
        give_way: Callable[[], None],
        allow_in_process: bool,
    ) -> None:
        self.steps = range(step, step)  # those that have ended
        self.thread = threading.get_ident()
        self._plan = plan
        self._started_ns = time.time_ns()
        self._probes: list[ProfileSection] = []
        self._recorded: list[Any] = []
        weights = plan.model_index.parameters.tensors()
        on_cuda = any(weight is not None and weight.is_cuda for weight in weights)
        self._recording = profiler.start(on_cuda)
        self._unmute = profiler.mute_warnings()
        self._stop_guarding = profiler.before_another_starts(give_way)
        self.marks = RangeAnnotator(watched.calls, watched.own_work())
        for kind in SECTIONS:
            try:
                self._probes.append(kind(plan.model_index.model, allow_in_process))
            except Exception as error:
                _warn_of(kind.section, error)

    def step_begins(self) -> None:
        self._tell_probes("step_begins")
        self.marks.step_begins(self.steps.stop)

    def model_called(self, layer: Layer, inputs: Any) -> None:
        self.marks.as_own(self._tell_probes)("model_called", layer.module, *inputs)
        self.marks.model_called(layer.name)

    def step_ends(self) -> None:
        self.marks.step_ends()
        self.steps = range(self.steps.start, self.steps.stop + 1)
        self._tell_probes("step_ends")

    def stop(self) -> None:
        self._stop_guarding()
        self._unmute()
        try:
            self.marks.close()
        finally:
            if threading.get_ident() == self.thread:
                self._recorded = profiler.stop(self._recording)

    def result(self, request: str | None) -> profiles.PackedProfile:
        timeline = events.convert(self._recorded, self._started_ns, len(self.steps))
        likeness = self.marks.likeness.key
        modules = [
            {"name": layer.name, "type": type(layer.module).__name__, "likeness": likeness(layer)}
            for layer in self._plan.model_index.layers
        ]
        sections = {"times": times.times(timeline, modules)}
        for probe in self._probes:
            try:
                if (section := probe.result(timeline)) is not None:
                    sections[probe.section] = section
            except Exception as error:
                _warn_of(probe.section, error)
        shown = perfetto.for_viewing(timeline)
        return profiles.pack(self._started_ns, self.steps, request, sections, shown)

    def close(self) -> None:
        self._tell_probes("close")

    def _tell_probes(self, event: str, *args: Any) -> None:
        for probe in self._probes.copy():
            try:
                getattr(probe, event)(*args)
            except Exception as error:
                _warn_of(probe.section, error)
                self._probes.remove(probe)
                if event != "close":
                    with interrupts.suppress(Exception):
                        probe.close()


def _warn_of(section: str, error: Exception) -> None:
    interrupts.reraise_interrupt(error)
    warn(
        f"the profile will lack its section {section!r} ({type(error).__name__}: {error}). "
        "Training goes on, and so does the rest of the profile."
    )
