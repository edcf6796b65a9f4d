"""Identifies modules that should take about the same time."""

import hashlib
from collections import Counter, defaultdict
from typing import Any

from torch import nn

from tensorvitals.capture.model_index import Layer
from tensorvitals.torch_internals.pytree import tensor_leaves


class ModuleSimilarity:
    """Records each module's input shapes, and groups modules that do the same work."""

    def __init__(self) -> None:
        self._inputs: dict[str, Counter[str]] = defaultdict(Counter)

    def saw_call(self, name: str, inputs: Any) -> None:
        shapes = [(t.dtype, None if t.is_nested else t.shape) for t in tensor_leaves(inputs)]
        self._inputs[name][repr(shapes)] += 1

    def key(self, layer: Layer) -> str | None:
        """Return a hash of the module's structure, input shapes and number of calls."""
        if layer.name not in self._inputs:
            return None
        structure: list[object] = [
            (_kind(part), [(weight.shape, weight.requires_grad) for weight in weights])
            for part in layer.module.modules()
            if (weights := [w for w in part.parameters(False) if not nn.parameter.is_lazy(w)])
        ]
        # With no weights to go by, only the classes say what it does.
        structure = structure or [(type(part), _kind(part)) for part in layer.module.modules()]
        described = _kind(layer.module), structure, sorted(self._inputs[layer.name].items())
        return hashlib.sha256(repr(described).encode()).hexdigest()[:12]


def _kind(module: nn.Module) -> tuple[str, str]:
    """Return the name of the torch class that the module derives from, and its settings."""
    base: Any = next(k for k in type(module).__mro__ if k.__module__.startswith("torch."))
    return base.__name__, base.extra_repr(module)
