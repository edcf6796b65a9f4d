"""The TFRecord frame around each event: its length and its bytes, each with a masked CRC-32C."""

import functools
import struct

import numpy as np
from numpy.typing import NDArray

_POLYNOMIAL = 0x82F63B78
_ONES = 0xFFFFFFFF
_BLOCK = 512
_CHUNK = 256 * _BLOCK  # so that the indices stay in the cache
# These four bytes take a register of zeros to all ones, which is where the CRC starts.
_START = bytes.fromhex("54641f64")


def framed(event: bytes) -> bytes:
    return b"".join((_header(len(event)), event, _masked(crc32c(event))))


def crc32c(data: bytes) -> int:
    """A CRC is linear, so NumPy can look up every byte's share of it and add them all at once."""
    shares, places, (first, second, third, fourth) = _tables()
    padded = np.frombuffer(bytes(-(len(data) + 4) % _BLOCK) + _START + data, np.uint8)
    crc = 0
    for start in range(0, len(padded), _CHUNK):
        blocks = padded[start : start + _CHUNK].reshape(-1, _BLOCK)
        for own in np.bitwise_xor.reduce(shares.take(blocks + places), axis=1).tolist():
            # The register so far counts as part of the block's first four bytes.
            low = first[crc & 255] ^ second[crc >> 8 & 255]
            crc = own ^ low ^ third[crc >> 16 & 255] ^ fourth[crc >> 24]
    return crc ^ _ONES


@functools.cache
def _tables() -> tuple[NDArray[np.uint32], NDArray[np.intp], list[list[int]]]:
    """Return what each value of a byte adds to the CRC of a block, at each place in it."""
    last = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        last = (last >> 1) ^ (last & 1) * np.uint32(_POLYNOMIAL)
    rows = [last]
    while len(rows) < _BLOCK:
        rows.append((rows[-1] >> 8) ^ last[rows[-1] & 255])
    shares = np.stack(rows[::-1])
    return shares.ravel(), np.arange(_BLOCK) * 256, shares[:4].tolist()


@functools.lru_cache(maxsize=1024)
def _header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _masked(crc32c(packed))


def _masked(crc: int) -> bytes:
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & _ONES)
