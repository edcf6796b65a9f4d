"""Tells the model's part of an autograd graph from the rest, by when each node was made."""

import bisect
from typing import Any

from tensorvitals.capture.model_index import TensorRefs
from tensorvitals.torch_internals import next_node_number, node_number
from tensorvitals.torch_internals.pytree import tensor_leaves

_MAX_FORWARDS = 256


class ForwardNodeRanges:
    def __init__(self, parameters: TensorRefs) -> None:
        self._parameters = parameters
        self._bounds: list[int] = []  # each forward's first node number, and one past its last
        self._began_at = 0

    def forward_begins(self) -> None:
        self._began_at = next_node_number()

    def forward_ends(self) -> None:
        self._bounds += self._began_at, next_node_number()
        del self._bounds[: -2 * _MAX_FORWARDS]

    def add_forward(self, first: int, end: int) -> None:
        """Add a forward that ran earlier, by the numbers of its nodes."""
        self._bounds = sorted([*self._bounds, first, end])

    def contains_any(self, nodes: list[Any]) -> bool:
        return any(bisect.bisect(self._bounds, node_number(node)) % 2 for node in nodes)

    def step_ends(self) -> None:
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
        is_ours = not set(map(id, leaves)).isdisjoint(map(id, self._parameters.tensors()))
        is_hidden = self._bounds and any("Checkpoint" in node.name() for node in found)
        return [] if is_ours or is_hidden else None
