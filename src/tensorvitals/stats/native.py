"""Loads the C kernel and binds it to the torch that is running."""

import ctypes
import functools
from types import ModuleType

import torch

from tensorvitals import torch_internals
from tensorvitals.core import interrupts
from tensorvitals.core.utils.console import info
from tensorvitals.stats.dense import address_of

# In the order that csrc/torch_abi.c and csrc/values.h expect.
_GETTERS = "layout device_type dtype dim storage_offset storage_size sizes strides"
_DTYPES = "float32 bfloat16 float16 float64 int64 int32 int16 int8 uint8 bool"
_THREADING = ("torch_get_num_threads", "torch_parallel_for")
_ONLY_IN_NEWER_TORCH = ("aoti_torch_get_layout", *_THREADING)


@functools.cache
def kernel() -> ModuleType | None:
    """Return the kernel, or None after logging once why the slower torch ops are used."""
    try:
        from tensorvitals.stats import _kernel

        _bind(_kernel, torch_internals.c_library())
    except (ImportError, OSError, AttributeError) as error:
        interrupts.reraise_interrupt(error)
        info(
            f"the native kernel is not available ({error}). Statistics come from torch ops: the "
            "same numbers, more slowly. Reinstall with gcc or clang present to build it."
        )
        return None
    return _kernel


def _bind(module: ModuleType, library: ctypes.CDLL) -> None:
    def address(name: str) -> int | None:
        if name in _ONLY_IN_NEWER_TORCH and not hasattr(library, name):
            return 0
        return ctypes.cast(getattr(library, name), ctypes.c_void_p).value

    module.bind_torch(
        torch.Tensor,
        torch.nn.Parameter,
        address_of,
        torch.Tensor.is_neg,
        torch_internals.backward_id,
        torch_internals.running_node,
        [address(f"aoti_torch_get_{name}") for name in _GETTERS.split()],
        [address(name) for name in _THREADING],
        library.aoti_torch_layout_strided(),
        library.aoti_torch_device_type_cpu(),
        [getattr(library, f"aoti_torch_dtype_{name}")() for name in _DTYPES.split()],
    )
