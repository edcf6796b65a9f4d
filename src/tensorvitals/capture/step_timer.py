"""Splits each step's time into its parts. docs/step-time.md says what goes where."""

import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from tensorvitals.capture.clocks import (
    BACKWARD,
    DATA,
    FORWARD,
    PAUSE,
    TAIL,
    CudaEventClock,
    HostClock,
)
from tensorvitals.capture.protocols import Sink
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.records import TIMING
from tensorvitals.torch_internals.dynamo import never_compiled
from tensorvitals.torch_internals.monitoring import at_end_of_backward
from tensorvitals.torch_internals.pytree import tensor_leaves

_MEMORY_SECONDS = 0.05  # between readings
_NOT_READ = math.nan, math.nan


class StepTimer:
    """Each mark gives the time since the last to one part, so none is lost or counted twice."""

    def __init__(self, sink: Sink, run_guarded: Callable[..., object]) -> None:
        self._sink = sink
        self._run_guarded = run_guarded
        self._untimed: set[int] = set()  # steps
        self._emit_timing = partial(_emit_timing, sink, self._untimed)
        self._clock: HostClock | CudaEventClock = HostClock(self._emit_timing)
        self._device: torch.device | None = None
        self._is_running = False
        self._awaits_backward = False
        self._is_exchanging = False
        self._has_begun_early = False
        self._root_hook: Any = None
        self._is_in_pause = False
        self._has_paused = self._paused_before = False  # in this wait, and in the one before
        self._process = psutil.Process()
        self._memory_due = 0.0
        self._last_step = -1  # whose time has been handed over

    def follow(self, weights: Iterable[Tensor | None]) -> None:
        """If they are on a GPU, time what that does from now on. The host runs ahead of it."""
        device = next((w.device for w in weights if w is not None and w.is_cuda), None)
        if self._device is None and device is not None:
            self._clock = CudaEventClock(self._emit_timing, device)
            self._device = device

    def work_begins(self, ends_step: bool, in_closure: bool = False, is_seen: bool = True) -> None:
        """A wait is over. Unless `is_seen`, it held a forward that is out of our sight."""
        self._is_in_pause = False
        if self._has_begun_early:
            self._has_begun_early = False
            self._clock.charge(TAIL)
        elif not self._is_running:
            self._is_running = True
            self._has_paused = False
            self._clock.start()
        elif self._awaits_backward and not ends_step:
            self._clock.charge(FORWARD)
        elif not is_seen:
            if ends_step:
                self._turn(FORWARD)
        elif in_closure and not ends_step:
            self._clock.charge(TAIL)
        else:
            # Around a validation pass or a save, nobody can tell which seconds are the loader's.
            # Where every wait has one, it is part of the loop, and has been charged by itself.
            is_pause = self._has_paused and (self._awaits_backward or not self._paused_before)
            self._paused_before = self._has_paused
            self._has_paused = False
            part = PAUSE if is_pause else DATA
            self._awaits_backward = False
            if ends_step:
                self._turn(part)
            else:
                self._clock.charge(part)

    def exchange_begins(self, ends_step: bool) -> None:
        """Before a forward, DDP exchanges buffers, for which it waits for the slowest rank."""
        if not self._has_begun_early:
            self.work_begins(ends_step)
            self._has_begun_early = True

    def forward_ends(self) -> None:
        self._clock.charge(FORWARD)
        self._awaits_backward = True

    def forward_was_missed(self) -> None:
        """A call that was timed as a pause has turned out to be training."""
        if not self._awaits_backward:
            self._untimed.add(self._sink.step)
        self.forward_ends()

    def backward_begins(self, roots: Any) -> None:
        self._clock.charge(FORWARD)  # the loss
        self._awaits_backward = False
        self._is_exchanging = False
        self._has_paused = False
        self._is_in_pause = False
        if self._sink.is_distributed:
            self._hook_root(roots)

    def backward_ends(self) -> None:
        self._clock.charge(TAIL if self._is_exchanging else BACKWARD)
        if self._root_hook is not None:
            self._unhook_root()

    def update_ends(self) -> None:
        self._clock.charge(TAIL)
        self._awaits_backward = False
        self._has_paused = False

    def pause_begins(self) -> None:
        """What follows is no part of training this model: validation, a save, another model."""
        if self._is_running and not self._awaits_backward:
            if self._paused_before and not self._has_paused:
                self._clock.charge(DATA)
            self._is_in_pause = True
        self._has_paused = True

    def pause_ends(self) -> None:
        if self._is_in_pause:
            self._is_in_pause = False
            self._clock.charge(PAUSE)

    def profiler_pause_ends(self) -> None:
        """Since this step began, a profile has been started or put together."""
        self._clock.charge(PAUSE)

    def close(self, is_in_step: bool) -> None:
        self._unhook_root()
        is_timed = self._has_begun_early or self._last_step == self._sink.step
        was_running = self._is_running
        self._is_running = False
        if was_running and is_in_step and not is_timed:
            self._clock.finish(self._sink.step, self._memory())

    def _turn(self, wait: int) -> None:
        if self._last_step == self._sink.step:  # an interrupt kept the next step from beginning
            self._clock.charge(wait)
        else:
            self._last_step = self._sink.step
            self._clock.turn(self._last_step, self._memory(), wait)

    def _memory(self) -> tuple[float, float]:
        if (now := time.monotonic()) < self._memory_due:
            return _NOT_READ
        self._memory_due = now + _MEMORY_SECONDS
        on_device = math.nan if self._device is None else torch.cuda.memory_allocated(self._device)
        try:
            return self._process.memory_info().rss, on_device
        except (psutil.Error, OSError) as error:
            reraise_interrupt(error)
            return math.nan, on_device

    def _hook_root(self, roots: Any) -> None:
        """DDP waits for the other ranks in a callback at the end of backward. Ours comes first."""
        self._unhook_root()
        for root in tensor_leaves(roots):
            if root.grad_fn is not None:
                self._root_hook = root.grad_fn.register_prehook(self._backward_runs)
                return

    def _unhook_root(self) -> None:
        if self._root_hook is not None:
            self._root_hook.remove()
            self._root_hook = None

    @never_compiled
    def _backward_runs(self, gradients: Any) -> None:
        if not torch.compiler.is_compiling():
            self._run_guarded(
                at_end_of_backward, partial(self._run_guarded, self._gradients_are_ready)
            )

    def _gradients_are_ready(self) -> None:
        self._clock.charge(BACKWARD)
        self._is_exchanging = True


def _emit_timing(sink: Sink, untimed: set[int], timing: bytes) -> None:
    if untimed and (step := int(np.frombuffer(timing, TIMING)["step"][0])) in untimed:
        untimed.remove(step)
    else:
        sink.add_timing(timing)
