"""Lists what is not being recorded, and why."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from torch import nn

from tensorvitals.capture import parallel
from tensorvitals.capture.hooks.module import ModuleHook
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.model_index import ModelIndex, join, named_layers
from tensorvitals.capture.settings import Settings
from tensorvitals.core.records import SIGNALS

COMPILED = "it runs inside torch.compile; inside_compiled=True records it"
_UNREGISTERED = "in a plain list or dict, so not in model.parameters(); use nn.ModuleList"
_MAX_ITEMS = 256  # of one list


class Gap(NamedTuple):
    name: str
    signal: str | None
    reason: str


def find_gaps(
    model_index: ModelIndex,
    settings: Settings,
    taps: list[ModuleHook],
    optimizers: list[OptimizerHook],
    unread: dict[tuple[str, str | None], str],
) -> list[dict[str, Any]]:
    gaps = [
        *(Gap(name, signal, reason) for (name, signal), reason in unread.items()),
        *(Gap(*gap) for gap in parallel.gaps(model_index)),
        *_gaps_in_settings(settings, model_index),
        *(gap for gap in _gaps_in_layers(model_index, taps) if gap[:2] not in unread),
        *_unregistered(model_index),
        *_gaps_in_attributes(settings, taps),
        *_gaps_in_updates(model_index, settings, optimizers),
    ]
    return [gap._asdict() for gap in gaps]


def _gaps_in_settings(settings: Settings, model_index: ModelIndex) -> Iterator[Gap]:
    for signal in SIGNALS:
        if signal not in settings.signals | {"input_grad", "attribute"}:
            yield Gap("", signal, "left out by `signals`")
    if settings.every > 1:
        yield Gap("", None, f"only one step in {settings.every} is recorded (`every`)")
    for layer in model_index.layers:
        if not layer.selected and is_callable(layer.module):
            yield Gap(layer.name, None, "left out by `layers` or `exclude`")


def _gaps_in_layers(model_index: ModelIndex, taps: list[ModuleHook]) -> Iterator[Gap]:
    tap_of = {tap.layer.name: tap for tap in taps}
    for layer in model_index.layers:
        tap = tap_of.get(layer.name)
        if not layer.selected or not is_callable(layer.module):
            continue
        if tap is None:
            yield Gap(layer.name, "output", "TorchScript modules take no hooks")
        elif not tap.ran:
            yield Gap(layer.name, "output", "never called, or only inside a compiled function")
        elif not tap.gave_tensors:
            yield Gap(layer.name, "output", "it returned no tensor that we can find")
        elif tap.gradients and not any(gradient.fired for gradient in tap.gradients.values()):
            yield Gap(layer.name, "output_grad", "no gradient has reached it")
    if not model_index.is_flattened:
        return
    known = {id(layer.module) for layer in model_index.layers}
    for name, module in named_layers(model_index.model):
        if id(module) not in known:
            yield Gap(name, None, "added after watch() to a model under FSDP1 or ZeRO-3")


def _unregistered(model_index: ModelIndex) -> Iterator[Gap]:
    """Finds layers with weights of their own that a module keeps in a plain list or dict."""
    known = {*map(id, model_index.model.parameters())}
    for layer in model_index.layers:
        for key, held in list(vars(layer.module).items()):
            if type(held) not in (list, tuple, dict) or not held or key == "_modules":
                continue
            items = held.items() if isinstance(held, dict) else enumerate(held)
            for index, item in list(islice(items, _MAX_ITEMS)):
                weights = item.parameters() if isinstance(item, nn.Module) else ()
                if any(weight.requires_grad and id(weight) not in known for weight in weights):
                    yield Gap(join(layer.name, f"{key}[{index!r}]"), None, _UNREGISTERED)


def _gaps_in_attributes(settings: Settings, taps: list[ModuleHook]) -> Iterator[Gap]:
    found = {name for tap in taps for name in tap.found_attributes}
    for wanted in settings.attributes:
        if wanted.rpartition(".")[2] not in found:
            yield Gap(wanted, "attribute", "no watched module has held a tensor by that name")


def _gaps_in_updates(
    model_index: ModelIndex, settings: Settings, optimizers: list[OptimizerHook]
) -> Iterator[Gap]:
    if not optimizers and "update" in settings.signals:
        yield Gap("", "update", "watch() was given no optimizer")
    ours = set(map(id, model_index.parameters.tensors()))
    if strangers := sum(id(weight) not in ours for tap in optimizers for weight in tap.held()):
        yield Gap("", "weight", f"{strangers} of the optimizer's parameters are not in the model")


def is_callable(module: nn.Module) -> bool:
    """False for a ModuleList and its like, which only hold other modules."""
    return getattr(type(module), "forward", None) is not nn.Module.forward
