"""Follows NaN and Inf from op to op, to report only an origin that reaches the failure."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.core.records import NAN, NEGATIVE_INF
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.op_tracer import OpTracer, op_name, owns_memory
from tensorvitals.debugging.tracing.rng_autocast import users_frame
from tensorvitals.debugging.tracing.user_code import Lines, lines_among, running_locations
from tensorvitals.stats.nonfinite import nonfinite_flags
from tensorvitals.torch_internals.pytree import tensor_leaves

_FILLS = re.compile(r"fill|full|scalar_tensor|lift_fresh|where|scatter|index_put|constant_pad")
_MIXING = re.compile(r"^(add|b)?mm$|convolution|norm")  # no mask is meant to go through these


@dataclass(frozen=True)
class OpSite:
    """One op of a replayed forward."""

    index: int  # among the ops of its micro-batch that are not views
    op: str
    layer: str
    source: str | None
    forward: int
    library_source: str | None = None  # the line in a library that `source` called


@dataclass(eq=False)
class OpOrigin:
    """Where non-finite values originated: at an op, or before the step in the tensor `held_by`."""

    site: OpSite
    flags: int
    in_backward: bool = False
    is_mask: bool = False
    held_by: str | int | None = None  # a weight's or buffer's name, or an input's slot
    removed_by: set[str] = field(default_factory=set)  # ops that made them finite again
    # What a step that reads its layers would have seen of them.
    last_flags: int = 0  # after the last op of the site's layer that passed them on
    has_left_layer: bool = False
    is_in_output: bool = False  # of any module

    def note_passed_on(self, layer: str, flags: int) -> None:
        self.has_left_layer |= layer != self.site.layer or self.held_by is not None
        if not self.has_left_layer:
            self.last_flags = flags


class NonFiniteTracer(OpTracer):
    """Tracks, for each storage that holds NaN or Inf, the op at which those values originated."""

    def __init__(self, model_copy: ModelCopy) -> None:
        super().__init__(model_copy)
        self.forward = 0
        self.stop: tuple[int, Callable[..., None]] | None = None  # an op's index, a callback
        self._count = 0
        self._origins: dict[int | None, OpOrigin | None] = {}  # by storage
        self._sites: dict[int, OpSite] = {}  # by the number of the autograd node made there

    @property
    def current_module(self) -> str:
        # A parametrization is part of the module whose weight it computes.
        return super().current_module.partition(".parametrizations.")[0]

    def declare(self, tensor: Tensor, name: str | int, may_be_mask: bool) -> None:
        """Register a tensor that exists before the forward, as a possible origin."""
        storage = torch_internals.storage_id(tensor)
        if self._origins.get(storage) is None and (flags := nonfinite_flags(tensor)):
            is_mask = may_be_mask and flags == NEGATIVE_INF
            site = OpSite(-1, "", "", None, self.forward)
            self._origins[storage] = OpOrigin(site, flags, is_mask=is_mask, held_by=name)
        self._origins.setdefault(storage, None)

    def origin_of(self, tensor: Tensor) -> OpOrigin | None:
        """Return the origin of the tensor's NaN or Inf, or None if it is finite."""
        storage = torch_internals.storage_id(tensor)
        if storage is None and tensor.is_sparse:
            return self._origins.get(id(tensor))
        if storage not in self._origins:
            self.declare(tensor, "a tensor from outside the model", may_be_mask=True)
        origin = self._origins[storage]
        # A view may lie in a finite part of its storage.
        return origin if origin is not None and nonfinite_flags(tensor) else None

    def first_fault(self, tensors: list[Tensor]) -> OpOrigin | None:
        """Return the first origin of the tensors' NaN or Inf that is not a mask."""
        origins = map(self.origin_of, tensors)
        return next((origin for origin in origins if origin and not origin.is_mask), None)

    def current_lines(self) -> Lines:
        return lines_among(running_locations())

    def run_op(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        written: list[Tensor],
    ) -> Any:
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
        is_finite = True
        for tensor in (*tensor_leaves(result), *written):
            storage = torch_internals.storage_id(tensor) or id(tensor)
            if storage not in existing:
                self._origins[storage] = None
                if name != "lift_fresh" or owns_memory(tensor):
                    self._model_copy.owned.add(storage)
                else:  # from `torch.from_numpy`, perhaps at the address of a freed storage
                    self._model_copy.owned.discard(storage)
            if "empty" not in name and (flags := nonfinite_flags(tensor)):
                is_finite = False
                inherited = _inherited(causes, name, flags)
                origin = inherited or self._new_origin(index, name, flags, node)
                origin.note_passed_on(self._layer_of(node), flags)
                self._origins[storage] = origin
        for cause in causes if is_finite and node is None else ():
            cause.removed_by.add(name)
        return result

    def _layer_of(self, node: Any) -> str:
        """Return the layer of the running op. `node` is autograd's, if that is in backward."""
        site = None if node is None else self._sites.get(torch_internals.node_number(node))
        return site.layer if site else self.current_module

    def _new_origin(self, index: int, name: str, flags: int, node: Any) -> OpOrigin:
        if node is None:
            is_mask = flags == NEGATIVE_INF and bool(_FILLS.search(name))
            return OpOrigin(self._site(index, name), flags, is_mask=is_mask)
        current_site = self._site(index, name)
        forward_site = self._sites.get(torch_internals.node_number(node), current_site)
        # A backward written in Python has a line of its own.
        site = dataclasses.replace(
            forward_site,
            op=node_op(node),
            source=current_site.source or forward_site.source,
            library_source=current_site.library_source or forward_site.library_source,
        )
        return OpOrigin(site, flags, in_backward=True)

    def _site(self, index: int, name: str) -> OpSite:
        layer = self.current_module
        if not self._module_stack and (node := torch_internals.running_node()) is not None:
            # Checkpointing is recomputing. The op belongs to the module that made the node.
            forward_site = self._sites.get(torch_internals.node_number(node))
            layer = forward_site.layer if forward_site else ""
        lines = self.current_lines()
        op = name.removesuffix("_forward")  # as in "nll_loss_forward", which users do not call
        return OpSite(index, op, layer, lines.user, self.forward, lines.library)


def node_op(node: Any) -> str:
    """Return the op of an autograd node, such as "nll_loss" for `NllLossBackward0`."""
    stem = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stem).lower().removeprefix("native_")


def _inherited(causes: list[OpOrigin], name: str, flags: int) -> OpOrigin | None:
    """Return the input's origin that a non-finite output inherits, or None if it is new.

    A -Inf mask propagates, but an op that turns a mask into NaN or +Inf is itself the origin.
    """
    faults = [cause for cause in causes if not cause.is_mask]
    if faults:
        return min(faults, key=lambda cause: (not cause.flags & NAN, cause.site.index))
    if causes and _MIXING.search(name):
        causes[0].is_mask = False
    return causes[0] if causes and (flags == NEGATIVE_INF or not causes[0].is_mask) else None
