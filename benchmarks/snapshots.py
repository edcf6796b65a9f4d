"""Measures the CPU time that the snapshots of `on_fault="recover"` add to a training."""

import tempfile
import time
from typing import Any, NamedTuple
from unittest import mock

import torch

import tensorvitals as vitals
from benchmarks.workloads import Training, Workload
from tensorvitals.debugging.recovery.history import MAX_SNAPSHOTS, SnapshotHistory

LIMIT = 0.02


class Cost(NamedTuple):
    size: int
    interval: int
    seconds: float  # of one snapshot
    bare_seconds: float  # of one unwatched step

    @property
    def fraction(self) -> float:
        return self.seconds / (self.interval * self.bare_seconds)


def measure(workload: Workload, on_disk: bool) -> Cost:
    """Find the default interval, and time snapshots once their memory is allocated."""
    torch.set_num_threads(1)
    training = Training(workload)
    training.step()
    started = time.thread_time()
    for _ in range(workload.steps_a_turn):
        training.step()
    bare_seconds = (time.thread_time() - started) / workload.steps_a_turn
    taken: list[tuple[float, int, int]] = []
    take = SnapshotHistory.take

    def timed(history: SnapshotHistory, state: Any, *args: Any) -> None:
        # The run has just begun, so one call stands for many.
        for _ in range(2 * MAX_SNAPSHOTS):
            started = time.thread_time()
            history.plan(state, 0)
            take(history, state, *args)
            taken.append((time.thread_time() - started, state.size(), args[-1]))

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(SnapshotHistory, "take", timed):
        recovery = vitals.Recovery(folder=folder if on_disk else None)
        with vitals.watch(training.model, training.optimizer, dir=folder, on_fault=recovery):
            training.step()
    seconds = sum(one[0] for one in taken[MAX_SNAPSHOTS:]) / MAX_SNAPSHOTS
    return Cost(*taken[-1][1:], seconds, bare_seconds)
