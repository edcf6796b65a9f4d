"""The section "times" of a profile: seconds and bytes a step, by phase, module and op."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tensorvitals.core.module_names import lineage
from tensorvitals.profiling.annotations import EVALUATION, OPTIMIZER, OWN, STEP
from tensorvitals.profiling.attribution import BACKWARD, FORWARD, OTHER, Amounts, TimeAttribution
from tensorvitals.profiling.events import Event

Row = dict[str, Any]

_OF_OPS = (FORWARD, BACKWARD, OPTIMIZER, OTHER)
_UNITS = ("seconds", "bytes")


def times(events: list[Event], modules: list[Row]) -> dict[str, Any]:
    """`modules` has a row for each, with its "name", in the model's order."""
    books = TimeAttribution(events)
    steps = len(books.host)
    on_device = bool(books.streams)
    seconds: Amounts = defaultdict(float)
    for spent in books.device if on_device else books.host:
        for account, amount in spent.items():
            seconds[account] += max(amount, 0) / steps
    sizes = {account: size / steps for account, size in books.allocated[on_device].items()}
    amounts = dict(zip(_UNITS, (seconds, sizes), strict=True))
    phases = dict.fromkeys((*_OF_OPS, EVALUATION, OWN), 0.0)
    for account, amount in seconds.items():
        phases[account.phase] += amount
    return {
        "clock": "device" if on_device else "host",
        "step_seconds": sum(e["dur"] for e in events if e["cat"] == STEP) / 1e6 / steps,
        "phases": phases,
        "modules": _modules(books, amounts, modules),
        "ops": _ops(books, amounts),
        "summary": {
            "total_seconds": steps * sum(s for account, s in seconds.items() if account.op),
            "streams": len(books.streams or {e["tid"] for e in events if e["ph"] == "X"}),
            "distinct_ops": len(books.executions),
            "executions": books.executions.total(),
        },
    }


def _ops(books: TimeAttribution, amounts: dict[str, Amounts]) -> list[Row]:
    blank = {f"{phase}_{unit}": 0.0 for unit in _UNITS for phase in _OF_OPS}
    rows: dict[str, Row] = {
        name: {"name": name, "calls": count / len(books.host), **blank}
        for name, count in books.executions.items()
    }
    for unit, by_account in amounts.items():
        for account, amount in by_account.items():
            if account.op is not None:
                rows[account.op][f"{account.phase}_{unit}"] += amount
    return sorted(rows.values(), key=lambda row: -sum(row[f"{p}_seconds"] for p in _OF_OPS))


def _modules(books: TimeAttribution, amounts: dict[str, Amounts], modules: list[Row]) -> list[Row]:
    keys = [f"{phase}_{unit}" for unit in _UNITS for phase in (FORWARD, BACKWARD)]
    steps = len(books.host)
    blank = dict.fromkeys([*keys, *(f"own_{key}" for key in keys)], 0.0)
    rows: dict[str, Row] = {
        row["name"]: {**row, "calls": books.calls[row["name"]] / steps, "slowest_op": None, **blank}
        for row in modules
    }
    by_op: dict[str, dict[str | None, float]] = defaultdict(lambda: defaultdict(float))
    for unit, by_account in amounts.items():
        for account, amount in by_account.items():
            if account.module is not None:
                rows[account.module][f"own_{account.phase}_{unit}"] += amount
            for name in _lineage(account.module, rows):
                rows[name][f"{account.phase}_{unit}"] += amount
                by_op[name][account.op] += amount if unit == "seconds" else 0
    for name, spent in by_op.items():
        rows[name]["slowest_op"] = max(spent, key=spent.__getitem__)
    _add_each_step(books, rows)
    return [row for row in rows.values() if any(row["each_step_seconds"])]


def _add_each_step(books: TimeAttribution, rows: dict[str, Row]) -> None:
    for row in rows.values():
        row["each_step_seconds"] = []
        row["each_step_python_seconds"] = []
    for on_host, on_device in zip(books.host, books.device, strict=True):
        host = _with_children(on_host, rows)
        device = _with_children(on_device, rows)
        python: dict[str | None, float] = defaultdict(float)
        for account, seconds in on_host.items():
            python[account.module] += seconds if account.op is None else 0
        for name, row in rows.items():
            row["each_step_seconds"].append(max(host[name], device[name]))
            row["each_step_python_seconds"].append(python[name])


def _with_children(spent: Amounts, rows: dict[str, Row]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for account, seconds in spent.items():
        for name in _lineage(account.module, rows):
            totals[name] += seconds
    return totals


def _lineage(name: str | None, rows: dict[str, Row]) -> Iterator[str]:
    """Yield the module and those that hold it."""
    if name is not None:
        yield from filter(rows.__contains__, lineage(name))
