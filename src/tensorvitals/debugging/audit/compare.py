"""Compares two runs: how far a tensor moved, and at which op they first differ."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorvitals.core.utils.formatting import code_at
from tensorvitals.debugging.audit.samples import Samples
from tensorvitals.debugging.audit.trial import NotApplicableError, Trial
from tensorvitals.debugging.audit.variant import Event, Result, Select, Variant

# Relative changes. Less than the first is no movement at all.
LEAST_MOVEMENT = 1e-4
_FLOAT32_ROUNDING = 1e-3
# Rounding errors grow a little at each op. A cause raises the difference at once by this factor.
JUMP = 10
_SAMPLED_VALUES = 4096
_MAXIMA = ("max", "amax", "aminmax")

# How an op combines values, by a part of its name. The first that matches counts.
_MECHANISMS = {
    "routing": ("topk", "sort", "argmax", "argmin", "multinomial", "median", "kthvalue"),
    "batch_norm": ("batch_norm",),
    "attention": ("attention", "softmax", "bmm"),
    "convolution": ("convolution", "pool", "im2col"),
    "statistic": ("group_norm", "mean", "var", "std", "sum", "amax", "amin", "vector_norm"),
}


class Cause(NamedTuple):
    """The op at which two runs diverge, and its key in `_MECHANISMS`, "scale" or "other"."""

    event: Event
    mechanism: str

    def location(self) -> dict[str, Any]:
        """Return the fields of a `Deviation` that say where it is."""
        event = self.event
        code = code_at(event.source)
        return {"where": event.module, "op": event.op, "source": event.source, "code": code}


class Leak(NamedTuple):
    """The largest movement of an output that should not have moved, and where it is.

    `layer` and `slot` are those given to `find_leak`, and `forward_seconds` is a run's CPU time.
    """

    moved: float
    row: int
    position: int | None
    cause: Cause | None
    layer: int | None
    slot: int
    forward_seconds: float


@dataclass(frozen=True)
class Region:
    """The samples and positions that must not move, found by their sizes in a tensor's shape.

    Where two dimensions could be the positions, a value must be kept along both. That may miss a
    movement, and never invents one.

    Attributes:
        keep: Booleans of shape (rows, length), or (rows,) for whole samples.
        start: How many positions the model may put before those of `keep`.
        positions: The length of the head's output, if it is known.
        has_pooled: Whether tensors without positions are kept too.
        is_sequence_first: The layout to assume if there are as many rows as positions.
    """

    keep: Tensor
    start: int = 0
    positions: int | None = None
    has_pooled: bool = False
    is_sequence_first: bool = False

    def arrange(self, tensor: Tensor) -> tuple[Tensor, dict[int, Tensor]] | None:
        """Return the tensor with its rows first, and what to keep along each dimension."""
        rows = len(self.keep)
        is_square = tensor.shape[:2] == (rows, rows)
        is_sequence_first = self.is_sequence_first if is_square else tensor.shape[1:2] == (rows,)
        if is_sequence_first and (self.keep.ndim == 1 or self._along(tensor.size(0)) is not None):
            tensor = tensor.transpose(0, 1)
        if tensor.shape[:1] != (rows,) or (tensor.ndim > 4 and tensor.size(1) == rows):
            return None
        if self.keep.ndim == 1:
            kept = {
                d: self.keep.expand(rows, rows) for d in _dims(tensor) if tensor.size(d) == rows
            }
            return tensor, {0: self.keep[:, None]} | kept
        along = {dim: self._along(tensor.size(dim)) for dim in _dims(tensor)}
        kept = {dim: keep for dim, keep in along.items() if keep is not None}
        if is_square and 1 in kept:  # each layer may have either layout
            kept[1] = kept[1] & kept[1].T
        return (tensor, kept) if kept or self.has_pooled else None

    def masked(self, tensor: Tensor) -> Tensor:
        """Return the arranged tensor, with zeros where it may move."""
        tensor, kept = self.arrange(tensor) or (tensor, {})
        return tensor.where(mask_of(tensor, kept), 0)

    def select(self, tensor: Tensor, is_view: bool) -> Tensor | None:
        """Return a sample of the kept values, with every position of the first such dimension."""
        if (arranged := self.arrange(tensor)) is None:
            return None
        tensor, kept = arranged
        if is_view and not kept:  # the positions may only have been split into chunks
            return None
        first = min((dim for dim in kept if dim), default=None)
        budget = max(2, _SAMPLED_VALUES // (len(tensor) * (tensor.size(first) if first else 1)))
        for dim in reversed(_dims(tensor)):
            if dim != first:
                stride = math.ceil(tensor.size(dim) / budget)
                tensor = tensor[(slice(None),) * dim + (slice(None, None, stride),)]
                kept |= {dim: kept[dim][:, ::stride]} if dim in kept else {}
                budget = max(1, budget // tensor.size(dim))
        return tensor[mask_of(tensor, kept)].cpu()

    def start_in(self, size: int) -> int:
        """Return the index of the first position of `keep`, in a dimension of this size."""
        return 0 if size == self.keep.size(1) and size != self.positions else self.start

    def _along(self, size: int) -> Tensor | None:
        length = self.keep.size(1)
        if size not in (length, length + self.start, self.positions):
            return None
        start = self.start_in(size)
        return torch.nn.functional.pad(self.keep, (start, size - start - length))


def mask_of(tensor: Tensor, kept: dict[int, Tensor]) -> Tensor:
    """Return which values of an arranged tensor are kept."""
    mask = torch.ones((), dtype=torch.bool, device=tensor.device)
    for dim, keep in kept.items():
        shape = [tensor.size(d) if d in (0, dim) else 1 for d in range(tensor.ndim)]
        mask = mask & keep.to(tensor.device).reshape(shape)
    return mask.expand(tensor.shape)


def sample_of(tensor: Tensor, is_view: bool = False) -> Tensor:
    """Return evenly spaced values of the whole tensor."""
    return tensor.flatten()[:: (tensor.numel() // _SAMPLED_VALUES) | 1].to("cpu", copy=True)


def relative_change(before: Tensor, after: Tensor) -> float:
    """Return the largest change of a value, relative to itself or to a typical one if larger."""
    if before.shape != after.shape:
        return math.inf
    if not before.numel() or torch.equal(before, after):
        return 0.0
    before = before.float().nan_to_num(0, 0, 0)
    after = after.float().nan_to_num(0, 0, 0)
    sizes = torch.maximum(before.abs(), after.abs())
    typical = sizes[sizes > 0].median().nan_to_num(1.0)  # not the RMS, which a mask would dominate
    return float(((after - before).abs() / sizes.clamp(min=typical)).max())


def largest_change(before: Tensor, after: Tensor) -> float:
    return float((after.float() - before.float()).abs().nan_to_num(0, 0).max())


def rounding(result: Result) -> float:
    """Return the relative change that rounding can explain in this run."""
    return 8 * torch.finfo(result.half_type).eps if result.half_type else _FLOAT32_ROUNDING


def first_layer_in(region: Region, result: Result) -> int:
    """Return the index in `result.layers` of the last layer whose output has the region."""
    for index, output in enumerate(result.layers):
        if region.arrange(output) is not None:
            return index
    raise NotApplicableError("the model's last layers have no output for each sample or position")


def returned_logits(region: Region, result: Result, batch: Samples) -> int | None:
    """Return the slot of the logits that the loss reads, if they are more than a head's output.

    Other outputs may depend on the labels, or on the other samples, as a contrastive loss does.
    """
    slots = [slot for slot in result.logit_slots if slot in batch.call.gradients]
    is_summed = batch.supervision is not None and batch.supervision.is_head_summed
    lacks_head = not result.head_calls or (result.head_calls == 1 and is_summed)
    is_known = len(slots) == 1 and region.arrange(result.outputs[slots[0]]) is not None
    return slots[0] if lacks_head and is_known else None


def watched(result: Result, layer: int | None, slot: int) -> Tensor:
    """Return `result.layers[layer]`, or else `result.outputs[slot]`."""
    tensors, index = (result.outputs, slot) if layer is None else (result.layers, layer)
    if index >= len(tensors):
        raise NotApplicableError("the model takes another path when its input changes")
    return tensors[index]


def find_leak(
    trial: Trial, changed: Variant, region: Region, layer: int | None = None, slot: int = 0
) -> Leak | None:
    """Run `changed`, and return how the `watched` output moved in `region`, if beyond rounding.

    Raises:
        NotApplicableError: The change had no effect anywhere, or the model is not repeatable.
    """
    baseline = trial.baseline(changed)
    before = watched(baseline, layer, slot)
    began = time.thread_time()
    after = watched(trial.run(changed), layer, slot)
    seconds = time.thread_time() - began
    if before.shape != after.shape:
        raise NotApplicableError("the output's shape depends on the input's values")
    if not region.has_pooled and torch.equal(before, after):
        raise NotApplicableError("the output does not depend on the changed input yet")
    _, kept = region.arrange(before) or (before, {})
    before = region.masked(before)
    after = region.masked(after)
    if (movement := relative_change(before, after)) < LEAST_MOVEMENT:
        return None
    trial.deadline.has_grace |= movement > JUMP * rounding(baseline)
    again = trial.run(Variant(mode=changed.mode), region.select)
    if movement < JUMP * relative_change(before, region.masked(watched(again, layer, slot))):
        raise NotApplicableError("two identical calls give different outputs")
    cause = first_difference(again, trial.run(changed, region.select))
    if cause and cause.mechanism == "routing":
        # What still moves under the same choices is not the router's doing.
        same_routes = trial.run(replace(changed, choices=again.choices), region.select)
        rerouted = region.masked(watched(same_routes, layer, slot))
        if relative_change(before, rerouted) > rounding(baseline):
            other = first_difference(again, same_routes, may_route=False)
            cause, after = (other, rerouted) if other else (cause, after)
    if cause is None and movement < JUMP * rounding(baseline):
        return None
    # A maximum that is subtracted to keep `exp` finite cancels out, up to rounding.
    if cause and cause.event.op in _MAXIMA and movement < rounding(baseline):
        return None
    difference = (after.float() - before.float()).abs().nan_to_num(0, 0)
    index = torch.unravel_index(difference.argmax(), difference.shape)
    position = next((int(index[dim]) for dim in sorted(kept) if dim), None)
    return Leak(float(difference.max()), int(index[0]), position, cause, layer, slot, seconds)


def repeats(trial: Trial, leak: Leak, changed: Variant, region: Region) -> bool:
    """Return whether another change also moves the leak's output beyond rounding, in one run."""
    baseline = trial.baseline(changed)
    before, after = (watched(one, leak.layer, leak.slot) for one in (baseline, trial.run(changed)))
    return relative_change(region.masked(before), region.masked(after)) > rounding(baseline)


def locate(
    trial: Trial, first: Variant, second: Variant, select: Select = sample_of
) -> Cause | None:
    """Run two variants, and return the op at which they diverge."""
    return first_difference(trial.run(first, select), trial.run(second, select))


def first_difference(one: Result, other: Result, may_route: bool = True) -> Cause | None:
    """Return the op after which the sampled values first differ by more than rounding."""
    others = {event.key: event.values for event in other.events}
    limit = rounding(one)
    noise = 0.0
    last_equal = -1
    for index, event in enumerate(one.events):
        values = others.get(event.key)
        if event.values is None or values is None or values.shape != event.values.shape:
            continue
        change = relative_change(event.values, values)
        if change > max(limit, JUMP * noise):
            return _cause(one.events, last_equal, index, may_route)
        noise = max(noise, change)
        last_equal = last_equal if event.is_view else index
    return None


def call_of_module(events: list[Event], index: int) -> list[Event]:
    """Return the events up to `index` of the module call that it belongs to, with its children's.

    The model's own call is too wide for that, so for it they begin after the last child's.
    """
    module = events[index].module
    start = index
    while start and _is_within_call(events[start - 1], module):
        start -= 1
    return events[start : index + 1]


def mechanism_of(event: Event) -> str:
    parts = _MECHANISMS.items()
    return next((name for name, ops in parts if any(op in (event.op or "") for op in ops)), "other")


def _is_within_call(event: Event, module: str) -> bool:
    if event.module == module:
        return event.op is not None
    return bool(module) and event.module.startswith(f"{module}.")


def _cause(events: list[Event], last_equal: int, index: int, may_route: bool) -> Cause:
    """Name the op that mixed values. Ops on flattened tensors show only in a later reshape."""
    recent = [event for event in events[last_equal + 1 : index + 1] if event.op is not None]
    candidates = [*call_of_module(events, index), *recent]
    if may_route and (router := _router(candidates)):
        return Cause(router, "routing")
    if scales := [event for event in candidates if _is_scale(event)]:
        return Cause(scales[-1], "scale")
    for mechanism in (name for name in _MECHANISMS if name != "routing"):
        if found := [
            event for event in recent if event.is_float and mechanism_of(event) == mechanism
        ]:
            return Cause(found[-1], mechanism)
    return Cause(recent[-1] if recent else events[index], "other")


def _router(events: list[Event]) -> Event | None:
    if routing := [event for event in events if mechanism_of(event) == "routing"]:
        return routing[-1]
    # A router may also take a maximum, and then count the tokens of each expert.
    counts = [event for event in events if event.op == "cumsum" and not event.is_float]
    return counts[-1] if counts and any(event.op in _MAXIMA for event in events) else None


def _is_scale(event: Event) -> bool:
    """Return whether the op finds the range of a whole tensor, as a quantiser does."""
    is_range = event.op in _MAXIMA and event.is_float and math.prod(event.shape) == 1
    return is_range or "obs_fq" in (event.op or "")


def _dims(tensor: Tensor) -> range:
    return range(1, tensor.ndim)
