"""Gathers each call's gradients, and reports the calls in a full backward hook's order."""

import bisect
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from tensorvitals.core.utils.weak import WeakValueDict
from tensorvitals.torch_internals import backward_id
from tensorvitals.torch_internals.monitoring import at_end_of_backward


@dataclass
class CallGradients:
    """One call's gradients, by position among its arguments and its results."""

    inputs: dict[int, Tensor] = field(default_factory=dict)
    outputs: dict[int, Tensor | None] = field(default_factory=dict)
    hooks_fired: int = 0

    def add_input(self, position: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            earlier = self.inputs.get(position)
            self.inputs[position] = gradient if earlier is None else earlier + gradient


@dataclass(eq=False)
class MonitoredCall:
    """One forward of one module. The graph holds it, so it must hold no node or tensor."""

    priority: int  # the highest is reported first
    first_node: int  # once backward is at a lower number, no call inside this one is to come
    report: Callable[[CallGradients], None]
    hooks: int = 0


class _BackwardPass:
    """The calls that have received gradients in one backward, and are not yet reported."""

    def __init__(self) -> None:
        self.gradients: dict[MonitoredCall, CallGradients] = {}
        self.waiting: list[MonitoredCall] = []

    def report_complete(self, node_number: int) -> None:
        """Report the finished calls now, so that a function that reduces gradients frees them."""
        while self.waiting:
            call = self.waiting[-1]
            if call.first_node <= node_number or self.gradients[call].hooks_fired < call.hooks:
                return
            call.report(self.gradients.pop(self.waiting.pop()))

    def report_all(self) -> None:
        while self.waiting:
            call = self.waiting.pop()
            call.report(self.gradients.pop(call))


class BackwardCollector:
    """Collects one monitor's gradients for each running backward. Reentrant checkpoints nest."""

    def __init__(self) -> None:
        # Only autograd holds a pass strongly, so one that fails leaves nothing behind.
        self._running = WeakValueDict[int, _BackwardPass]()
        self._lock = threading.RLock()  # each device has a thread

    def update(
        self, call: MonitoredCall, node_number: int, store: Callable[[CallGradients], None]
    ) -> None:
        """Let `store` add to a call's gradients. A hook on node `node_number` calls this."""
        with self._lock:
            backward = self._running.get(backward_id())
            if backward is None:
                for outer in self._running.values():
                    outer.report_complete(-1)
                backward = _BackwardPass()
                self._running[backward_id()] = backward
                at_end_of_backward(backward.report_all)
            if call not in backward.gradients:
                backward.gradients[call] = CallGradients()
                bisect.insort(backward.waiting, call, key=lambda one: one.priority)
            store(backward.gradients[call])
            backward.report_complete(node_number)
