"""Separates the model's autograd nodes from the loss's, by their sequence numbers."""

import bisect
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer, TensorRefs
from tensorvitals.capture.step import Step
from tensorvitals.torch_internals import has_gradient_hooks, next_node_number, node_number
from tensorvitals.torch_internals.pytree import tensor_leaves

if TYPE_CHECKING:
    from tensorvitals.capture.eval_mode_calls import PendingCall

_MAX_FORWARDS = 256


class ForwardNodeRanges(StepListener):
    """Keeps the range of node numbers that each training forward of the step has created."""

    def __init__(self, parameters: TensorRefs) -> None:
        self._parameters = parameters
        self._bounds: list[int] = []  # each forward's first node number, and one past its last
        self._began_at = 0

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        self._began_at = next_node_number()

    def on_forward_end(self, step: Step, output: Any) -> None:
        self._bounds += self._began_at, next_node_number()
        del self._bounds[: -2 * _MAX_FORWARDS]

    def on_pending_confirmed(self, step: Step, call: "PendingCall") -> None:
        self._bounds = sorted([*self._bounds, call.first_node, call.end_node])

    def contains_any(self, nodes: list[Any]) -> bool:
        return any(bisect.bisect(self._bounds, node_number(node)) % 2 for node in nodes)

    def on_step_end(self, step: Step) -> None:
        self._bounds.clear()

    def loss_nodes(self, roots: Any) -> list[Any] | None:
        """Return the nodes between `roots` and the model, or None if they are another model's."""
        tensors = tensor_leaves(roots)
        pending = [root.grad_fn for root in tensors]
        found: dict[Any, None] = {}
        leaves = []
        reaches_forward = False
        while pending:
            node = pending.pop()
            if node is None or node in found:
                continue
            if not (children := node.next_functions):
                leaves.append(getattr(node, "variable", None))
            elif bisect.bisect(self._bounds, node_number(node)) % 2:
                reaches_forward = True
            else:
                found[node] = None
                pending += [child for child, _ in children]
        if reaches_forward:
            return list(found)
        # The forward was compiled, or hides its graph until reentrant checkpointing repeats it.
        reaches_weights = not set(map(id, leaves)).isdisjoint(map(id, self._parameters.tensors()))
        is_hidden = self._bounds and any("Checkpoint" in node.name() for node in found)
        # A cached loss is a detached scalar, whose hook runs the model again.
        is_cached = any(
            type(leaf) is Tensor and not leaf.ndim and has_gradient_hooks(leaf)
            for leaf in (*tensors, *leaves)
            if leaf is not None and leaf.is_leaf
        )
        return [] if reaches_weights or is_hidden or is_cached else None
