"""Vital signs for every layer of a PyTorch model, at every step."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorvitals.errors import Error, FaultError, ReplayError
from tensorvitals.version import __version__

if TYPE_CHECKING:
    from tensorvitals import rules
    from tensorvitals.analysis.check import check
    from tensorvitals.analysis.recording import Recording, load
    from tensorvitals.findings import Finding
    from tensorvitals.incidents.options import Incidents
    from tensorvitals.incidents.replaying import replay
    from tensorvitals.run import Run, start, watch

__all__ = [
    "Error",
    "FaultError",
    "Finding",
    "Incidents",
    "Recording",
    "ReplayError",
    "Run",
    "__version__",
    "check",
    "load",
    "replay",
    "rules",
    "start",
    "watch",
]

# Loaded on first use, so that importing the package costs next to nothing.
_HOMES = {
    "Finding": "findings",
    "Incidents": "incidents.options",
    "Recording": "analysis.recording",
    "Run": "run",
    "check": "analysis.check",
    "load": "analysis.recording",
    "replay": "incidents.replaying",
    "start": "run",
    "watch": "run",
}


def __getattr__(name: str) -> Any:
    if name == "rules":
        return importlib.import_module(f"{__name__}.rules")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
