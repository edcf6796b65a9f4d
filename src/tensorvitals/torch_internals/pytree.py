"""Finds the tensors in a module's arguments or result."""

import dataclasses
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from tensorvitals import torch_internals

# Also what ends a container that holds itself.
_MAX_DEPTH = 8
_ATOMS = {type(None), bool, int, float, str}


def tensor_leaves(value: object) -> list[Tensor]:
    """Return the tensors in nested containers and dataclasses. A tensor's index is its slot."""
    if type(value) is Tensor:
        return [value]
    found: list[Tensor] = []
    _collect((value,), found, _MAX_DEPTH + 1)
    return found


def _collect(values: Iterable[Any], found: list[Tensor], depth: int) -> None:
    for value in values:
        # Exact types come first: this runs at every step, and `isinstance` is slow for the rest.
        if (kind := type(value)) is tuple or kind is dict:
            if depth and value:
                _collect(value if kind is tuple else list(value.values()), found, depth - 1)
        elif kind is Tensor or isinstance(value, Tensor):
            found.append(value)
        elif depth and kind not in _ATOMS:
            _collect(_children(value), found, depth - 1)


def _children(value: object) -> Iterable[object]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace):
        return list(vars(value).values())
    return torch_internals.registered_children(value) or ()
