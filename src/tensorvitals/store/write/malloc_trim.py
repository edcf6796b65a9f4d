"""Gives freed memory back to the system.

Sealing leaves holes in glibc's heap between the small batches of the live segments, which can add
up to hundreds of megabytes. Arrow's `release_unused` does not return them.
"""

import ctypes
import sys

_PERIOD_BYTES = 32 * 2**20  # seldom, since it trims the heap that training uses too


class HeapTrimmer:
    def __init__(self) -> None:
        self._bytes = 0

    def note_sealed(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= _PERIOD_BYTES:
            self._bytes = 0
            if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
                library.malloc_trim(ctypes.c_size_t(0))
