"""Predicts a device-side assert, which would end the training, where a CPU would only raise.

Evaluated code can get other indices or probabilities than the real step had, as from an attribute
that has changed since.
"""

from typing import Any

import torch
from torch import Tensor

from tensorvitals.debugging.tracing.op_tracer import named_operands, op_name


def would_assert(op: Any, args: Any, kwargs: Any) -> bool:
    """Return whether an op has an index or a probability that is out of range."""
    name = op_name(op).removeprefix("unsafe_")
    operands = named_operands(op, args, kwargs)
    x: Any = operands.get("self")
    if name in ("index", "index_put", "index_put_impl"):
        return not _indices_fit(x, operands["indices"])
    if name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        return not _is_within(operands["indices"], 0, len(operands["weight"]) - 1)
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        target = operands["target"]
        classes = x.size(min(x.dim() - 1, 1))
        return not _is_within(target[target != operands["ignore_index"]], 0, classes - 1)
    if isinstance(index := operands.get("index"), Tensor) and x is not None and x.dim():
        if "dim" in operands:  # such as `gather`, `scatter` and `index_select`
            return not _is_within(index, 0, x.size(operands["dim"]) - 1)
        return not _is_within(index, -x.numel(), x.numel() - 1)  # `take` and `put`
    if name == "multinomial":
        return not (_is_within(x, 0, torch.finfo(x.dtype).max) and bool((x.sum(-1) > 0).all()))
    if name == "binary_cross_entropy":
        return not (_is_within(x, 0, 1) and _is_within(operands["target"], 0, 1))
    if name == "bernoulli":
        probs = operands.get("p", None if op.overloadpacket is torch.ops.aten.bernoulli_ else x)
        return isinstance(probs, Tensor) and not _is_within(probs, 0, 1)
    return name == "assert_async" and not x


def _indices_fit(x: Tensor, indices: list[Tensor | None]) -> bool:
    dim = 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dim += index.dim()
            continue
        if index is not None and not _is_within(index, -x.size(dim), x.size(dim) - 1):
            return False
        dim += 1
    return True


def _is_within(values: Tensor, low: float, high: float) -> bool:
    return bool(((values >= low) & (values <= high)).all())
