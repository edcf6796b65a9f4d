"""Vital signs for every layer of a PyTorch model, at every step."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorvitals.core.errors import (
    Error,
    FaultError,
    ReadError,
    ReplayError,
    UsageError,
    WriterError,
)
from tensorvitals.core.version import __version__

if TYPE_CHECKING:
    from tensorvitals import monitor, profiling, rules, samples, writers
    from tensorvitals.analysis.check import check
    from tensorvitals.analysis.diff import diff
    from tensorvitals.analysis.recording import Recording, load
    from tensorvitals.capture import probes
    from tensorvitals.core.findings import Finding
    from tensorvitals.core.media.histograms import Histogram
    from tensorvitals.core.media.images import Image
    from tensorvitals.core.media.kinds import Embedding, PRCurve
    from tensorvitals.core.records import Media
    from tensorvitals.core.saved_tensor import SavedTensor
    from tensorvitals.dashboard.notebook import ui
    from tensorvitals.debugging.dumps.options import Dump
    from tensorvitals.debugging.incidents.options import Incidents, Recovery
    from tensorvitals.debugging.incidents.replay_saved import replay
    from tensorvitals.debugging.occlusion import Explanation, explain
    from tensorvitals.debugging.tracing.graph import Graph
    from tensorvitals.pipeline.user_log.intervals import Average
    from tensorvitals.session.api import start, watch
    from tensorvitals.session.current import current
    from tensorvitals.session.run import Run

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
    "Recovery",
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
    "probes",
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
    "Average": "pipeline.user_log.intervals",
    "Dump": "debugging.dumps.options",
    "Embedding": "core.media.kinds",
    "Explanation": "debugging.occlusion",
    "Finding": "core.findings",
    "Graph": "debugging.tracing.graph",
    "Histogram": "core.media.histograms",
    "Image": "core.media.images",
    "Incidents": "debugging.incidents.options",
    "Media": "core.records",
    "PRCurve": "core.media.kinds",
    "Recording": "analysis.recording",
    "Recovery": "debugging.incidents.options",
    "Run": "session.run",
    "SavedTensor": "core.saved_tensor",
    "check": "analysis.check",
    "current": "session.current",
    "diff": "analysis.diff",
    "explain": "debugging.occlusion",
    "load": "analysis.recording",
    "replay": "debugging.incidents.replay_saved",
    "start": "session.api",
    "ui": "dashboard.notebook",
    "watch": "session.api",
}


def __getattr__(name: str) -> Any:
    if name in ("monitor", "profiling", "rules", "samples", "writers"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "probes":
        return importlib.import_module(f"{__name__}.capture.probes")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
