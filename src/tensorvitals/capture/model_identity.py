"""Recognizes the same model, within a process or across restarts of a job."""

from torch import nn

from tensorvitals import torch_internals
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.model_index import named_layers


def includes_model(outer: nn.Module, inner: nn.Module) -> bool:
    """Return whether `outer` is `inner`, wraps it, or has all of its modules with weights."""
    if id(_root(inner)) in _layer_ids(outer):
        return True
    holders = _weight_holders(inner)
    return bool(holders) and holders <= _weight_holders(outer)


def initial_learning_rates(config: WatchConfig) -> list[float] | None:
    """Return the rates that training began with, or None if a loaded state may hide them."""
    rates = []
    for optimizer in config.optimizers:
        for group in optimizer.param_groups:
            rate = group.get("initial_lr", None if optimizer.state else group.get("lr"))
            if not isinstance(rate, int | float):
                return None
            rates.append(float(rate))
    return rates or None


def _root(model: nn.Module) -> nn.Module:
    return next(named_layers(model))[1]


def _layer_ids(model: nn.Module) -> set[int]:
    return {id(module) for _, module in named_layers(model)}


def _weight_holders(model: nn.Module) -> set[int]:
    modules = (module for _, module in named_layers(model))
    return {id(module) for module in modules if len(torch_internals.own_parameters(module))}
