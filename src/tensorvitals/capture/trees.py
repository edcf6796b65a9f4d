"""Finds the tensors in a module's arguments or result."""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace

from torch import Tensor

from tensorvitals import torch_internals

# Also what ends a container that holds itself.
_MAX_DEPTH = 8
_ATOMS = {type(None), bool, int, float, str}


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors in nested containers and dataclasses. A tensor's index is its slot."""
    found: list[Tensor] = []
    _collect(value, found, _MAX_DEPTH)
    return found


def _collect(value: object, found: list[Tensor], depth: int) -> None:
    for child in _children(value) if not isinstance(value, Tensor) else (value,):
        if isinstance(child, Tensor):
            found.append(child)
        elif depth and type(child) not in _ATOMS:
            _collect(child, found, depth - 1)


def _children(value: object) -> tuple[object, ...] | list[object]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace):
        return list(vars(value).values())
    return torch_internals.registered_children(value) or ()
