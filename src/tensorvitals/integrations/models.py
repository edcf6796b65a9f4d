"""Finds the models that an optimizer's weights belong to, among the modules in memory."""

from collections import defaultdict

from torch import nn
from torch.optim import Optimizer

from tensorvitals import torch_internals
from tensorvitals.core import interrupts
from tensorvitals.core.utils import caller_locals
from tensorvitals.core.utils.heap import instances_of


def held_by(*optimizers: Optimizer) -> set[int]:
    groups = (group for item in optimizers for group in getattr(item, "param_groups", ()))
    return {id(weight) for group in groups for weight in group["params"]}


def weights_of(*modules: nn.Module) -> set[int]:
    return {id(weight) for module in modules for weight in module.parameters()}


def find_models(held: set[int], entry: nn.Module | None) -> dict[str, nn.Module]:
    """Return the models that have the weights `held`, by the names that the script gives them.

    `entry` is the outermost module now running. Teachers, averaged copies and losses have none of
    those weights, and so are left out.
    """
    candidates = _Candidates(held, entry)
    roots = [module for module in candidates.members if not candidates.parents[id(module)]]
    models = [candidates.model_in(root) for root in roots]
    # Of several that share their trained weights, the one that runs is the model.
    models.sort(
        key=lambda model: (not candidates.has_entry(model), -len(candidates.held_weights(model)))
    )
    found: dict[str, nn.Module] = {}
    covered: set[int] = set()
    for model in models:
        if not candidates.held_weights(model) <= covered:
            covered |= candidates.held_weights(model)
            found[_free_name(candidates.name(model), found)] = model
    return found


def joined(models: dict[str, nn.Module]) -> nn.Module:
    return next(iter(models.values())) if len(models) == 1 else nn.ModuleDict(models)


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := torch_internals.wrapped_module(module)) is not None:
        module = inner
    return module


class _Candidates:
    """The modules that have any of the weights, with their parents."""

    def __init__(self, held: set[int], entry: nn.Module | None) -> None:
        self._entry = entry
        self._names = caller_locals.names_of(nn.Module)
        # After gc.freeze() only reachable modules can be found.
        reachable = entry.modules() if entry is not None else ()
        everything = {id(item): item for item in (*reachable, *instances_of(nn.Module))}
        self._held_weights = {key: _weights_among(item, held) for key, item in everything.items()}
        self.members = [item for key, item in everything.items() if self._held_weights[key]]
        self.parents: dict[int, list[nn.Module]] = defaultdict(list)
        for module in self.members:
            for child in module.children():
                self.parents[id(child)].append(module)

    def held_weights(self, module: nn.Module) -> set[int]:
        return self._held_weights.get(id(module), set())

    def has_entry(self, module: nn.Module) -> bool:
        return any(part is self._entry for part in module.modules())

    def model_in(self, root: nn.Module) -> nn.Module:
        """Return the innermost module under `root` that the script names and that has its weights.

        A helper, such as an EMA, may hold the model. A trained head on a frozen body is not chosen,
        since it has no variable of its own or is not called on its own.
        """
        needs_entry = self.has_entry(root)
        named = [
            part
            for part in root.modules()
            if (id(part) in self._names or part is root)
            and self.held_weights(part) == self.held_weights(root)
            and (not needs_entry or self.has_entry(part))
        ]
        return self._outermost_wrapper(named[-1])

    def name(self, model: nn.Module) -> str:
        inner = unwrapped(model)
        return self._names.get(id(model)) or self._names.get(id(inner), type(inner).__name__)

    def _outermost_wrapper(self, module: nn.Module) -> nn.Module:
        for parent in self.parents[id(module)]:
            if module is not self._entry and torch_internals.wrapped_module(parent) is module:
                return self._outermost_wrapper(parent)
        return module


def _weights_among(module: nn.Module, held: set[int]) -> set[int]:
    try:
        return weights_of(module) & held
    except Exception as error:  # it is half built, or its class overrides `parameters`
        interrupts.reraise_interrupt(error)
        return set()


def _free_name(wanted: str, taken: dict[str, nn.Module]) -> str:
    wanted = wanted.replace(".", "_")
    name = wanted
    number = 1
    while name in taken or hasattr(nn.ModuleDict(), name):
        number += 1
        name = f"{wanted}_{number}"
    return name
