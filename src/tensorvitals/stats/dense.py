"""Turns any tensor into plain, dense values, or reports why it cannot be read."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.core import interrupts
from tensorvitals.stats.jagged import without_padding

# data_ptr would materialize a copy-on-write tensor, but older torch has nothing else.
address_of: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
_ORDINARY = (Tensor, torch.nn.Parameter)


class UnreadableError(Exception):
    """A tensor's values cannot be read. The message completes "it is ..." in a coverage gap."""


class Dense(NamedTuple):
    """A tensor's stored values, and what a sparse layout adds to them."""

    values: Tensor  # one dimension, in memory order
    left_out_zeros: int = 0  # the zeros that a sparse tensor does not store
    indices: Tensor | None = None


def is_ready(tensor: Tensor) -> bool:
    """Return whether a tensor is non-empty, and is `numel` values in a row at its address.

    This is much faster than `densify`.
    """
    try:
        return (
            type(tensor) in _ORDINARY
            and (tensor.is_cuda or tensor.is_cpu)
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())
            and not tensor.is_neg()
            and address_of(tensor) != 0  # empty, zero and functional tensors have none
            and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last))
            and (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
            <= torch_internals.storage_bytes(tensor)
        )
    except RuntimeError as error:  # sparse and torch.func tensors have no storage
        interrupts.reraise_interrupt(error)
        return False


def densify(tensor: Tensor) -> Dense:
    """Return the tensor's values, copied only if they must be. Call this under `unobserved()`."""
    tensor = plain(tensor)
    if tensor.is_nested:
        return Dense(torch.cat([_flatten(part) for part in tensor.unbind()]))
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        values = _flatten(sparse.values())
        left_out = (sparse.numel() - sparse.values().numel()) * (1 + sparse.is_complex())
        return Dense(values, left_out, _flatten(sparse.indices()))
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    return Dense(_flatten(tensor))


def dense_vector(tensor: Tensor) -> Tensor:
    """Return a scalar or vector as a strided vector, with a sparse one's zeros in place."""
    return _flatten(plain(tensor).to_dense())


def plain(tensor: Tensor) -> Tensor:
    """Return a tensor that ordinary ops can read, without touching memory that it does not own."""
    tensor = torch_internals.local_shard(tensor)
    if tensor.layout == torch.jagged:
        tensor = without_padding(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        return torch.empty(0)
    if torch_internals.is_func_wrapper(tensor):
        raise UnreadableError("inside a torch.func transform")
    if torch_internals.has_own_dispatch(tensor):
        raise UnreadableError(f"a {type(tensor).__name__}, which does not expose its values")
    if tensor.is_meta:
        raise UnreadableError("on the meta device")
    if torch_internals.is_lazy_zero(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
        dims = zip(tensor.shape, tensor.stride(), strict=True)
        last_offset = sum((size - 1) * stride for size, stride in dims)
        needed = (int(tensor.storage_offset()) + last_offset + 1) * tensor.element_size()
        if needed > torch_internals.storage_bytes(tensor):
            raise UnreadableError("a view of storage that was freed")
    return tensor.detach()


def in_memory_order(tensor: Tensor) -> Tensor:
    """Permute the dimensions so that a dense tensor becomes contiguous."""
    return tensor.permute(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]))


def _flatten(tensor: Tensor) -> Tensor:
    values = in_memory_order(tensor.resolve_conj().resolve_neg()).contiguous()
    # A single value counts as contiguous whatever its stride, but cannot then be viewed as bytes.
    values = values.as_strided([values.numel()], [1])
    return torch.view_as_real(values).flatten() if values.is_complex() else values


def array_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a tensor's values are given to NumPy."""
    if tensor.dtype == torch.bool:
        return torch.bool
    return torch.float32 if tensor.is_floating_point() else torch.int64
