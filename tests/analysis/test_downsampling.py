import math

import numpy as np
import pytest

from tensorvitals.analysis.downsampling import extremes, smooth
from tensorvitals.analysis.projection import principal_plane


def series(seed):
    """With gaps, steps that come twice, ties, and values that are not finite."""
    random = np.random.default_rng(seed)
    size = int(random.integers(50, 600))
    x = random.choice([0, 1, 1, 1, 90], size).cumsum()
    y = random.normal(size=size).round(1)
    faults = random.random(size) < random.choice([0, 0.02, 0.9])
    y[faults] = random.choice([np.nan, np.inf, -np.inf], faults.sum())
    return x, y


def plain_extremes(x, y, count):
    buckets = {}
    for index, at in enumerate(x):
        bucket = min((at - x[0]) * count // (x[-1] - x[0]), count - 1)
        buckets.setdefault(bucket, []).append(index)
    kept = {0, len(x) - 1}
    for indices in buckets.values():
        if finite := [i for i in indices if math.isfinite(y[i])]:
            kept |= {min(finite, key=y.__getitem__), max(finite, key=y.__getitem__)}
        for fault in ("nan", "inf", "-inf"):
            kept.update([i for i in indices if str(y[i]) == fault][:1])
    return sorted(kept)


def plain_smooth(values, weight):
    total = share = 0
    for value in values:
        if math.isfinite(value):
            total, share = weight * total + value, weight * share + 1
        yield total / share if math.isfinite(value) else value


@pytest.mark.parametrize("seed", range(20))
def test_buckets_keep_their_extremes_and_each_kind_of_fault(seed):
    x, y = series(seed)
    assert extremes(x, y, 16).tolist() == plain_extremes(x.tolist(), y.tolist(), 16)


def test_one_step_spikes_in_a_million_stay_at_their_steps():
    y = np.random.default_rng(0).random(1_000_000)
    y[[123_457, 123_458, 123_459]] = 9, -9, np.nan
    kept = extremes(np.arange(len(y)), y, 500)
    assert {123_457, 123_458, 123_459} <= set(kept)
    assert len(kept) <= 1003


def test_short_series_and_those_of_one_step_are_drawn():
    assert extremes(np.arange(0), np.zeros(0), 4).tolist() == []
    assert extremes(np.arange(8), np.zeros(8), 4).tolist() == list(range(8))
    y = np.array([1.0, 2, 9, 3, -4, 5, 6])
    assert extremes(np.full(7, 3), y, 2).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("weight", [0, 0.3, 0.9, 0.999])
@pytest.mark.parametrize("seed", range(5))
def test_smoothing_is_the_debiased_moving_average(seed, weight):
    _, y = series(seed)
    np.testing.assert_allclose(smooth(y, weight), list(plain_smooth(y, weight)), atol=1e-12)


@pytest.mark.parametrize("value", [0.1, 1e308, np.nan])
def test_smoothing_leaves_a_constant_as_it_is(value):
    np.testing.assert_array_equal(smooth(np.full(1000, value), 0.9), value)


@pytest.mark.parametrize("shape", [(200, 50), (5, 300), (40, 2)])
def test_projection_agrees_with_a_full_svd(shape):
    vectors = np.random.default_rng(0).normal(3, size=shape) / np.arange(1, shape[1] + 1) ** 0.5
    left, sizes, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    points, shares = principal_plane(vectors)
    np.testing.assert_allclose(abs(points), abs(left * sizes)[:, :2], atol=1e-5)
    np.testing.assert_allclose(shares, (sizes**2 / (sizes**2).sum())[:2])


def test_projection_takes_one_vector_and_one_dimension():
    assert principal_plane(np.ones((1, 4)))[0].tolist() == [[0, 0]]
    assert principal_plane(np.array([[1.0], [3.0]]))[0].tolist() == [[-1, 0], [1, 0]]
