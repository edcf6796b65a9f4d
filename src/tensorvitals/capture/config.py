"""The model, optimizers and settings of one call of `watch`."""

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensorvitals.capture.hooks.optimizer import check_optimizers
from tensorvitals.capture.model_index import Layer, ModelIndex, is_deepspeed
from tensorvitals.capture.probes.listener import check_probes, signals_of
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.settings import as_tuple, check_settings
from tensorvitals.core.errors import UsageError


class WatchConfig:
    """The validated arguments of `watch`. Creating one does not change the model."""

    def __init__(
        self, model: nn.Module, optimizer: Any, probes: Any = None, **options: Any
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(
                f"watch() takes a torch.nn.Module, but got a {type(model).__name__}. "
                "To watch several, put them in an nn.ModuleDict."
            )
        # DeepSpeed's optimizers take no hooks, and step their inner optimizer once per group.
        own = [item for item in as_tuple(optimizer) if not _is_deepspeed_optimizer(item)]
        self.optimizers = check_optimizers(own)
        self.settings = check_settings(**options)
        self.probes = check_probes(probes)
        self.probe_signals = signals_of(self.probes)
        self.model_index = ModelIndex(model, self.settings)
        self.model_index.check_selectors()

    def hooked_layers(self) -> list[Layer]:
        """Return the layers to hook, unselected ones too: a call of any can begin a step."""
        layers = self.model_index.layers
        return [layer for layer in layers if not isinstance(layer.module, torch.jit.ScriptModule)]

    def attributes_of(self, layer: Layer) -> list[str]:
        """Return the attributes to record: `"v"` in selected layers, `"lif*.v"` in matches."""
        wanted = (name.rpartition(".") for name in self.settings.attributes)
        return sorted(
            {
                attribute
                for pattern, _, attribute in wanted
                if (fnmatchcase(layer.name, pattern) if pattern else layer.selected)
            }
        )

    def labelled_optimizers(self) -> list[tuple[str, Optimizer]]:
        several = len(self.optimizers) > 1
        return [(f"{i}." if several else "", item) for i, item in enumerate(self.optimizers)]

    def series_of(self, signal: str, recorder: Recorder) -> list[int]:
        """Return the series of each parameter, or buffer, and -1 for one that is left out."""
        refs = self.model_index.buffers if signal == "buffer" else self.model_index.parameters
        wanted = signal in self.settings.signals
        return [
            recorder.series(ref.name, signal) if wanted and ref.selected else -1
            for ref in refs.refs
        ]

    def describe(self) -> dict[str, Any]:
        return {
            "modules": self.model_index.describe(),
            "optimizers": [_describe_optimizer(item) for item in self.optimizers],
            "watch": self.settings.describe(),
        }


def _is_deepspeed_optimizer(optimizer: Any) -> bool:
    wrappers = optimizer, getattr(optimizer, "optimizer", None)  # Accelerate adds a wrapper
    return any(is_deepspeed(o, n) for o in wrappers for n in ("DeepSpeedOptimizer", "ZeRoOffload"))


def _describe_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    groups = [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]
    return {"type": type(optimizer).__name__, "groups": groups}
