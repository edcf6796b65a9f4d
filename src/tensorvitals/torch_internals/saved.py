"""Reads the tensors that an autograd graph has saved for backward, without unpacking any."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tensorvitals.core import interrupts


def held_by(node: Any) -> Iterator[Tensor]:
    """Yield the tensors that a node has saved, except for those that a hook has packed.

    Unpacking one of those could make checkpointing run a forward.
    """
    for attribute in _raw_attributes(type(node)):  # type: ignore[arg-type]
        with interrupts.suppress(RuntimeError, AttributeError):  # freed, or an older torch
            raw = getattr(node, attribute)
            for saved in raw if isinstance(raw, tuple | list) else (raw,):
                if saved.unpack_hook is None and isinstance(tensor := saved.data, Tensor):
                    yield tensor


@functools.lru_cache(maxsize=1024)
def _raw_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
