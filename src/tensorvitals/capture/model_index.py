"""Indexes the model's modules, parameters and buffers by name, and marks the selected ones."""

import difflib
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.settings import Selector, Settings, label
from tensorvitals.core.errors import UsageError
from tensorvitals.core.module_names import is_under
from tensorvitals.stats import native
from tensorvitals.torch_internals import distributed


@dataclass(frozen=True)
class Layer:
    """A module with its name, which is empty for the model itself."""

    name: str
    module: nn.Module
    selected: bool

    @property
    def computes_a_weight(self) -> bool:
        """True for a parametrization, which runs whenever its weight is read."""
        return "parametrizations." in self.name

    @property
    def is_builtin(self) -> bool:
        return type(self.module).__module__.startswith("torch.nn.")


@dataclass(frozen=True)
class TensorRef:
    """Where a module keeps a parameter or buffer, which the user may replace at any time."""

    name: str
    layer: Layer
    table: dict[str, Tensor | None]
    key: str
    selected: bool
    is_removed: bool = False

    def removed(self) -> "TensorRef":
        """Return a stand-in that holds no tensor, and does not keep the module alive."""
        layer = replace(self.layer, module=nn.Module())
        return replace(self, layer=layer, table={}, is_removed=True)


class TensorRefs:
    """Lists the model's parameters, or its buffers.

    A name keeps its index forever, so data stored by index stays valid when the model changes.
    """

    def __init__(self, refs: list[TensorRef]) -> None:
        self.refs = refs
        self.added: list[int] = []  # the indices that the latest update added or replaced
        self._tables = [ref.table for ref in refs]
        self._keys = [ref.key for ref in refs]

    def present(self) -> list[TensorRef]:
        return [ref for ref in self.refs if not ref.is_removed]

    def update(self, refs: list[TensorRef], layers: list[Layer]) -> None:
        fresh = {ref.name: ref for ref in refs}
        earlier = {ref.name: ref.layer for ref in self.refs}
        kept = [fresh.pop(p.name) if p.name in fresh else p.removed() for p in self.refs]
        self.refs = kept + list(fresh.values())
        self.added = [
            index
            for index, ref in enumerate(self.refs)
            if not ref.is_removed and earlier.get(ref.name) is not ref.layer
        ]
        self._tables = [ref.table for ref in self.refs]
        self._keys = [ref.key for ref in self.refs]

    def tensors(self) -> tuple[Tensor | None, ...]:
        return tuple(map(dict.get, self._tables, self._keys))


class ShardedTensorRefs(TensorRefs):
    """Gives this rank's shards, even while FSDP has swapped whole weights in for a call."""

    def __init__(self, refs: list[TensorRef], layers: list[Layer]) -> None:
        super().__init__(refs)
        self.is_final = False  # until training begins, the model may yet be sharded
        self._modules = [layer.module for layer in layers]
        self._records: dict[int, Any] = {}
        self.flat: dict[int, Tensor] = {}  # the parameters of FSDP1 and ZeRO-3, by index

    def update(self, refs: list[TensorRef], layers: list[Layer]) -> None:
        super().update(refs, layers)
        self._modules = [layer.module for layer in layers]
        self._find_shards()

    def records(self) -> dict[int, Any]:
        """Return FSDP2's record of each parameter that it manages, by index."""
        if not self.is_final:
            self._find_shards()
        return self._records

    def _find_shards(self) -> None:
        known = distributed.fsdp_parameters(self._modules)
        keys = ((id(ref.layer.module), ref.key) for ref in self.refs)
        self._records = {index: known[key] for index, key in enumerate(keys) if key in known}
        for index, tensor in enumerate(super().tensors()):
            if tensor is not None and distributed.flat_shard(tensor) is not None:
                self.flat[index] = tensor

    def tensors(self) -> tuple[Tensor | None, ...]:
        tensors = list(super().tensors())
        for index, record in self.records().items():
            tensors[index] = distributed.sharded(record)
        for index, flat in self.flat.items():
            shard = _without_padding(flat, distributed.flat_shard(flat))
            tensors[index] = flat if shard is not None and flat.shape == shard.shape else shard
        return tuple(tensors)


class ModelStructure:
    """A snapshot of the model's structure. It leaves out the tensors, which may be replaced."""

    def __init__(self, model: nn.Module) -> None:
        # A ScriptModule's tables cannot change. Holding the modules keeps their ids unique.
        self._all_modules = list(model.modules())
        self._modules = tuple(
            module for module in self._all_modules if not isinstance(module, torch.jit.ScriptModule)
        )
        self._signature = self._compute_signature()
        self._kernel = native.kernel()
        self._digest: int | None = None  # of the tables, when they last had this signature

    def has_changed(self) -> bool:
        digest = None
        if self._kernel is not None:
            digest = self._kernel.digest_tables(self._modules, torch_internals.MEMBER_TABLES)
            if digest is not None and digest == self._digest:
                return False
        if self._compute_signature() != self._signature:
            return True
        self._digest = digest
        return False

    def _compute_signature(self) -> tuple[list[object], ...]:
        # Every loop here runs in C, and skips the empty tables, which are most.
        tables = list(chain.from_iterable(map(torch_internals.member_tables, self._modules)))
        children = chain.from_iterable(map(dict.values, filter(None, tables[0::3])))
        parameters = chain.from_iterable(map(dict.values, filter(None, tables[1::3])))
        first_seen: dict[int, int] = {}
        return (
            list(map(len, tables)),
            list(chain.from_iterable(filter(None, tables))),
            list(map(id, children)),
            list(map(first_seen.setdefault, map(id, parameters), count())),  # identifies ties
        )


class ModelIndex:
    """The layers, parameters and buffers of a model. `refresh` updates them after a change."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.model = model
        self._settings = settings
        self._matched: set[Selector] = set()
        # Set by `parallel`: the DDP wrappers, pipeline stages and engines that run the model, and
        # the parameters whose gradients are partial sums over ranks.
        self.drivers: list[weakref.ref[Any]] = []
        self.partial_gradients: set[str] = set()
        self.shards: dict[str, str] = {}  # as in `Placement`
        self.layers = self._find_layers([])
        refs = list(self._find_refs(torch_internals.own_parameters))
        is_distributed = distributed.is_initialized() or "WORLD_SIZE" in os.environ
        self.parameters = (
            ShardedTensorRefs(refs, self.layers) if is_distributed else TensorRefs(refs)
        )
        self.buffers = TensorRefs(list(self._find_refs(torch_internals.own_buffers)))
        self.version = 0  # counts the refreshes
        # FSDP1 and ZeRO-3 move parameters in and out of their modules at every step.
        self.is_flattened = False
        self._structure = ModelStructure(model)

    def is_outdated(self) -> bool:
        return not self.is_flattened and self._structure.has_changed()

    def refresh(self, running: list[Layer]) -> None:
        """Index the model again, unless that would drop a `running` layer."""
        weights = self.model.parameters()
        is_flat = isinstance(self.parameters, ShardedTensorRefs) and bool(self.parameters.flat)
        if is_flat or any(distributed.flat_shard(weight) is not None for weight in weights):
            self.is_flattened = True
            return
        layers = self._find_layers(self.layers)
        if not set(map(id, running)) <= set(map(id, layers)):
            return
        self.layers = layers
        self.parameters.update(list(self._find_refs(torch_internals.own_parameters)), layers)
        self.buffers.update(list(self._find_refs(torch_internals.own_buffers)), layers)
        self.version += 1
        self._structure = ModelStructure(self.model)

    def describe(self) -> list[dict[str, Any]]:
        described: dict[str, dict[str, Any]] = {
            layer.name: {"name": layer.name, "type": type(layer.module).__name__, "parameters": []}
            for layer in self.layers
        }
        for ref, tensor in zip(self.parameters.refs, self.parameters.tensors(), strict=True):
            if tensor is not None:
                entry = {
                    "name": ref.name,
                    "shape": None if nn.parameter.is_lazy(tensor) else list(tensor.shape),
                    "dtype": str(tensor.dtype).removeprefix("torch."),
                    "trainable": tensor.requires_grad,
                }
                described[ref.layer.name]["parameters"].append(entry)
        return list(described.values())

    def _find_layers(self, known: list[Layer]) -> list[Layer]:
        kept = {(layer.name, id(layer.module)): layer for layer in known}
        return [
            kept.get((name, id(module))) or Layer(name, module, self._is_selected(name, module))
            for name, module in named_layers(self.model)
        ]

    def _find_refs(self, table_of: Any) -> Iterator[TensorRef]:
        # A tied weight goes by its first name, as in named_parameters().
        first: dict[int, TensorRef] = {}
        wanted: set[int] = set()
        for layer in self.layers:
            table = table_of(layer.module)
            for key in list(table.keys()):
                name = join(layer.name, key)
                tensor = table[key]
                identity = id(name) if tensor is None else id(tensor)
                first.setdefault(identity, TensorRef(name, layer, _live(table), key, False))
                if self._is_selected(name, layer.module):
                    wanted.add(identity)
        for identity, ref in first.items():
            yield TensorRef(ref.name, ref.layer, ref.table, ref.key, identity in wanted)

    def _is_selected(self, name: str, module: nn.Module) -> bool:
        layers = self._settings.layers
        exclude = self._settings.exclude
        asked = {selector for selector in layers or () if _matches(selector, name, module)}
        refused = {selector for selector in exclude if _matches(selector, name, module)}
        self._matched |= asked | refused
        return (layers is None or bool(asked)) and not refused

    def check_selectors(self) -> None:
        for argument in ("layers", "exclude"):
            for selector in getattr(self._settings, argument) or ():
                # One list of types to exclude may serve many models.
                harmless = argument == "exclude" and not isinstance(selector, str)
                if selector not in self._matched and not harmless:
                    raise UsageError(self._no_match(argument, selector))

    def _no_match(self, argument: str, selector: Selector) -> str:
        by_name = isinstance(selector, str)
        known = {layer.name if by_name else type(layer.module).__name__ for layer in self.layers}
        closest = difflib.get_close_matches(label(selector), known - {""}, n=4, cutoff=0)
        return (
            f"{argument}={label(selector)!r} matches none of this model's {len(self.layers)} "
            f"modules. Closest: {', '.join(closest) or 'none'}. Omit `{argument}` to watch all."
        )


def named_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules()`, but looking through DDP, compile and checkpoint wrappers."""
    seen: set[int] = set()
    pending = [("", model)]
    while pending:
        name, module = pending.pop()
        while (inner := inner_module(module)) is not None:
            module = inner
        if id(module) not in seen:
            seen.add(id(module))
            yield name, module
            children = [(join(name, key), child) for key, child in module.named_children()]
            pending += reversed(children)


def inner_module(module: nn.Module) -> nn.Module | None:
    if is_deepspeed(module, "DeepSpeedEngine"):
        return dict(module.named_children()).get("module")
    return torch_internals.wrapped_module(module)


def is_deepspeed(value: object, name: str) -> bool:
    """Test for a DeepSpeed class whose name ends in `name`, without the slow import."""
    kinds = type(value).__mro__
    return any(k.__module__.startswith("deepspeed.") and k.__name__.endswith(name) for k in kinds)


def join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def _matches(selector: Selector, name: str, module: nn.Module) -> bool:
    """A name pattern also matches all descendants. A type matches only its instances."""
    if not isinstance(selector, str):
        return isinstance(module, selector)
    return is_under(name, [selector])


def _without_padding(parameter: Any, shard: Tensor | None) -> Tensor | None:
    """Cut off the padding that ZeRO-3 adds to give every rank a partition of the same size."""
    if shard is None or not hasattr(parameter, "ds_numel"):
        return shard
    partition_size = getattr(shard, "ds_numel", shard.numel())  # an offloaded shard is empty
    rank = torch.distributed.get_rank(getattr(parameter, "ds_process_group", None))
    size = max(parameter.ds_numel - rank * partition_size, 0)
    if size >= shard.numel():
        return shard
    with torch_internals.unobserved():
        return shard[:size]


def _live(table: Any) -> dict[str, Tensor | None]:
    # A ScriptModule's table is not a dict, and its entries cannot be replaced.
    return table if isinstance(table, dict) else dict(table.items())
