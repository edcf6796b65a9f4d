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


def saved_tensors(node: Any, name: str) -> list[Tensor | None]:
    """Return a saved argument that is a tensor or a list of them, or [] if it cannot be read."""
    with interrupts.suppress(RuntimeError, AttributeError):  # freed, changed, or an older torch
        raw = getattr(node, f"_raw_saved_{name}")
        is_list = isinstance(raw, tuple | list)
        if all(saved.unpack_hook is None for saved in (raw if is_list else (raw,))):
            value = getattr(node, f"_saved_{name}")
            tensors = list(value) if is_list else [value]
            if all(t is None or (type(t) is Tensor and not t.is_meta) for t in tensors):
                return tensors
    return []


def saved_tensor(node: Any, name: str) -> Tensor | None:
    return next(iter(saved_tensors(node, name)), None)


def saved_setting(node: Any, name: str) -> Any:
    """Return a saved argument that is not a tensor. Torch gives negative integers as unsigned."""
    value = getattr(node, f"_saved_{name}")
    return tuple(map(_signed, value)) if isinstance(value, tuple) else _signed(value)


def _signed(value: Any) -> Any:
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


@functools.lru_cache(maxsize=1024)
def _raw_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
