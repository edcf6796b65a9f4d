"""Keeps sampled rows of a module's output on its autograd node, for a search from the loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from tensorvitals.capture.autograd.walk import Node, source_of


class Mark(NamedTuple):
    """Some rows of an output. They are freed with the graph."""

    name: str
    rows: Tensor
    size: int  # of the whole output


def mark(key: str, name: str, tensor: Tensor, most: int) -> int:
    """Copy at most `most` evenly spaced rows along the last axis. Return the values copied."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not (is_plain and tensor.is_floating_point() and tensor.numel()):
        return 0
    if tensor.ndim > 2 and not tensor.is_contiguous():
        return 0
    if tensor.grad_fn is None or find(key, node := source_of(tensor.grad_fn)) is not None:
        return 0  # an inner module has returned it too
    if hasattr(node, "variable"):  # a weight's node would outlive the graph
        return 0
    rows = tensor.detach().flatten(0, -2)
    # An odd stride does not meet the same position of every sequence.
    rows = rows[:: -(-len(rows) // most) | 1].to(torch.float32, copy=True)
    node.metadata[key] = Mark(name, rows, tensor.numel())
    return rows.numel()


def find(key: str, node: Node) -> Mark | None:
    found: Mark | None = node.metadata.get(key)
    return found
