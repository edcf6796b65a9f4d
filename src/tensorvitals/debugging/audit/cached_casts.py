"""Finds casts of the weights that autocast cached before the optimizer changed them."""

from typing import Any

import torch

from tensorvitals import torch_internals
from tensorvitals.capture.autograd.walk import op, operands, walk
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.protocols import Sink
from tensorvitals.capture.step import Step
from tensorvitals.core.checks import Deviation
from tensorvitals.torch_internals.pytree import tensor_leaves

_INSPECTED_UPDATES = 3
_MAX_NODES = 2000


class CachedCasts(StepListener):
    """Looks for autograd nodes that cast a weight, and are older than its last update.

    Autocast keeps its casts until the outermost block ends, which a block around the loop never
    does. This reads the real graph, so it needs no sandbox.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._updates_left = _INSPECTED_UPDATES
        # The last update inside autocast: the next node's number then, and the weights' ids.
        self._update: tuple[int, set[int]] | None = None

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        if self._updates_left:
            self._updates_left -= 1
            weights = list(optimizer.held())
            if any(map(torch.is_autocast_enabled, {w.device.type for w in weights} - {"meta"})):
                self._update = torch_internals.next_node_number(), set(map(id, weights))

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if self._update is None:
            return
        first_node, weights = self._update
        self._update = None
        nodes = [root.grad_fn for root in tensor_leaves(roots) if root.grad_fn is not None]
        stale = sum(
            op(node) == "ToCopy"
            and torch_internals.node_number(node) < first_node
            and id(getattr(operands(node)[0], "variable", None)) in weights
            for node in walk(nodes, _MAX_NODES)
        )
        if stale:
            self._updates_left = 0
            evidence = (
                f"The forward of step {step.number} used {stale} casts of weights that were made "
                "before the optimizer last changed them."
            )
            deviation = Deviation(
                kind="stale_state", problem="autocast", evidence=evidence, is_certain=True
            )
            self._sink.add_fact(deviation.to_fact(step.number))
