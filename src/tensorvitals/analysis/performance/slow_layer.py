"""Finds the one layer that takes far longer than it should. To be big is not to be slow."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from tensorvitals.analysis.performance.times import ModuleTime, Profile

_TIMES_AS_LONG = 2.5  # checkpointing, or an input that needs no gradient, explains up to 2
_MIN_SHARE = 0.1  # of the step
_MIN_SECONDS = 0.002
_MIN_PYTHON_SHARE = 0.2
_PYTHON_SECONDS_A_CALL = 0.005
_PYTHON_SECONDS_AN_OP = 20e-6  # what a healthy loop of small ops may spend between them
_MOST = 0.6  # of a module's excess, that must lie in a child for the child to be named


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
        and one.share >= _MOST * worst.share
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
        if is_alone and seconds - usual >= max(_MIN_SECONDS, _MIN_SHARE * _step(profile)):
            yield _slow(profile, slowest, seconds, usual, len(peers))


def _slow_outside_ops(profile: Profile) -> Iterator[SlowLayer]:
    between_ops = _PYTHON_SECONDS_AN_OP * sum(op.calls for op in profile.ops)
    for module in profile.modules:
        seconds = min(module.each_step_python_seconds)
        natural = between_ops + _PYTHON_SECONDS_A_CALL * max(module.calls, 1)
        if seconds >= max(natural, _MIN_PYTHON_SHARE * _step(profile)):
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
        share=min((seconds - (usual or 0)) / _step(profile), 1),
    )


def _step(profile: Profile) -> float:
    return profile.step_seconds - profile.phases["evaluation"]
