"""Copies a model for experiments, so that the model in training is never touched."""

import collections
import contextlib
import copy
import enum
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import inner_module, join, named_layers
from tensorvitals.core import replay_flag
from tensorvitals.core.errors import ReplayError
from tensorvitals.core.module_names import is_within
from tensorvitals.debugging.tracing import generators
from tensorvitals.debugging.tracing.sandbox import Isolation
from tensorvitals.debugging.tracing.snapshot import ForwardCall, GatheredWeights
from tensorvitals.torch_internals import dynamo
from tensorvitals.torch_internals.distributed import flat_shard
from tensorvitals.torch_internals.pytree import ATOMS, child_items, have_equal_tensors, tree_map

# Weights and larger tensors are shared with the original, until an op wants to write to one.
_COPY_BYTES = 1 << 20
_MAX_ITEMS = 10_000
_OBJECT_DEPTH = 3
_SHARED_TYPES = (type, types.ModuleType, enum.Enum)
_SHARED_PACKAGES = ("logging", "threading", "torch.distributed")
# Hooks that are part of the model: weight_norm, spectral_norm and pruning, and those with which
# transformers collects the router logits for its loss.
_MODEL_HOOK_PACKAGES = ("torch.nn.utils.", "transformers.utils.")
_CHANNEL_PACKAGES = {"_queue", "asyncio", "multiprocessing", "queue", "socket"}


class ModelCopy:
    """A copy of a model, without its hooks and wrappers. Leaving the context frees it.

    Args:
        model: The model to copy.
        isolation: Where the experiment runs.
        weights: Tensors that replace the model's parameters, by name.
        precision: The dtype that narrower floats are widened to.
        within: The module whose weights and state are widened.
    """

    def __init__(
        self,
        model: nn.Module,
        isolation: Isolation,
        weights: Mapping[str, Tensor] = types.MappingProxyType({}),
        precision: torch.dtype | None = None,
        within: str = "",
    ) -> None:
        self.isolation = isolation
        self.owned: set[int | None] = set()  # storages that may be written to
        self.originals: set[int] = set()  # ids of the modules and parameters in training
        self.generator_ids: set[int] = set()  # ids of the cloned torch generators
        self.leaves: list[Tensor] = []  # the autograd leaves other than the weights
        self._precision = precision
        self._within = within
        self._is_gathered = isinstance(weights, GatheredWeights)
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._copy_ids: set[int] = set()
        self._replacement_weights = {
            id(p): weights[name] for name, p in named_weights(model) if name in weights
        }
        self._widened = _tensors_of(dict(named_layers(model))[within]) if precision else {}
        if precision is not None:
            narrow = [t for t in self._widened.values() if _is_narrower(t, precision)]
            isolation.memory.require(sum(t.numel() for t in narrow) * precision.itemsize)
        try:
            self.modules = dict(named_layers(self._copy(model)))
        except BaseException:
            self._release()
            raise
        self.weights = dict(named_weights(self.modules[""]))

    def __enter__(self) -> "ModelCopy":
        return self

    def __exit__(self, *error: object) -> None:
        self._release()

    def prepare(self, forward: ForwardCall, is_first: bool) -> tuple[Any, Any]:
        """Restore the module state that `forward` began with, and copy its arguments."""
        for name, module in self.modules.items():
            module.training = name not in forward.in_eval_mode
        for name, saved in forward.state.items():
            owner, _, key = name.rpartition(".")
            if owner in self.modules:
                buffers = torch_internals.own_buffers(self.modules[owner])
                table = buffers if key in buffers else vars(self.modules[owner])
                # Keep state that the previous call left, with its autograd graph through time.
                if is_first or not have_equal_tensors(table.get(key), saved):
                    widen = is_within(owner, self._within)
                    table[key] = tree_map(saved, functools.partial(self._copy_tensor, widen=widen))
        generators.set_states(self.modules, forward.generators)
        copy_input = functools.partial(self._copy_tensor, widen=True)
        args, kwargs = tree_map(forward.inputs, copy_input, self._copy)
        return args, kwargs

    def copy(self, value: Any) -> Any:
        """Copy a value from outside the model. What it shares with the model stays shared."""
        return self._copy(value)

    def was_copied(self, value: Any) -> bool:
        return id(value) in self._copies

    def is_copy(self, value: Any) -> bool:
        return id(value) in self._copy_ids

    def buffers(self) -> dict[str, Tensor]:
        return {
            join(name, key): buffer
            for name, module in self.modules.items()
            for key, buffer in torch_internals.own_buffers(module).items()
            if buffer is not None
        }

    def _release(self) -> None:
        """Break every cycle through the copies, so that their memory is freed at once."""
        for original, copied in self._copies.values():
            if copied is original or type(copied) is not type(original):
                continue
            if type(copied) in (dict, list, collections.OrderedDict):
                copied.clear()
            elif generators.is_plain_instance(copied):
                vars(copied).clear()
        self._copies.clear()
        self.leaves.clear()
        self.weights = {}

    def _copy(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, types.FunctionType):  # as in `model.forward = compile(model.forward)`
            value = dynamo.uncompiled(value)
        if type(value) in ATOMS or isinstance(value, _SHARED_TYPES):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # a placeholder, which ends cycles
            self._copies[id(value)] = value, self._copy_new(value, depth)
            self._copy_ids.add(id(self._copies[id(value)][1]))
        return self._copies[id(value)][1]

    def _copy_new(self, value: Any, depth: int) -> Any:
        if isinstance(value, nn.Module):
            return self._copy_module(value)
        if isinstance(value, nn.Parameter):
            if flat_shard(value) is not None:
                raise ReplayError("its weights are sharded over the ranks")
            self.originals.add(id(value))
            data = self._replacement_weights.get(id(value), value)
            if self._is_gathered and torch_internals.has_own_dispatch(data):
                return nn.Parameter(torch.empty(0), False)  # of a module that is not replayed
            if data.shape != value.shape:
                raise ReplayError(f"a weight has shape {[*value.shape]}, not {[*data.shape]}")
            widen = id(value) in self._widened
            data = data.detach()
            # The replacement of a sharded weight already has the forward's device and dtype.
            if not torch_internals.has_own_dispatch(value):
                data = data.to(value.device, data.dtype if self._is_gathered else value.dtype)
            copied = self._copy_tensor(data, widen=widen, is_weight=True)
            return nn.Parameter(copied, value.requires_grad)
        if isinstance(value, Tensor):
            return self._copy_tensor(value, widen=not self._within or id(value) in self._widened)
        if isinstance(value, types.FunctionType):
            return self._copy_function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._copy(value.__self__, depth))
        if is_method_of_data(value):
            return getattr(self._copy(value.__self__, depth), value.__name__)
        if isinstance(value, functools.partial):
            parts = self._copy((value.func, value.args, value.keywords), depth)
            return functools.partial(parts[0], *parts[1], **parts[2])
        if isinstance(value, dict | list | tuple | set | collections.deque):
            return self._copy_container(value, depth)
        if isinstance(value, generators.TYPES):
            clone = generators.clone(value)
            if isinstance(clone, torch.Generator):
                self.generator_ids.add(torch_internals.generator_id(clone))
            return clone
        if isinstance(value, np.ndarray):
            return self._copy_array(value)
        package = type(value).__module__.partition(".")[0]
        if isinstance(value, Iterator) or package in _CHANNEL_PACKAGES:
            return value if self.isolation.is_child else _UncopyableIterator(type(value))
        return self._copy_object(value, depth)

    def _copy_module(self, module: nn.Module) -> nn.Module:
        self.originals.add(id(module))
        if (inner := inner_module(module)) is not None:
            return self._copy(inner)  # type: ignore[no-any-return]
        if isinstance(module, torch.jit.ScriptModule):
            raise ReplayError("it holds a TorchScript module, which cannot be copied safely")
        copied = object.__new__(type(module))
        self._copies[id(module)] = module, copied
        for name, value in vars(module).items():
            if torch_internals.is_hook_table(name):
                value = collections.OrderedDict(filter(_is_part_of_model, value.items()))
            if name != torch_internals.COMPILED_CALL:
                vars(copied)[name] = self._copy(value)
        if any(kind.__name__ == "LightningModule" for kind in type(module).__mro__):
            vars(copied)["log"] = _ignore  # `self.log` would add to the trainer's metrics
        return copied

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        """Point a closure over a module, such as `lambda x: self.norm(x)`, at the module's copy."""
        cells = function.__closure__ or ()
        if not any(map(_holds_module, cells)):
            return function
        closure = tuple(
            types.CellType(self._copy(cell.cell_contents)) if _holds_module(cell) else cell
            for cell in cells
        )
        copied = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, closure
        )
        copied.__kwdefaults__ = function.__kwdefaults__
        return copied

    def _copy_array(self, array: np.ndarray) -> np.ndarray:
        if self.isolation.is_child:
            return array
        if array.nbytes < 16 * _COPY_BYTES:
            return np.array(array)
        view = array.view()
        view.flags.writeable = False
        return view

    def _copy_container(self, value: Any, depth: int) -> Any:
        if len(value) > _MAX_ITEMS or isinstance(value, set):
            return copy.copy(value)
        if isinstance(value, tuple):
            items = [self._copy(item, depth) for item in value]
            unchanged = all(new is old for new, old in zip(items, value, strict=True))
            return value if unchanged else tuple.__new__(type(value), items)
        copied = copy.copy(value)
        for key, item in child_items(value):
            copied[key] = self._copy(item, depth)
        return copied

    def _copy_object(self, value: Any, depth: int) -> Any:
        """Copy a helper such as a running average, but not a handle like a logger."""
        kind: Any = type(value)
        is_handle = hasattr(kind, "__del__") or kind.__module__.startswith(_SHARED_PACKAGES)
        if is_handle or replay_flag.is_shared_with_replays(kind):
            return value
        if kind.__new__ is not object.__new__ or depth >= _OBJECT_DEPTH:
            return value
        slots = [
            slot
            for base in kind.__mro__
            for slot in vars(base).values()
            if isinstance(slot, types.MemberDescriptorType) and "__slots__" in vars(base)
        ]
        if not slots and not hasattr(value, "__dict__"):
            return value
        copied = object.__new__(kind)
        self._copies[id(value)] = value, copied
        for slot in slots:
            with contextlib.suppress(AttributeError):  # it has no value yet
                slot.__set__(copied, self._copy(slot.__get__(value), depth + 1))
        if kind.__dictoffset__:
            vars(copied).update(
                {key: self._copy(item, depth + 1) for key, item in vars(value).items()}
            )
        return copied

    def _copy_tensor(self, tensor: Tensor, widen: bool, is_weight: bool = False) -> Tensor:
        if torch_internals.has_own_dispatch(tensor):
            raise ReplayError(f"it uses a {type(tensor).__name__}, which may involve other ranks")
        copied = tensor.detach()
        size = copied.numel() * copied.element_size()
        if widen and self._precision and _is_narrower(copied, self._precision):
            copied = copied.to(self._precision)
        elif self.isolation.copies_large_tensors or (size < _COPY_BYTES and not is_weight):
            if size >= _COPY_BYTES:
                self.isolation.memory.require(size)
            copied = copied.clone()
        elif not tensor.requires_grad:
            return copied
        else:
            return self._with_graph(copied)
        self.owned.add(torch_internals.storage_id(copied))
        # The copy must not be a leaf, or the model could not change it in place like the original.
        return self._with_graph(copied) if tensor.requires_grad else copied

    def _with_graph(self, tensor: Tensor) -> Tensor:
        self.leaves.append(tensor.requires_grad_())
        with torch.enable_grad():
            inner = tensor.clone()
        self.owned.add(torch_internals.storage_id(inner))
        return inner


def named_weights(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Return each initialized parameter once, named without wrappers such as DDP."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, module in named_layers(model):
        for key, weight in torch_internals.own_parameters(module).items():
            if weight is not None and not nn.parameter.is_lazy(weight):
                found.setdefault(id(weight), (join(name, key), weight))
    return list(found.values())


def is_method_of_data(value: Any) -> bool:
    """Return whether `value` is a bound method of a container or array, such as `items.pop`."""
    is_builtin = type(value) in (types.BuiltinMethodType, types.MethodWrapperType)
    mutable = dict, list, set, collections.deque, np.ndarray
    return is_builtin and issubclass(type(value.__self__), mutable)


def _tensors_of(module: nn.Module) -> dict[int, Tensor]:
    return {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}


def _is_narrower(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.is_floating_point() and tensor.element_size() < dtype.itemsize


def _holds_module(cell: types.CellType) -> bool:
    try:
        return isinstance(cell.cell_contents, nn.Module)
    except ValueError:  # the variable has no value yet
        return False


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _is_part_of_model(entry: tuple[int, Any]) -> bool:
    hook = entry[1]
    owner = hook if isinstance(hook, types.FunctionType) else type(hook)
    return str(owner.__module__).startswith(_MODEL_HOOK_PACKAGES)


class _UncopyableIterator:
    """Replaces an iterator, queue or file, which can be neither copied nor shared."""

    def __init__(self, kind: type) -> None:
        self._name = kind.__name__

    def __next__(self, *_: object) -> Any:
        raise ReplayError(f"it uses a {self._name}, which the training also uses")

    __iter__ = __next__
    __getattr__ = __next__
