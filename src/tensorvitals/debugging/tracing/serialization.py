"""Nested containers of tensors: mapping over them, and writing them as JSON without pickle."""

import collections
import copy
import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tensorvitals.core.errors import ReplayError
from tensorvitals.debugging.tracing.rng_autocast import usable_device
from tensorvitals.torch_internals.pytree import tensor_leaves

ATOMS = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_MAX_DEPTH = 8


def tree_map(
    value: Any,
    on_tensor: Callable[[Tensor], Any],
    on_other: Callable[[Any], Any] = lambda other: other,
    depth: int = 0,
) -> Any:
    """Return a copy of the containers in `value`, with its tensors and unknown objects mapped."""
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
    if _is_namedtuple(kind):
        return tuple.__new__(kind, [inner(item) for item in value])
    if isinstance(value, dict | collections.UserDict):
        mapping: MutableMapping[Any, Any] = copy.copy(value)
        for key, item in value.items():
            mapping[key] = inner(item)
        return mapping
    if _is_record(value):
        record = copy.copy(value)
        for name, item in _fields(value).items():
            object.__setattr__(record, name, inner(item))
        return record
    return on_other(value)


def are_equal(first: Any, second: Any) -> bool:
    """Whether both hold tensors, and the same ones."""
    ours = tensor_leaves(first)
    theirs = tensor_leaves(second)
    return len(ours) == len(theirs) > 0 and all(
        a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(ours, theirs, strict=True)
    )


def to_json(value: Any, store: Callable[[Tensor], str]) -> Any:
    """`store` takes each tensor, and gives the key under which it will be found."""
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        return {"tensor": store(value), "device": str(value.device), "grad": value.requires_grad}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    kind = type(value)
    origin = {"class": [kind.__module__, kind.__qualname__]}
    if _is_namedtuple(kind):
        return origin | {"namedtuple": to_json(value._asdict(), store)}
    if isinstance(value, list | tuple):
        items = [to_json(item, store) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [to_json([key, item], store) for key, item in value.items()]}
    if _is_record(value):
        return origin | {"record": to_json(_fields(value), store)}
    return {"unsaved": kind.__name__}


def from_json(data: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(data, list):
        return [from_json(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    if "unsaved" in data:
        raise ReplayError(f"the step used a {data['unsaved']}, which cannot be saved as data")
    if "tensor" in data:
        tensor = tensors[data["tensor"]].to(usable_device(data["device"]))
        return tensor.requires_grad_(data["grad"])
    if "float" in data:
        return float(data["float"])
    if "device" in data:
        return usable_device(data["device"])
    if "torch" in data:
        constant = vars(torch)[data["torch"]]
        return constant if isinstance(constant, _TORCH_CONSTANTS) else None
    if "tuple" in data:
        return tuple(from_json(data["tuple"], tensors))
    if "dict" in data:
        return dict(from_json(data["dict"], tensors))
    return _rebuild(data, from_json(data.get("namedtuple") or data["record"], tensors))


def _rebuild(data: dict[str, Any], fields: dict[str, Any]) -> Any:
    """Use the original class if it is loaded. A file never gets to import or call anything."""
    module, name = data["class"]
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if "namedtuple" in data:
        if not (isinstance(kind, type) and _is_namedtuple(kind)):
            kind = _namedtuple("Batch", fields)
        return tuple.__new__(kind, fields.values())
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return SimpleNamespace(**fields)
    record = object.__new__(kind)
    for field in dataclasses.fields(kind):
        object.__setattr__(record, field.name, fields.get(field.name))
    return record


_namedtuple: Any = collections.namedtuple


def _is_namedtuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_asdict")


def _is_record(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return isinstance(value, SimpleNamespace) or (is_instance and not callable(value))


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, SimpleNamespace):
        return dict(vars(record))
    return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}
