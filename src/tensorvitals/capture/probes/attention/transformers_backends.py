"""Reads the attention of transformers' flash and flex back ends, whose kernels show no logits."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals.capture.probes.attention.logits import Sample, masked, products


class BackendWrappers:
    """Wraps those back ends in transformers' attention interface, between `install` and `remove`.

    `run` is called in place of each, with a function that returns a sample of the call's logits,
    and a function that makes the call.
    """

    def __init__(self, run: Callable[[Callable[[], Tensor], Callable[[], Any]], Any]) -> None:
        self._run = run
        self._originals: dict[str, Any] = {}
        self._interface: Any = None

    def install(self) -> None:
        modeling = sys.modules.get("transformers.modeling_utils")
        self._interface = getattr(modeling, "ALL_ATTENTION_FUNCTIONS", {})
        for name, original in list(self._interface.items()):
            read = _flex_logits if name == "flex_attention" else _flash_logits
            if (name == "flex_attention" or "flash" in name) and "paged" not in name:
                self._originals.setdefault(name, original)
                self._interface[name] = functools.partial(self._call, read, self._originals[name])

    def remove(self) -> None:
        while self._originals:
            name, original = self._originals.popitem()
            self._interface.pop(name)  # only the override; the shared mapping keeps its own
            if self._interface.get(name) is not original:
                self._interface[name] = original

    def _call(
        self, read: Callable[..., Tensor], backend: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return self._run(lambda: read(*args, **kwargs), lambda: backend(*args, **kwargs))


def _capped_products(query: Tensor, key: Tensor, options: dict[str, Any]) -> tuple[Sample, Tensor]:
    sample, logits = products(query, key, options.get("scaling"))
    if cap := options.get("softcap"):
        logits = cap * torch.tanh(logits / cap)
    return sample, logits


def _flex_logits(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Tensor:
    sample, logits = _capped_products(query, key, options)
    if (bias := options.get("position_bias")) is not None:
        logits = logits + sample.take(bias)
    if isinstance(attention_mask, Tensor):
        return logits + sample.take(attention_mask)[:, :1, :, : key.shape[2]]
    if attention_mask is None:
        return logits
    arange = functools.partial(torch.arange, device=query.device)
    allowed = attention_mask.mask_mod(
        arange(len(query))[sample.sequences].view(-1, 1, 1, 1),
        arange(query.shape[1]).view(1, -1, 1, 1),
        sample.positions(query.shape[2], query.device)[None, None],
        arange(key.shape[2]).view(1, 1, 1, -1),
    )
    return masked(logits, allowed)


def _flash_logits(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Tensor:
    sample, logits = _capped_products(query, key, options)
    queries = query.shape[2]
    keys = torch.arange(key.shape[2], device=key.device)
    rows = sample.positions(queries, key.device)
    behind = rows + (len(keys) - queries) - keys  # the last query is at the last key
    is_causal = options.get("is_causal")
    if getattr(module, "is_causal", False) if is_causal is None else is_causal:
        logits = masked(logits, behind >= 0)
    if isinstance(window := options.get("sliding_window"), int):
        logits = masked(logits, behind.abs() < window)
    elif window is not None:
        before, after = (len(keys) if size < 0 else size for size in window)
        logits = masked(logits, (behind <= before) & (-behind <= after))
    if attention_mask is not None:  # (batch, keys), zero at padding
        return masked(logits, sample.take(attention_mask[:, None, None, : len(keys)]).bool())
    if len(query) > 1 or queries != len(keys):
        return logits
    # One sequence may be several documents, packed without padding.
    if (starts := options.get("cu_seq_lens_q")) is not None:
        documents = torch.bucketize(keys, starts.to(keys), right=True)
    elif (positions := options.get("position_ids")) is not None and positions.ndim == 2:
        documents = (positions[0] == positions.min()).cumsum(0)
    else:
        return logits
    return masked(logits, documents[rows] == documents)
