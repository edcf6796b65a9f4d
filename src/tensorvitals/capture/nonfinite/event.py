"""Builds a `NonFiniteEvent` from the tensors and calls in which NaN or Inf was seen."""

from typing import Any

from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.backends import TensorSummary
from tensorvitals.capture.hooks.call_stack import INPUTS
from tensorvitals.capture.model_index import Layer, join
from tensorvitals.capture.nonfinite.origin import ModuleOrigin, NonFiniteCounts
from tensorvitals.core.nonfinite_event import NonFiniteEvent, Phase
from tensorvitals.core.records import NEGATIVE_INF
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Moments
from tensorvitals.stats.nonfinite import is_plain_on_device, nonfinite_flags
from tensorvitals.torch_internals.pytree import tensor_leaves

TensorOrSummary = Tensor | TensorSummary


def floating_inputs(call: list[Any]) -> list[tuple[int, TensorOrSummary]]:
    """Return the slot, and the tensor or its summary, of each floating-point input of a call."""
    args, kwargs = call[INPUTS]
    if kwargs is None:
        return list(args)
    inputs = enumerate(tensor_leaves((args, kwargs)))
    return [(slot, tensor) for slot, tensor in inputs if tensor.is_floating_point()]


def is_same_tensor(a: TensorOrSummary, b: TensorOrSummary) -> bool:
    return (
        a.source is b.source
        if isinstance(a, TensorSummary) and isinstance(b, TensorSummary)
        else a is b
    )


def describe(origin: ModuleOrigin, reads_state: bool) -> NonFiniteEvent:
    call = origin.call
    seen = origin.first_seen
    if origin.in_input:
        assert call.bad_input is not None
        found = new_event("input", call.layer.name, call.bad_input, seen.micro_batch)
        return found.replace(input_slot=call.input_slot)
    child = origin.seen_entering
    counts = child.bad_input if child and child.bad_input else seen.counts
    return new_event("forward", call.layer.name, counts, seen.micro_batch).replace(
        seen_in=child.layer.name if child else call.layer.name,
        signal="input" if child else "output",
        nonfinite_state=_bad_state(call.layer) if reads_state and not child else None,
        is_builtin_layer=call.layer.is_builtin and not child,
        may_be_mask=seen.may_be_masking,
        had_masked_input=call.bad_input is not None,
    )


def is_masking(event: NonFiniteEvent | None) -> bool:
    return event is not None and event.flags == NEGATIVE_INF and event.may_be_mask


def new_event(
    phase: Phase | None, where: str, counts: NonFiniteCounts, micro_batch: int
) -> NonFiniteEvent:
    return NonFiniteEvent(
        phase=phase,
        where=where,
        micro_batch=micro_batch,
        flags=counts.flags,
        count=counts.bad,
        size=counts.size,
    )


def _bad_state(layer: Layer) -> str | None:
    """Return the name of a non-finite parameter or buffer that the layer itself reads, if any."""
    module = layer.module
    state = [*torch_internals.own_parameters(module).items()]
    if not module.training:  # in training, running statistics are written and not read
        state += torch_internals.own_buffers(module).items()
    for key, tensor in state:
        if (
            tensor is not None
            and (counts := nonfinite_counts(tensor))
            and counts.flags != NEGATIVE_INF
        ):
            return join(layer.name, key)
    return None


def nonfinite_counts(tensor: TensorOrSummary) -> NonFiniteCounts | None:
    if isinstance(tensor, Tensor) and is_plain_on_device(tensor):
        with torch_internals.unobserved():
            if not nonfinite_flags(tensor):  # counting takes many launches
                return None
    moments = (tensor.read() if isinstance(tensor, TensorSummary) else measure_all((tensor,)))[0]
    return counts_from_moments(moments) if moments.flags else None


def counts_from_moments(moments: Moments) -> NonFiniteCounts:
    is_mask = moments.flags == NEGATIVE_INF and moments.min == moments.max
    return NonFiniteCounts(moments.flags, moments.nans + moments.infs, moments.size, is_mask)
