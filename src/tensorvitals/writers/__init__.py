"""Writers pass a run's metrics, media and findings on to other places."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorvitals.writers.base import RunInfo, Writer

if TYPE_CHECKING:
    pass

__all__ = ["RunInfo", "Writer"]

# Loaded on first use, since each has libraries of its own.
_HOMES: dict[str, str] = {}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
