"""Tensors that have a shape and a device but no values."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from torch._subclasses import fake_tensor


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def new_mode() -> Any:
    """Return a mode whose ops give fake tensors. An op with no fake kernel raises.

    It does not fall back to the real kernel, which would allocate.
    """
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """Suppress the traceback that a failing fake op logs before it raises."""
    logger = logging.getLogger(fake_tensor.__name__)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
