"""Finds the origin of NaN or Inf in each step of a dump, as facts for the `nonfinite` rule."""

import re
from collections.abc import Iterable, Iterator, Mapping

from tensorvitals.analysis.importers.mindspore.entries import DumpEntry
from tensorvitals.analysis.importers.mindspore.ir import IrOp
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.records import NAN, NEGATIVE_INF, Fact

# From any other op, -Inf alone is taken for a mask.
_MAKES_NO_MASK = re.compile(r"Log(2|10|1p)?|(Real)?Div|Reciprocal|Conv\w+|(Batch)?MatMul\w*")
_RECEIVES = re.compile(r"All(Reduce|Gather|[Tt]oAll\w*)|ReduceScatter|Broadcast|Receive")


def find_nonfinite_events(
    steps: Iterable[tuple[int, list[DumpEntry]]], ops: Mapping[str, IrOp]
) -> Iterator[Fact]:
    """Yield at most one event per step, and none for values inherited from the previous step."""
    weights_are_nonfinite = False
    is_ongoing = False
    for step, entries in steps:
        bad = [entry for entry in entries if _is_bad(entry)]
        if bad and not weights_are_nonfinite:
            event, is_certain = _origin(entries, bad, ops)
            if is_certain or not is_ongoing:
                yield event.to_fact(step)
            is_ongoing = event.reached is not None
        else:
            is_ongoing = False
        weights_are_nonfinite = any(entry.signal == "weight" for entry in bad)


def _flags(entry: DumpEntry) -> int:
    return entry.moments.flags if entry.moments else 0


def _is_bad(entry: DumpEntry) -> bool:
    flags = _flags(entry)
    if entry.op == "constant" or entry.signal == "input":
        return bool(flags & NAN) and entry.op != "constant"  # Inf may be a bound, or a mask
    if flags == NEGATIVE_INF:
        return _MAKES_NO_MASK.fullmatch(entry.op) is not None
    return bool(flags)


def _origin(
    entries: list[DumpEntry], bad: list[DumpEntry], ops: Mapping[str, IrOp]
) -> tuple[NonFiniteEvent, bool]:
    """Return the event, and whether its origin is an op whose inputs were all seen to be finite."""
    first = bad[0]
    moments = first.moments
    row = first.statistics_row
    assert moments is not None
    reached = list(dict.fromkeys(e.name for e in bad if e.signal == "output"))
    is_backward = first.name.startswith("Gradients") or "/Gradients/" in first.name
    event = NonFiniteEvent(
        phase="backward" if is_backward else "forward",
        where=first.name,
        flags=moments.flags,
        input_slot=first.slot,
        count=moments.nans + moments.infs,
        count_is_lower_bound=bool(row and {"nans", "infs"} & set(row.lower_bounds)),
        size=moments.size,
        reached="tensors",
        claim="own",
        position=[entries.index(first)],
    )
    if first.signal == "weight":
        return event.replace(phase=None), False
    if first.op == "input":
        affected = "tensors" if reached else None  # missing labels may be masked
        return event.replace(
            where="", phase="input", input_slot=first.name, reached=affected
        ), False
    if first.signal == "input":
        weights = (e for e in bad if e.signal == "weight")
        same_weight = next((e for e in weights if _fingerprint(e) == moments.fingerprint), None)
        if same_weight is not None:
            return event.replace(nonfinite_state=same_weight.name), False
        return event.replace(phase="input"), False
    if _RECEIVES.fullmatch(first.op):
        return event.replace(claim="received", arrival=f"through {first.name}"), False
    weights_now = [_flags(entry) for entry in entries if entry.signal == "weight"]
    if is_backward and weights_now and not any(weights_now):
        event = event.replace(reached=None)  # as when a loss scale overflows
    return _describe_op(event, first, entries, ops.get(first.name), reached)


def _describe_op(
    event: NonFiniteEvent,
    first: DumpEntry,
    entries: list[DumpEntry],
    op: IrOp | None,
    reached: list[str],
) -> tuple[NonFiniteEvent, bool]:
    before = entries[: entries.index(first)]
    operands = {e.slot: e for e in before if (e.name, e.signal) == (first.name, "input")}
    given = list(operands.values())
    is_all = bool(operands)
    if not operands and op and op.inputs:
        names = {one.name for one in op.inputs}
        given = [e for e in before if e.name in names and (e.signal == "output" or e.op == "input")]
        is_all = names == {entry.name for entry in given}
    moments = first.moments
    assert moments is not None
    amount = "some" if first.statistics_row else f"{moments.nans + moments.infs:,}"
    text = f"{first.op} gave NaN or Inf in {amount} of {moments.size:,} values"
    if any(map(_flags, given)):
        text += ", from inputs that were not finite."
    else:
        text += ", from finite inputs." if is_all else ". Not all of its inputs were dumped."
    if later := [name for name in reached if name != first.name]:
        more = f" and {len(later) - 1:,} more" if len(later) > 1 else ""
        text += f" It also shows in {later[0]}{more}."
    source, code = (op and op.user_frame()) or (None, "")
    has_nonfinite_input = any(map(_flags, given))
    event = event.replace(
        op=first.op,
        source=source,
        code=code,
        explanation=text,
        has_nonfinite_operand=has_nonfinite_input,
    )
    return event, is_all and not has_nonfinite_input


def _fingerprint(entry: DumpEntry) -> int | None:
    return entry.moments.fingerprint if entry.moments else None
