"""`import tensorvitals` against `import torch`, each timed inside a process of its own."""

import os
import subprocess
import sys

from benchmarks.pairs import Ratio, ratio_of_totals

LIMIT = 0.1

_TIMED = "import time; at = time.perf_counter(); import {}; print(time.perf_counter() - at)"


def measure(pairs: int = 10) -> tuple[Ratio, float]:
    """Return ours ÷ torch's, and the seconds of torch's. The interpreter's start is in neither."""
    _pair(0)  # leaves bytecode, and the files in the system's cache
    seconds = [_pair(number) for number in range(pairs)]
    return ratio_of_totals(seconds), sum(torch for torch, _ in seconds) / pairs


def _pair(number: int) -> tuple[float, float]:
    """They take turns at going first."""
    names = ("torch", "tensorvitals") if number % 2 else ("tensorvitals", "torch")
    seconds = {name: _seconds_to_import(name) for name in names}
    return seconds["torch"], seconds["tensorvitals"]


def _seconds_to_import(name: str) -> float:
    command = [sys.executable, "-c", _TIMED.format(name)]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""}))
