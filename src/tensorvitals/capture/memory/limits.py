"""Reads the limits on this process's memory, and its current use."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tensorvitals.core import interrupts

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def limits(device: torch.device | None) -> dict[str, Any]:
    """Return the `memory_limits` fact, in bytes. A limit that is not set, or not known, is None."""
    return {
        "ram": _ram(),
        "cgroup": min(_cgroup_limits(), default=None),
        "address_space": _resident_at_address_limit(),
        "device": None if device is None else torch.cuda.get_device_properties(device).total_memory,
    }


def in_use(device: torch.device | None) -> int:
    if device is not None:
        return torch.cuda.memory_allocated(device)
    import psutil

    return int(psutil.Process().memory_info().rss)


def _ram() -> int | None:
    with interrupts.suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def _cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and of its ancestors, in cgroups v1 or v2."""
    try:
        memberships = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError as error:
        interrupts.reraise_interrupt(error)
        return
    for _, controllers, path in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (group, *group.parents):
            with interrupts.suppress(OSError, ValueError):  # not mounted here, or "max"
                if (limit := int((_CGROUPS / controllers / folder / name).read_text())) < 2**60:
                    yield limit


def _resident_at_address_limit() -> int | None:
    """Return the resident size at which `ulimit -v`, which counts untouched pages too, is hit."""
    if sys.platform != "linux":
        return None
    import resource

    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return None
    import psutil

    memory = psutil.Process().memory_info()
    return int(limit - memory.vms + memory.rss)
