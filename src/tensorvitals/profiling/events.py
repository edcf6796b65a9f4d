"""Turns Kineto's events into those of Chrome's trace format, with the names that torch gives."""

from typing import Any

from torch.autograd import DeviceType  # type: ignore[attr-defined]

from tensorvitals.profiling.annotations import PREFIX, STEP

Event = dict[str, Any]

HOST = 0  # as a `pid`; that of a device is its index plus one
OP = "cpu_op"
ANNOTATION = "user_annotation"
KERNEL = "kernel"
RUNTIME = "cuda_runtime"
MEMORY = "[memory]"
ID = "External id"
SEQUENCE = "Sequence number"
THREAD = "Thread id"
FORWARD_THREAD = "Fwd thread id"


def convert(recorded: list[Any], started_ns: int, steps: int) -> list[Event]:
    """Return the first `steps` steps' events, callers first, in microseconds from the start."""
    events = filter(None, (_convert(raw, started_ns) for raw in recorded))
    ordered = sorted(events, key=lambda event: (event["ts"], -event.get("dur", 0)))
    starts = [index for index, event in enumerate(ordered) if event["cat"] == STEP]
    return ordered[: starts[steps]] if steps < len(starts) else ordered


def _convert(raw: Any, started_ns: int) -> Event | None:
    name = raw.name()
    is_on_host = raw.device_type() == DeviceType.CPU
    at = (raw.start_ns() - started_ns) / 1000
    event = {"name": name, "ph": "X", "ts": at, "pid": HOST, "tid": raw.device_resource_id()}
    if name == MEMORY:
        args = {"Bytes": raw.nbytes(), "Device Type": int(not is_on_host)}
        return event | {"ph": "i", "s": "t", "cat": "memory", "args": args}
    if name == "[OutOfMemory]" or raw.duration_ns() < 0:
        return None
    event["dur"] = raw.duration_ns() / 1000
    if not is_on_host:
        if raw.is_user_annotation():  # a copy of a host annotation, drawn over the kernels
            return None
        link = {ID: raw.linked_correlation_id()}
        return event | {"pid": raw.device_index() + 1, "cat": KERNEL, "args": link}
    if raw.linked_correlation_id():
        return event | {"cat": RUNTIME, "args": {}}
    args = {ID: raw.correlation_id()}
    if name.startswith(PREFIX):
        category, _, name = name.removeprefix(PREFIX).partition("/")
        return event | {"name": name or "(model)", "cat": category, "args": args | {"name": name}}
    if raw.sequence_nr() >= 0:
        args[SEQUENCE] = raw.sequence_nr()
        args[THREAD] = raw.start_thread_id()
        args[FORWARD_THREAD] = raw.fwd_thread_id()
    return event | {"cat": ANNOTATION if raw.is_user_annotation() else OP, "args": args}
