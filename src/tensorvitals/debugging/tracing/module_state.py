"""Copies the modules' buffers and plain attributes, at little cost for each of them."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import ModelIndex, join
from tensorvitals.torch_internals.pytree import ATOMS, child_items, tree_map

MAX_COPY_BYTES = 4 << 20  # a larger tensor is only referred to, and checked for changes later

_CONTAINERS = (list, tuple, dict)
_MAX_ITEMS = 64  # in a list or dict that still counts as a module's state

_shape = attrgetter("shape")


class PackedTensors(NamedTuple):
    """Copies of named tensors, as one flat tensor for each dtype and device."""

    flats: list[Tensor]
    shapes: list[dict[str, torch.Size]]

    def unpack(self) -> dict[str, Tensor]:
        """Return the tensors, each with a storage of its own."""
        tensors = {}
        with torch_internals.unobserved():
            for flat, shapes in zip(self.flats, self.shapes, strict=True):
                parts = flat.split([shape.numel() for shape in shapes.values()])
                for (name, shape), part in zip(shapes.items(), parts, strict=True):
                    tensors[name] = part.view(shape).clone()
        return tensors


class TensorPacker:
    """Copies tensors with one op for each dtype and device. Call it `unobserved`."""

    def __init__(self) -> None:
        self._described: object = None
        self._shapes: list[dict[str, torch.Size]] = []
        # Flat views, which take longer to make than to copy. They keep their addresses in use.
        self._vectors: list[list[Tensor]] = []

    def pack(self, tensors: Mapping[str, Tensor]) -> PackedTensors:
        """Copy tensors for which `can_pack` holds."""
        values = tensors.values()
        described = list(tensors), list(map(Tensor.data_ptr, values)), list(map(_shape, values))
        if described != self._described or not all(map(Tensor.is_contiguous, values)):
            groups: dict[Any, dict[str, torch.Size]] = {}
            for name, tensor in tensors.items():
                groups.setdefault((tensor.dtype, tensor.device), {})[name] = tensor.shape
            self._described = None
            self._shapes = list(groups.values())
            # Through `.data`, since `swap_tensors` refuses a tensor that has a view.
            self._vectors = [[tensors[n].data.flatten() for n in names] for names in self._shapes]
            if all(map(Tensor.is_contiguous, values)):  # else those are copies
                self._described = described
        return PackedTensors(list(map(torch_internals.concatenate, self._vectors)), self._shapes)


def can_pack(value: Any) -> bool:
    """Return whether `value` is a small, plain, contiguous tensor without a gradient."""
    return (
        type(value) is Tensor
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_nested or value.is_quantized)
        and not torch_internals.is_func_wrapper(value)
        and value.nbytes <= MAX_COPY_BYTES
        and value.is_contiguous()
    )


class StateLocation(NamedTuple):
    """Where a module keeps a buffer or a plain attribute."""

    name: str
    table: dict[str, Any]
    key: str

    def get(self) -> Any:
        return self.table.get(self.key)


class ModuleState:
    """The buffers of a model, and its custom modules' plain attributes, such as a potential.

    Most locations are *steady*: they keep the same object from call to call. Loops that run in C
    check that, so only the other locations cost any Python work.
    """

    def __init__(self, model_index: ModelIndex) -> None:
        self.locations = [
            StateLocation(ref.name, ref.table, ref.key) for ref in model_index.buffers.present()
        ]
        for layer in model_index.layers:
            attributes = {} if layer.is_builtin else vars(layer.module)
            self.locations += [
                StateLocation(join(layer.name, key), attributes, key)
                for key, value in attributes.items()
                if not torch_internals.is_module_bookkeeping(key) and _is_state(value)
            ]
        self._packer = TensorPacker()
        self._set_steady([one for one in self.locations if _may_be_steady(one.get())])

    def copy(self, keep: Callable[[Tensor], Tensor]) -> tuple[dict[str, Any], PackedTensors | None]:
        """Return the state by name, and the tensors that replace some of its values once unpacked.

        `keep` copies each tensor that is not packed. Call this `unobserved`.
        """
        if not self._is_unchanged():
            pairs = zip(self._steady, self._values, strict=True)
            self._set_steady(
                [
                    location
                    for location, value in pairs
                    if location.get() is value
                    and (type(value) is Tensor or _is_same(value, self._template[location.name]))
                ]
            )
        state = self._template.copy()
        for name, table, key in self._changing:
            if type(value := table.get(key)) in ATOMS:
                state[name] = value
            elif _is_state(value):
                state[name] = tree_map(value, keep)
            else:
                del state[name]
        return state, self._packer.pack(self._tensors) if self._tensors else None

    def _set_steady(self, steady: list[StateLocation]) -> None:
        values = {location.name: location.get() for location in steady}
        self._steady = steady
        self._changing = [one for one in self.locations if one.name not in values]
        self._tables = [location.table for location in steady]
        self._keys = [location.key for location in steady]
        self._values = list(values.values())
        self._tensors = {name: value for name, value in values.items() if type(value) is Tensor}
        self._template: dict[str, Any] = dict.fromkeys(one.name for one in self.locations)
        self._template |= tree_map(values, lambda _: None)
        # Live views of the containers that can change in place, and what they hold now.
        self._views = [view for value in self._values for view in _views_of(value)]
        self._lengths = list(map(len, self._views))
        self._items = list(chain.from_iterable(self._views))

    def _is_unchanged(self) -> bool:
        # By identity, since `==` would run the code of whatever object was put there.
        return (
            all(map(is_, map(dict.get, self._tables, self._keys), self._values))
            and list(map(len, self._views)) == self._lengths
            and all(map(is_, chain.from_iterable(self._views), self._items))
        )


def _views_of(value: Any) -> list[Any]:
    if type(value) not in _CONTAINERS:
        return []
    views: list[Any] = [value.keys(), value.values()] if type(value) is dict else [value]
    return views + [view for item in views[-1] for view in _views_of(item)]


def _is_same(value: Any, copied: Any) -> bool:
    """Return whether a container still holds the same atoms as its copy."""
    return _holds_only_atoms(value) and value == copied


def _may_be_steady(value: Any) -> bool:
    return _holds_only_atoms(value) or can_pack(value)


def _holds_only_atoms(value: Any, depth: int = 0) -> bool:
    if type(value) not in _CONTAINERS:
        return type(value) in ATOMS
    items: Iterable[Any] = chain(value, value.values()) if type(value) is dict else value
    return depth <= 2 and all(_holds_only_atoms(item, depth + 1) for item in items)


def _is_state(value: Any, depth: int = 0) -> bool:
    """Return whether `value` is a number, a plain tensor, or a small container of those.

    A parameter is not state: it is saved with the weights.
    """
    if type(value) is Tensor or type(value) in ATOMS:
        return True
    if not isinstance(value, _CONTAINERS) or len(value) > _MAX_ITEMS or depth > 2:
        return False
    return all(_is_state(item, depth + 1) for _, item in child_items(value))
