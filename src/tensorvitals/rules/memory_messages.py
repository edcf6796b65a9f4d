"""Advice and limit names that both memory rules use."""

from collections.abc import Mapping
from typing import Any, NamedTuple

KEPT_GRAPHS_ADVICE = (
    "keep loss.item() or loss.detach(), not the loss, in lists and running sums; "
    "and validate under torch.no_grad()."
)
_HOST_LIMITS = {
    "cgroup": "the cgroup's limit",
    "ram": "the machine's RAM",
    "address_space": "what ulimit -v leaves",
}


class MemoryLimit(NamedTuple):
    """A memory limit, with the name that messages give it."""

    bytes: int
    name: str


def tightest_limit(limits: Mapping[str, Any], on_device: bool = False) -> MemoryLimit | None:
    """Return the lowest host or GPU limit in the data of a `memory_limits` fact."""
    names = {"device": "the GPU's memory"} if on_device else _HOST_LIMITS
    known = (MemoryLimit(limits[key], name) for key, name in names.items() if limits.get(key))
    return min(known, default=None)
