"""Walks nested containers of tensors, such as a module's arguments or result.

Torch's own pytree is private, and does not look into dataclasses that are not registered with it.
"""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tensorvitals import torch_internals

# Immutable types that hold no tensor.
ATOMS = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size}
_SEQUENCES = (tuple, list, collections.deque)
_MAPPINGS = (dict, Mapping)  # `dict` first, since the check of an abstract class is slow
_MAX_DEPTH = 8  # also ends the walk of a container that holds itself


def child_items(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return a container's children, each with its index, key or field name. A leaf has none."""
    if isinstance(value, _SEQUENCES):
        return enumerate(value)
    if isinstance(value, _MAPPINGS):
        return value.items()
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return record_fields(value).items()
    return enumerate(torch_internals.registered_children(value) or ())


def tensor_leaves(value: object) -> list[Tensor]:
    """Return the tensors in nested containers and dataclasses. A tensor's index is its slot."""
    if type(value) is Tensor:
        return [value]
    found: list[Tensor] = []
    if type(value) is tuple:  # such as `(args, kwargs)`, at every step
        _collect(value, found, _MAX_DEPTH)
    else:
        _collect((value,), found, _MAX_DEPTH + 1)
    return found


def _collect(values: Iterable[Any], found: list[Tensor], depth: int) -> None:
    for value in values:
        # Exact types come first: this runs at every step, and `isinstance` is slow for the rest.
        if (kind := type(value)) is tuple or kind is dict or kind is list:
            if depth and value:
                _collect(list(value.values()) if kind is dict else value, found, depth - 1)
        elif kind in ATOMS:
            continue
        elif kind is Tensor or isinstance(value, Tensor):
            found.append(value)
        elif depth:
            _collect([child for _, child in child_items(value)], found, depth - 1)


def tree_map(
    value: Any,
    on_tensor: Callable[[Tensor], Any],
    on_other: Callable[[Any], Any] = lambda other: other,
    depth: int = 0,
) -> Any:
    """Return a copy of the containers in `value`, with `on_tensor` applied to each tensor.

    `on_other` is applied to each object that is no atom and cannot be rebuilt from its children.
    """
    kind = type(value)
    if kind in ATOMS:
        return value
    if isinstance(value, Tensor):
        return on_tensor(value)

    def inner(item: Any) -> Any:
        return tree_map(item, on_tensor, on_other, depth + 1)

    if depth > _MAX_DEPTH:
        return on_other(value)
    if kind is tuple or kind is list:
        return kind([inner(item) for item in value])
    if kind is dict:
        return {key: inner(item) for key, item in value.items()}
    if is_namedtuple(kind):
        return tuple.__new__(kind, [inner(item) for item in value])
    if isinstance(value, dict | collections.UserDict):
        mapping: MutableMapping[Any, Any] = copy.copy(value)
        for key, item in value.items():
            mapping[key] = inner(item)
        return mapping
    if is_record(value):
        record = copy.copy(value)
        for name, item in record_fields(value).items():
            object.__setattr__(record, name, inner(item))
        return record
    return on_other(value)


def have_equal_tensors(first: Any, second: Any) -> bool:
    """Return whether both hold at least one tensor, and their tensors are pairwise equal."""
    left = tensor_leaves(first)
    right = tensor_leaves(second)
    return len(left) == len(right) > 0 and all(
        a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(left, right, strict=True)
    )


def total_bytes(value: Any) -> int:
    """Return the size of all tensors in `value`, counted as if they were dense."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensor_leaves(value))


def is_namedtuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_asdict")


def is_record(value: Any) -> bool:
    """Return whether `value` is a namespace or a dataclass instance that is only data."""
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return isinstance(value, SimpleNamespace) or (is_instance and not callable(value))


def record_fields(record: Any) -> dict[str, Any]:
    """Return the fields of a dataclass or a namespace, by name."""
    if isinstance(record, SimpleNamespace):
        return dict(vars(record))
    return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}
