"""What an autograd graph holds for backward, read without unpacking any of it."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tensorvitals.core import interrupts


def held_by(node: Any) -> Iterator[Tensor]:
    """Leaves out what a hook has packed: to unpack it, checkpointing would run a forward."""
    for attribute in _raw_attributes(type(node)):  # type: ignore[arg-type]
        with interrupts.suppress(RuntimeError, AttributeError):  # freed, or an older torch
            raw = getattr(node, attribute)
            for saved in raw if isinstance(raw, tuple | list) else (raw,):
                if saved.unpack_hook is None and isinstance(tensor := saved.data, Tensor):
                    yield tensor


@functools.lru_cache(maxsize=1024)
def _raw_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
