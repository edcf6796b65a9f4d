"""Peak resident memory of a process that trains."""

import resource
import sys
import tempfile

from benchmarks.tools import TOOLS
from benchmarks.workloads import WORKLOADS, Training

LIMIT_MB = 150
_TURNS = {"gpt": 10, "cnn": 15, "mlp": 60}


def peak_megabytes(workload_name: str, tool: str) -> float:
    """Call this in a new process."""
    workload = WORKLOADS[workload_name]
    training = Training(workload)
    with tempfile.TemporaryDirectory() as folder, TOOLS[tool](training, folder) as calls:
        for _ in range(_TURNS[workload_name] * workload.steps_a_turn):
            calls.after_step(training.step())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6
