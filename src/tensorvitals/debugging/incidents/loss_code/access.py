"""Decides what may really run when the code around the model is evaluated again.

That is arithmetic on *plain* values: tensors, numbers, and copied containers of those. None of it
can run the user's code.
"""

import builtins
import collections
import dataclasses
import inspect
import itertools
import math
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from tensorvitals import torch_internals
from tensorvitals.core.module_names import is_within
from tensorvitals.debugging.incidents.loss_code.frames import Fields
from tensorvitals.torch_internals.pytree import ATOMS, is_namedtuple

MAX_ITEMS = 10_000  # `ModelCopy` does not copy the items of a longer container
MODULE_CONTAINERS = (
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.ParameterDict,
)
GRAD_MODES = (torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode)

_VALUES = {
    *ATOMS,
    *(complex, bytes, range, slice, types.EllipsisType),
    *(torch.finfo, torch.iinfo, torch.layout, torch.memory_format),
}
_CONTAINERS = {
    list,
    tuple,
    set,
    frozenset,
    dict,
    Fields,
    collections.deque,
    collections.OrderedDict,
}
_DICTS: tuple[dict[Any, Any], ...] = {}, collections.OrderedDict()
_DICT_VIEWS = {type(view()) for one in _DICTS for view in (one.keys, one.values, one.items)}
_FUNCTIONS = {
    id(function)
    for function in (
        *(getattr(builtins, name) for name in ("abs", "all", "any", "divmod", "len", "max", "min")),
        *(bool, dict, enumerate, float, int, iter, list, next, pow, range, reversed, round, set),
        *(slice, sorted, str, sum, tuple, zip, collections.deque),
        *(np.array, np.clip, np.mean, np.prod, np.std, np.sum),
        *(torch.Size, torch.Tensor, torch.FloatTensor, torch.LongTensor, torch.device),
        *(torch.finfo, torch.iinfo, torch.is_tensor, torch.is_grad_enabled, torch.autograd.grad),
        *(torch.get_default_dtype, torch.autocast, *GRAD_MODES),
    )
}
_PURE_MODULES = (
    *("einops", "torch.distributions", "torch.functional", "torch.nn.functional"),
    *("torch.nn.utils.rnn", "torchvision.ops", "transformers.loss"),
)
_AUTOCAST_MODULES = ("torch.cuda.amp.autocast_mode", "torch.cpu.amp.autocast_mode")
_MODULE_METHODS = {
    *("buffers", "children", "modules", "parameters", "items", "keys", "values"),
    *("named_buffers", "named_children", "named_modules", "named_parameters"),
}
# They start autograd, write files, set modes, or allow writes that the tracer does not see.
_REFUSED_METHODS = {
    *("backward", "dump", "tofile", "numpy", "share_memory_", "storage", "untyped_storage"),
    *("__array__", "__enter__", "__exit__"),
}


class OwnIterator:
    """An iterator that the evaluation made, and may consume."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = collections.deque(itertools.islice(items, MAX_ITEMS + 1))
        if len(self.items) > MAX_ITEMS:
            raise OverflowError("too many items")

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self.items:
            raise StopIteration
        return self.items.popleft()


def is_container(value: Any) -> bool:
    """Return whether `value` is a builtin container that was copied with all its items."""
    kind = type(value)
    is_record = _is_plain_namedtuple(kind) or kind.__module__ == "torch.return_types"
    return (kind in _CONTAINERS or kind in _DICT_VIEWS or is_record) and len(value) <= MAX_ITEMS


def is_plain(value: Any) -> bool:
    """Return whether `value` is fully known, and no operation on it can run the user's code."""
    kind = type(value)
    if kind in _VALUES or kind in (Tensor, nn.Parameter):
        return True
    if kind is OwnIterator:
        return all(map(is_plain, value.items))
    if is_container(value):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    if issubclass(kind, np.ndarray | np.generic):
        return is_within(kind.__module__, "numpy") and not value.dtype.hasobject
    is_torchs = is_within(kind.__module__, "torch")
    return is_torchs and issubclass(kind, (Distribution, Transform, torch.autocast, *GRAD_MODES))


def is_pure(function: Any) -> bool:
    """Return whether calling `function` on plain values can change nothing but those."""
    if id(function) in _FUNCTIONS or type(function) is np.ufunc:
        return True
    if isinstance(function, type):
        builds_module = is_within(function.__module__, "torch.nn.modules")
        is_autocast = function.__module__ in _AUTOCAST_MODULES
        return (
            builds_module or is_autocast or is_namedtuple(function) or _is_in_pure_module(function)
        )
    if type(function) is types.FunctionType:
        return _is_in_pure_module(function) or function.__module__ == "torch._tensor"
    if type(function) not in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        return False
    owner = function.__self__
    if owner is math or torch_internals.is_op_binding(function):
        return True
    if isinstance(owner, nn.Module):
        return function.__name__ in _MODULE_METHODS and is_within(function.__module__, "torch")
    if type(function) is types.MethodType:  # the user may have added it, as to a namedtuple
        package = _module_of(function.__func__).partition(".")[0]
        if package not in ("collections", "numpy", "torch"):
            return False
    return owner is not None and function.__name__ not in _REFUSED_METHODS and is_plain(owner)


def is_container_method(function: Any) -> bool:
    """Return whether `function` stores or fetches items, whatever those are."""
    if type(function) is not types.BuiltinMethodType:
        return False
    is_copied = isinstance(function.__self__, dict | list) and len(function.__self__) <= MAX_ITEMS
    return is_copied and function.__name__ in ("append", "get", "items", "keys", "pop", "values")


def static_attribute(owner: Any, name: str) -> Any:
    """Return an attribute without running a property or `__getattr__`, or raise AttributeError."""
    try:
        return inspect.getattr_static(owner, name)
    except AttributeError:
        if isinstance(owner, nn.Module):
            tables = torch_internals.member_tables(owner)
        else:
            tables = (items,) if (items := items_of(owner)) is not None else ()
        for table in tables:
            if name in table:
                return table[name]
        raise


def items_of(mapping: Any) -> dict[Any, Any] | None:
    """Return the items of a dict, of a subclass or of a `UserDict`, without running its code."""
    if collections.UserDict in type(mapping).__mro__:
        mapping = vars(mapping)["data"]
    return dict(dict.items(mapping)) if issubclass(type(mapping), dict) else None


def tensors_in(value: Any, depth: int = 4) -> list[Tensor]:
    """Return the tensors in nested containers. Unlike `tensor_leaves`, run none of their code."""
    kind = type(value)
    if issubclass(kind, Tensor):
        return [value]
    if kind in ATOMS or not depth:
        return []
    children: Iterable[Any] = ()
    if (items := items_of(value)) is not None:
        children = items.values()
    elif kind is types.SimpleNamespace or dataclasses.is_dataclass(kind):
        children = vars(value).values() if kind.__dictoffset__ else ()
    for base in (list, tuple, collections.deque):
        if issubclass(kind, base):
            children = base.__iter__(value)
    return [tensor for child in children for tensor in tensors_in(child, depth - 1)]


def _is_plain_namedtuple(kind: type) -> bool:
    """Return whether a class is a namedtuple without a custom `__getitem__` or the like."""
    return is_namedtuple(kind) and all(
        _module_of(member) == "collections"
        for base in kind.__mro__
        for name, member in vars(base).items()
        if type(member) is types.FunctionType and name.startswith("__") and "annotate" not in name
    )


def _module_of(function: Any) -> str:
    # `functools.wraps` copies `__module__`, so a function's globals are checked instead.
    return str(getattr(function, "__globals__", {}).get("__name__", function.__module__))


def _is_in_pure_module(function: Any) -> bool:
    name = _module_of(function)
    if name == "torch._jit_internal":  # it wraps the pooling functions
        name = function.__module__
    return any(is_within(name, module) for module in _PURE_MODULES)
