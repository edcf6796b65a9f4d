"""Predicts the step time for each way of putting gradients into all-reduce buckets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorvitals.analysis.performance import all_reduces, overlap
from tensorvitals.analysis.performance.advice import Advice
from tensorvitals.analysis.performance.all_reduces import Exchange
from tensorvitals.analysis.performance.overlap import MIB, Buckets, Link
from tensorvitals.core.errors import UsageError
from tensorvitals.store.format.profiles import StoredProfile

_CAPS_MB = (0.25, 0.5, 1, 2, 5, 10, 25, 50, 100, 200, 500, 1000)
_MIN_ERROR = 0.02  # of a step
_MODEL_ERROR = 0.25  # of a gain, for what the simulation leaves out
_MORE_RANKS = (8, 64)
_SMALL_MB = 2
_MANY_BUCKETS = 8
_MIN_BUSY_FRACTION = 0.1


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The predicted step time for one assignment of gradients to buckets."""

    cap_mb: float | None  # None for DDP's default, a list of caps, or a user's split
    sizes_mb: list[float]
    step_seconds: float
    exposed_seconds: float  # what the exchange adds to a step
    gain: float  # the fraction of a step saved, relative to the present buckets
    error: float  # how far off `gain` may be


@dataclass(frozen=True, kw_only=True)
class BucketPlan:
    """Predictions for one number of ranks."""

    ranks: int
    is_projection: bool
    present: Prediction
    candidates: list[Prediction]
    recommended: Prediction | None  # None if no gain is beyond its error
    split: Prediction | None


@dataclass(frozen=True, kw_only=True)
class BucketSummary:
    """The present buckets, the fitted link, and the predictions based on them."""

    ranks: int
    profiled_ranks: int
    backend: str | None  # None for a single process
    gradients: int
    sizes_mb: list[float]  # of the present buckets
    shares_cores: bool
    busy_share: float  # the fraction of a step in which an all-reduce was running
    latency_ms: float | None = None  # of an all-reduce between two ranks
    bandwidth_gb_s: float | None = None
    is_link_given: bool = False
    plan: BucketPlan | None = None
    projections: tuple[BucketPlan, ...] = ()
    why_unknown: str | None = None  # why there is no plan


def summarize(
    profiles: Sequence[StoredProfile],
    *,
    shares: str | Sequence[float] | None = None,
    indices: str | Sequence[int] | None = None,
    ranks: int | None = None,
    latency_ms: float | None = None,
    bandwidth_gb_s: float | None = None,
) -> BucketSummary | None:
    """Predict step times from one profile per rank.

    `shares` (percentages of the bytes) or `indices` is a split to evaluate, and `ranks` a world
    size to project to. A given latency or bandwidth replaces the fitted one. For a single process,
    the result is None unless one of these options is given.
    """
    _check(shares, indices, ranks, latency_ms, bandwidth_gb_s)
    is_asked = any(one is not None for one in (shares, indices, ranks, latency_ms, bandwidth_gb_s))
    found = [(one, section) for one in profiles if (section := one.section("exchange"))]
    if not found and is_asked:
        raise UsageError(
            "Buckets need a deep profile with dense gradients, of a single process or of a model "
            "that was given to watch() inside its DDP wrapper. Take one with run.profile()."
        )
    if not found or not (found[0][1]["ranks"] > 1 or is_asked):
        return None
    section = found[0][1]
    size = section["ranks"]
    exchange = all_reduces.read([(profile.first_step, one) for profile, one in found])
    split = None
    if shares is not None:
        split = overlap.split_by(shares, exchange.gradients, exchange.order)
    elif indices is not None:
        split = overlap.split_at(indices, exchange.order)
    step_seconds = _step_seconds(found)
    summary = BucketSummary(
        ranks=size,
        profiled_ranks=len(found),
        backend=section["backend"],
        gradients=len(exchange.gradients),
        sizes_mb=_sizes_mb(exchange, exchange.present),
        shares_cores=exchange.pace < 1,
        busy_share=min(exchange.busy_seconds / step_seconds, 1),
        is_link_given=latency_ms is not None or bandwidth_gb_s is not None,
    )
    latency = None if latency_ms is None else latency_ms / 1e3
    bandwidth = None if bandwidth_gb_s is None else bandwidth_gb_s * 1e9
    links = all_reduces.fit(exchange.bursts if size > 1 else [], size, latency, bandwidth)
    if not links:
        return replace(summary, why_unknown=_why_unknown(size, exchange))

    # A given link may describe another machine, so fit this run's own link separately.
    own = (all_reduces.fit(exchange.bursts, size, None, None) if size > 1 else []) or links
    model = _StepModel(exchange, links, own[0], size, step_seconds, section["caps"])
    first = size if size > 1 else ranks or 2
    more = [ranks] if ranks else [count for count in _MORE_RANKS if count > size]
    return replace(
        summary,
        latency_ms=links[0].latency * 1e3,
        bandwidth_gb_s=links[0].bandwidth / 1e9,
        plan=model.plan(first, split, is_projection=size == 1 or summary.is_link_given),
        projections=tuple(model.plan(count, split, True) for count in more if count != first),
    )


def advice(summary: BucketSummary | None) -> list[Advice]:
    if summary is None:
        return []
    if (plan := summary.plan) is None:
        return _advice_without_plan(summary)
    if (best := plan.recommended) is None:
        return []
    return [
        Advice(
            kind="buckets",
            message=f"On {plan.ranks} ranks, exchanging gradients adds "
            f"{plan.present.exposed_seconds * 1e3:,.1f} ms to a step. With buckets of "
            f"{best.cap_mb:g} MiB it would add {best.exposed_seconds * 1e3:,.1f} ms.",
            action=f"Pass bucket_cap_mb={best.cap_mb:g} to DistributedDataParallel.",
            gain=best.gain,
            basis="projected" if plan.is_projection else "estimated",
        )
    ]


def _advice_without_plan(summary: BucketSummary) -> list[Advice]:
    """Advise against many small buckets where no link could be fitted.

    Small buckets tend to have equal sizes, so the worst setting is the hardest to fit.
    """
    count = len(summary.sizes_mb)
    largest = max(summary.sizes_mb)
    if count < _MANY_BUCKETS or largest > _SMALL_MB or summary.busy_share < _MIN_BUSY_FRACTION:
        return []
    return [
        Advice(
            kind="buckets",
            message=f"{count} all-reduces of at most {largest:.2g} MiB run for "
            f"{summary.busy_share:.0%} of a step. What larger ones would save is unknown.",
            action="Leave bucket_cap_mb out and profile again, to see the step time for each cap.",
        )
    ]


class _StepModel:
    """Predicts a step as the measured time, minus the actual exchange, plus a simulated one."""

    def __init__(
        self,
        exchange: Exchange,
        links: list[Link],
        own_link: Link,
        ranks: int,
        step_seconds: float,
        caps: list[int],
    ) -> None:
        self._exchange = exchange
        self._links = links
        self._backward = max(gradient.ready for gradient in exchange.gradients)
        self._cap_mb = caps[0] / MIB if len(set(caps)) == 1 else None
        exposed = self._exposed(exchange.present, own_link, ranks)
        self._rest = max(step_seconds - exposed, exchange.exchanges_per_step * self._backward)
        seen = exchange.finish
        self._miss = (
            0
            if seen is None
            else abs(exchange.exchanges_per_step * (seen - self._backward) - exposed)
        )

    def plan(self, ranks: int, split: Buckets | None, is_projection: bool) -> BucketPlan:
        exchange = self._exchange
        candidates = []
        for cap in _CAPS_MB:
            candidates.append(self._predict(exchange.buckets([int(cap * MIB)]), ranks, cap))
            if cap * MIB >= sum(gradient.bytes for gradient in exchange.gradients):
                break
        significant = [one for one in candidates if one.gain > one.error]
        return BucketPlan(
            ranks=ranks,
            is_projection=is_projection,
            present=self._predict(exchange.present, ranks, self._cap_mb),
            candidates=candidates,
            recommended=max(
                reversed(significant), key=lambda one: one.gain - one.error, default=None
            ),
            split=self._predict(split, ranks, None) if split else None,
        )

    def _predict(self, buckets: Buckets, ranks: int, cap_mb: float | None) -> Prediction:
        exposed = [self._exposed(buckets, link, ranks) for link in self._links]
        present = [self._exposed(self._exchange.present, link, ranks) for link in self._links]
        saved = [before - after for before, after in zip(present, exposed, strict=True)]
        noise = max(abs(one - saved[0]) for one in saved)
        step = self._rest + present[0]
        error = math.hypot(noise, self._miss, _MODEL_ERROR * saved[0]) / step
        return Prediction(
            cap_mb=cap_mb,
            sizes_mb=_sizes_mb(self._exchange, buckets),
            step_seconds=self._rest + exposed[0],
            exposed_seconds=exposed[0],
            gain=saved[0] / step,
            error=max(error, _MIN_ERROR),
        )

    def _exposed(self, buckets: Buckets, link: Link, ranks: int) -> float:
        exchange = self._exchange
        finish = overlap.finish_time(exchange.gradients, buckets, link, ranks, exchange.pace)
        return exchange.exchanges_per_step * (finish - self._backward)


def _sizes_mb(exchange: Exchange, buckets: Buckets) -> list[float]:
    return [overlap.bytes_of(exchange.gradients, bucket) / MIB for bucket in buckets]


def _step_seconds(found: list[tuple[StoredProfile, all_reduces.Section]]) -> float:
    return float(np.median([one for _, section in found for one in section["step_seconds"]]))


def _why_unknown(ranks: int, exchange: Exchange) -> str:
    if ranks == 1:
        return "One process exchanges nothing. Give both a latency and a bandwidth to project."
    if not exchange.bursts:
        return "The profile has no all-reduce of these buckets. Give a latency and a bandwidth."
    return (
        "The all-reduces are too few, too alike or too noisy to tell latency from bandwidth. "
        "Give either, or profile more steps, or with another bucket_cap_mb."
    )


def _check(
    shares: object, indices: object, ranks: object, latency: float | None, bandwidth: float | None
) -> None:
    if shares is not None and indices is not None:
        raise UsageError("Give a split by size shares or by gradient indices, not both.")
    if ranks is not None and not (isinstance(ranks, int) and ranks >= 2):
        raise UsageError(f"Cannot project to {ranks!r} ranks. Give a whole number, 2 or more.")
    if latency is not None and not 0 <= latency < math.inf:
        raise UsageError(f"A latency is 0 or more milliseconds, such as 0.05, not {latency!r}.")
    if bandwidth is not None and not 0 < bandwidth < math.inf:
        raise UsageError(f"A bandwidth is above 0 GB a second, such as 12.5, not {bandwidth!r}.")
