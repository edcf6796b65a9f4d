"""Two clocks that add up a step's phases: the host's, and a GPU's, which is read late."""

from collections import deque
from collections.abc import Callable, Sequence
from operator import add
from time import perf_counter
from typing import Any

import torch

from tensorvitals.core.records import pack_timing

# The last two hold parts of a wait until its end shows what they were: the time before its first
# call without gradients, and from then to the end of its last.
DATA, BETWEEN, ROLLOUT, FORWARD, BACKWARD, TAIL, PAUSE, BEFORE_CALLS, CALLS = range(9)
Phases = tuple[int, int, int]  # of a wait: before its calls, during them, and after them
# A step's number, the time of day, resident bytes, and bytes allocated on the device.
StepEnd = tuple[int, float, tuple[float, float]]

_MAX_MARKS = 1024  # events kept in a step that does not end, before they are read anyway


class HostClock:
    """Charges the time since the previous mark to a phase."""

    def __init__(
        self, emit_step: Callable[[bytes], None], now: Callable[[], float] | None = None
    ) -> None:
        self._emit_timing = emit_step
        self._now = now or perf_counter
        self._spent = [0.0] * 9
        self._at = self._now()

    def start(self) -> None:
        self._at = self._now()

    def charge(self, phase: int) -> None:
        at = self._at
        self._at = self._now()
        self._spent[phase] += self._at - at

    def end_wait(self, phases: Phases, loading: Sequence[float], ended: StepEnd | None) -> None:
        """Charge the parts of a wait, in each of which a loader took `loading` seconds.

        If a step has `ended`, a pause is that step's, and the other phases are the next step's.
        """
        at = self._at
        self._at = self._now()
        spent = self._spent
        parts = spent[BEFORE_CALLS], spent[CALLS], self._at - at
        spent[BEFORE_CALLS:] = 0.0, 0.0
        waited = [0.0] * 9
        for phase, seconds, loaded in zip(phases, parts, loading, strict=True):
            if phase == PAUSE:
                spent[PAUSE] += seconds
            elif seconds:
                # A GPU waits for less than the loader takes, since it has work queued.
                data = 0.0 if phase == FORWARD else min(loaded, seconds)
                waited[DATA] += data
                waited[phase] += seconds - data
        self._spent = list(map(add, spent, waited)) if ended is None else waited
        if ended is not None:
            self._emit_timing(pack_timing(ended[0], ended[1], spent[:BEFORE_CALLS], ended[2]))

    def finish(self, ended: StepEnd) -> None:
        """End the last step. The time since the last mark is not part of it."""
        self.end_wait((PAUSE, PAUSE, BETWEEN), (0.0, 0.0, 0.0), ended)


class CudaEventClock:
    """Records a CUDA event for each call, and later repeats the call on a `HostClock`."""

    def __init__(self, emit_step: Callable[[bytes], None], device: torch.device) -> None:
        self._device = device
        self._seconds = 0.0  # the GPU's time at the latest event that was read
        self._late = HostClock(emit_step, lambda: self._seconds)
        self._marks: deque[tuple[Any, Callable[..., None], tuple[Any, ...]]] = deque()
        self._spare: list[Any] = []
        self._last_read: Any = None
        self.start()

    def start(self) -> None:
        self._marks.clear()
        self._last_read = None
        self._mark(self._late.start)

    def charge(self, phase: int) -> None:
        if len(self._marks) > _MAX_MARKS:
            self._read()
        self._mark(self._late.charge, phase)

    def end_wait(self, phases: Phases, loading: Sequence[float], ended: StepEnd | None) -> None:
        self._mark(self._late.end_wait, phases, loading, ended)
        if ended is not None or len(self._marks) > _MAX_MARKS:
            self._read()

    def finish(self, ended: StepEnd) -> None:
        """End the last step. Waiting for the GPU is fine, since closing does that anyway."""
        for event, _, _ in self._marks:
            event.synchronize()
        self._read()
        self._late.finish(ended)

    def _mark(self, method: Callable[..., None], *args: Any) -> None:
        event = self._spare.pop() if self._spare else _new_event()
        event.record(torch.cuda.current_stream(self._device))
        self._marks.append((event, method, args))

    def _read(self) -> None:
        marks = self._marks
        while marks and marks[0][0].query():
            event, method, args = marks.popleft()
            earlier = self._last_read
            self._last_read = event
            if earlier is not None:
                # Events on different streams may complete out of order.
                self._seconds += max(earlier.elapsed_time(event), 0.0) / 1000
                self._spare.append(earlier)
            method(*args)


def _new_event() -> Any:
    return torch.cuda.Event(enable_timing=True)
