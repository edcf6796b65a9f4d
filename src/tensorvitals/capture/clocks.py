"""Two clocks that add up a step's phases: the host's, and a GPU's, which is read late."""

import time
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from tensorvitals.core.records import pack_timing

DATA, FORWARD, BACKWARD, TAIL, PAUSE = range(5)
Memory = tuple[float, float]  # resident bytes, and bytes allocated on the device

_MAX_MARKS = 1024  # events kept in a step that does not end, before they are read anyway


class HostClock:
    """Charges the wall time since the previous mark to a phase."""

    def __init__(self, emit_step: Callable[[bytes], None]) -> None:
        self._emit_timing = emit_step
        self._spent = [0.0] * 5
        self._at = perf_counter()

    def start(self) -> None:
        self._at = perf_counter()

    def charge(self, phase: int) -> None:
        at = self._at
        self._at = perf_counter()
        self._spent[phase] += self._at - at

    def turn(self, step: int, memory: Memory, wait: int) -> None:
        """End a step. The time since the last mark is `wait`: the next step's, unless a pause."""
        at = self._at
        self._at = perf_counter()
        spent = self._spent
        self._spent = [0.0] * 5
        if wait == PAUSE:
            spent[PAUSE] += self._at - at
        else:
            self._spent[wait] = self._at - at
        self._emit_timing(pack_timing(step, time.time(), spent, memory))

    def finish(self, step: int, memory: Memory) -> None:
        self._emit_timing(pack_timing(step, time.time(), self._spent, memory))


class CudaEventClock:
    """Marks time with CUDA events on the current stream, and reads each once it has completed."""

    def __init__(self, emit_step: Callable[[bytes], None], device: torch.device) -> None:
        self._emit_timing = emit_step
        self._device = device
        self._spent = [0.0] * 5
        # Each is an event and the phase that ends with it, or None and a step that ends there.
        self._marks: deque[tuple[Any, Any]] = deque()
        self._spare: list[Any] = []
        self._last_read: Any = None
        self.start()

    def start(self) -> None:
        self._marks.clear()
        self._last_read = None
        self.charge(PAUSE)  # nothing comes before the first event, so nothing is charged

    def charge(self, phase: int) -> None:
        if len(self._marks) > _MAX_MARKS:
            self._read()
        event = self._spare.pop() if self._spare else _new_event()
        event.record(torch.cuda.current_stream(self._device))
        self._marks.append((event, phase))

    def turn(self, step: int, memory: Memory, wait: int) -> None:
        if wait == PAUSE:
            self.charge(PAUSE)
        self._marks.append((None, (step, time.time(), memory)))
        if wait != PAUSE:
            self.charge(wait)
        self._read()

    def finish(self, step: int, memory: Memory) -> None:
        """End the last step. Waiting for the GPU is fine, since closing does that anyway."""
        for event, _ in self._marks:
            if event is not None:
                event.synchronize()
        self._marks.append((None, (step, time.time(), memory)))
        self._read()

    def _read(self) -> None:
        marks = self._marks
        while marks and (marks[0][0] is None or marks[0][0].query()):
            event, what = marks.popleft()
            if event is None:
                step, ended_at, memory = what
                spent = self._spent
                self._spent = [0.0] * 5
                self._emit_timing(pack_timing(step, ended_at, spent, memory))
                continue
            earlier = self._last_read
            self._last_read = event
            if earlier is not None:
                # Events on different streams may complete out of order.
                self._spent[what] += max(earlier.elapsed_time(event), 0.0) / 1000
                self._spare.append(earlier)


def _new_event() -> Any:
    return torch.cuda.Event(enable_timing=True)
