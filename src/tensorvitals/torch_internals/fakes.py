"""Tensors that have a shape and a device but no values."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from torch._subclasses import fake_tensor


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def new_mode() -> Any:
    """Under it every op gives fake tensors. One with no formula raises, and allocates nothing."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """A fake op that fails logs a traceback besides raising."""
    logger = logging.getLogger(fake_tensor.__name__)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
