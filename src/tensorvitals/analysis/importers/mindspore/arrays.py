"""Reads and measures one array. Nothing is ever unpickled."""

import functools
import math
import os
import warnings
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError
from tensorvitals.core.saved_tensor import decode
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.stats.moments import (
    BLOCK_BYTES,
    UINT64_MASK,
    Moments,
    fingerprint_keys,
    flags_of,
    mix,
)

_CHUNK = 128 * BLOCK_BYTES  # values or bytes taken at a time, which bounds the temporaries


class ArraySpec(NamedTuple):
    """An array's dtype and shape."""

    dtype: str
    shape: tuple[int, ...]


def read_npy_spec(path: Path) -> ArraySpec | None:
    """Read only the header. Return None if that fails; `read_npy` reports the reason."""
    try:
        with path.open("rb", buffering=0) as file:
            shape, _, dtype = _header(path, file)
    except (OSError, ReadError):
        return None
    return ArraySpec(dtype.name, shape)


def read_npy(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            shape, is_by_column, dtype = _header(path, file)
            if dtype.hasobject or dtype.shape or not dtype.itemsize:
                raise ReadError(f"{path} holds no numbers. Pickled objects are never loaded.")
            data = _read_values(path, file, ArraySpec(dtype.name, shape), dtype.itemsize)
        values = np.frombuffer(data, dtype).reshape(shape, order="F" if is_by_column else "C")
    except OSError as error:
        raise ReadError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError) as error:
        raise ReadError(f"{path} is damaged: {error}.") from None
    return values.astype(dtype.newbyteorder("="), copy=False)


def read_bin(path: Path, spec: ArraySpec) -> NDArray[Any]:
    try:
        width = 2 if spec.dtype == "bfloat16" else np.dtype(spec.dtype).itemsize
        with path.open("rb") as file:
            return decode(_read_values(path, file, spec, width), *spec)
    except ValueError as error:
        raise ReadError(f"{path} is damaged: {error}.") from None
    except TypeError:
        raise ReadError(f"Cannot read {path}: NumPy has no {spec.dtype}.") from None
    except OSError as error:
        raise ReadError(f"Cannot read {path}: {error.strerror}.") from error


@ignore_float_errors
def measure(array: NDArray[Any]) -> Moments | None:
    """Return what `stats.reference` would for the same tensor, or None if it has no numbers."""
    if array.dtype.kind not in "biufc":
        return None
    values = np.ascontiguousarray(array).reshape(-1)
    values = values.view(values.real.dtype)
    moments = Moments(calls=1, fingerprint=_fingerprint(values.view(np.uint8)))
    for start in range(0, len(values), _CHUNK):
        moments = moments.merge_chunk(_measure(values[start : start + _CHUNK].astype(np.float64)))
    return moments


def _header(path: Path, file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        start = file.tell()
        # NumPy allocates the header before it checks the length.
        read_limits.ARRAY_HEADER.check(
            int.from_bytes(file.read(2 if is_first_version else 4), "little")
        )
        file.seek(start)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about headers in an old format
            return read(file)
    except (RecursionError, MemoryError):  # either may come from Python's parser
        raise ReadError(f"{path} is damaged: its header is nested too deeply.") from None
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise ReadError(f"{path} is damaged, or is not a .npy file: {error}.") from None


def _read_values(path: Path, file: BinaryIO, spec: ArraySpec, width: int) -> bytearray:
    read_limits.DIMENSIONS.check(len(spec.shape))
    size = os.fstat(file.fileno()).st_size - file.tell()
    if size != (expected := math.prod(spec.shape) * width) or min(spec.shape, default=0) < 0:
        raise ReadError(
            f"{path} is damaged: it has {size:,} bytes of values, and "
            f"{spec.dtype}{list(spec.shape)} takes {expected:,}."
        )
    file.readinto(data := bytearray(size))  # type: ignore[attr-defined]
    return data


def _measure(values: NDArray[np.float64]) -> Moments:
    tests = (values == 0, np.isnan(values), values == math.inf, values == -math.inf)
    zeros, nans, above, below = (int(np.count_nonzero(test)) for test in tests)
    counts = (0, len(values), zeros, nans, above + below, flags_of(nans, above, below))
    if not len(finite := values[np.isfinite(values)]):
        return Moments(*counts)
    low = float(finite.min())
    high = float(finite.max())
    mean = min(max(float(finite.mean()), low), high)
    spread = float(np.square(finite - mean).sum())
    abs_sum = float(np.abs(finite).sum())
    return Moments(*counts, low, high, mean, spread, abs_sum)


def _fingerprint(data: NDArray[np.uint8]) -> int:
    digests: list[int] = []
    for start in range(0, len(data), _CHUNK):
        chunk = data[start : start + _CHUNK]
        padded = np.concatenate([chunk, np.zeros(-len(chunk) % BLOCK_BYTES, np.uint8)])
        words = padded.view(np.int16).reshape(-1, BLOCK_BYTES // 2)
        digests += ((words @ _keys()) & 0xFFFFFFFF).tolist()
    terms = (mix(number << 32 | digest) for number, digest in enumerate(digests, start=1))
    return (sum(terms) + mix(len(data))) & UINT64_MASK


@functools.cache
def _keys() -> NDArray[np.int64]:
    return fingerprint_keys().astype(np.int64)
