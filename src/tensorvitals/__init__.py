"""Vital signs for every layer of a PyTorch model, at every step."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorvitals.errors import Error, FaultError, ReadError, ReplayError, UsageError, WriterError
from tensorvitals.version import __version__

if TYPE_CHECKING:
    from tensorvitals import monitor, profiling, rules, samples, writers
    from tensorvitals.ambient import current
    from tensorvitals.analysis.check import check
    from tensorvitals.analysis.diff import diff
    from tensorvitals.analysis.recording import Recording, load
    from tensorvitals.dashboard.notebook import ui
    from tensorvitals.dumps.options import Dump
    from tensorvitals.explaining import Explanation, explain
    from tensorvitals.findings import Finding
    from tensorvitals.graph import Graph
    from tensorvitals.incidents.options import Incidents
    from tensorvitals.incidents.replaying import replay
    from tensorvitals.logbook.intervals import Average
    from tensorvitals.media.histograms import Histogram
    from tensorvitals.media.images import Image
    from tensorvitals.media.kinds import Embedding, PRCurve
    from tensorvitals.records import Media
    from tensorvitals.run import Run
    from tensorvitals.saved import SavedTensor
    from tensorvitals.starting import start, watch

__all__ = [
    "Average",
    "Dump",
    "Embedding",
    "Error",
    "Explanation",
    "FaultError",
    "Finding",
    "Graph",
    "Histogram",
    "Image",
    "Incidents",
    "Media",
    "PRCurve",
    "ReadError",
    "Recording",
    "ReplayError",
    "Run",
    "SavedTensor",
    "UsageError",
    "WriterError",
    "__version__",
    "check",
    "current",
    "diff",
    "explain",
    "load",
    "monitor",
    "profiling",
    "replay",
    "rules",
    "samples",
    "start",
    "ui",
    "watch",
    "writers",
]

# Loaded on first use, so that importing the package costs next to nothing.
_HOMES = {
    "Average": "logbook.intervals",
    "Dump": "dumps.options",
    "Embedding": "media.kinds",
    "Explanation": "explaining",
    "Finding": "findings",
    "Graph": "graph",
    "Histogram": "media.histograms",
    "Image": "media.images",
    "Incidents": "incidents.options",
    "Media": "records",
    "PRCurve": "media.kinds",
    "Recording": "analysis.recording",
    "Run": "run",
    "SavedTensor": "saved",
    "check": "analysis.check",
    "current": "ambient",
    "diff": "analysis.diff",
    "explain": "explaining",
    "load": "analysis.recording",
    "replay": "incidents.replaying",
    "start": "starting",
    "ui": "dashboard.notebook",
    "watch": "starting",
}


def __getattr__(name: str) -> Any:
    if name in ("monitor", "profiling", "rules", "samples", "writers"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
