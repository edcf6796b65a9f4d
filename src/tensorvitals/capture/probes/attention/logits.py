"""Computes the attention logits of a sample of queries, and each head's statistics from them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_QUERIES = 128  # in a sample, over all its sequences
_SEQUENCES = 4  # more if they are short
_MIN_LOGITS = 1 << 15  # so few cost no more than the ops' overhead
_MAX_LOGITS = 1 << 21  # unless one query has more
_MAX_KEY_VALUES = 1 << 23  # converted to float32 at once
_MAX_HEADS = 256
# A query whose logits are all below this is fully masked. Masks add -1e4 or less.
_MASKED = -9000.0


class Sample(NamedTuple):
    """Evenly spaced sequences of a batch, and queries of each. Slices need no copy and no RNG."""

    sequences: slice
    queries: slice

    @classmethod
    def of(cls, batch: int, heads: int, queries: int, keys: int) -> "Sample":
        per_query = heads * keys
        total = max(min(_QUERIES, _MAX_LOGITS // per_query), _MIN_LOGITS // per_query, 1)
        sequences = min(batch, max(min(_SEQUENCES, total // 32), total // queries, 1))
        return cls(_spaced(batch, sequences), _spaced(queries, total // sequences))

    def take(self, tensor: Tensor) -> Tensor:
        """Sample a (batch, heads, queries, any) tensor. A dimension of size 1 is broadcast."""
        tensor = tensor[(None,) * (4 - tensor.ndim)]
        sequences = self.sequences if len(tensor) > 1 else slice(None)
        return tensor[sequences, :, self.queries if tensor.shape[2] > 1 else slice(None)]

    def positions(self, queries: int, device: torch.device) -> Tensor:
        """Return the positions of the sampled queries, as a column."""
        return torch.arange(*self.queries.indices(queries), device=device)[:, None]


def by_head(tensor: Tensor) -> Tensor:
    """Return a tensor of (..., rows, columns) as (batch, heads, rows, columns)."""
    if tensor.ndim < 4:
        return tensor.reshape(-1, 1, *tensor.shape[-2:])
    if math.prod(tensor.shape[1:-2]) > _MAX_HEADS:  # windows or frames, and not groups of heads
        return tensor.flatten(0, -4)
    return tensor.flatten(1, -3)


def products(query: Tensor, key: Tensor, scale: float | None) -> tuple[Sample, Tensor]:
    """Return a sample, and its queries' scaled products with all keys, in float32 or wider.

    Both tensors are (batch, heads, positions, features). Heads of the keys may be shared by groups.
    """
    batch, heads, queries, features = query.shape
    sample = Sample.of(batch, heads, queries, key.shape[2])
    dtype = torch.promote_types(query.dtype, torch.float32)
    query = sample.take(query).to(dtype) * (features**-0.5 if scale is None else scale)
    key = key[sample.sequences] if len(key) > 1 else key
    grouped = query.reshape(len(query), key.shape[1], -1, features)
    length = max(_MAX_KEY_VALUES * key.shape[2] // key.numel(), 1)
    parts = [grouped @ part.to(dtype).mT for part in key.split(length, 2)]
    logits = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    return sample, logits.view(*query.shape[:3], -1)


def masked(logits: Tensor, mask: Tensor) -> Tensor:
    """Apply a mask that is True where a query may attend, or that is to be added."""
    return logits.where(mask, -math.inf) if mask.dtype == torch.bool else logits + mask


def of_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return sampled logits for the arguments of `scaled_dot_product_attention`."""
    if enable_gqa and query.ndim == 3:
        query = query[None]
        key = key[None]
    if query.ndim != 4 or key.ndim != 4 or len(key) > len(query) or key.shape[1] > query.shape[1]:
        if enable_gqa:
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
        if attn_mask is not None and attn_mask.ndim > 2:
            attn_mask = by_head(attn_mask.expand(*leading, -1, -1))
        query = by_head(query.expand(*leading, -1, -1))
        key = by_head(key.expand(*leading, -1, -1))
    sample, logits = products(query, key, scale)
    if attn_mask is not None:
        logits = masked(logits, sample.take(attn_mask))
    if is_causal:
        keys = torch.arange(key.shape[2], device=key.device)
        logits = masked(logits, keys <= sample.positions(query.shape[2], key.device))
    return logits


def of_scores(scores: Tensor, maxima: Tensor | None) -> Tensor:
    """Return a sample of a softmax's input, which is (batch, heads, queries, keys).

    `maxima` are each query's, if the model took them, as it does to subtract them for stability.
    """
    sample = Sample.of(*scores.shape)
    logits = sample.take(scores).to(torch.promote_types(scores.dtype, torch.float32))
    if maxima is None:
        return logits
    maxima = sample.take(maxima.reshape(*scores.shape[:3], 1))
    return logits + maxima * (logits.amax(-1, keepdim=True) <= 0)


def head_statistics(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each head's largest logit and mean entropy, in nats, without masked queries."""
    peaks = logits.amax(-1)
    is_masked = peaks < _MASKED
    # Not `torch.special.entr`, which compiles a kernel at its first call on a GPU.
    weights = logits.softmax(-1)
    entropies = -(weights * weights.clamp(min=1e-30).log_()).sum(-1).masked_fill_(is_masked, 0)
    counts = is_masked.logical_not_().sum((0, 2))
    return peaks.amax((0, 2)), entropies.sum((0, 2)) / counts


def _spaced(size: int, count: int) -> slice:
    stride = -(-size // count)
    return slice(stride // 2, size, stride)
