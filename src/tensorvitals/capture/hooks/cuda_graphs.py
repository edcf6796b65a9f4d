"""Keeps the hooks out of the user's CUDA graphs, and counts the steps that such a graph runs."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.hooks.call_stack import ModuleCallStack
from tensorvitals.capture.hooks.hidden import HiddenHooks
from tensorvitals.capture.hooks.module import ModuleHook
from tensorvitals.capture.step import Step
from tensorvitals.capture.step_machine import StepMachine
from tensorvitals.core.utils.console import warn
from tensorvitals.core.utils.weak import WeakKeyDict, WeakSet

# Comparing waits for the device, so after these it is done only at replays 16, 32, 64 and so on.
_FIRST_REPLAYS = 8
_COMPARED_TENSORS = 8


class CudaGraphs:
    """Reports each replay of a graph that updates the weights to the step machine.

    A graph may have been captured before `watch`. So it is recognised by what it does: the smallest
    weights and optimizer states are compared before and after its first replays.
    """

    def __init__(
        self,
        model: nn.Module,
        module_hooks: list[ModuleHook],
        calls: ModuleCallStack,
        steps: StepMachine,
    ) -> None:
        self._model = model
        self._module_hooks = module_hooks
        self._calls = calls
        self._steps = steps
        self._suspended: list[HiddenHooks] = []
        self._updating = WeakSet[torch.cuda.CUDAGraph]()
        self._replays = WeakKeyDict[torch.cuda.CUDAGraph, int]()  # of the other graphs
        self._latest_steps = WeakKeyDict[torch.cuda.CUDAGraph, Step]()
        self._before: list[tuple[Tensor, Tensor]] = []  # tensors and their copies

    def graphing_begins(self) -> None:
        """Suspend the hooks: torch refuses them, and warms up with uninitialized gradients."""
        handles = (hook.handle for hook in self._module_hooks)
        self._suspended = [hooks for hooks in handles if not hooks.are_suspended()]
        for hooks in self._suspended:
            hooks.suspend()

    def graphing_ends(self) -> None:
        while self._suspended:
            self._suspended.pop().resume()

    def replay_begins(self, graph: torch.cuda.CUDAGraph) -> None:
        self._before = []
        if graph in self._updating or self._is_part_of_a_step(graph):
            return
        replays = (self._replays.get(graph) or 0) + 1
        self._replays[graph] = replays
        if replays <= _FIRST_REPLAYS or replays.bit_count() == 1:
            with torch_internals.unobserved():
                smallest = sorted(self._trained(), key=Tensor.numel)[:_COMPARED_TENSORS]
                self._before = [(tensor, tensor.clone()) for tensor in smallest]

    def replay_ends(self, graph: torch.cuda.CUDAGraph) -> None:
        if self._before and self._has_changed():
            self._updating.add(graph)
            self._report_gap()
        if graph in self._updating:
            self._steps.graph_stepped()

    def _is_part_of_a_step(self, graph: torch.cuda.CUDAGraph) -> bool:
        """Return whether the hooks see the step that this replay belongs to."""
        if (
            self._calls.stack
            or torch_internals.is_inside_function()
            or torch_internals.backward_id() != -1
        ):
            return True
        step = self._steps.step
        is_repeated = self._latest_steps.get(graph) is step
        self._latest_steps[graph] = step
        return bool(step.called) and not step.ended and not is_repeated

    def _trained(self) -> Iterator[Tensor]:
        """Yield what an update changes. The state changes even at a learning rate of zero."""
        tensors = [weight for weight in self._model.parameters() if weight.requires_grad]
        for hook in self._steps.optimizers:
            tensors += (each for state in hook.optimizer.state.values() for each in state.values())
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.is_cuda and tensor.numel():
                yield torch_internals.local_shard(tensor).detach()

    def _has_changed(self) -> bool:
        pairs = self._before
        self._before = []
        with torch_internals.unobserved():
            return not all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs)

    def _report_gap(self) -> None:
        recorder = self._steps.recorder
        reason = "a CUDA graph runs whole steps, and no hook sees inside it"
        if recorder.gap_reasons.get(("", None)) != reason:
            recorder.gap_reasons["", None] = reason
            warn(
                f"{reason}. Those steps are counted and timed, and what you log is recorded, but "
                "no layer or gradient is read and on_fault cannot skip them."
            )
