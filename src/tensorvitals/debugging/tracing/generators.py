"""Finds, saves and restores the random generators that a model's modules hold."""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from tensorvitals import torch_internals

TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

_MAX_DEPTH = 3
_MAX_ITEMS = 64

# A module's name, and the keys that lead from the module to a generator.
Path = tuple[str | int, ...]


def find(modules: Iterable[tuple[str, nn.Module]]) -> dict[Path, nn.Module]:
    """Return the path of each generator in the modules' attributes, with its module."""
    return {(name, *keys): module for name, module in modules for keys in _search(module, 0)}


def get_states(found: Mapping[Path, nn.Module]) -> dict[Path, Any]:
    """Return the state of each generator, as tensors and plain containers."""
    held = {path: _follow(module, path[1:]) for path, module in found.items()}
    return {path: _get_state(value) for path, value in held.items() if _has_state(value)}


def set_states(modules: Mapping[str, nn.Module], states: Mapping[Path, Any]) -> None:
    """Give the modules' generators the states that `get_states` returned."""
    for (name, *keys), (kind, state) in states.items():
        generator = _follow(modules.get(str(name)), keys)
        if not _has_state(generator) or _get_state(generator)[0] != kind:
            continue  # the model was changed, or loaded onto another device
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)


def clone(generator: Any) -> Any:
    """Return an independent copy of a generator, or the generator itself if it has no state."""
    if isinstance(generator, torch.Generator):
        return generator.clone_state()
    return copy.deepcopy(generator) if _has_state(generator) else generator


def _has_state(value: Any) -> bool:
    return isinstance(value, TYPES) and not isinstance(value, random.SystemRandom)


def _get_state(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state()
    if isinstance(generator, random.Random):
        return "python", generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return f"{type(generator).__name__} {state['bit_generator']}", _without_arrays(state)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _search(value: Any, depth: int) -> Iterator[Path]:
    if isinstance(value, TYPES):
        yield ()
    elif depth < _MAX_DEPTH and not (depth and isinstance(value, nn.Module)):
        children = _children(value)
        for key, child in children.items() if not depth or len(children) <= _MAX_ITEMS else ():
            if type(key) in (str, int) and not torch_internals.is_module_bookkeeping(key):
                yield from ((key, *keys) for keys in _search(child, depth + 1))


def _children(value: Any) -> Mapping[Any, Any]:
    if type(value) is dict:
        return value
    if type(value) in (list, tuple):
        return dict(enumerate(value[: _MAX_ITEMS + 1]))
    # `ModelCopy` copies plain instances. It shares other objects, whose state must not be set.
    return vars(value) if is_plain_instance(value) else {}


def is_plain_instance(value: object) -> bool:
    """Return whether `value` is an instance of a Python class, with a `__dict__`."""
    kind: Any = type(value)
    return kind.__new__ is object.__new__ and bool(kind.__dictoffset__)


def _follow(value: Any, keys: Iterable[str | int]) -> Any:
    for key in keys:
        value = _children(value).get(key)
    return value
