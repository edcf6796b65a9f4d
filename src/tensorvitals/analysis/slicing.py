"""Summarizes a saved tensor, and downsamples a 2-D slice of it for display."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.utils.float_errors import ignore_float_errors

Array = NDArray[Any]

_CHUNK = 2**20  # values converted to float64 at a time


def plane_of(values: Array, rows: int | None, columns: int | None, index: Sequence[int]) -> Array:
    """Return a 2-D view through `index`. An axis that is None has length 1."""
    view = values[(*(slice(None) if a in (rows, columns) else i for a, i in enumerate(index)), ...)]
    if rows is None or columns is None:
        return view.reshape((1, -1) if rows is None else (-1, 1))
    return view.T if rows > columns else view


@ignore_float_errors
def downsample_plane(plane: Array, height: int, width: int) -> Array:
    """Return one value for each block of `height` by `width`.

    The value is NaN if the block has one, else an Inf, else the furthest from the plane's mean.
    """
    middle = summary(plane)["mean"] or 0.0
    starts = np.arange(0, plane.shape[1], width)
    cells = np.empty((math.ceil(plane.shape[0] / height), len(starts)))
    for row in range(len(cells)):
        band = plane[row * height : (row + 1) * height]
        band = _reals(band) if band.dtype.kind == "c" else band
        low = np.minimum.reduceat(band.min(axis=0), starts).astype(np.float64)
        high = np.maximum.reduceat(band.max(axis=0), starts).astype(np.float64)
        cells[row] = np.where(middle - low > high - middle, low, high)
    return cells


@ignore_float_errors
def summary(values: Array) -> dict[str, Any]:
    """Return statistics of the finite values, counts, and the indices of min, max, NaN and Inf."""
    nans = 0
    infs = 0
    zeros = 0
    places: dict[str, int] = {}
    low = math.inf
    high = -math.inf
    for start, chunk in _chunks(values):
        is_nan = np.isnan(chunk)
        is_inf = np.isinf(chunk)
        nans = nans + int(is_nan.sum())
        infs = infs + int(is_inf.sum())
        zeros += int((chunk == 0).sum())
        for name, found in (("nan", is_nan), ("inf", is_inf)):
            if found.any():
                places.setdefault(name, start + int(found.argmax()))
        if not (is_nonfinite := is_nan | is_inf).all():
            if chunk[at := int(np.where(is_nonfinite, np.inf, chunk).argmin())] < low:
                low = float(chunk[at])
                places["min"] = start + at
            if chunk[at := int(np.where(is_nonfinite, -np.inf, chunk).argmax())] > high:
                high = float(chunk[at])
                places["max"] = start + at
    moments: dict[str, float | None] = dict.fromkeys(("min", "max", "mean", "std"))
    if count := values.size - nans - infs:
        scale = max(-low, high) or 1.0  # so that the squares of large values do not overflow
        mean = sum(float(part.sum()) for part in _finite(values, scale)) / count
        spread = sum(float(((part - mean) ** 2).sum()) for part in _finite(values, scale)) / count
        moments = {"min": low, "max": high, "mean": mean * scale, "std": spread**0.5 * scale}
    indices = {name: [*map(int, np.unravel_index(at, values.shape))] for name, at in places.items()}
    counts = {"count": values.size, "zeros": zeros, "nans": nans, "infs": infs}
    return {**moments, **counts, "places": indices}


def format_value(value: np.generic) -> str:
    """Return the shortest text that round-trips the value in its own dtype."""
    return str(value).strip("()").replace("nan", "NaN").replace("inf", "Inf")


def _reals(values: Array) -> Array:
    if values.dtype.kind != "c":
        return values.astype(np.float64)
    return np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128)))


def _chunks(values: Array) -> Iterator[tuple[int, Array]]:
    flat = values.reshape(-1)
    for start in range(0, len(flat), _CHUNK):
        yield start, _reals(flat[start : start + _CHUNK])


def _finite(values: Array, scale: float) -> Iterator[Array]:
    return (chunk[np.isfinite(chunk)] / scale for _, chunk in _chunks(values))
