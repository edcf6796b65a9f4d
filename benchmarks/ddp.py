"""The GPT's step time under DDP, watched ÷ bare, on two ranks of one thread each."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import tensorvitals as vitals
from benchmarks.pairs import Ratio, ratio_of_totals, time_pairs
from benchmarks.workloads import WORKLOADS, Training

# As in step_time.py: past the first steps, which take histograms often, and on through step 128.
_FIRST_STEPS, _PAIRS, _STEPS_A_TURN = 66, 16, 4


def measure(first_steps: int = _FIRST_STEPS, pairs: int = _PAIRS) -> tuple[Ratio, float]:
    """Return the ratio, and the bare step's seconds."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["-m", "benchmarks.ddp", folder, str(first_steps), str(pairs)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parents[1])
        seconds = json.loads(Path(folder, "seconds.json").read_text())
    return ratio_of_totals(seconds), sum(bare for bare, _ in seconds) / len(seconds) / _STEPS_A_TURN


def _time_on_this_rank(folder: str, first_steps: int, pairs: int) -> None:
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    copies = [_replica(), _replica()]
    seconds = []
    # Two copies of a model differ through where they lie in memory, so each takes each role.
    for bare, watched in (copies, reversed(copies)):
        with vitals.watch(watched.model, watched.optimizer, dir=folder) as run:
            _turn(watched, run, first_steps)()
            _turn(bare, None, 2)()
            turns = _turn(bare, None, _STEPS_A_TURN), _turn(watched, run, _STEPS_A_TURN)
            seconds += time_pairs(*turns, pairs)
    if dist.get_rank() == 0:
        Path(folder, "seconds.json").write_text(json.dumps(seconds))
    dist.destroy_process_group()


def _replica() -> Training:
    training = Training(WORKLOADS["gpt"])
    training.model = torch.nn.parallel.DistributedDataParallel(training.model)
    if dist.get_rank():
        training._batches.reverse()  # or the ranks would train on the same data
    return training


def _turn(training: Training, run: vitals.Run | None, steps: int):
    def turn() -> None:
        for _ in range(steps):
            loss = training.step()
            if run is not None:
                run.log(loss=loss)
        if run is not None:
            run.flush()
        dist.barrier()  # a turn lasts as long as its slower rank

    return turn


if __name__ == "__main__":
    _time_on_this_rank(sys.argv[1], *map(int, sys.argv[2:]))
