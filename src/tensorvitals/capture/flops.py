"""Counts a step's multiplications by weights, from each layer's output or else from tokens."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from tensorvitals.capture.model_index import Layer
from tensorvitals.core.records import SeriesKey
from tensorvitals.torch_internals import own_parameters

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
# Where layers cannot be seen, these names suggest that some layer does not get every token.
_SEES_SOME_TOKENS = re.compile(r"expert|moe|router|encoder|vision|visual|cross|shared")


class Flops(NamedTuple):
    """A count of operations, forward and backward."""

    total: int
    is_exact: bool  # else some weight's use is unknown, and was guessed


def count_flops(layers: Sequence[Layer], values: Mapping[SeriesKey, int], tokens: int) -> Flops:
    """Count the products with weights, given how many values were read in each series."""
    counts = {
        (key.name, key.signal): count
        for key, count in values.items()
        if key.mode == "train" and not key.slot
    }
    sees_layers = any(counts.get((layer.name, "output")) for layer in layers[1:] or layers)
    total = 0
    is_exact = True
    for layer in layers:
        module = layer.module
        weights = [w for w in own_parameters(module).values() if w is not None]
        if any(map(nn.parameter.is_lazy, weights)):
            is_exact = False
            continue
        if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
            continue
        is_linear = isinstance(module, nn.Linear) or "nx" in vars(module)
        # A weight whose first dimension is 1 is broadcast, like a table of positions.
        matrices = [w for w in weights if w.ndim > 1 and (len(w) > 1 or w.ndim == 2)]
        if is_linear or isinstance(module, _CONVOLUTIONS):
            del matrices[1:]
        elif matrices:
            is_exact = False
        for weight in matrices:
            if sees_layers:
                outputs = counts.get((layer.name, "output"), 0)
                is_exact &= bool(outputs) or (layer.selected and _is_idle(layer.name, counts))
                products = outputs * _fan_in(module, weight)
                passes = 1 + ((layer.name, "output_grad") in counts or weight.requires_grad)
            else:
                gets_all_tokens = is_linear and not _SEES_SOME_TOKENS.search(layer.name)
                is_exact &= gets_all_tokens and weight.requires_grad
                products = tokens * weight.numel()
                passes = 2
            total += 2 * products * (passes + weight.requires_grad)
    return Flops(total, is_exact)


def _fan_in(module: nn.Module, weight: Tensor) -> int:
    """Return the products behind one output value. A quantized weight's shape does not show it."""
    for name in ("in_features", "nx"):  # the second is that of transformers' Conv1D
        if isinstance(size := vars(module).get(name), int):
            return size
    return weight.numel() // max(len(weight), 1)


def _is_idle(name: str, counts: Mapping[tuple[str, str], int]) -> bool:
    """Return whether a layer that was not called had no part in the step, like an idle expert.

    A fused loss uses the output layer's weight without calling the layer, and it may be tied.
    """
    weight = f"{name}.weight"
    return (weight, "weight") in counts and (weight, "weight_grad") not in counts
