"""Charges each moment and each allocation of a timeline to a phase, a module and an op."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorvitals.profiling import events as names
from tensorvitals.profiling.events import Event
from tensorvitals.profiling.marks import EVALUATION, MODULE, OWN, STEP

FORWARD, BACKWARD, OPTIMIZER, OTHER = "forward", "backward", "optimizer", "other"
PHASES = (FORWARD, BACKWARD, OPTIMIZER, EVALUATION, OTHER, OWN)
_NODE = "autograd::engine::evaluate_function: "
_ROUNDING = 0.0005  # of a microsecond


class _Account(NamedTuple):
    phase: str
    module: str | None = None
    op: str | None = None


@dataclass(slots=True)
class _Span:
    end: float
    account: _Account


class _Books:
    """Takes events in order of time. A span's time is its own until another opens inside it."""

    def __init__(self) -> None:
        self.host: Counter[_Account] = Counter()  # microseconds
        self.device: Counter[_Account] = Counter()
        self.allocated: Counter[tuple[int, _Account]] = Counter()  # by the type of device
        self.executions: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()
        self.each_step: list[Counter[_Account]] = []  # the host's time
        self.streams: set[tuple[int, int]] = set()
        self._open: dict[int, list[_Span]] = defaultdict(list)
        self._launchers: dict[int, _Account] = {}
        self._makers: dict[tuple[int, int], str | None] = {}  # of autograd's nodes
        self._last_node: str | None = None
        self._trainer: int | None = None

    def add(self, event: Event) -> None:
        if event["cat"] == names.KERNEL:
            return
        spans = self._open[event["tid"]]
        while spans and spans[-1].end <= event["ts"] + _ROUNDING:
            spans.pop()
        if event["cat"] == STEP:
            self._trainer = event["tid"]
            self.each_step.append(Counter())
            spans.clear()
        outer = spans[-1].account if spans else None
        if event["ph"] != "X":
            if outer is not None and (size := event["args"]["Bytes"]) > 0:
                self.allocated[event["args"]["Device Type"], outer] += size
            return
        is_node = event["name"].startswith(_NODE)
        if not self.each_step or not (outer or is_node or event["cat"] == STEP):
            return  # beside the training, as a collective on a thread of its own is
        account = self._account(event, outer or _Account(OTHER))
        end = min(event["ts"] + event["dur"], spans[-1].end if spans else float("inf"))
        spans.append(_Span(end, account))
        self._charge(account, end - event["ts"])
        # On a GPU backward has a thread of its own, for which the training thread waits.
        if (payer := outer or (_Account(OTHER) if is_node else None)) is not None:
            self._charge(payer, event["ts"] - end)
        self._note(event, account)

    def add_kernel(self, event: Event) -> None:
        account = self._launchers.get(event["args"][names.ID], _Account(OTHER))
        self.device[account] += event["dur"]
        self.streams.add((event["pid"], event["tid"]))

    def _charge(self, account: _Account, microseconds: float) -> None:
        self.host[account] += microseconds  # type: ignore[assignment]
        self.each_step[-1][account] += microseconds  # type: ignore[assignment]

    def _account(self, event: Event, outer: _Account) -> _Account:
        category, name, args = event["cat"], event["name"], event["args"]
        if category in (OWN, EVALUATION):
            return _Account(category)
        if outer.phase in (OWN, EVALUATION):
            return outer
        if category == MODULE:  # inside backward, checkpointing is running it again
            return _Account(BACKWARD if outer.phase == BACKWARD else FORWARD, args["name"])
        if name.startswith(_NODE):
            # A weight's gradient has no number, and is stored right after it is made.
            if names.SEQUENCE in args:
                number = args[names.FORWARD_THREAD], args[names.SEQUENCE]
                self._last_node = self._makers.get(number)
            return _Account(BACKWARD, self._last_node)
        if name.startswith("Optimizer."):
            return _Account(OPTIMIZER)
        return outer._replace(op=name) if category == names.OP else outer

    def _note(self, event: Event, account: _Account) -> None:
        args = event["args"]
        if names.ID in args:
            self._launchers[args[names.ID]] = account
        if event["cat"] == MODULE and account.phase == FORWARD:
            self.calls[args["name"]] += 1
        if account.op == event["name"]:
            self.executions[event["name"]] += 1
            # Ops bear the number of the next node, so the last to bear it is the one that made it.
            if names.SEQUENCE in args and not args[names.FORWARD_THREAD]:
                self._makers[args[names.THREAD], args[names.SEQUENCE]] = account.module


def times(events: list[Event], types: dict[str, str]) -> dict[str, Any]:
    """Return the section "times". `types` has the class of each module, in the model's order."""
    books = _Books()
    for event in events:
        books.add(event)
    for event in events:
        if event["cat"] == names.KERNEL:
            books.add_kernel(event)
    steps, on_device = len(books.each_step), bool(books.streams)
    spent = books.device if on_device else books.host
    seconds = {account: max(total, 0) / 1e6 / steps for account, total in spent.items()}
    sizes = {a: size / steps for (kind, a), size in books.allocated.items() if kind == on_device}
    phases = dict.fromkeys(PHASES, 0.0)
    for account, share in seconds.items():
        phases[account.phase] += share
    ops = _ops(seconds, sizes, books.executions, steps)
    return {
        "steps": steps,
        "clock": "device" if on_device else "host",
        "step_seconds": sum(e["dur"] for e in events if e["cat"] == STEP) / 1e6 / steps,
        "phases": phases,
        "modules": _modules(seconds, sizes, books, types),
        "ops": ops,
        "summary": {
            "total_seconds": steps * sum(s for account, s in seconds.items() if account.op),
            "streams": len(books.streams or {e["tid"] for e in events if e["ph"] == "X"}),
            "distinct_ops": len(books.executions),
            "executions": books.executions.total(),
        },
    }


def _ops(
    seconds: dict[_Account, float], sizes: dict[_Account, float], counts: Counter[str], steps: int
) -> list[dict[str, Any]]:
    phases = (FORWARD, BACKWARD, OPTIMIZER, OTHER)
    blank = {f"{phase}_{unit}": 0.0 for unit in ("seconds", "bytes") for phase in phases}
    rows = {name: dict(blank) for name in counts}
    for unit, amounts in (("seconds", seconds), ("bytes", sizes)):
        for account, amount in amounts.items():
            if account.op is not None:
                rows[account.op][f"{account.phase}_{unit}"] += amount
    order = sorted(rows, key=lambda name: -sum(rows[name][f"{p}_seconds"] for p in phases))
    return [{"name": name, "calls": counts[name] / steps, **rows[name]} for name in order]


def _modules(
    seconds: dict[_Account, float],
    sizes: dict[_Account, float],
    books: _Books,
    types: dict[str, str],
) -> list[dict[str, Any]]:
    keys = [f"{phase}_{unit}" for unit in ("seconds", "bytes") for phase in (FORWARD, BACKWARD)]
    steps = len(books.each_step)
    rows: dict[str, dict[str, Any]] = {
        name: {"name": name, "type": kind, "calls": books.calls[name] / steps}
        | dict.fromkeys([*keys, *(f"own_{key}" for key in keys)], 0.0)
        | {"host_seconds": [0.0] * steps}
        for name, kind in types.items()
    }
    for unit, amounts in (("seconds", seconds), ("bytes", sizes)):
        for account, amount in amounts.items():
            if account.module in rows:
                rows[account.module][f"own_{account.phase}_{unit}"] += amount
            for name in _lineage(account.module, rows):
                rows[name][f"{account.phase}_{unit}"] += amount
    for step, spent in enumerate(books.each_step):
        for account, microseconds in spent.items():
            for name in _lineage(account.module, rows):
                rows[name]["host_seconds"][step] += microseconds / 1e6
    return [row for row in rows.values() if any(row["host_seconds"])]


def _lineage(name: str | None, known: dict[str, Any]) -> list[str]:
    """Return the module and those that hold it."""
    if name is None:
        return []
    parts = name.split(".") if name else []
    return [one for n in range(len(parts) + 1) if (one := ".".join(parts[:n])) in known]
