"""Describes the modules, their modes, and which optimizer trains each parameter."""

from typing import Any

from torch import nn

from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.model_index import ModelIndex

# Optimizers whose eps is added to the size of the gradient. Adafactor's and Muon's are not.
_ADAPTIVE = ("Adam", "RMSprop", "Adagrad")


def module_types(model_index: ModelIndex) -> dict[str, str]:
    return {layer.name: _builtin_type(layer.module) for layer in model_index.layers}


def parameters_signature(model_index: ModelIndex, optimizers: list[OptimizerHook]) -> object:
    """Return a cheap value that changes whenever the result of `parameters` would."""
    own = [p if p is None else (id(p), p.requires_grad, p.dtype) for p in _tensors(model_index)]
    return own, [list(map(id, hook.held())) for hook in optimizers]


def parameters(
    model_index: ModelIndex, optimizers: list[tuple[str, OptimizerHook]]
) -> dict[str, Any]:
    holders: dict[int, tuple[str, float | None]] = {}
    for label, hook in optimizers:
        is_adaptive = any(word in type(hook.optimizer).__name__ for word in _ADAPTIVE)
        for index, group in enumerate(hook.optimizer.param_groups):
            eps = group.get("eps") if is_adaptive else None
            holder = f"{label}{index}", eps if isinstance(eps, float) else None
            holders.update(dict.fromkeys(map(id, group["params"]), holder))
    rows = [
        [
            ref.name,
            str(tensor.dtype).removeprefix("torch."),
            0 if nn.parameter.is_lazy(tensor) else tensor.dim(),
            tensor.requires_grad,
            *holders.pop(id(tensor), (None, None)),
        ]
        for ref, tensor in zip(model_index.parameters.refs, _tensors(model_index), strict=True)
        if tensor is not None
    ]
    return {"parameters": rows, "optimizers": len(optimizers), "strays": len(holders)}


class EvalModeFinder:
    """Finds the submodules in eval mode that contain dropout or normalization with statistics."""

    def __init__(self, model_index: ModelIndex) -> None:
        self._modules = {layer.name: layer.module for layer in model_index.layers}
        self._sensitive = [
            (layer.name, layer.module, role)
            for layer in model_index.layers
            if (role := _role(layer.module))
        ]

    def parts_in_eval(self) -> list[dict[str, Any]]:
        parts: dict[str, dict[str, Any]] = {}
        for name, module, role in self._sensitive:
            # A layer that is in eval mode while its parent is not was put there on purpose.
            if not module.training and (part := self._widest_in_eval(name)) != name:
                parts.setdefault(part, {"name": part, "dropout": [], "norm": []})[role].append(name)
        return list(parts.values())

    def _widest_in_eval(self, name: str) -> str:
        while name and not self._modules[above := name.rpartition(".")[0]].training:
            name = above
        return name


def _role(module: nn.Module) -> str | None:
    # Not through `getattr`, which would run the model's own `__getattr__` and properties.
    attributes = vars(module)
    if attributes.get("track_running_stats") is True:
        return "norm"
    is_dropout = "Dropout" in _builtin_type(module)
    rate = attributes.get("p" if is_dropout else "dropout")
    return "dropout" if isinstance(rate, float) and rate > 0 else None


def _builtin_type(module: nn.Module) -> str:
    return next(c.__name__ for c in type(module).__mro__ if c.__module__.startswith("torch."))


def _tensors(model_index: ModelIndex) -> tuple[Any, ...]:
    return model_index.parameters.tensors()
