"""Recognizes models whose code is known to keep no state outside the model."""

import collections
import functools
import inspect
import types
from typing import Any

from torch import nn

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import named_layers
from tensorvitals.core.module_names import is_within
from tensorvitals.torch_internals import dynamo
from tensorvitals.torch_internals.pytree import child_items

# The tensorvitals packages that wrap Module's methods. A test checks that they exist.
OWN_WRAPPER_PACKAGES = ("tensorvitals.capture", "tensorvitals.integrations")
# Code from the Hugging Face Hub is loaded as "transformers_modules" or "diffusers_modules".
_LIBRARIES = (
    *("accelerate", "diffusers", "kernels", "peft", "timm", "torch", "torchvision", "transformers"),
    # Decorators and base classes.
    *("abc", "builtins", "collections", "contextlib", "functools", "types", "typing", "weakref"),
    *OWN_WRAPPER_PACKAGES,
)
_CONTAINERS = (dict, list, set, collections.deque)
_MAX_DEPTH = 3
_NOT_RUN_BY_FORWARD = {"__annotations__", "__init__", "__repr__", "extra_repr", "reset_parameters"}


def first_custom_module(model: nn.Module) -> str | None:
    """Return the class name of a module that can run code from outside the known libraries."""
    known_classes: set[type] = set()
    for _, module in named_layers(model):
        kind = type(module)
        if kind not in known_classes and not all(map(_is_library_class, kind.__mro__)):
            return kind.__name__
        known_classes.add(kind)
        for name, value in vars(module).items():
            if not torch_internals.is_module_bookkeeping(name) and not _is_library_value(value):
                return kind.__name__
    return None


def _is_library_class(kind: type) -> bool:
    """Return whether a class adds no custom code to the forward.

    A subclass that only builds its layers passes. A class with a patched method does not.
    """
    return all(
        _is_library_value(member.fget if isinstance(member, property) else member)
        for name, member in vars(kind).items()
        if name not in _NOT_RUN_BY_FORWARD and not isinstance(member, type)
    )


def _is_library_value(value: Any, depth: int = 0) -> bool:
    if isinstance(value, functools.partial):
        return _is_library_value((value.func, value.args, value.keywords), depth)
    if type(value) in (list, tuple, dict):
        items = (item for _, item in child_items(value))
        return depth > _MAX_DEPTH or all(_is_library_value(item, depth + 1) for item in items)
    if isinstance(value, _CONTAINERS):  # copying a subclass runs its methods
        return all(map(_is_library_class, type(value).__mro__))
    if isinstance(value, types.MethodType | classmethod | staticmethod):
        return _is_library_value(value.__func__)
    if isinstance(value, types.FunctionType):
        # `functools.wraps` copies `__module__`, so the function's globals are checked instead.
        function = dynamo.uncompiled(value)
        wrapped = getattr(function, "__wrapped__", None)
        module_name = getattr(function, "__globals__", {}).get("__name__", "")
        return _is_library(module_name) and _is_library_value(wrapped)
    if not callable(value) or isinstance(value, nn.Module) or inspect.isbuiltin(value):
        return True
    return _is_library((value if isinstance(value, type) else type(value)).__module__)


def _is_library(module_name: str) -> bool:
    return any(is_within(module_name, library) for library in _LIBRARIES)
