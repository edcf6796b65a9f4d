"""Makes collections and forks cheap in a process that has imported large libraries."""

import ctypes
import gc
import sys
from pathlib import Path

_MADV_COLLAPSE = 25  # Linux 6.1 and later


def freeze_heap():
    """Hide the objects that exist now from the collector, and from `gc.get_objects`.

    Every replay walks them, and so does a full collection, whose pause can look like a stall.
    """
    gc.collect()
    gc.freeze()
    use_huge_pages()


def use_huge_pages():
    """Move the heap to huge pages where possible. A fork then has few page tables to copy."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, _, *name = line.split()
        if permissions == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(address, 16) for address in span.split(b"-"))
            # One page of 2 MiB at a time, since an empty one would end the call.
            for page in range(-(-start >> 21), end >> 21):
                madvise(page << 21, 1 << 21, _MADV_COLLAPSE)
