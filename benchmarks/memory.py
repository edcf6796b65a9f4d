"""Peak resident memory of a process that trains."""

import tempfile
from pathlib import Path

from benchmarks.tools import TOOLS
from benchmarks.workloads import WORKLOADS, Training

LIMIT_MB = 150
# Enough for the MLP to seal several files.
_STEPS = {"gpt": 12, "cnn": 8, "mlp": 3000}


def peak_megabytes(workload_name: str, tool: str) -> float:
    """Call this in a new process, on Linux."""
    training = Training(WORKLOADS[workload_name])
    with tempfile.TemporaryDirectory() as folder, TOOLS[tool](training, folder) as calls:
        for _ in range(_STEPS[workload_name]):
            calls.after_step(training.step())
    # Not getrusage, whose peak a new process inherits from its parent.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
