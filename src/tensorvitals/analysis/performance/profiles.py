"""The latest deep profile: where its time and memory went."""

from dataclasses import dataclass

from tensorvitals.analysis.performance.advice import Advice
from tensorvitals.analysis.performance.slow_layer import SlowLayer, find_slow_layer
from tensorvitals.analysis.performance.times import Profile, profile_of
from tensorvitals.store import RunReader
from tensorvitals.store.format.profiles import StoredProfile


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
    found = [one for one in stored if _occasion(one) == _occasion(stored[-1])]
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


def _occasion(profile: StoredProfile) -> tuple[int, str | int]:
    return profile.attempt, profile.request or profile.first_step
