"""Step time, watched ÷ bare."""

import contextlib
import tempfile
from collections.abc import Callable

from benchmarks.pairs import Ratio, ratio_of_totals, time_pairs
from benchmarks.tools import TOOLS, Calls
from benchmarks.workloads import WORKLOADS, Training

# We take histograms often in the first steps and then once in 128, so our figure comes from a
# whole number of such periods, after those steps.
_FIRST_STEPS, _PERIOD = 66, 128
_PEER_PAIRS = {"empty_hooks": 16, "torch_ops": 8, "bare": 16}


def measure(workload_name: str, tool: str) -> tuple[Ratio, float]:
    """Return the ratio, and the bare step's seconds."""
    workload = WORKLOADS[workload_name]
    steps = workload.steps_a_turn
    if tool == "tensorvitals":
        warm_turns, pairs = -(-_FIRST_STEPS // steps), max(32, _PERIOD // steps)
    else:
        steps = max(1, steps // 4) if tool == "tensorboard" else steps
        warm_turns, pairs = 1, _PEER_PAIRS.get(tool, 4)

    # Two copies of a model differ by a few percent through where they lie in memory, so each
    # takes each role.
    copies = [Training(workload), Training(workload)]
    seconds = []
    for plain, watched in (copies, reversed(copies)):
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            calls = stack.enter_context(TOOLS[tool](watched, folder))
            turns = _turn(plain, Calls(), steps), _turn(watched, calls, steps)
            time_pairs(*turns, warm_turns)
            seconds += time_pairs(*turns, pairs)
    return ratio_of_totals(seconds), sum(base for base, _ in seconds) / len(seconds) / steps


def _turn(training: Training, calls: Calls, steps: int) -> Callable[[], None]:
    def turn() -> None:
        for _ in range(steps):
            calls.after_step(training.step())
        calls.after_turn()

    return turn
