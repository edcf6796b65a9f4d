"""Recognizes models whose code is known to keep no state outside the model."""

import functools
import inspect
import types
from typing import Any

from torch import nn

from tensorvitals import torch_internals
from tensorvitals.capture.inventory import named_layers
from tensorvitals.names import is_within
from tensorvitals.torch_internals import dynamo

# Code from the Hugging Face Hub is loaded as "transformers_modules" or "diffusers_modules".
_LIBRARIES = (
    *("accelerate", "diffusers", "kernels", "peft", "timm", "torch", "torchvision", "transformers"),
    *("abc", "builtins", "contextlib", "functools", "typing"),  # decorators and base classes
    *("tensorvitals.capture", "tensorvitals.integrations"),  # our wrappers of Module's methods
)
_RUNS_BEFORE_TRAINING = {"__init__", "__repr__", "extra_repr", "reset_parameters"}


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
    """A subclass that only builds its layers counts as library code. A patched method does not."""
    return all(
        _is_library_value(member.fget if isinstance(member, property) else member)
        for name, member in vars(kind).items()
        if name not in _RUNS_BEFORE_TRAINING and not isinstance(member, type)
    )


def _is_library_value(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return _is_library_value(value.func)
    if isinstance(value, types.MethodType | classmethod | staticmethod):
        return _is_library_value(value.__func__)
    if isinstance(value, types.FunctionType):
        # `functools.wraps` copies `__module__`, so the function's globals are asked instead.
        function = dynamo.uncompiled(value)
        wrapped = getattr(function, "__wrapped__", None)
        home = getattr(function, "__globals__", {}).get("__name__", "")
        return _is_library(home) and _is_library_value(wrapped)
    if not callable(value) or inspect.isbuiltin(value):
        return True
    return _is_library((value if isinstance(value, type) else type(value)).__module__)


def _is_library(module_name: str) -> bool:
    return any(is_within(module_name, library) for library in _LIBRARIES)
