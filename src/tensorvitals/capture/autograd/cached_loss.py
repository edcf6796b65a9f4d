"""Recognizes GradCache, which differentiates the loss only as far as detached embeddings.

It then runs the model again, and calls backward on a surrogate: the product of the new embeddings
and the cached gradients, whose value means nothing.
"""

from typing import Any

from torch import Tensor, nn

from tensorvitals.capture.autograd.walk import builtin_op, root_nodes, walk
from tensorvitals.torch_internals.pytree import tensor_leaves
from tensorvitals.torch_internals.saved import held_by

_MAX_NODES = 1024
_SURROGATE_NODES = 6


def detached_embeddings(roots: Any) -> list[Tensor]:
    """Return the leaves of a graph that has no weights, apart from scalars like a temperature."""
    leaves = []
    for node in walk(root_nodes(roots), _MAX_NODES):
        leaf = None if node.next_functions else getattr(node, "variable", None)
        if leaf is not None and leaf.numel() > 1:
            if isinstance(leaf, nn.Parameter):
                return []
            leaves.append(leaf)
    return leaves


def is_surrogate(roots: Any, embeddings: list[Tensor]) -> bool:
    """Return whether a backward only passes the embeddings' gradients on to the model."""
    if any(root.numel() > 1 for root in tensor_leaves(roots)):
        return True
    cached = {_address(one.grad) for one in embeddings if type(one.grad) is Tensor}
    return any(
        type(factor) is Tensor and _address(factor) in cached
        for node in walk(root_nodes(roots), _SURROGATE_NODES)
        if builtin_op(node) in ("Dot", "Mul")
        for factor in held_by(node)
    )


def _address(tensor: Tensor) -> int:
    return 0 if tensor.is_sparse else tensor.untyped_storage().data_ptr()
