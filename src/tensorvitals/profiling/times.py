"""The section "times" of a profile: seconds and bytes a step, by phase, module and op."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tensorvitals.core.module_names import lineage
from tensorvitals.profiling.annotations import EVALUATION, OPTIMIZER, OWN, STEP
from tensorvitals.profiling.attribution import BACKWARD, FORWARD, OTHER, Amounts, TimeAttribution
from tensorvitals.profiling.events import Event

Row = dict[str, Any]

_OP_PHASES = (FORWARD, BACKWARD, OPTIMIZER, OTHER)
_UNITS = ("seconds", "bytes")


def times(events: list[Event], modules: list[Row]) -> dict[str, Any]:
    """Return the section. `modules` has a row with a "name" for each module, in order."""
    attribution = TimeAttribution(events)
    steps = len(attribution.host)
    on_device = bool(attribution.streams)
    seconds: Amounts = defaultdict(float)
    for spent in attribution.device if on_device else attribution.host:
        for target, amount in spent.items():
            seconds[target] += max(amount, 0) / steps
    sizes = {target: size / steps for target, size in attribution.allocated[on_device].items()}
    amounts = dict(zip(_UNITS, (seconds, sizes), strict=True))
    phases = dict.fromkeys((*_OP_PHASES, EVALUATION, OWN), 0.0)
    for target, amount in seconds.items():
        phases[target.phase] += amount
    return {
        "clock": "device" if on_device else "host",
        "step_seconds": sum(e["dur"] for e in events if e["cat"] == STEP) / 1e6 / steps,
        "phases": phases,
        "modules": _modules(attribution, amounts, modules),
        "ops": _ops(attribution, amounts),
        "summary": {
            "total_seconds": steps * sum(s for target, s in seconds.items() if target.op),
            "streams": len(attribution.streams or {e["tid"] for e in events if e["ph"] == "X"}),
            "distinct_ops": len(attribution.executions),
            "executions": attribution.executions.total(),
        },
    }


def _ops(attribution: TimeAttribution, amounts: dict[str, Amounts]) -> list[Row]:
    blank = {f"{phase}_{unit}": 0.0 for unit in _UNITS for phase in _OP_PHASES}
    rows: dict[str, Row] = {
        name: {"name": name, "calls": count / len(attribution.host), **blank}
        for name, count in attribution.executions.items()
    }
    for unit, by_key in amounts.items():
        for target, amount in by_key.items():
            if target.op is not None:
                rows[target.op][f"{target.phase}_{unit}"] += amount
    return sorted(rows.values(), key=lambda row: -sum(row[f"{p}_seconds"] for p in _OP_PHASES))


def _modules(
    attribution: TimeAttribution, amounts: dict[str, Amounts], modules: list[Row]
) -> list[Row]:
    keys = [f"{phase}_{unit}" for unit in _UNITS for phase in (FORWARD, BACKWARD)]
    steps = len(attribution.host)
    blank = dict.fromkeys([*keys, *(f"own_{key}" for key in keys)], 0.0)
    rows: dict[str, Row] = {
        row["name"]: {
            **row,
            "calls": attribution.calls[row["name"]] / steps,
            "slowest_op": None,
            **blank,
        }
        for row in modules
    }
    by_op: dict[str, dict[str | None, float]] = defaultdict(lambda: defaultdict(float))
    for unit, by_key in amounts.items():
        for target, amount in by_key.items():
            if target.module is not None:
                rows[target.module][f"own_{target.phase}_{unit}"] += amount
            for name in _lineage(target.module, rows):
                rows[name][f"{target.phase}_{unit}"] += amount
                by_op[name][target.op] += amount if unit == "seconds" else 0
    for name, spent in by_op.items():
        rows[name]["slowest_op"] = max(spent, key=spent.__getitem__)
    _add_each_step(attribution, rows)
    return [row for row in rows.values() if any(row["each_step_seconds"])]


def _add_each_step(attribution: TimeAttribution, rows: dict[str, Row]) -> None:
    for row in rows.values():
        row["each_step_seconds"] = []
        row["each_step_python_seconds"] = []
    for on_host, on_device in zip(attribution.host, attribution.device, strict=True):
        host = _with_children(on_host, rows)
        device = _with_children(on_device, rows)
        python: dict[str | None, float] = defaultdict(float)
        for target, seconds in on_host.items():
            python[target.module] += seconds if target.op is None else 0
        for name, row in rows.items():
            row["each_step_seconds"].append(max(host[name], device[name]))
            row["each_step_python_seconds"].append(python[name])


def _with_children(spent: Amounts, rows: dict[str, Row]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for target, seconds in spent.items():
        for name in _lineage(target.module, rows):
            totals[name] += seconds
    return totals


def _lineage(name: str | None, rows: dict[str, Row]) -> Iterator[str]:
    """Yield the module and those that hold it."""
    if name is not None:
        yield from filter(rows.__contains__, lineage(name))
