"""Traces NaN or Inf in a forward pass back to the module where it originated."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from tensorvitals.capture.model_index import Layer
from tensorvitals.core.records import NEGATIVE_INF


@dataclass(frozen=True)
class NonFiniteCounts:
    """The kinds and number of non-finite values in one tensor."""

    flags: int
    bad: int
    size: int
    is_mask: bool  # -inf, and at most one other value


@dataclass(frozen=True, eq=False)
class TracedCall:
    """A call of a module, during which something non-finite was seen."""

    layer: Layer
    caller: "TracedCall | None"
    thread: int  # DataParallel runs its replicas side by side
    bad_input: NonFiniteCounts | None
    input_slot: int = 0

    def lineage(self) -> Iterator["TracedCall"]:
        call: TracedCall | None = self
        while call is not None:
            yield call
            call = call.caller


@dataclass(frozen=True)
class BadOutput:
    """A module's output that holds NaN or Inf."""

    call: TracedCall
    counts: NonFiniteCounts
    micro_batch: int
    may_be_masking: bool


@dataclass(frozen=True)
class ModuleOrigin:
    """The call in which NaN or Inf originated."""

    call: TracedCall
    in_input: bool  # it came in with the outermost call's arguments
    first_seen: BadOutput
    seen_entering: TracedCall | None  # the child that `call` passed it to


def trace_back(outputs: list[BadOutput]) -> ModuleOrigin:
    """Follow the last bad output upstream. `outputs` are in the order in which calls returned.

    Going backwards, and not taking the first, skips values that other branches made and
    then discarded.
    """
    position = len(outputs) - 1
    call: TracedCall | None = outputs[position].call
    child = None
    while True:
        previous = outputs[position - 1] if position else None
        if previous is not None and _is_inside(previous.call, call):
            position = position - 1
            call = previous.call
            child = None
        elif call is None:
            assert child is not None
            return ModuleOrigin(child, True, outputs[position], None)
        elif call.bad_input is None or _expects(call.layer.module, call.bad_input):
            return ModuleOrigin(call, False, outputs[position], child)
        else:
            call, child = call.caller, call


def _is_inside(inner: TracedCall, call: TracedCall | None) -> bool:
    """Return whether `inner` ran within `call`, where None is the code around the model."""
    return call is None or call in inner.lineage()


def _expects(module: nn.Module, counts: NonFiniteCounts) -> bool:
    """Return True for -inf into a softmax: that is normal, so a resulting NaN originates there."""
    return isinstance(module, nn.Softmax | nn.LogSoftmax) and counts.flags == NEGATIVE_INF
