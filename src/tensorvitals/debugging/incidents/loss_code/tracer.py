"""Traces NaN and Inf through code that is evaluated from its source, and finds their samples."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.debugging.incidents.ablations import nonfinite_rows
from tensorvitals.debugging.incidents.loss_code.device_asserts import would_assert
from tensorvitals.debugging.incidents.nonfinite_tracer import NonFiniteTracer, OpOrigin, OpSite
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.op_tracer import named_operands, op_name
from tensorvitals.debugging.tracing.user_code import Lines, lines_among, running_locations
from tensorvitals.torch_internals.pytree import tensor_leaves

_REORDERS = {"flip", "masked_select", "repeat", "roll", "take"}
_DEFAULT_DIMS = {"cat": 0, "stack": 0, "sort": -1, "topk": -1}  # the dispatcher omits defaults
_OVERWRITES = {"copy", "fill", "zero"}


class UnknownValueError(Exception):
    """A value was not kept, and cannot be computed again safely."""


@dataclass(frozen=True)
class BatchLayout:
    """How the samples of one call of the model lie in the tensors computed from its output."""

    forward: int  # the call's index in its micro-batch
    size: int
    dim: int
    shape: torch.Size  # of the output

    def has_rows(self, tensor: Tensor) -> bool:
        """Return whether a tensor has the size of the batch in the batch's dimension."""
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        has_dim = -tensor.dim() <= self.dim < tensor.dim()
        return is_dense and has_dim and tensor.size(self.dim) == self.size

    def samples_in(self, tensor: Tensor) -> list[int] | None:
        """Return the samples that are not finite, or None if the tensor has no row for each."""
        if self.has_rows(tensor):
            return nonfinite_rows(tensor, self.dim)
        if self.dim not in (0, 1) or len(self.shape) < 2 or not tensor.dim():
            return None
        # The batch and the sequence are flattened, perhaps after a shift by one token.
        length, rest = divmod(len(tensor), self.size)
        if rest or not length or self.shape[1 - self.dim] not in (length, length + 1):
            return None
        rows = nonfinite_rows(tensor, 0) or []
        return sorted({row % self.size if self.dim else row // length for row in rows})


class LossTracer(NonFiniteTracer):
    """A `NonFiniteTracer` whose ops get their lines from `locations`, innermost first.

    Attributes:
        knows_random_state: Whether torch's generators are where they were in the real step.
        samples: For each origin, the first samples that it was seen in, with their layout.
        first_use: For each origin from before the evaluation, the first op that passed it on.
        already_updated: The storages copied from the real step, after its in-place ops on them.
    """

    def __init__(
        self, model_copy: ModelCopy, locations: Callable[[], Iterable[tuple[str, int]]]
    ) -> None:
        super().__init__(model_copy)
        self.knows_random_state = False
        self.samples: dict[OpOrigin, tuple[BatchLayout, list[int]]] = {}
        self.first_use: dict[OpOrigin, OpSite] = {}
        self.in_model: set[int] = set()  # the indices of the ops of the model's own modules
        self.already_updated: set[int | None] = set()
        self._locations = locations
        # By storage, with the stride from one sample to the next, unless the batch is flattened.
        self._layouts: dict[int | None, tuple[BatchLayout, int | None]] = {}

    def current_lines(self) -> Lines:
        return lines_among(itertools.chain(running_locations(), self._locations()))

    def declare_copy(self, tensor: Tensor, name: str) -> OpOrigin | None:
        """Declare a tensor that was made unobserved, perhaps at the address of a freed one."""
        storage = torch_internals.storage_id(tensor)
        self._origins.pop(storage, None)
        self._layouts.pop(storage, None)
        self.declare(tensor, name, may_be_mask=True)
        if (origin := self._origins[storage]) is not None:
            # The real step may have written these values later, so an op is preferred as origin.
            origin.site = dataclasses.replace(origin.site, index=sys.maxsize)
        return origin

    def follow_samples(self, output: Tensor, layout: BatchLayout) -> None:
        stride = output.stride(layout.dim) if layout.has_rows(output) else None
        self._layouts[torch_internals.storage_id(output)] = layout, stride

    def note_gradient(self, layout: BatchLayout, gradient: Tensor) -> None:
        """Take the samples of a fault in backward from the gradient of the model's output."""
        with torch_internals.unobserved():
            if (origin := self.origin_of(gradient)) and (samples := layout.samples_in(gradient)):
                self.samples.setdefault(origin, (layout, samples))

    def run_op(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        written: list[Tensor],
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op):
            given = [v for v in (*args, *kwargs.values()) if isinstance(v, torch.Generator)]
            if not self.knows_random_state or (given and not self._module_stack):
                raise UnknownValueError
        if not op.is_view and not all(tensor.is_cpu for tensor in inputs):
            with torch_internals.unobserved():
                if would_assert(op, args, kwargs):
                    raise UnknownValueError
        if len(written) == 1 and self._repeats_update(op, written[0], kwargs):
            return written[0]
        if self._module_stack and not op.is_view:
            self.in_model.add(self._count)
        index = self._count
        result = super().run_op(op, args, kwargs, inputs, written)
        if not op.is_view:
            with torch_internals.unobserved():
                self._follow(
                    op,
                    named_operands(op, args, kwargs),
                    inputs,
                    [*tensor_leaves(result), *written],
                    index,
                )
        return result

    def _repeats_update(self, op: Any, tensor: Tensor, kwargs: dict[str, Any]) -> bool:
        """Return whether an op such as `x -= 1` would be applied to a tensor a second time."""
        storage = torch_internals.storage_id(tensor)
        if op_name(op) in _OVERWRITES or "out" in kwargs:
            self.already_updated.discard(storage)
        return storage in self.already_updated and torch.Tag.pointwise in op.tags

    def _layout_of(self, tensor: Tensor) -> BatchLayout | None:
        """Return a tensor's layout, unless it is a view with the samples in another dimension."""
        layout, stride = self._layouts.get(torch_internals.storage_id(tensor), (None, None))
        if layout is None or stride is None or not layout.has_rows(tensor):
            return layout
        return layout if tensor.stride(layout.dim) == stride else None

    def _follow(
        self, op: Any, named: Any, inputs: list[Tensor], results: list[Tensor], index: int
    ) -> None:
        """Pass the layout of the samples on to an op's results, and note the non-finite ones."""
        batched = [tensor for tensor in inputs if self._layout_of(tensor)]
        is_followed = batched and not self._module_stack and torch_internals.backward_id() == -1
        layout = self._layout_of(batched[0]) if is_followed else None
        if layout is not None and _moves_rows(op, named, batched[0], layout):
            layout = None
        for result in results:
            self._layouts.pop(torch_internals.storage_id(result), None)
            origin = self.origin_of(result)
            if origin is not None and origin.held_by is not None:
                self.first_use.setdefault(origin, self._site(index, op_name(op)))
            if layout is None:
                continue
            if result.dim():
                self.follow_samples(result, layout)
            if origin is None or origin in self.samples:
                continue
            # A loss such as `mse_loss` reduces its operands at once.
            shapes = [tensor.shape for tensor in batched]
            operands = [t for t in inputs if t.shape in shapes and self.origin_of(t) is origin]
            if samples := next(filter(None, map(layout.samples_in, [result, *operands])), None):
                self.samples[origin] = layout, samples


def _moves_rows(op: Any, named: dict[str, Any], x: Tensor, layout: BatchLayout) -> bool:
    """Return whether a row of an op's result may come from another sample than that row of `x`."""
    name = op_name(op)
    if name == "index":  # `x[torch.arange(n), y]` and `x[:, y]` keep their rows
        rows = named["indices"][0]
        if rows is None or rows.dtype == torch.bool:
            return rows is not None and not rows.all()
        return not torch.equal(rows.flatten(), torch.arange(rows.numel()).to(rows))
    if name in ("mm", "addmm"):
        return x is not named.get("mat1", named["self"])
    if torch.Tag.pointwise in op.tags:  # broadcasting adds dimensions in front
        return layout.dim >= 0 and any(t.dim() > x.dim() for t in tensor_leaves(named))
    dims = named.get("dim", _DEFAULT_DIMS.get(name))
    if dims is None or not x.dim():
        return name in _REORDERS
    count = x.dim() + (name == "stack")
    batch_dim = layout.dim % x.dim() if layout.has_rows(x) else 0
    return any(dim % count <= batch_dim for dim in (dims if isinstance(dims, list) else [dims]))
