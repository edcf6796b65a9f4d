"""The least that reading every tensor can cost: its bytes, at the speed of memory."""

import tempfile
import timeit

import torch

import tensorvitals as vitals
from benchmarks.workloads import Training, Workload

_BEYOND_CACHES = 2**27  # float32 values


def bytes_a_second() -> float:
    values = torch.ones(_BEYOND_CACHES)
    return values.nbytes / min(timeit.repeat(values.sum, number=1, repeat=15))


def bytes_a_step(workload: Workload) -> int:
    """A tensor that two rows share, as a container and its last child do, counts once."""
    training = Training(workload)
    with tempfile.TemporaryDirectory() as folder:
        with vitals.watch(training.model, training.optimizer, dir=folder) as run:
            for _ in range(3):
                training.step()
        distinct = "select distinct fingerprint, count from stats where step = 2"
        values = vitals.load(run.path).sql(f"select sum(count)::bigint from ({distinct})")
    return 4 * values[0][0].as_py()
