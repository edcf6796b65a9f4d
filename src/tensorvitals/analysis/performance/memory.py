"""Summarizes each rank's memory over the run, and whether it ran out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.downsampling import extremes
from tensorvitals.analysis.performance.advice import Advice
from tensorvitals.core.findings import Finding, ranked
from tensorvitals.core.utils.formatting import size
from tensorvitals.rules.memory_messages import MemoryLimit, tightest_limit
from tensorvitals.store import RunSource
from tensorvitals.store.format import layout, schemas

_BUCKETS = 100  # for downsampling a history
_NEAR_LIMIT = 0.85  # the fraction of a limit from which a kill is attributed to memory


@dataclass(frozen=True)
class Usage:
    """Memory use in bytes, measured at the ends of steps. Within a step, activations add to it."""

    first: int
    peak: int
    peak_step: int
    last: int
    last_step: int
    limit: int | None
    limit_name: str | None
    steps: list[int]
    history: list[int]


@dataclass(frozen=True)
class RankMemory:
    """One rank's memory use on the host and on the GPU."""

    rank: int
    host: Usage | None  # resident
    device: Usage | None  # allocated by torch


@dataclass(frozen=True)
class MemoryKill:
    """A process that left no end record, on a host whose memory was near its limit."""

    rank: int
    last_step: int
    used: int  # by the run's ranks on that host
    limit: int
    limit_name: str


@dataclass(frozen=True)
class MemorySummary:
    """The memory use of all ranks, with related kills and findings."""

    ranks: list[RankMemory]
    kills: list[MemoryKill]
    findings: list[Finding]  # of memory_growth and out_of_memory


def summarize_memory(reader: RunSource) -> MemorySummary | None:
    if reader.imported_from:
        return None
    limits = {e["rank"]: e["data"] for e in reader.events("fact") if e["kind"] == "memory_limits"}
    ranks = []
    for rank in reader.ranks():
        rows = reader.rows("timings", ranks=[rank])
        own = limits.get(rank, {})
        host = _usage(rows, "memory", tightest_limit(own))
        device = _usage(rows, "device_memory", tightest_limit(own, on_device=True))
        if host or device:
            ranks.append(RankMemory(rank, host, device))
    findings = ranked(f for f in reader.findings() if f.kind in ("memory_growth", "out_of_memory"))
    if not ranks and not findings:
        return None
    return MemorySummary(ranks, list(_kills(reader, ranks, limits)), findings)


def advice(summary: MemorySummary) -> list[Advice]:
    found: dict[str, Advice] = {}  # one of each kind, however many ranks have it
    for kill in summary.kills[:1]:
        found["killed"] = Advice(
            kind="killed",
            message=describe_kill(kill, len(summary.ranks) > 1),
            action="confirm it with `dmesg` or the scheduler's log; then use less memory "
            "(batch, loader workers, caches) or ask for more.",
            is_urgent=True,
        )
    for finding in summary.findings:
        if finding.is_alarm and finding.kind not in found:
            headline = finding.message.partition("\n")[0]
            found[finding.kind] = Advice(
                kind=finding.kind, message=headline, action=finding.advice, is_urgent=True
            )
    return list(found.values())


def describe_kill(kill: MemoryKill, is_distributed: bool) -> str:
    who = f"Rank {kill.rank}" if is_distributed else "The run"
    return (
        f"{who} was killed, perhaps for memory: at step {kill.last_step} "
        f"{'the ranks on its host' if is_distributed else 'it'} held {size(kill.used)} of "
        f"{size(kill.limit)} ({kill.limit_name})"
    )


def _usage(rows: pa.RecordBatch, column: str, limit: MemoryLimit | None) -> Usage | None:
    values = schemas.to_numpy(rows[column])
    is_read = np.isfinite(values)
    if not is_read.any():
        return None
    steps = schemas.to_numpy(rows["step"])[is_read]
    values = values[is_read].astype(np.int64)
    shown = extremes(steps, values.astype(np.float64), _BUCKETS)
    return Usage(
        first=int(values[0]),
        peak=int(values.max()),
        peak_step=int(steps[values.argmax()]),
        last=int(values[-1]),
        last_step=int(steps[-1]),
        limit=None if limit is None else limit.bytes,
        limit_name=None if limit is None else limit.name,
        steps=steps[shown].tolist(),
        history=values[shown].tolist(),
    )


def _kills(
    reader: RunSource, ranks: list[RankMemory], limits: dict[int, dict[str, Any]]
) -> Iterator[MemoryKill]:
    statuses = {a.rank: reader.status(a) for a in layout.latest_attempts(reader.attempts())}
    hosts = {rank: status.get("host") for rank, status in statuses.items()}
    usages = {one.rank: one.host for one in ranks if one.host and one.rank in statuses}
    for rank, usage in usages.items():
        # Exceeding an address-space limit fails an allocation, and does not kill the process.
        limit = tightest_limit(limits.get(rank, {}) | {"address_space": None})
        used = sum(other.last for peer, other in usages.items() if hosts[peer] == hosts[rank])
        if statuses[rank]["state"] == "killed" and limit and used >= _NEAR_LIMIT * limit.bytes:
            yield MemoryKill(rank, usage.last_step, used, limit.bytes, limit.name)
