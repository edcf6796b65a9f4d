"""The independent answer: statistics from NumPy in float64."""

import math

import numpy as np
import pytest
import torch


def exact_stats(*tensors):
    parts = [t.detach().cpu().to_dense().double().flatten().numpy() for t in tensors]
    values = np.concatenate(parts)
    finite = values[np.isfinite(values)]
    stats = {
        "count": values.size,
        "zeros": int((values == 0).sum()),
        "nans": int(np.isnan(values).sum()),
        "infs": int(np.isinf(values).sum()),
    }
    if not finite.size:
        return stats | dict.fromkeys(["min", "max", "mean", "std", "rms", "abs_mean"], math.nan)
    return stats | {
        "min": finite.min(),
        "max": finite.max(),
        "mean": finite.mean(),
        "std": finite.std(),
        "rms": np.sqrt(np.mean(finite**2)),
        "abs_mean": np.abs(finite).mean(),
    }


def assert_stats_match(row, expected, label=""):
    for name in ("count", "zeros", "nans", "infs", "min", "max"):
        assert row[name] == pytest.approx(expected[name], 0, 0, nan_ok=True), f"{name} of {label}"
    size = expected["abs_mean"] if expected["abs_mean"] > 0 else 0
    # A spread of a float32's last bit is lost where sums are taken in float32 alone.
    tolerances = {"rms": 0, "abs_mean": 0, "mean": 1e-5 * size, "std": 2e-7 * size}
    for name, slack in tolerances.items():
        share = 1e-3 if name == "std" else 1e-4
        wanted = pytest.approx(expected[name], rel=share, abs=slack, nan_ok=True)
        assert row[name] == wanted, f"{name} of {label}"


def same_bits(a, b):
    a, b = (t.detach().to_dense().flatten().contiguous().view(torch.uint8) for t in (a, b))
    return torch.equal(a, b)
