"""Step time predicted from one profile, against that measured, for several DDP bucket caps."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tensorvitals as vitals
from benchmarks.pairs import ratio_of_totals
from benchmarks.workloads import GPT, Training, Workload, vector_batch
from tensorvitals.analysis.performance import buckets
from tensorvitals.analysis.performance.profiles import latest
from tensorvitals.store import RunReader

COLUMNS = (
    "model, profiled cap",
    "bucket_cap_mb",
    "buckets",
    "predicted ms",
    "measured ms",
    "predicted ÷ profiled cap",
    "measured ÷ profiled cap (95% interval)",
    "advised",
)
_CAPS, _PROFILED, _ROUNDS = (None, 0.25, 1, 5, 25), (None, 0.25), 20


def _deep_mlp() -> nn.Module:
    return nn.Sequential(*(part for _ in range(48) for part in (nn.Linear(256, 256), nn.ReLU())))


def _short_tokens() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(8192, (2, 64)), torch.randint(8192, (2 * 64,))


# Batches are small, so that the exchange matters.
_WORKLOADS = {
    "GPT": Workload(GPT, _short_tokens, 1, 0),
    "48-layer MLP": Workload(_deep_mlp, vector_batch, 1, 0),
}


def measure() -> list[list[object]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["-m", "benchmarks.buckets", folder]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parents[1])
        results = json.loads(Path(folder, "seconds.json").read_text())
        return [
            row
            for name, (paths, seconds) in results.items()
            for cap, path in zip(_PROFILED, paths, strict=True)
            for row in _rows(name, cap, path, dict(zip(_CAPS, seconds, strict=True)))
        ]


def _rows(name: str, profiled: float | None, path: str, seconds: dict):
    plan = buckets.summarize(latest(RunReader(Path(path)))).plan
    for cap in [profiled, *(cap for cap in _CAPS[1:] if cap != profiled)]:
        count, predicted, ratio, is_advised = "", "cannot be told", "", False
        if plan:
            below = [one for one in plan.candidates if one.cap_mb <= (cap or 0)]
            one = plan.present if cap == profiled else below[-1]
            count, predicted = len(one.sizes_mb), f"{one.step_seconds * 1e3:.0f}"
            ratio, is_advised = f"{1 - one.gain:.2f} ± {one.error:.2f}", one.gain > one.error
        pairs = list(zip(seconds[profiled], seconds[cap], strict=True))
        ratios = ["", ""] if cap == profiled else [ratio, ratio_of_totals(pairs)]
        measured = f"{statistics.mean(seconds[cap]) * 1e3:.0f}"
        label = f"{name}, {profiled or 'default'}" if cap == profiled else ""
        yield [label, cap or "default", count, predicted, measured, *ratios, "yes" * is_advised]


def _time_on_this_rank(folder: str) -> None:
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    results = {name: _time_caps(folder, workload) for name, workload in _WORKLOADS.items()}
    if dist.get_rank() == 0:
        Path(folder, "seconds.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def _profile(folder: str, training: Training) -> str:
    with vitals.watch(training.model, training.optimizer, dir=folder) as run:
        for step in range(12):
            if step == 2:
                run.profile(steps=8)
            training.step()
    return str(run.path)


def _time_caps(folder: str, workload: Workload) -> tuple[list[str], list[list[float]]]:
    copies = [Training(workload) for _ in _CAPS]
    for copy, cap in zip(copies, _CAPS, strict=True):
        copy.model = nn.parallel.DistributedDataParallel(copy.model, bucket_cap_mb=cap)
        if dist.get_rank():
            copy._batches.reverse()  # or the ranks would train on the same data
        for _ in range(2):  # DDP rebuilds its buckets after the first
            copy.step()
    paths = [_profile(folder, copies[_CAPS.index(cap)]) for cap in _PROFILED]
    seconds = [[] for _ in _CAPS]
    for turn in range(_ROUNDS):
        for position in range(len(_CAPS)):
            index = (position + turn) % len(_CAPS)
            dist.barrier()
            began = time.perf_counter()
            copies[index].step()
            seconds[index].append(time.perf_counter() - began)
    return paths, seconds


if __name__ == "__main__":
    _time_on_this_rank(sys.argv[1])
