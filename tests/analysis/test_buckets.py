import json
import random
from types import SimpleNamespace

import pytest

from tensorvitals.analysis.performance import buckets, overlap
from tensorvitals.analysis.performance.overlap import MIB, Gradient, Link
from tensorvitals.cli.render.profile.buckets import render
from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils import strict_json


def test_overlap_agrees_with_a_hand_calculation():
    gradients = [Gradient(100, 1), Gradient(300, 2), Gradient(100, 10)]
    link, each = Link(latency=1, bandwidth=100), [[0], [1], [2]]
    assert overlap.finish_time(gradients, each, link, 2) == 12  # 1 to 3, 3 to 7, 10 to 12
    assert overlap.finish_time(gradients, [[0, 1, 2]], link, 2) == 16
    assert overlap.finish_time(gradients, [[2], [0], [1]], link, 2) == 18
    assert overlap.finish_time(gradients, each, link, 2, pace=0.5) == 18  # nothing is hidden
    assert overlap.finish_time(gradients, [[0, 1, 2]], link, 4) == 10 + 3 + 1.5 * 5


def event_by_event(readies, costs, pace):
    now = computed = 0
    waiting, queue = list(zip(readies, costs, strict=True)), []
    while waiting or queue:
        if waiting and waiting[0][0] <= computed + 1e-12:
            queue.append(waiting.pop(0)[1])
            continue
        work = min([ready - computed for ready, _ in waiting[:1]] + queue[:1])
        now += work / (pace if waiting and queue else 1)
        computed += work
        if queue:
            queue[0] -= work
            queue = queue[queue[0] < 1e-12 :]
    return now


@pytest.mark.parametrize("pace", [1, 0.75, 0.5])
def test_overlap_agrees_with_an_event_by_event_simulation(pace):
    rng = random.Random(0)
    for _ in range(200):
        gradients = [Gradient(rng.randint(1, 100), rng.random() * 9) for _ in range(12)]
        order = sorted(range(12), key=lambda i: gradients[i].ready + rng.random())
        split = overlap.assign(gradients, order, [rng.randint(1, 300)])
        readies = [max(gradients[i].ready for i in bucket) for bucket in split]
        costs = [0.2 + sum(gradients[i].bytes for i in bucket) / 90 for bucket in split]
        ours = overlap.finish_time(gradients, split, Link(0.2, 90), 2, pace)
        assert ours == pytest.approx(event_by_event(readies, costs, pace))


def profile(split, latency=1e-3, bandwidth=1e9, *, early=0.0, noise=0.0, cores=8, first_step=5):
    """Twenty gradients of 1 MiB, one each 2 ms of backward, on a link that is known.

    A rank that is `early` to each all-reduce waits that much longer in it.
    """
    rng = random.Random(first_step)
    slow = 1 if cores > 2 else 2
    passes = []
    for step in range(4):
        ready, calls, now, left = [], [], 0.0, 0.0
        for size in split:
            for _ in range(size):
                work = 0.002 if ready else 0
                now += work + (slow - 1) * min(work, left)
                left -= min(work, left)
                ready.append(now)
            cost = (latency + size * MIB / bandwidth) * (1 + rng.uniform(-noise, noise))
            start = max([now] + [call["start"] + call["seconds"] for call in calls])
            seconds = cost * (slow if len(ready) < 20 else 1)
            calls.append({"start": start, "seconds": seconds})
            left += cost
        end = start + seconds
        calls = [c | {"start": c["start"] - early, "seconds": c["seconds"] + early} for c in calls]
        passes.append({"step": step, "number": 0, "ready": ready, "all_reduces": calls})
    positions = iter(range(20))
    section = {
        "ranks": 2,
        "backend": "gloo",
        "caps": [MIB, 25 * MIB],
        "buckets": [[next(positions) for _ in range(size)] for size in split],
        "is_reordered": True,
        "has_one_clock": True,
        "cores": cores,
        "threads": 1,
        "local_ranks": 2,
        "gradients": [{"bytes": MIB, "kind": "float32"}] * 20,
        "step_seconds": [0.02 + end] * 4,
        "passes": passes,
    }
    return SimpleNamespace(first_step=first_step, section={"exchange": section}.get)


@pytest.mark.parametrize("cores", [2, 8])
def test_the_link_is_fitted_without_waiting_or_sharing_cores(cores):
    ranks = [profile([1, 19], early=0.005, cores=cores), profile([1, 19], cores=cores)]
    summary = buckets.summarize(ranks)
    assert (summary.latency_ms, summary.bandwidth_gb_s) == pytest.approx((1, 1))
    assert summary.shares_cores == (cores == 2)


def test_the_advised_cap_gives_the_predicted_step():
    summary = buckets.summarize([profile([1, 19], latency=0.0015)])
    best = summary.plan.recommended
    assert best.cap_mb == 2
    assert best.step_seconds == pytest.approx(0.02 + 0.038 + 0.0015 + 2 * MIB / 1e9)
    (one,) = buckets.advice(summary)
    assert ("bucket_cap_mb=2 " in one.action, one.basis) == (True, "estimated")
    assert [(plan.ranks, plan.is_projection) for plan in summary.projections] == [
        (8, True),
        (64, True),
    ]


@pytest.mark.parametrize("options", [{"cores": 2}, {"latency": 1e-5, "bandwidth": 1e11}])
def test_nothing_is_advised_where_overlap_gains_nothing(options):
    for seed in range(20):
        summary = buckets.summarize([profile([1, 19], noise=0.3, first_step=seed, **options)])
        assert buckets.advice(summary) == []


def test_many_small_buckets_are_named_with_no_gain_claimed():
    (one,) = buckets.advice(buckets.summarize([profile([1] * 20)]))
    assert one.gain is None
    assert one.message.startswith("20 all-reduces of at most 1 MiB run for 67% of a step")
    assert buckets.advice(buckets.summarize([profile([1] * 20, 1e-5, 1e11)])) == []
    assert buckets.advice(buckets.summarize([profile([10, 10])])) == []


def test_buckets_of_one_size_need_a_latency_or_a_bandwidth():
    alike = [profile([10, 10])]
    summary = buckets.summarize(alike)
    assert summary.plan is None
    assert "too alike" in " ".join(line.plain for line in render(summary))
    assert buckets.summarize(alike, latency_ms=1).bandwidth_gb_s == pytest.approx(1)
    assert buckets.summarize(alike, bandwidth_gb_s=1).latency_ms == pytest.approx(1)


@pytest.mark.parametrize(
    "split", [{"shares": "20,30,50"}, {"indices": "4,10"}, {"indices": [4, 10]}]
)
def test_a_users_split_is_judged_and_shown(split):
    summary = buckets.summarize([profile([1, 19])], ranks=16, **split)
    assert summary.plan.split.sizes_mb == [4, 6, 10]
    assert summary.plan.split.exposed_seconds == pytest.approx(0.001 + 10 * MIB / 1e9)
    lines = [line.plain for line in render(summary)]
    assert lines[-1].startswith("Projected to 16 ranks")
    assert max(map(len, lines)) <= 98
    assert json.loads(strict_json.dumps(summary))["plan"]["split"]["sizes_mb"] == [4, 6, 10]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shares": "20,30"}, "add up to 50"),
        ({"shares": "-10,110"}, "above 0"),
        ({"shares": "1,99"}, "would get no gradient"),
        ({"shares": "nan"}, "numbers with commas"),
        ({"indices": ""}, "numbers with commas"),
        *(({"indices": bad}, "This model has 20") for bad in ("0", "20", "9,3", "3,3", "2.5")),
        ({"indices": "3", "shares": "100"}, "not both"),
        ({"ranks": 1}, "2 or more"),
        ({"latency_ms": -1}, "0 or more"),
        ({"bandwidth_gb_s": 0}, "above 0"),
    ],
)
def test_bad_options_say_what_is_wrong(options, message):
    with pytest.raises(UsageError, match=message):
        buckets.summarize([profile([1, 19])], **options)


def test_without_a_profile_there_is_nothing_unless_it_was_asked_for():
    assert buckets.summarize([]) is None
    with pytest.raises(UsageError, match="need a deep profile"):
        buckets.summarize([], shares="50,50")
