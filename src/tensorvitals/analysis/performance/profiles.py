"""The latest deep profile: where its time and memory went."""

from tensorvitals.store import RunReader
from tensorvitals.store.profiles import StoredProfile


def latest(reader: RunReader) -> list[StoredProfile]:
    """Return one for each rank that took part in the latest profile, by rank."""
    stored = reader.profiles()
    if not stored:
        return []
    # Steps tell which is later, since the ranks' clocks may differ.
    newest = max(stored, key=lambda one: (one.attempt, one.first_step))
    return sorted(
        (one for one in stored if _occasion(one) == _occasion(newest)), key=lambda one: one.rank
    )


def _occasion(profile: StoredProfile) -> tuple[int, str | int]:
    return profile.attempt, profile.request or profile.first_step
