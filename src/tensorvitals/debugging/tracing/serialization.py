"""Encodes nested containers of tensors as JSON, and decodes them, without pickle."""

import collections
import dataclasses
import math
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tensorvitals.core.errors import ReplayError
from tensorvitals.debugging.tracing.rng_autocast import usable_device
from tensorvitals.torch_internals.pytree import is_namedtuple, is_record, record_fields

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def to_json(value: Any, store: Callable[[Tensor], str]) -> Any:
    """Encode `value` as JSON data. `store` saves each tensor, and returns its key."""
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
    if is_namedtuple(kind):
        return origin | {"namedtuple": to_json(value._asdict(), store)}
    if isinstance(value, list | tuple):
        items = [to_json(item, store) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [to_json([key, item], store) for key, item in value.items()]}
    if is_record(value):
        return origin | {"record": to_json(record_fields(value), store)}
    return {"unsaved": kind.__name__}


def from_json(data: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Decode the result of `to_json`. Raises `ReplayError` if it had to leave out an object."""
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
    """Rebuild a namedtuple or a record, with its original class if that is already imported.

    A file never causes an import or a call.
    """
    module, name = data["class"]
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if "namedtuple" in data:
        if not (isinstance(kind, type) and is_namedtuple(kind)):
            kind = _namedtuple("Batch", fields)
        return tuple.__new__(kind, fields.values())
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return SimpleNamespace(**fields)
    record = object.__new__(kind)
    for field in dataclasses.fields(kind):
        object.__setattr__(record, field.name, fields.get(field.name))
    return record


_namedtuple: Any = collections.namedtuple
