"""Follows NaN and Inf from op to op, so that only an origin that reaches the failure is blamed."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.core.errors import ReplayError
from tensorvitals.core.records import NAN, NEGATIVE_INF, flags_of_number
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.rng_autocast import source_of, users_frame
from tensorvitals.debugging.tracing.sandbox import SharedWriteError
from tensorvitals.stats.measure import measure_all
from tensorvitals.torch_internals.pytree import tensor_leaves

_FILLS = re.compile(r"fill|full|scalar_tensor|lift_fresh|where|scatter|index_put|constant_pad")
_MIXING = re.compile(r"^(add|b)?mm$|convolution|norm")  # no mask is meant to go through these
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")


class CollectiveError(ReplayError):
    """A replay reached a collective. The only argument is the name of the module that calls it."""

    def __str__(self) -> str:
        return "it communicates with other ranks" + (f", in {self.args[0]}" if self.args[0] else "")


@dataclass(frozen=True)
class OpSite:
    """One op of a replayed forward."""

    index: int  # among the ops of its micro-batch that are no views
    op: str
    layer: str
    source: str | None
    forward: int


@dataclass(eq=False)
class OpOrigin:
    """Where some non-finite values began: at an op, or before the step in the tensor `held_by`."""

    site: OpSite
    flags: int
    in_backward: bool = False
    is_mask: bool = False
    held_by: str | int | None = None  # a weight's or buffer's name, or an input's slot
    removed_by: set[str] = field(default_factory=set)  # ops that took them in and gave none out


class NonFiniteTracer(torch_internals.DispatchMode):
    """Also raises ReplayError ahead of any op that could affect the training."""

    def __init__(self, model_copy: ModelCopy) -> None:
        super().__init__()
        self.layers: list[str] = []  # the modules now running, outermost first
        self.forward = 0
        self.stop: tuple[int, Callable[..., None]] | None = None  # call this before that op
        self._model_copy = model_copy
        self._count = 0
        self._origins: dict[int | None, OpOrigin | None] = {}  # by storage
        self._sites: dict[int, OpSite] = {}  # by the number of the autograd node made there
        self._generators: dict[int, torch.Generator] = {}

    def declare(self, tensor: Tensor, name: str | int, may_be_mask: bool) -> None:
        """Name a tensor that exists before the forward."""
        storage = torch_internals.storage_id(tensor)
        if self._origins.get(storage) is None and (flags := nonfinite_flags(tensor)):
            is_mask = may_be_mask and flags == NEGATIVE_INF
            site = OpSite(-1, "", "", None, self.forward)
            self._origins[storage] = OpOrigin(site, flags, is_mask=is_mask, held_by=name)
        self._origins.setdefault(storage, None)

    def origin_of(self, tensor: Tensor) -> OpOrigin | None:
        storage = torch_internals.storage_id(tensor)
        if storage is None and tensor.is_sparse:
            return self._origins.get(id(tensor))
        if storage not in self._origins:
            self.declare(tensor, "a tensor from outside the model", may_be_mask=True)
        origin = self._origins[storage]
        # A view may lie in a sound part of its storage.
        return origin if origin is not None and nonfinite_flags(tensor) else None

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = self._with_own_generators(args, kwargs or {})
        inputs = tensor_leaves((args, kwargs))
        written = written_by(op, args, kwargs)
        self._check_op(op, inputs, written)
        name = op_name(op)
        # Saving a tensor for backward can add a view op, so views do not count.
        is_view = op.is_view and name != "lift_fresh"
        index = self._count
        self._count += not is_view
        if self.stop is not None and self.stop[0] == index and not is_view:
            self.stop[1](op, args, kwargs, users_frame())
        node = None if torch.is_grad_enabled() else torch_internals.running_node()
        # Autograd has made this op's node already, if it gets one.
        if node is None and (number := torch_internals.next_node_number() - 1) not in self._sites:
            self._sites[number] = self._site(index, name)
        if is_view:
            return op(*args, **kwargs)

        causes = [] if name == "lift_fresh" else list(filter(None, map(self.origin_of, inputs)))
        result = op(*args, **kwargs)
        existing = set(map(torch_internals.storage_id, inputs)) if name != "lift_fresh" else ()
        is_clean = True
        for tensor in (*tensor_leaves(result), *written):
            storage = torch_internals.storage_id(tensor) or id(tensor)
            if storage not in existing:
                self._model_copy.owned.add(storage)
                self._origins[storage] = None
            if "empty" not in name and (flags := nonfinite_flags(tensor)):
                is_clean = False
                inherited = _inherited(causes, name, flags)
                self._origins[storage] = inherited or self._new_origin(index, name, flags, node)
        for cause in causes if is_clean and node is None else ():
            cause.removed_by.add(name)
        return result

    def _new_origin(self, index: int, name: str, flags: int, node: Any) -> OpOrigin:
        if node is None:
            is_mask = flags == NEGATIVE_INF and bool(_FILLS.search(name))
            return OpOrigin(self._site(index, name), flags, is_mask=is_mask)
        own = self._site(index, name)
        made = self._sites.get(torch_internals.node_number(node), own)
        # A backward written in Python has a line of its own.
        site = OpSite(
            made.index, node_op(node), made.layer, own.source or made.source, made.forward
        )
        return OpOrigin(site, flags, in_backward=True)

    def _site(self, index: int, name: str) -> OpSite:
        layer = self.layers[-1] if self.layers else ""
        if not self.layers and (node := torch_internals.running_node()) is not None:
            # Checkpointing is repeating code that belongs where its node was made.
            made = self._sites.get(torch_internals.node_number(node))
            layer = made.layer if made else ""
        return OpSite(index, name, layer, self._source(), self.forward)

    def _source(self) -> str | None:
        return source_of(users_frame())

    def _check_op(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        """Raise if the experiment is past its limits, or the op could affect the training."""
        isolation = self._model_copy.isolation
        isolation.before_op(op, inputs)
        if op.namespace in _COLLECTIVES:
            raise CollectiveError(self.layers[-1] if self.layers else "")
        if any(id(tensor) in self._model_copy.originals for tensor in inputs):
            raise ReplayError("it reaches the weights in training through a closure or a global")
        for tensor in () if isolation.is_child else written:
            storage = torch_internals.storage_id(tensor)
            if storage is not None and storage not in self._model_copy.owned:
                raise SharedWriteError("it writes to a tensor that the training also uses")

    def _with_own_generators(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Replace each generator that is not the copy's own by a clone."""

        def own(value: Any) -> Any:
            if not isinstance(value, torch.Generator):
                return value
            key = torch_internals.generator_id(value)
            if key in self._model_copy.generator_ids:
                return value
            return self._generators.setdefault(key, value.clone_state())

        return tuple(map(own, args)), {name: own(value) for name, value in kwargs.items()}


def op_name(op: Any) -> str:
    """`aten._softmax.default` and `aten.div_.Tensor` are "softmax" and "div" to their callers."""
    return str(op.overloadpacket.__name__).strip("_").removeprefix("native_")


def node_op(node: Any) -> str:
    """`NllLossBackward0` is "nll_loss"."""
    stem = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stem).lower().removeprefix("native_")


def _inherited(causes: list[OpOrigin], name: str, flags: int) -> OpOrigin | None:
    """A mask is passed on, but an op that turns one into NaN or +Inf is itself the origin."""
    accidents = [cause for cause in causes if not cause.is_mask]
    if accidents:
        return min(accidents, key=lambda cause: (not cause.flags & NAN, cause.site.index))
    if causes and _MIXING.search(name):
        causes[0].is_mask = False
    return causes[0] if causes and (flags == NEGATIVE_INF or not causes[0].is_mask) else None


def nonfinite_flags(tensor: Tensor) -> int:
    """Return which kinds of non-finite value a tensor has. On a device, NaN hides the others."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0
    if not is_plain_on_device(tensor):
        return measure_all((tensor,)).flags
    low, high = torch.stack(tensor.detach().aminmax()).tolist()
    return flags_of_number(low) | flags_of_number(high)


def is_plain_on_device(tensor: Tensor) -> bool:
    """Return whether one reduction can read it. `measure_all` takes hundreds of kernels there."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0
    is_float = tensor.is_floating_point() and tensor.element_size() > 1
    return is_dense and is_float and not (tensor.is_cpu or tensor.is_meta)


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    given = [
        args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(op)
    ]
    return tensor_leaves(given)


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    """Batch norm updates its running statistics without its schema saying so."""
    is_norm = "batch_norm" in op_name(op) and "backward" not in op_name(op)
    return [
        (position, argument.name)
        for position, argument in enumerate(torch_internals.arguments_of(op))
        if (argument.alias_info and argument.alias_info.is_write)
        or (is_norm and argument.name.startswith("running_"))
    ]
