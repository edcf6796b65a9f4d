"""Simulates how DDP buckets gradients, and how their all-reduces overlap with backward."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorvitals.core.errors import UsageError

MIB = 2**20

Buckets = list[list[int]]  # positions among the gradients, in the order of the all-reduces


@dataclass(frozen=True)
class Gradient:
    """The size of one parameter's gradient, and when backward produces it."""

    bytes: int
    ready: float  # seconds after the first gradient, with no all-reduce competing for the CPU
    kind: str = ""  # dtype and device, which no bucket mixes


@dataclass(frozen=True)
class Link:
    """The interconnect. An all-reduce between two ranks takes `latency + bytes / bandwidth`."""

    latency: float
    bandwidth: float

    def seconds(self, size: float, ranks: int) -> float:
        """Return the time of a ring all-reduce: 2(n - 1) hops, each with 1/n of the data."""
        return (ranks - 1) * (self.latency + 2 * size / ranks / self.bandwidth)


def assign(gradients: Sequence[Gradient], order: Sequence[int], caps: Sequence[int]) -> Buckets:
    """Fill buckets in `order`. A bucket closes once it reaches its cap, so it may exceed it.

    Each kind of gradient goes through `caps` separately, and repeats the last cap.
    """
    closed: Buckets = []
    filling: dict[str, list[int]] = {}
    sizes: dict[str, int] = {}
    counts: dict[str, int] = {}
    for index in order:
        kind = gradients[index].kind
        filling.setdefault(kind, []).append(index)
        sizes[kind] = sizes.get(kind, 0) + gradients[index].bytes
        if sizes[kind] >= caps[min(counts.setdefault(kind, 0), len(caps) - 1)]:
            closed.append(filling.pop(kind))
            sizes[kind] = 0
            counts[kind] += 1
    return closed + list(filling.values())


def assign_unordered(gradients: Sequence[Gradient], caps: Sequence[int]) -> Buckets:
    """Bucket in reverse parameter order, as DDP does under `find_unused_parameters`."""
    return sorted(assign(gradients, range(len(gradients)), caps), reverse=True)


def bytes_of(gradients: Sequence[Gradient], bucket: Iterable[int]) -> int:
    return sum(gradients[index].bytes for index in bucket)


def finish_time(
    gradients: Sequence[Gradient], buckets: Buckets, link: Link, ranks: int, pace: float = 1
) -> float:
    """Return when the last all-reduce ends. They run one at a time, in order.

    While backward and an all-reduce both run, each goes at `pace` times its own speed.
    """
    now = 0.0
    computed = 0.0
    queued = 0.0
    for bucket in buckets:
        work = max(max(gradients[index].ready for index in bucket) - computed, 0)
        together = min(work, queued)
        now += together / pace + work - together
        computed += work
        queued += link.seconds(bytes_of(gradients, bucket), ranks) - together
    return now + queued


def split_at(indices: str | Sequence[float], order: Sequence[int]) -> Buckets:
    """Split by position: "20,35" gives the first 20 gradients ready, the next 15, and the rest."""
    cuts = _numbers(indices, "Gradient indices", "20,35")
    edges = [0, *map(int, cuts), len(order)]
    if edges[1:-1] != cuts or any(a >= b for a, b in itertools.pairwise(edges)):
        raise UsageError(
            f"Cannot split at gradients {indices!r}. This model has {len(order)}, so give rising "
            f"whole numbers above 0 and below {len(order)}. The last bucket takes the rest."
        )
    return [list(order[a:b]) for a, b in itertools.pairwise(edges)]


def split_by(
    shares: str | Sequence[float], gradients: Sequence[Gradient], order: Sequence[int]
) -> Buckets:
    """Cut between the gradients that come nearest to each percentage of the bytes."""
    parts = _numbers(shares, "Size shares", "20,30,50")
    if min(parts) <= 0 or abs(sum(parts) - 100) > 1:  # thirds may be written 33,33,33
        raise UsageError(
            f"Size shares {shares!r} add up to {sum(parts):g}. "
            "Give percentages above 0 that add up to 100, such as 20,30,50."
        )
    filled = [0, *itertools.accumulate(gradients[index].bytes for index in order)]
    edges = [0]
    for part, total in zip(parts, itertools.accumulate(parts), strict=True):
        gaps = [abs(size - filled[-1] * total / sum(parts)) for size in filled]
        edges.append(gaps.index(min(gaps)))
        if edges[-1] == edges[-2]:
            largest = max(gradient.bytes for gradient in gradients) / filled[-1]
            raise UsageError(
                f"The share of {part:g}% in {shares!r} would get no gradient. A gradient cannot be "
                f"divided, and the largest is {largest:.0%} of the bytes. Give fewer shares."
            )
    return [list(order[a:b]) for a, b in itertools.pairwise([*edges[:-1], len(order)])]


def _numbers(given: str | Sequence[float], what: str, example: str) -> list[float]:
    try:
        numbers = [float(one) for one in (given.split(",") if isinstance(given, str) else given)]
    except (TypeError, ValueError):
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise UsageError(f"{what} are numbers with commas between, as {example}, not {given!r}.")
    return numbers
