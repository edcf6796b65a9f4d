"""The latest deep profile: where its time and memory went."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any, TypeVar

from tensorvitals.analysis.performance.advice import Advice
from tensorvitals.store import RunReader
from tensorvitals.store.format.profiles import StoredProfile

T = TypeVar("T")
_TIMES_AS_LONG = 2.5  # checkpointing, or an input that needs no gradient, explains up to 2
_MIN_FRACTION = 0.1  # of the step
_MIN_SECONDS = 0.002
_MIN_PYTHON_FRACTION = 0.2
_PYTHON_SECONDS_PER_CALL = 0.005
_PYTHON_SECONDS_PER_OP = 20e-6  # what a healthy loop of small ops may spend between them
_CHILD_FRACTION = 0.6  # of a module's excess, that must lie in a child for the child to be named


@dataclass(frozen=True, kw_only=True)
class ModuleTime:
    """Bytes are those allocated, however soon they were freed. `own_` is without children."""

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
    slowest_op: str | None  # None if more time is spent outside ops than in any one
    likeness: str | None  # the same for modules that should take the same time
    each_step_seconds: list[float]
    each_step_python_seconds: list[float]  # its own, outside any op


@dataclass(frozen=True, kw_only=True)
class OpTime:
    """Without the ops that it calls."""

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
    rank: int
    started: float  # seconds since 1970
    first_step: int
    last_step: int
    predates_resume: bool
    clock: str  # "host", or "device" where the times are those of a GPU's kernels
    step_seconds: float
    phases: dict[str, float]  # forward, backward, optimizer, other, evaluation and tensorvitals
    total_seconds: float  # in ops. This and the next three are of all the steps together
    streams: int
    distinct_ops: int
    executions: int
    modules: list[ModuleTime] = field(repr=False)  # in the model's order
    ops: list[OpTime] = field(repr=False)  # the slowest first


def profile_of(stored: StoredProfile, reader: RunReader) -> Profile:
    times = stored.section("times") or {}
    fields = times | times["summary"] | vars(stored)
    fields["predates_resume"] = any(one.number > stored.attempt for one in reader.attempts())
    fields["modules"] = [_from_known_fields(ModuleTime, row) for row in times["modules"]]
    fields["ops"] = [_from_known_fields(OpTime, row) for row in times["ops"]]
    return _from_known_fields(Profile, fields)


def _from_known_fields(kind: type[T], fields: dict[str, Any]) -> T:
    """A later version may have written more."""
    wanted = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{one.name: fields[one.name] for one in wanted})


@dataclass(frozen=True, kw_only=True)
class SlowLayer:
    name: str
    rank: int
    seconds: float
    usual_seconds: float | None  # of its peers; None if it was found by its time outside ops
    peers: int
    op: str | None
    share: float  # of the step, that is in excess


def find_slow_layer(profile: Profile) -> SlowLayer | None:
    """It must be slow in every step, and in two at least: any layer can be held up once."""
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
        # Where two stand out alike, as global attention does among local, that is the design.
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
    ranks: list[Profile]  # of those that took part
    missing_ranks: list[int]
    steps_since: int  # that the run has made after it
    slow_layer: SlowLayer | None


def latest(reader: RunReader) -> list[StoredProfile]:
    """Return one for each rank that took part in the latest profile, by rank."""
    stored = reader.profiles()
    # Attempts and steps tell which is later, since the ranks' clocks may differ.
    found = [one for one in stored if _profile_key(one) == _profile_key(stored[-1])]
    return sorted(found, key=lambda one: one.rank)


def summarize(reader: RunReader) -> ProfileSummary | None:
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
        action = "The time is in no op: look in its code and hooks for a sleep, I/O or slow Python."
    else:
        action = f"Its slowest op is {slow.op}. Look for work that the others do not do."
    return [Advice(kind="slow_layer", message=seen, action=action, gain=slow.share)]


def _profile_key(profile: StoredProfile) -> tuple[int, str | int]:
    return profile.attempt, profile.request or profile.first_step
