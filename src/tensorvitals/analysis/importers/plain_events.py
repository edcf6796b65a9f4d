"""Reads events that hold one number and nothing else, all at once. Most files have few others.

09 time(8) [10 step] 2a size 0a size 0a size tag 15 value(4)
"""

from collections.abc import Callable

import numpy as np

from tensorvitals.analysis.importers.checksums import at_every_byte
from tensorvitals.analysis.importers.log import Points
from tensorvitals.analysis.importers.tfrecords import Records
from tensorvitals.store.format.schemas import Column

_MAX_STEP_BYTES = 8


def read(records: Records, code_of: Callable[[str], int]) -> tuple[Column, Points]:
    """Return which records are of that form, and their numbers."""
    data = records.data
    starts = records.starts
    ends = records.starts + records.lengths
    single = np.frombuffer(data, np.uint8)

    def byte(at: Column) -> Column:
        return single.take(at, mode="clip")

    step = np.zeros(len(starts), np.int64)
    goes_on = byte(starts + 9) == 0x10  # step 0 is left out
    at = starts + 9 + goes_on
    for place in range(_MAX_STEP_BYTES):
        if not goes_on.any():
            break
        digit = byte(at) * goes_on
        step |= (digit & 0x7F).astype(np.int64) << 7 * place
        at += goes_on
        goes_on = digit > 0x7F

    size = ends - at - 2
    is_plain = ~goes_on & (byte(starts) == 0x09) & (size > 9) & (size < 0x80)
    for offset, expected in enumerate([0x2A, size, 0x0A, size - 2, 0x0A, size - 9]):
        is_plain &= byte(at + offset) == expected
    is_plain &= byte(ends - 5) == 0x15

    starts = starts[is_plain]
    at = at[is_plain]
    ends = ends[is_plain]
    tags = [data[a:b] for a, b in zip((at + 6).tolist(), (ends - 5).tolist(), strict=True)]
    codes = {tag: code_of(tag.decode(errors="replace")) for tag in dict.fromkeys(tags)}
    with np.errstate(invalid="ignore"):  # a signalling NaN
        values = at_every_byte(data, "<f4")[ends - 4].astype(np.float64)
    return is_plain, Points(
        step=step[is_plain],
        code=np.fromiter(map(codes.__getitem__, tags), np.int32, len(tags)),
        value=values,
        time=at_every_byte(data, "<f8")[starts + 1],
        rank=np.zeros(len(tags), np.int32),
    )
