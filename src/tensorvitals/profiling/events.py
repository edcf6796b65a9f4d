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
    """Return those of the first `steps` steps, callers first, in microseconds from the start."""
    events = filter(None, (_convert(one, started_ns) for one in recorded))
    ordered = sorted(events, key=lambda event: (event["ts"], -event.get("dur", 0)))
    starts = [index for index, event in enumerate(ordered) if event["cat"] == STEP]
    return ordered[: starts[steps]] if steps < len(starts) else ordered


def _convert(one: Any, started_ns: int) -> Event | None:
    name = one.name()
    is_on_host = one.device_type() == DeviceType.CPU
    at = (one.start_ns() - started_ns) / 1000
    event = {"name": name, "ph": "X", "ts": at, "pid": HOST, "tid": one.device_resource_id()}
    if name == MEMORY:
        args = {"Bytes": one.nbytes(), "Device Type": int(not is_on_host)}
        return event | {"ph": "i", "s": "t", "cat": "memory", "args": args}
    if name == "[OutOfMemory]" or one.duration_ns() < 0:
        return None
    event["dur"] = one.duration_ns() / 1000
    if not is_on_host:
        if one.is_user_annotation():  # a copy of the host's, laid over the kernels
            return None
        link = {ID: one.linked_correlation_id()}
        return event | {"pid": one.device_index() + 1, "cat": KERNEL, "args": link}
    if one.linked_correlation_id():
        return event | {"cat": RUNTIME, "args": {}}
    args = {ID: one.correlation_id()}
    if name.startswith(PREFIX):
        category, _, name = name.removeprefix(PREFIX).partition("/")
        return event | {"name": name or "(model)", "cat": category, "args": args | {"name": name}}
    if one.sequence_nr() >= 0:
        args[SEQUENCE] = one.sequence_nr()
        args[THREAD] = one.start_thread_id()
        args[FORWARD_THREAD] = one.fwd_thread_id()
    return event | {"cat": ANNOTATION if one.is_user_annotation() else OP, "args": args}
