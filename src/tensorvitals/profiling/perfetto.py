"""Lays a profile's events out for Perfetto."""

from collections import defaultdict

from tensorvitals.profiling.annotations import STEP
from tensorvitals.profiling.events import HOST, MEMORY, Event

_KEPT = ("name", "cat", "ph", "ts", "dur")


def for_viewing(events: list[Event]) -> list[Event]:
    """Return one process: the spans on named tracks, and a counter in place of the allocations."""
    trainers = {event["tid"] for event in events if event["cat"] == STEP}
    tracks = _Tracks()
    shown = []
    held = [0, 0]
    for event in events:
        if event["name"] == MEMORY:
            held[kind := event["args"]["Device Type"]] += event["args"]["Bytes"]
            counter = {"name": f"{('host', 'device')[kind]} memory gained", "ph": "C", "pid": 0}
            shown.append(counter | {"ts": event["ts"], "args": {"bytes": held[kind]}})
        else:
            track = tracks.place(event, _track_name(event, trainers))
            shown.append({key: event[key] for key in _KEPT} | {"pid": 0, "tid": track})
    return tracks.names() + shown


class _Tracks:
    """Assigns spans to tracks. Perfetto drops spans that overlap on a track without nesting."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, int], int] = {}
        self._ends: dict[tuple[str, int], list[int]] = defaultdict(list)

    def place(self, event: Event, name: str) -> int:
        start = round(event["ts"] * 1000)
        lane = 0
        end = start + round(event["dur"] * 1000)
        while True:
            ends = self._ends[name, lane]
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or end <= ends[-1]:
                ends.append(end)
                return self._numbers.setdefault((name, lane), len(self._numbers) + 1)
            lane += 1

    def names(self) -> list[Event]:
        return [
            {"name": "thread_name", "ph": "M", "pid": 0, "tid": number, "args": {"name": name}}
            for (name, _), number in self._numbers.items()
        ]


def _track_name(event: Event, trainers: set[int]) -> str:
    if event["pid"] != HOST:
        return f"cuda:{event['pid'] - 1} stream {event['tid']}"
    if event["cat"] == STEP:
        return "steps"
    return "training" if event["tid"] in trainers else f"thread {event['tid']}"
