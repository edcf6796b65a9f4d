"""Step time, watched ÷ bare."""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.pairs import Ratio, ratio_of_totals, time_pairs
from benchmarks.tools import TOOLS, Calls
from benchmarks.workloads import WORKLOADS, Training, Workload
from tensorvitals.analysis.report import build_report
from tensorvitals.capture.overhead import FIRST_STEPS

# After the first steps, histograms are taken once in 128. This many always include step 128.
_MEASURED_STEPS = 64
_PEER_PAIRS = {"bare": 12, "empty_hooks": 12, "torch_ops": 6}


class StepTime(NamedTuple):
    ratio: Ratio
    bare_seconds: float
    reported_ratio: float  # from the cost that `tensorvitals report` prints; 1 for another tool


def measure_compiled() -> tuple[Ratio, float]:
    gpt = WORKLOADS["gpt"]
    compiled = dataclasses.replace(gpt, model=lambda: torch.compile(gpt.model(), fullgraph=True))
    return measure(compiled, "tensorvitals")[:2]


def measure(workload: Workload, tool: str) -> StepTime:
    steps, warm_steps = workload.steps_a_turn, FIRST_STEPS
    pairs = _MEASURED_STEPS // steps if steps < _MEASURED_STEPS else 40
    if tool != "tensorvitals":
        steps, warm_steps, pairs = max(1, steps // 4), 2, _PEER_PAIRS.get(tool, 3)

    # Two copies of a model differ by a few percent through where they lie in memory, so each
    # takes each role.
    copies = [Training(workload), Training(workload)]
    seconds = []
    reported = 0.0
    for plain, watched in (copies, reversed(copies)):
        with tempfile.TemporaryDirectory() as folder:
            with TOOLS[tool](watched, folder) as calls:
                turns = _turn(plain, Calls(), steps), _turn(watched, calls, steps)
                _turn(watched, calls, warm_steps)()
                _turn(plain, Calls(), 2)()
                seconds += time_pairs(*turns, pairs)
            if tool == "tensorvitals":
                reported += _reported_seconds(folder) / 2
    bare = sum(base for base, _ in seconds) / len(seconds) / steps
    return StepTime(ratio_of_totals(seconds), bare, 1 + reported / bare)


def _reported_seconds(folder: str) -> float:
    [run] = (path for path in Path(folder).iterdir() if path.is_dir())
    cost = build_report(run).cost
    return (cost.hook_ms_per_step + cost.writer_ms_per_step) / 1000


def _turn(training: Training, calls: Calls, steps: int) -> Callable[[], None]:
    def turn() -> None:
        for _ in range(steps):
            calls.after_step(training.step())
        calls.after_turn()

    return turn
