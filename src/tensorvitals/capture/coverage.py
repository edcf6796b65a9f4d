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
_MAX_ITEMS = 256  # searched in one list or dict


class CoverageEntry(NamedTuple):
    """Something that is not recorded. An empty name is the model; no signal means all signals."""

    name: str
    signal: str | None
    reason: str


def find_gaps(
    model_index: ModelIndex,
    settings: Settings,
    module_hooks: list[ModuleHook],
    optimizers: list[OptimizerHook],
    gap_reasons: dict[tuple[str, str | None], str],
) -> list[dict[str, Any]]:
    gaps = [
        *(CoverageEntry(name, signal, reason) for (name, signal), reason in gap_reasons.items()),
        *(CoverageEntry(*gap) for gap in parallel.gaps(model_index)),
        *_gaps_in_settings(settings, model_index),
        *(gap for gap in _gaps_in_layers(model_index, module_hooks) if gap[:2] not in gap_reasons),
        *_unregistered(model_index),
        *_gaps_in_attributes(settings, module_hooks),
        *_gaps_in_updates(model_index, settings, optimizers),
    ]
    return [gap._asdict() for gap in gaps]


def _gaps_in_settings(settings: Settings, model_index: ModelIndex) -> Iterator[CoverageEntry]:
    for signal in SIGNALS:
        if signal not in settings.signals | {"input_grad", "attribute"}:
            yield CoverageEntry("", signal, "left out by `signals`")
    if settings.every > 1:
        yield CoverageEntry("", None, f"only one step in {settings.every} is recorded (`every`)")
    for layer in model_index.layers:
        if not layer.selected and is_callable(layer.module):
            yield CoverageEntry(layer.name, None, "left out by `layers` or `exclude`")


def _gaps_in_layers(
    model_index: ModelIndex, module_hooks: list[ModuleHook]
) -> Iterator[CoverageEntry]:
    hook_of = {hook.layer.name: hook for hook in module_hooks}
    for layer in model_index.layers:
        hook = hook_of.get(layer.name)
        if not layer.selected or not is_callable(layer.module):
            continue
        if hook is None:
            yield CoverageEntry(layer.name, "output", "TorchScript modules take no hooks")
        elif not hook.ran:
            yield CoverageEntry(
                layer.name, "output", "never called, or only inside a compiled function"
            )
        elif not hook.returned_tensors:
            yield CoverageEntry(layer.name, "output", "no tensor was found in its output")
        elif hook.gradients and not any(gradient.fired for gradient in hook.gradients.values()):
            yield CoverageEntry(layer.name, "output_grad", "no gradient has reached it")
    if not model_index.is_flattened:
        return
    known = {id(layer.module) for layer in model_index.layers}
    for name, module in named_layers(model_index.model):
        if id(module) not in known:
            yield CoverageEntry(name, None, "added after watch() to a model under FSDP1 or ZeRO-3")


def _unregistered(model_index: ModelIndex) -> Iterator[CoverageEntry]:
    """Find layers with trainable weights that a module keeps in a plain list or dict."""
    known = {*map(id, model_index.model.parameters())}
    for layer in model_index.layers:
        for key, held in list(vars(layer.module).items()):
            if type(held) not in (list, tuple, dict) or not held or key == "_modules":
                continue
            items = held.items() if isinstance(held, dict) else enumerate(held)
            for index, item in list(islice(items, _MAX_ITEMS)):
                weights = item.parameters() if isinstance(item, nn.Module) else ()
                if any(weight.requires_grad and id(weight) not in known for weight in weights):
                    yield CoverageEntry(join(layer.name, f"{key}[{index!r}]"), None, _UNREGISTERED)


def _gaps_in_attributes(
    settings: Settings, module_hooks: list[ModuleHook]
) -> Iterator[CoverageEntry]:
    found = {name for hook in module_hooks for name in hook.found_attributes}
    for wanted in settings.attributes:
        if wanted.rpartition(".")[2] not in found:
            yield CoverageEntry(
                wanted, "attribute", "no watched module has held a tensor by that name"
            )


def _gaps_in_updates(
    model_index: ModelIndex, settings: Settings, optimizers: list[OptimizerHook]
) -> Iterator[CoverageEntry]:
    if not optimizers and "update" in settings.signals:
        yield CoverageEntry("", "update", "watch() was given no optimizer")
    in_model = set(map(id, model_index.parameters.tensors()))
    if foreign := sum(id(weight) not in in_model for hook in optimizers for weight in hook.held()):
        yield CoverageEntry(
            "", "weight", f"{foreign} of the optimizer's parameters are not in the model"
        )


def is_callable(module: nn.Module) -> bool:
    """Return False for containers such as ModuleList, which have no `forward`."""
    return getattr(type(module), "forward", None) is not nn.Module.forward
