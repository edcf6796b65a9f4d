"""A copy of the model to run experiments on, so that the one in training is never touched."""

import collections
import copy
import enum
import functools
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.inventory import inner_module, join, named_layers
from tensorvitals.errors import ReplayError
from tensorvitals.incidents.nests import ATOMS, are_equal, map_nest
from tensorvitals.incidents.scene import Forward
from tensorvitals.torch_internals import dynamo
from tensorvitals.torch_internals.distributed import flat_shard

# Past this, tensors are shared with the original, and the tracer refuses any write to them.
_COPY_BYTES = 1 << 28
_MAX_ITEMS = 10_000
_OBJECT_DEPTH = 3
_SHARED = (type, types.FunctionType, types.ModuleType, enum.Enum)
_SHARED_PACKAGES = ("tensorvitals.run", "logging", "threading", "queue", "torch.distributed")
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState)


class Shadow:
    """`weights` replace the model's by name. Floats narrower than `precision` are widened to it."""

    def __init__(
        self, model: nn.Module, weights: Mapping[str, Tensor], precision: torch.dtype | None = None
    ) -> None:
        self.owned: set[int | None] = set()  # storages that may be written to
        self.originals: set[int] = set()  # ids of the modules and parameters in training
        self.leaves: list[Tensor] = []  # besides the weights, what gradients flow back to
        self._precision = precision
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._copied_bytes = 0
        self._given = {id(p): weights[name] for name, p in named_weights(model) if name in weights}
        self.modules = dict(named_layers(self._copy(model)))
        self.weights = dict(named_weights(self.modules[""]))

    def prepare(self, forward: Forward, is_first: bool) -> tuple[Any, Any]:
        """Set the state that `forward` found, and return its arguments."""
        for name, module in self.modules.items():
            module.training = name not in forward.in_eval_mode
        for name, saved in forward.state.items():
            owner, _, key = name.rpartition(".")
            if owner in self.modules:
                buffers = torch_internals.own_buffers(self.modules[owner])
                table = buffers if key in buffers else vars(self.modules[owner])
                # State that the last call left is kept, and with it the graph through time.
                if is_first or not are_equal(table.get(key), saved):
                    table[key] = map_nest(saved, self._copy_tensor)
        args, kwargs = map_nest(forward.inputs, self._copy_input, self._copy)
        return args, kwargs

    def buffers(self) -> dict[str, Tensor]:
        return {
            join(name, key): buffer
            for name, module in self.modules.items()
            for key, buffer in torch_internals.own_buffers(module).items()
            if buffer is not None
        }

    def _copy(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, types.FunctionType):  # as in `model.forward = compile(model.forward)`
            value = dynamo.uncompiled(value)
        if type(value) in ATOMS or isinstance(value, _SHARED):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # what a cycle through a container finds
            self._copies[id(value)] = value, self._copy_new(value, depth)
        return self._copies[id(value)][1]

    def _copy_new(self, value: Any, depth: int) -> Any:
        if isinstance(value, nn.Module):
            return self._copy_module(value)
        if isinstance(value, nn.Parameter):
            if flat_shard(value) is not None:
                raise ReplayError("its weights are sharded over the ranks")
            self.originals.add(id(value))
            data = self._given.get(id(value), value)
            if data.shape != value.shape:
                raise ReplayError(f"a weight has shape {[*value.shape]}, not {[*data.shape]}")
            return nn.Parameter(self._copy_tensor(data.detach().to(value)), value.requires_grad)
        if isinstance(value, Tensor):
            return self._copy_tensor(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._copy(value.__self__, depth))
        if isinstance(value, functools.partial):
            parts = self._copy((value.func, value.args, value.keywords), depth)
            return functools.partial(parts[0], *parts[1], **parts[2])
        if isinstance(value, dict | list | tuple | set | collections.deque):
            return self._copy_container(value, depth)
        if isinstance(value, _RANDOM) or (isinstance(value, np.ndarray) and value.nbytes < 1 << 24):
            return copy.deepcopy(value)
        if isinstance(value, Iterator):
            return _Sealed(type(value))
        return self._copy_object(value, depth)

    def _copy_module(self, module: nn.Module) -> nn.Module:
        self.originals.add(id(module))
        if (inner := inner_module(module)) is not None:
            return self._copy(inner)  # type: ignore[no-any-return]
        if isinstance(module, torch.jit.ScriptModule):
            raise ReplayError("it holds a TorchScript module, which cannot be copied safely")
        twin = object.__new__(type(module))
        self._copies[id(module)] = module, twin
        for name, value in vars(module).items():
            if torch_internals.is_hook_table(name):
                # weight_norm, spectral_norm and pruning are part of the model, though hooks.
                value = collections.OrderedDict(filter(_is_torch_util, value.items()))
            if name != torch_internals.COMPILED_CALL:
                vars(twin)[name] = self._copy(value)
        return twin

    def _copy_container(self, value: Any, depth: int) -> Any:
        if len(value) > _MAX_ITEMS or isinstance(value, set):
            return copy.copy(value)
        if isinstance(value, tuple):
            items = [self._copy(item, depth) for item in value]
            unchanged = all(new is old for new, old in zip(items, value, strict=True))
            return value if unchanged else tuple.__new__(type(value), items)
        twin = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = self._copy(item, depth)
        return twin

    def _copy_object(self, value: Any, depth: int) -> Any:
        """A helper such as a running average is copied; a handle on the outside world is not."""
        kind: Any = type(value)
        is_plain = kind.__new__ is object.__new__ and hasattr(value, "__dict__")
        is_handle = hasattr(kind, "__del__") or kind.__module__.startswith(_SHARED_PACKAGES)
        if not is_plain or is_handle or depth >= _OBJECT_DEPTH:
            return value
        twin = object.__new__(kind)
        self._copies[id(value)] = value, twin
        vars(twin).update({name: self._copy(item, depth + 1) for name, item in vars(value).items()})
        return twin

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if torch_internals.has_own_dispatch(tensor):
            raise ReplayError(f"it uses a {type(tensor).__name__}, which may involve other ranks")
        twin = tensor.detach()
        size = twin.numel() * twin.element_size()
        precision = self._precision
        if precision and twin.is_floating_point() and twin.element_size() < precision.itemsize:
            twin = twin.to(precision)
        elif size < 1 << 20 or self._copied_bytes + size <= _COPY_BYTES:
            self._copied_bytes += size
            twin = twin.clone()
        else:
            return twin.requires_grad_(tensor.requires_grad)
        self.owned.add(torch_internals.storage_id(twin))
        # No leaf, or the model could not change it in place as it did the original.
        return self._with_graph(twin) if tensor.requires_grad else twin

    def _copy_input(self, tensor: Tensor) -> Tensor:
        self._copied_bytes -= tensor.numel() * tensor.element_size()  # inputs are always copied
        return self._copy_tensor(tensor)

    def _with_graph(self, tensor: Tensor) -> Tensor:
        self.leaves.append(tensor.requires_grad_())
        with torch.enable_grad():
            inner = tensor.clone()
        self.owned.add(torch_internals.storage_id(inner))
        return inner


def named_weights(model: nn.Module) -> list[tuple[str, Tensor]]:
    found: dict[int, tuple[str, Tensor]] = {}
    for name, module in named_layers(model):
        for key, weight in torch_internals.own_parameters(module).items():
            if weight is not None and not nn.parameter.is_lazy(weight):
                found.setdefault(id(weight), (join(name, key), weight))
    return list(found.values())


def _is_torch_util(entry: tuple[int, Any]) -> bool:
    return type(entry[1]).__module__.startswith("torch.nn.utils.")


class _Sealed:
    """Stands for an iterator or an open file, which can be neither copied nor shared."""

    def __init__(self, kind: type) -> None:
        self._name = kind.__name__

    def __next__(self, *_: object) -> Any:
        raise ReplayError(f"it uses a {self._name}, which the training also uses")

    __iter__ = __getattr__ = __next__
