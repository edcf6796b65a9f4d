"""Splits each step's time into phases, from the wait for data to the optimizer."""

import math
import time
from collections.abc import Callable, Iterable
from collections.abc import Set as AbstractSet
from functools import partial
from threading import get_ident
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from tensorvitals.capture.backends import is_capturing
from tensorvitals.capture.clocks import (
    BACKWARD,
    BEFORE_CALLS,
    BETWEEN,
    CALLS,
    FORWARD,
    PAUSE,
    TAIL,
    CudaEventClock,
    HostClock,
    Phases,
)
from tensorvitals.capture.data.passes import LoaderPasses
from tensorvitals.capture.eval_mode_calls import PendingCall
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.protocols import Sink
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.rollouts import RolloutFinder, WaitCalls
from tensorvitals.capture.step import Step
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.records import TIMING
from tensorvitals.torch_internals.dynamo import never_compiled
from tensorvitals.torch_internals.monitoring import at_end_of_backward
from tensorvitals.torch_internals.pytree import tensor_leaves

_MEMORY_SECONDS = 0.05  # between readings
_DEVICE_MEMORY_SECONDS = 0.25  # a GPU's statistics take longer to read
_NOT_READ = math.nan, math.nan
_USUAL_WAIT = BETWEEN, PAUSE, BETWEEN
_TIMINGS = "step time", None  # its key in the coverage
_UNTIMED = "left out of steps whose first forward, in eval mode, could not be told from validation"


class StepTimer(StepListener):
    """Times the phases of each step, and samples memory use.

    Each event charges the time since the previous one to exactly one phase, so no time is lost or
    counted twice. A "wait" is the time between the end of one piece of work and the next forward.
    Its phases are chosen when it ends, since a rollout begins just as validation does.
    """

    def __init__(
        self,
        recorder: Recorder,
        passes: LoaderPasses,
        batch_sizes: AbstractSet[int],
        has_cached_loss: Callable[[], bool],
    ) -> None:
        self._passes = passes
        self._rollouts = RolloutFinder(batch_sizes, recorder.sink.is_rl)
        self._has_cached_loss = has_cached_loss
        sink = recorder.sink
        self._sink = sink
        self._recorder = recorder
        self._run_guarded = recorder.run_guarded
        self._untimed: set[int] = set()  # steps
        self._emit_timing = partial(_emit_timing, sink, self._untimed)
        self._clock: HostClock | CudaEventClock = HostClock(self._emit_timing)
        self._device: torch.device | None = None
        self._is_running = False
        self._awaits_backward = False
        self._is_reducing = False
        self._has_begun_early = False
        self._root_hook: Any = None
        self._is_in_pause = False
        self._has_paused = False  # in this wait
        self._paused_at = -2  # the latest step before this wait that had a pause
        self._calls: WaitCalls | None = None  # in this wait
        self._trained: AbstractSet[str] = frozenset()
        self._loading = 0.0, 0.0  # a loader's seconds before this wait's calls, and among them
        self._was_profiled = False
        self._process = psutil.Process()
        self._memory_due = 0.0
        self._last_step = -1  # the latest step whose timing was emitted

    def use_device_of(self, tensors: Iterable[Tensor]) -> None:
        """If a tensor is on a GPU, switch to its clock, since the host runs ahead of it."""
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        if self._device is None and device is not None:
            self._clock = CudaEventClock(self._emit_timing, device)
            self._device = device

    def on_work_begin(self, ends_step: bool, in_closure: bool, saw_forward: bool) -> None:
        self._is_in_pause = False
        loading = *self._loading, self._passes.seconds.pop(get_ident(), 0.0)
        self._loading = 0.0, 0.0
        if self._has_begun_early:
            self._has_begun_early = False
            self._clock.charge(TAIL)
        elif not self._is_running:
            self._is_running = True
            self._has_paused = False
            self._calls = None
            self._clock.start()
        elif self._awaits_backward and not ends_step:
            self._clock.charge(FORWARD)
        elif saw_forward and in_closure and not ends_step:
            self._clock.charge(TAIL)
        elif saw_forward or ends_step or self._has_paused:
            phases = self._phases_of_pause() if self._has_paused else _USUAL_WAIT
            if saw_forward:
                self._awaits_backward = False
            else:
                phases = *phases[:2], FORWARD
            ended = None
            # If the step's timing was emitted, an interrupt kept the next step from beginning.
            if ends_step and self._last_step != self._sink.step:
                self._last_step = self._sink.step
                ended = self._last_step, time.time(), self._memory()
            self._clock.end_wait(phases, loading, ended)

    def on_buffer_sync(self, ends_step: bool) -> None:
        """End the wait early: the broadcast waits for the slowest rank, not for data."""
        if not self._has_begun_early:
            self.on_work_begin(ends_step, in_closure=False, saw_forward=True)
            self._has_begun_early = True

    def on_forward_end(self, step: Step, output: Any) -> None:
        self._clock.charge(FORWARD)
        self._awaits_backward = True

    def on_pending_confirmed(self, step: Step, call: PendingCall) -> None:
        """Leave the step untimed if its forward was timed as a pause."""
        if not self._awaits_backward:
            self._leave_untimed()
        self.on_forward_end(step, None)

    def on_step_began_early(self, step: Step) -> None:
        self._leave_untimed()

    def before_backward(self, step: Step, roots: Any) -> None:
        self._clock.charge(FORWARD)  # the loss
        self._awaits_backward = False
        self._is_reducing = False
        self._has_paused = False
        self._calls = None
        self._is_in_pause = False
        if self._sink.is_distributed:
            self._hook_root(roots)

    def after_backward(self, step: Step) -> None:
        self._clock.charge(TAIL if self._is_reducing else BACKWARD)
        if self._root_hook is not None:
            self._unhook_root()

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        self._clock.charge(TAIL)
        self._awaits_backward = False
        self._has_paused = False
        self._calls = None

    def on_pause_begin(self) -> None:
        if self._is_running and not self._awaits_backward:
            if not self._has_paused:
                self._loading = self._passes.seconds.pop(get_ident(), 0.0), 0.0
                self._clock.charge(BEFORE_CALLS)
            self._is_in_pause = True
        self._has_paused = True

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if self._is_in_pause:
            self._calls = self._calls or WaitCalls(layer)
            self._calls.add(inputs)
            self._trained = step.called

    def on_pause_end(self) -> None:
        if self._is_in_pause and not is_capturing():  # a captured event can never be read
            self._is_in_pause = False
            before, among = self._loading
            self._loading = before, among + self._passes.seconds.pop(get_ident(), 0.0)
            self._clock.charge(CALLS)

    def on_audit_begin(self) -> None:
        self._clock.charge(TAIL)

    def on_audit_end(self) -> None:
        self._clock.charge(PAUSE)

    def before_step(self, step: Step) -> None:
        if step.is_profiled != self._was_profiled:  # a profile was just started or assembled
            self._was_profiled = step.is_profiled
            self._clock.charge(PAUSE)

    def before_close(self, step: Step, error: BaseException | None) -> None:
        self._unhook_root()
        is_timed = self._has_begun_early or self._last_step == self._sink.step
        was_running = self._is_running
        self._is_running = False
        if was_running and step.begun and not is_timed:
            self._clock.finish((self._sink.step, time.time(), self._memory()))

    def _leave_untimed(self) -> None:
        self._untimed.add(self._sink.step)
        self._recorder.gap_reasons[_TIMINGS] = _UNTIMED

    def _phases_of_pause(self) -> Phases:
        """Return the phases of a wait with calls without gradients, a save or another backward."""
        step = self._sink.step
        calls = self._calls
        is_recurring = step - self._paused_at <= 1 and not self._awaits_backward
        self._calls = None
        self._has_paused = False
        self._paused_at = step
        if calls is not None:
            if self._has_cached_loss():
                return BETWEEN, FORWARD, FORWARD
            has_loader = self._passes.latest is not None
            if phases := self._rollouts.phases(calls, step, self._trained, has_loader):
                return phases
        # Around a validation pass or a save, the loop's own time cannot be told apart. But a pause
        # that comes in every step is part of the loop, so only its calls are left out.
        return _USUAL_WAIT if is_recurring else (PAUSE, PAUSE, PAUSE)

    def _memory(self) -> tuple[float, float]:
        if (now := time.monotonic()) < self._memory_due:
            return _NOT_READ
        self._memory_due = now + (
            _MEMORY_SECONDS if self._device is None else _DEVICE_MEMORY_SECONDS
        )
        on_device = math.nan if self._device is None else _allocated(self._device)
        try:
            return self._process.memory_info().rss, on_device
        except (psutil.Error, OSError) as error:
            reraise_interrupt(error)
            return math.nan, on_device

    def _hook_root(self, roots: Any) -> None:
        """Queue an end-of-backward callback ahead of DDP's, which waits for the other ranks."""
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
        self._is_reducing = True


def _allocated(device: torch.device) -> int:
    """Return `memory_allocated`, which itself flattens and sorts all of the statistics."""
    return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"])


def _emit_timing(sink: Sink, untimed: set[int], timing: bytes) -> None:
    if untimed and (step := int(np.frombuffer(timing, TIMING)["step"][0])) in untimed:
        untimed.remove(step)
    else:
        sink.add_timing(timing)
