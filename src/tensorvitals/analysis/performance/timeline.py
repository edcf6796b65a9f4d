"""Joins the ranks' timelines into one, in Chrome's trace format."""

import json
import re
import statistics
from bisect import bisect_right
from collections import defaultdict
from typing import Any

from tensorvitals.core.secrets.redact import redact_strings
from tensorvitals.store.format.profiles import StoredProfile

Event = dict[str, Any]

# Collectives that block until all ranks arrive, so they end at about the same moment everywhere.
_COLLECTIVE = re.compile(r"(gloo:|nccl\w*Kernel).*(all_?(reduce|gather)|barrier)", re.IGNORECASE)
_TRACKS_PER_RANK = 10_000  # Perfetto needs thread ids to be unique across processes


def merged_timeline(profiles: list[StoredProfile]) -> bytes:
    """Return JSON with a process for each rank, whose name says how it was aligned."""
    traces = [json.loads(profile.timeline())["traceEvents"] for profile in profiles]
    ends = [_ends_of_collectives(events) for events in traces]
    shifts = []
    ways = []
    for profile, own in zip(profiles, ends, strict=True):
        gaps = _gaps(ends[0], own)
        by_clock = (profile.started - profiles[0].started) * 1e6
        shifts.append(statistics.median(gaps) if gaps else by_clock)
        ways.append("collectives" if gaps else "wall clock")
    merged: list[Event] = []
    for profile, events, shift, way in zip(profiles, traces, shifts, ways, strict=True):
        process = profile.rank + 1
        later = round(shift - min(shifts))
        name = f"rank {profile.rank}" + ("" if profile is profiles[0] else f" (aligned by {way})")
        merged.append({"name": "process_name", "ph": "M", "pid": process, "args": {"name": name}})
        merged += [_shifted(event, process, later) for event in events]
    return json.dumps({"traceEvents": redact_strings(merged)}, separators=(",", ":")).encode()


def _ends_of_collectives(events: list[Event]) -> dict[tuple[str, str], list[float]]:
    """Return the end times of collectives, keyed by the step they began in and their name."""
    steps = [event for event in events if event.get("cat") == "step"]
    starts = [step["ts"] for step in steps]
    ends = defaultdict(list)
    for event in events:
        is_collective = event["ph"] == "X" and _COLLECTIVE.match(event["name"])
        if is_collective and (count := bisect_right(starts, event["ts"])):
            ends[steps[count - 1]["name"], event["name"]].append(event["ts"] + event["dur"])
    return ends


def _gaps(
    first: dict[tuple[str, str], list[float]], other: dict[tuple[str, str], list[float]]
) -> list[float]:
    shared = (key for key in first if len(first[key]) == len(other.get(key, ())))
    return [a - b for key in shared for a, b in zip(first[key], other[key], strict=True)]


def _shifted(event: Event, process: int, microseconds: int) -> Event:
    event["pid"] = process
    if "tid" in event:
        event["tid"] += process * _TRACKS_PER_RANK
    if "ts" in event:
        event["ts"] = round(event["ts"] + microseconds, 3)
    return event
