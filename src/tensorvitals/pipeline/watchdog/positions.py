"""Exchanges the ranks' positions through the run folder, since a collective may be what hangs."""

from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.rules.stall import Position
from tensorvitals.store import RunReader
from tensorvitals.store.format import layout

# Finding the last step of a rank that published no position means reading its tables.
_MAX_LOOKUPS = 8


class PositionExchange:
    """Publishes where this rank is waiting, and reads where the other ranks are."""

    def __init__(self, dispatcher: RecordDispatcher) -> None:
        self._dispatcher = dispatcher
        self._published: Position | None = None

    def publish(self, position: Position) -> None:
        """Write this rank's position, which is valid until the next one or `withdraw`."""
        if position != self._published and len(self._reader().ranks()) > 1:
            self._published = position
            self._dispatcher.writer.add_event("position", position)
            self._dispatcher.writer.flush()

    def withdraw(self) -> None:
        if self._published is not None:
            self._published = None
            self._dispatcher.writer.add_event(
                "position", {"step": self._dispatcher.step, "doing": None}
            )

    def of_others(self) -> list[Position]:
        """Return their positions. `doing` is a rank's end state, or "silent" if it wrote none."""
        reader = self._reader()
        latest = {a.rank: a for a in reader.attempts() if a.rank != self._dispatcher.rank}
        published = {event["rank"]: event for event in reader.events("position", latest)}
        positions = []
        lookups = 0
        for rank, attempt in latest.items():
            status = reader.status(attempt)
            position = published.get(rank, {})
            # An earlier attempt may have left its position behind.
            if not position.get("doing") or position.get("pid") != status.get("pid"):
                lookups += 1
                step = reader.last_step([rank]) if lookups <= _MAX_LOOKUPS else None
                position = {"rank": rank, "step": step, "doing": "silent"}
            if status["state"] not in ("running", "unknown"):
                position = {**position, "doing": status["state"]}
            positions.append(position)
        return positions

    def events_file(self) -> str | None:
        attempts = self._reader().attempts([self._dispatcher.rank])
        return str(attempts[-1].path / layout.EVENTS) if attempts else None

    def _reader(self) -> RunReader:
        return RunReader(self._dispatcher.writer.path, warn=False)
