"""CRC-32C of many spans of bytes at once. Python has none, and a loop over bytes is too slow."""

import functools

import numpy as np

from tensorvitals.store.format.schemas import Column

_POLYNOMIAL = 0x82F63B78
_PIECE = 128  # bytes; longer spans are cut up, so that they too are worked on side by side


def at_every_byte(data: bytes, kind: str) -> Column:
    """Return a view in which item i is the number that begins at byte i."""
    count = max(len(data) - np.dtype(kind).itemsize + 1, 0)
    return np.ndarray((count,), kind, data, strides=(1,))


def masked_crc(data: bytes, starts: Column, lengths: Column) -> Column:
    """Return each span's checksum as a TFRecord file stores it."""
    pieces, head = np.divmod(lengths, _PIECE)
    crc = _run(data, starts, head, 0xFFFFFFFF)
    if pieces.any():
        # A CRC is linear: the whole is the XOR of the pieces, each followed by zeros to the end.
        owner = np.repeat(np.arange(len(starts)), pieces)
        after = np.cumsum(pieces)[owner] - np.arange(len(owner)) - 1
        begins = (starts + lengths)[owner] - (after + 1) * _PIECE
        parts = _run(data, begins, np.full(len(owner), _PIECE), 0)
        crc = _followed_by_zeros(crc, pieces)
        np.bitwise_xor.at(crc, owner, _followed_by_zeros(parts, after))
    crc = ~crc
    masked: Column = ((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)
    return masked


def _run(data: bytes, starts: Column, lengths: Column, initial: int) -> Column:
    single = np.frombuffer(data, np.uint8)
    words = at_every_byte(data, "<u4")
    result = np.empty(len(starts), np.uint32)
    for length in np.flatnonzero(np.bincount(lengths)).tolist():
        alike = np.flatnonzero(lengths == length)
        at = starts[alike]
        crc = np.full(len(alike), initial, np.uint32)
        for offset in range(0, length - 3, 4):
            crc = _advance(crc ^ words[at + offset], 4)
        for offset in range(length - length % 4, length):
            crc = _zeros(1)[0].take((crc ^ single[at + offset]) & 0xFF) ^ (crc >> 8)
        result[alike] = crc
    return result


def _followed_by_zeros(crc: Column, pieces: Column) -> Column:
    for bit in range(int(pieces.max()).bit_length()):
        crc = np.where(pieces >> bit & 1, _advance(crc, _PIECE << bit), crc)
    return crc


def _advance(crc: Column, count: int) -> Column:
    low, high = _zeros(count)
    advanced: Column = low.take(crc & 0xFFFF) ^ high.take(crc >> 16)
    return advanced


@functools.cache
def _zeros(count: int) -> Column:
    """Return what `count` zero bytes, a power of two, make of each half of the register."""
    if count > 1:
        return _advance(_zeros(count // 2), count // 2)
    halves = np.arange(2**16, dtype=np.uint32)
    crc = np.stack([halves, halves << 16])
    for _ in range(8):
        crc = (crc >> 1) ^ (crc & 1) * np.uint32(_POLYNOMIAL)
    return crc
