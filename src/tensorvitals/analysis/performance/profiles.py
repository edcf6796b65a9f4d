"""Reads deep profiles, and finds the layer that is much slower than it should be."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any, TypeVar

from tensorvitals.analysis.performance.advice import Advice
from tensorvitals.store import RunSource
from tensorvitals.store.format.profiles import StoredProfile

T = TypeVar("T")
_TIMES_AS_LONG = 2.5  # checkpointing, or an input that needs no gradient, explains up to 2
_MIN_FRACTION = 0.1  # of the step
_MIN_SECONDS = 0.002
_MIN_PYTHON_FRACTION = 0.2
_PYTHON_SECONDS_PER_CALL = 0.005
_PYTHON_SECONDS_PER_OP = 20e-6  # what a healthy loop of small ops may spend between them
_CHILD_FRACTION = 0.6  # of a module's excess time that a child must have, to be named instead


@dataclass(frozen=True, kw_only=True)
class ModuleTime:
    """The time and memory of one module, as means per step.

    Attributes:
        name: The module's name. The model is `""`.
        type: The module's class name.
        calls: The number of calls.
        forward_seconds: Time in forward, including children.
        backward_seconds: Time in backward, including children.
        forward_bytes: Bytes allocated in forward, however soon they were freed.
        backward_bytes: Bytes allocated in backward.
        own_forward_seconds: `forward_seconds` without children.
        own_backward_seconds: `backward_seconds` without children.
        own_forward_bytes: `forward_bytes` without children.
        own_backward_bytes: `backward_bytes` without children.
        slowest_op: The op that takes longest, or None if more time is spent outside ops.
        likeness: A key that is equal for modules that should take the same time.
        each_step_seconds: The time in each profiled step.
        each_step_python_seconds: The module's own time outside any op, in each profiled step.
    """

    name: str
    type: str
    calls: float
    forward_seconds: float
    backward_seconds: float
    forward_bytes: float
    backward_bytes: float
    own_forward_seconds: float
    own_backward_seconds: float
    own_forward_bytes: float
    own_backward_bytes: float
    slowest_op: str | None
    likeness: str | None
    each_step_seconds: list[float]
    each_step_python_seconds: list[float]


@dataclass(frozen=True, kw_only=True)
class OpTime:
    """The calls, seconds and allocated bytes of one op by phase, as means per step.

    The figures exclude the ops that this op calls.
    """

    name: str
    calls: float
    forward_seconds: float
    backward_seconds: float
    optimizer_seconds: float
    other_seconds: float
    forward_bytes: float
    backward_bytes: float
    optimizer_bytes: float
    other_bytes: float


@dataclass(frozen=True, kw_only=True)
class Profile:
    """One rank's deep profile.

    Attributes:
        rank: The profiled rank.
        started: The start time, in seconds since 1970.
        first_step: The first profiled step.
        last_step: The last profiled step.
        predates_resume: Whether the run was resumed after this profile.
        clock: `"host"`, or `"device"` if the times are those of GPU kernels.
        step_seconds: The mean time of a step.
        phases: Mean seconds per step in `forward`, `backward`, `optimizer`, `other`, `evaluation`
            and `tensorvitals`.
        total_seconds: The time in ops. This and the next three cover all the profiled steps.
        streams: The number of streams, or of threads on the CPU.
        distinct_ops: The number of different ops.
        executions: The number of op calls.
        modules: A `ModuleTime` for each module, in the model's order.
        ops: An `OpTime` for each op, the slowest first.
    """

    rank: int
    started: float
    first_step: int
    last_step: int
    predates_resume: bool
    clock: str
    step_seconds: float
    phases: dict[str, float]
    total_seconds: float
    streams: int
    distinct_ops: int
    executions: int
    modules: list[ModuleTime] = field(repr=False)
    ops: list[OpTime] = field(repr=False)


def profile_of(stored: StoredProfile, reader: RunSource) -> Profile:
    times = stored.section("times") or {}
    fields = times | times["summary"] | vars(stored)
    fields["predates_resume"] = any(one.number > stored.attempt for one in reader.attempts())
    fields["modules"] = [_from_known_fields(ModuleTime, row) for row in times["modules"]]
    fields["ops"] = [_from_known_fields(OpTime, row) for row in times["ops"]]
    return _from_known_fields(Profile, fields)


def _from_known_fields(kind: type[T], fields: dict[str, Any]) -> T:
    """Build a dataclass, ignoring extra fields that a later version may have written."""
    wanted = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{one.name: fields[one.name] for one in wanted})


@dataclass(frozen=True, kw_only=True)
class SlowLayer:
    """A layer that is far slower than similar layers, or spends much time outside ops."""

    name: str
    rank: int
    seconds: float
    usual_seconds: float | None  # of its peers; None if it was found by its time outside ops
    peers: int
    op: str | None
    share: float  # the excess time, as a fraction of the step


def find_slow_layer(profile: Profile) -> SlowLayer | None:
    """Return the layer with the most excess time, if there is one. Size alone does not count.

    The layer must be slow in every step, and in at least two, since any layer can be delayed once.
    """
    if profile.first_step == profile.last_step:
        return None
    suspects = [*_slower_than_peers(profile), *_slow_outside_ops(profile)]
    if (worst := max(suspects, key=lambda one: one.share, default=None)) is None:
        return None
    inside = f"{worst.name}." if worst.name else ""
    causes = [
        one
        for one in suspects
        if (one.name == worst.name or one.name.startswith(inside))
        and one.share >= _CHILD_FRACTION * worst.share
    ]
    return max(causes, key=lambda one: len(one.name))


def _slower_than_peers(profile: Profile) -> Iterator[SlowLayer]:
    groups = defaultdict(list)
    for module in profile.modules:
        if module.likeness is not None:
            groups[module.likeness].append(module)
    for group in (group for group in groups.values() if len(group) > 1):
        *peers, slowest = sorted(group, key=lambda module: min(module.each_step_seconds))
        seconds = min(slowest.each_step_seconds)
        usual = median(median(peer.each_step_seconds) for peer in peers)
        # Two equally slow layers, such as global attention among local, are by design.
        runner_up = min(peers[-1].each_step_seconds)
        is_alone = seconds >= _TIMES_AS_LONG * max(usual, runner_up)
        if is_alone and seconds - usual >= max(
            _MIN_SECONDS, _MIN_FRACTION * _training_seconds(profile)
        ):
            yield _slow(profile, slowest, seconds, usual, len(peers))


def _slow_outside_ops(profile: Profile) -> Iterator[SlowLayer]:
    between_ops = _PYTHON_SECONDS_PER_OP * sum(op.calls for op in profile.ops)
    for module in profile.modules:
        seconds = min(module.each_step_python_seconds)
        natural = between_ops + _PYTHON_SECONDS_PER_CALL * max(module.calls, 1)
        if seconds >= max(natural, _MIN_PYTHON_FRACTION * _training_seconds(profile)):
            yield _slow(profile, module, seconds, None, 0)


def _slow(
    profile: Profile, module: ModuleTime, seconds: float, usual: float | None, peers: int
) -> SlowLayer:
    return SlowLayer(
        name=module.name,
        rank=profile.rank,
        seconds=seconds,
        usual_seconds=usual,
        peers=peers,
        op=module.slowest_op if peers else None,
        share=min((seconds - (usual or 0)) / _training_seconds(profile), 1),
    )


def _training_seconds(profile: Profile) -> float:
    return profile.step_seconds - profile.phases["evaluation"]


@dataclass(frozen=True, kw_only=True)
class ProfileSummary:
    """The latest deep profile, over all the ranks that took part."""

    ranks: list[Profile]  # of those that took part
    missing_ranks: list[int]
    steps_since: int  # steps that the run has made since the profile
    slow_layer: SlowLayer | None


def latest(reader: RunSource) -> list[StoredProfile]:
    """Return the latest profile of each rank that took part in it, sorted by rank."""
    stored = reader.profiles()
    # Order by attempt and step, because the ranks' clocks may differ.
    found = [one for one in stored if _profile_key(one) == _profile_key(stored[-1])]
    return sorted(found, key=lambda one: one.rank)


def summarize(reader: RunSource) -> ProfileSummary | None:
    if not (stored := latest(reader)):
        return None
    ranks = [profile_of(one, reader) for one in stored]
    expected = {one.rank for one in reader.attempts() if one.number == stored[0].attempt}
    slow = filter(None, map(find_slow_layer, ranks))
    return ProfileSummary(
        ranks=ranks,
        missing_ranks=sorted(expected - {one.rank for one in stored}),
        steps_since=max((reader.last_step() or 0) - max(one.last_step for one in stored), 0),
        slow_layer=max(slow, key=lambda layer: layer.share, default=None),
    )


def advice(summary: ProfileSummary | None) -> list[Advice]:
    if summary is None or (slow := summary.slow_layer) is None:
        return []
    rank = f" on rank {slow.rank}" if len(summary.ranks) + len(summary.missing_ranks) > 1 else ""
    layer = f"Layer {slow.name}" if slow.name else "The model"
    seen = f"{layer} takes {slow.seconds * 1e3:,.1f} ms a step{rank}"
    if slow.usual_seconds is None:
        seen += " outside any op."
    else:
        others = (
            "the layer like it takes" if slow.peers == 1 else f"{slow.peers} layers like it take"
        )
        seen += f", and {others} {slow.usual_seconds * 1e3:,.1f} ms."
    if slow.op is None:
        action = (
            "The time is outside ops: check its code and hooks for a sleep, I/O or slow Python."
        )
    else:
        action = f"Its slowest op is {slow.op}. Look for work that the others do not do."
    return [Advice(kind="slow_layer", message=seen, action=action, gain=slow.share)]


def _profile_key(profile: StoredProfile) -> tuple[int, str | int]:
    return profile.attempt, profile.request or profile.first_step
