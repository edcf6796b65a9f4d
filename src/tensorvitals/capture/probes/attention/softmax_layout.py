"""Tells a hand-written attention's softmax from others by its shape, and finds its heads."""

import torch
from torch import Size, Tensor, nn

from tensorvitals.capture.probes.attention.logits import by_head

_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads")
_MAX_HEADS = 128


def is_softmax_of(product: Size, scores: Tensor, dim: int) -> bool:
    """Return whether a softmax over `dim` normalises a batched matrix product of this shape."""
    keys = scores.shape[dim] if scores.ndim > 2 else 0
    rows = scores.numel() // max(keys, 1)
    # An attention sink is one more column.
    return keys > 1 and any(
        keys - size in (0, 1) and rows * size == product.numel() for size in product[1:]
    )


def arrange(scores: Tensor, dim: int, product: Size, module: nn.Module, batch: Size) -> Tensor:
    """Return a softmax's input as (batch, heads, queries, keys).

    Args:
        scores: The softmax's input.
        dim: The dimension of the keys.
        product: The shape of the matrix product that it came from.
        module: The module that runs the attention.
        batch: The shape of the model's first input.
    """
    if scores.ndim == 4 and dim % 4 == 1 and scores.shape[2:].numel() == product[0]:
        return scores.permute(2, 3, 0, 1)  # from (queries, keys, batch, heads)
    scores = scores.movedim(dim, -1)
    if scores.ndim == 3:
        return torch.unflatten(scores, 0, (-1, _folded_heads(scores, module, batch)))
    if scores.shape[-2] not in product[1:] and scores.shape[-3] in product[1:]:
        scores = scores.transpose(-2, -3)  # from (batch, queries, heads, keys)
    return by_head(scores)


def _folded_heads(scores: Tensor, module: nn.Module, batch: Size) -> int:
    """Return how many heads are folded into the first dimension of (any, queries, keys)."""
    if isinstance(module, nn.MultiheadAttention):
        return int(module.num_heads)
    size = len(scores)
    if batch[:1] == (size,):
        return 1
    for name in _HEAD_COUNTS:
        if isinstance(heads := vars(module).get(name), int) and heads > 0 and not size % heads:
            return heads
    is_same_sequence = batch[1:2] == scores.shape[1:2] and batch[0] and not size % batch[0]
    return size // batch[0] if is_same_sequence and size <= _MAX_HEADS * batch[0] else 1
