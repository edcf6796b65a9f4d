"""Sorts tensors into the groups that one launch can read."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tensorvitals.stats import native
from tensorvitals.stats.dense import address_of
from tensorvitals.torch_internals import local_shard


class Group(NamedTuple):
    """Tensors of one device and dtype, each a single run of values in memory."""

    indices: list[int]  # in the caller's list
    tensors: list[Tensor]
    addresses: list[int]
    sizes: list[int]

    @classmethod
    def of(cls, by_index: dict[int, Tensor]) -> "Group":
        tensors = list(by_index.values())
        addresses = [address_of(t) if t.is_cuda or t.is_cpu else 0 for t in tensors]
        return cls(list(by_index), tensors, addresses, list(map(Tensor.numel, tensors)))


def locate(tensors: tuple[Tensor | None, ...]) -> tuple[list[Group], Sequence[int]]:
    """Return the groups that the C module finds, with no Python for each tensor, and the rest."""
    if (locate_all := getattr(native.kernel(), "locate_all", None)) is None:
        return [], range(len(tensors))
    groups, missed = locate_all(tensors)
    if missed and hasattr(tensors[missed[0]], "device_mesh"):
        groups, missed = locate_all(tuple([t if t is None else local_shard(t) for t in tensors]))
    return list(map(Group._make, groups)), missed
