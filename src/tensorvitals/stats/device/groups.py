"""Sorts tensors into the groups that one launch can read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorvitals.stats import native
from tensorvitals.stats.dense import address_of
from tensorvitals.torch_internals import local_shard

# The dtypes that the Triton kernels read, each with its name there.
TRITON_DTYPES = {
    torch.float64: "float64",
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float8_e5m2: "float8_e5m2",
    torch.float8_e4m3fn: "float8_e4m3fn",
    torch.uint8: "uint8",
    torch.bool: "uint8",
    torch.int8: "narrow_int",
    torch.int16: "narrow_int",
    torch.int32: "wide_int",
    torch.int64: "wide_int",
}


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
