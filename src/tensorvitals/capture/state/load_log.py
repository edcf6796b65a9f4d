"""Keeps the results of `load_state_dict` until a run reads them.

The log belongs to the process, because `tensorvitals run` sees loads before it knows the model.
"""

import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer

from tensorvitals.core import interrupts
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.core.utils.weak import WeakKeyDict
from tensorvitals.torch_internals import version_of

_MAX_LOADS = 4096  # some libraries load one tensor at a time
_MAX_VERSIONED_LOADS = 64
_LIBRARIES = ("tensorvitals.", "torch.")


@dataclass(eq=False)
class Load:
    """One call of `load_state_dict`. It holds no tensor, and does not keep the module alive."""

    module: weakref.ref[nn.Module]
    result: object
    matched: int
    missing: list[str]
    unexpected: list[str]
    renamed: int  # unexpected tensors that have the shape of a missing one
    source: str
    versions: dict[str, int]  # of the weights, as the load left them
    checkpoint: int  # a hash of its keys


_loads: deque[Load] = deque(maxlen=_MAX_LOADS)
# An optimizer's type and rate, and the line that loaded its state. The key is the storage of its
# first weight, since `swap_tensors` refuses a tensor that has a weak reference.
_optimizer_loads = WeakKeyDict[object, tuple[tuple[type, object], str]]()


def logged(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `Module.load_state_dict` so that each call is logged."""

    def load_state_dict(self: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, state_dict, *args, **kwargs)
        if not (is_compiling() or is_replaying()):
            with interrupts.suppress(Exception):  # the load has succeeded, whatever happens here
                _add(self, state_dict, result)
        return result

    return load_state_dict


def logged_optimizer(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Optimizer.load_state_dict` so that each call that loads any state is logged."""

    def load_state_dict(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        with interrupts.suppress(Exception):
            _optimizer_loads[_key(self)] = _settings(self), _caller() if self.state else ""

    return load_state_dict


def load_for(optimizer: Optimizer) -> str | None:
    """Return the line that loaded state into this optimizer, or into one just like it."""
    with interrupts.suppress(Exception):  # a weight may have no storage
        if (load := _optimizer_loads.get(_key(optimizer))) and load[0] == _settings(optimizer):
            return load[1] or None
    return None


def _key(optimizer: Optimizer) -> object:
    return optimizer.param_groups[0]["params"][0].untyped_storage()


def _settings(optimizer: Optimizer) -> tuple[type, object]:
    group = optimizer.param_groups[0]
    rate = group.get("initial_lr", group.get("lr"))
    return type(optimizer), rate if isinstance(rate, float) else None


def take(is_wanted: Callable[[nn.Module], bool]) -> list[tuple[nn.Module, Load]]:
    """Remove and return the loads into the wanted modules, oldest first."""
    taken = []
    others: dict[int, Load] = {}  # their models may be watched later
    while _loads:
        load = _loads.popleft()
        if (module := load.module()) is not None and is_wanted(module):
            taken.append((module, load))
        elif module is not None:
            others[id(module)] = load
    _loads.extend(others.values())  # only the latest of each, or a target network would fill it
    return taken


def written_since(load: Load) -> list[str]:
    """Return the weights that were changed in place after the load, other than through `.data`."""
    now = _versions(module) if (module := load.module()) is not None else {}
    return [name for name, version in load.versions.items() if now.get(name, 0) > version]


def _add(module: nn.Module, state_dict: Any, result: Any) -> None:
    missing, unexpected = result
    if _loads and _loads[-1].result is result:
        return  # two wrappers have seen this call
    renamed = 0
    if missing and unexpected:
        own = dict(module.named_parameters()) | dict(module.named_buffers())
        renamed = (_shapes(own, missing) & _shapes(state_dict, unexpected)).total()
    matched = max(len(state_dict) - len(unexpected), 0)
    keys = list(missing), list(unexpected)  # the caller may edit its own
    checkpoint = hash(tuple(state_dict))
    load = Load(weakref.ref(module), result, matched, *keys, renamed, _caller(), {}, checkpoint)
    _loads.append(load)
    if len(_loads) <= _MAX_VERSIONED_LOADS:
        load.versions = _versions(module)


def _versions(module: nn.Module) -> dict[str, int]:
    weights = module.named_parameters()
    return {name: version_of(w) for name, w in weights if not nn.parameter.is_lazy(w)}


def _shapes(tensors: Any, keys: list[str]) -> Counter[tuple[int, ...]]:
    values = map(tensors.get, keys)
    return Counter(
        tuple(value.shape)
        for value in values
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    )


def _caller() -> str:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
