"""Derives gradient ready times and link speed from the "exchange" sections of deep profiles."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorvitals.analysis.performance import overlap
from tensorvitals.analysis.performance.overlap import MIB, Buckets, Gradient, Link

Section = dict[str, Any]
_MIN_LATENCY = 1e-5  # noise can make the fit lower or negative, which no real link is
_MIN_SIZE_RATIO = 2  # of largest to smallest all-reduce, to separate latency from bandwidth


class Burst(NamedTuple):
    """All-reduces that overlapped, as gloo's do, and so can only be timed together."""

    calls: int
    bytes: int
    seconds: float  # corrected for sharing the CPU with backward


@dataclass(frozen=True)
class Exchange:
    """The measured gradient exchange of a DDP step, combined over ranks."""

    gradients: list[Gradient]  # in the order of the parameters
    order: list[int]  # the gradients' indices, in the order that they become ready
    is_reordered: bool
    present: Buckets  # the buckets that the run used
    pace: float  # the relative speed of backward and an all-reduce while both run
    bursts: list[Burst]
    busy_seconds: float  # of all-reduces, in a step
    exchanges_per_step: float
    finish: float | None  # when the last all-reduce was seen to end

    def buckets(self, caps: Sequence[int]) -> Buckets:
        if self.is_reordered:
            return overlap.assign(self.gradients, self.order, caps)
        return overlap.assign_unordered(self.gradients, caps)


def read(sections: Sequence[tuple[int, Section]]) -> Exchange:
    """Combine the ranks' measurements, given as (first step, section) for each rank."""
    first = sections[0][1]
    sized = [Gradient(one["bytes"], 0, one["kind"]) for one in first["gradients"]]
    last = first["passes"][-1]["ready"]
    order = sorted(range(len(sized)), key=last.__getitem__)
    present = first["buckets"] or (
        overlap.assign(sized, order, first["caps"])
        if first["is_reordered"]
        else overlap.assign_unordered(sized, first["caps"])
    )
    sizes = [overlap.bytes_of(sized, bucket) for bucket in present]
    pace = _pace(first)

    passes = [
        (rank, (step + one["step"], one["number"]), one["ready"], _spans(one, present, first))
        for rank, (step, section) in enumerate(sections)
        for one in section["passes"]
    ]
    # The last rank to reach an all-reduce does not wait, so the shortest time is the true one.
    shortest: dict[tuple[int, int], list[float]] = {}
    for _, key, _, spans in passes:
        if spans:
            own = [end - start for start, end in spans]
            shortest[key] = list(map(min, own, shortest.get(key, own)))

    bursts: dict[tuple[int, int], list[Burst]] = {}
    ready_by_rank: dict[int, list[Any]] = {}
    finishes: dict[int, list[float]] = {}
    for rank, key, ready, spans in passes:
        times = np.array(ready)
        if spans:
            ends = [end for _, end in spans]
            busy = _busy_intervals(ends, shortest[key], sizes)
            found = []
            for start, end, calls, size in busy:
                lost = (1 - pace) * np.clip(np.array(ready) - start, 0, end - start)
                times = times - lost
                found.append(Burst(calls, size, end - start - float(lost.max())))
            bursts.setdefault(key, found)
            finishes.setdefault(rank, []).append(max(ends))
        ready_by_rank.setdefault(rank, []).append(times)
    slowest = np.max([np.median(times, axis=0) for times in ready_by_rank.values()], axis=0)
    exchanges_per_step = statistics.median(Counter(one["step"] for one in first["passes"]).values())
    totals = [sum(burst.seconds for burst in found) for found in bursts.values()]
    has_finish = finishes and first["has_one_clock"]
    return Exchange(
        gradients=[
            Gradient(one.bytes, float(at), one.kind) for one, at in zip(sized, slowest, strict=True)
        ],
        order=order,
        is_reordered=first["is_reordered"],
        present=present,
        pace=pace,
        bursts=[burst for found in bursts.values() for burst in found],
        busy_seconds=exchanges_per_step * statistics.median(totals or [0]),
        exchanges_per_step=exchanges_per_step,
        finish=max(map(statistics.median, finishes.values())) if has_finish else None,
    )


def fit(
    bursts: Sequence[Burst], ranks: int, latency: float | None, bandwidth: float | None
) -> list[Link]:
    """Fit latency and bandwidth to the bursts by least squares. A value that is given is kept.

    Returns the best link, followed by links at the edge of its error margin, or an empty list if
    the data cannot determine one.
    """
    if latency is not None and bandwidth is not None:
        return [Link(latency, bandwidth)]
    is_free = np.array([latency is None, bandwidth is None])
    sizes = [burst.bytes / burst.calls for burst in bursts]
    if len(bursts) <= is_free.sum() or (
        is_free.all() and max(sizes) < _MIN_SIZE_RATIO * min(sizes)
    ):
        return []
    calls, size, seconds = np.array(bursts, dtype=float).T
    weights = 1 / (calls + size / MIB)  # longer all-reduces have larger errors
    terms = (ranks - 1) * np.stack([calls, 2 * size / MIB / ranks], axis=1) * weights[:, None]
    best = np.array([latency or 0, MIB / bandwidth if bandwidth else 0], dtype=float)
    free = terms[:, is_free]
    best[is_free] = np.linalg.lstsq(free, seconds * weights - terms @ best, rcond=None)[0]
    noise = np.sum((seconds * weights - terms @ best) ** 2) / (len(bursts) - is_free.sum())
    margins = np.zeros(2)
    margins[is_free] = 2 * np.sqrt(noise * np.diag(np.linalg.inv(free.T @ free)))
    if latency is None and best[0] < _MIN_LATENCY:
        links = fit(bursts, ranks, _MIN_LATENCY, bandwidth)
        return links and [*links, Link(_MIN_LATENCY + float(margins[0]), links[0].bandwidth)]
    if best[1] <= 0:
        return []
    edges = [best, *(best + np.diag(margins))]
    return [Link(float(wait), float(MIB / per_mib)) for wait, per_mib in edges]


def _pace(section: Section) -> float:
    """Return the relative speed of backward and an all-reduce while they overlap.

    Gloo reduces on the CPU, so without a spare core it competes with backward.
    """
    if section["backend"] != "gloo" or not section["has_one_clock"]:
        return 1.0
    spare: float = section["cores"] / section["local_ranks"] - section["threads"]
    return 0.5 + 0.5 * min(max(spare, 0), 1)


def _spans(one: Section, buckets: Buckets, section: Section) -> list[tuple[float, float]]:
    """Return when each bucket's all-reduce began and ended, or nothing if they do not pair up."""
    # With find_unused_parameters, DDP adds one all-reduce at the end.
    calls = one["all_reduces"] if section["is_reordered"] else one["all_reduces"][:-1]
    if len(calls) != len(buckets):
        return []
    return [(call["start"], call["start"] + call["seconds"]) for call in calls]


def _busy_intervals(
    ends: list[float], durations: list[float], sizes: list[int]
) -> list[tuple[float, float, int, int]]:
    """Return the start, end, calls and bytes of each interval in which the link was busy."""
    busy: list[tuple[float, float, int, int]] = []
    starts = (end - seconds for end, seconds in zip(ends, durations, strict=True))
    for start, end, size in sorted(zip(starts, ends, sizes, strict=True)):
        if busy and start < busy[-1][1]:
            since, until, calls, before = busy.pop()
            busy.append((since, max(until, end), calls + 1, before + size))
        else:
            busy.append((start, end, 1, size))
    return busy
