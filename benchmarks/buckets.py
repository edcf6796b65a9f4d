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
    "model",
    "bucket_cap_mb",
    "buckets",
    "predicted ms",
    "measured ms",
    "predicted ÷ profiled cap",
    "measured ÷ profiled cap (95% interval)",
    "advised",
)
_CAPS, _ROUNDS = (0.25, 1, 5, 25), 24


def _deep_mlp() -> nn.Module:
    return nn.Sequential(*(part for _ in range(48) for part in (nn.Linear(256, 256), nn.ReLU())))


def _short_tokens() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(8192, (2, 64)), torch.randint(8192, (2 * 64,))


# Each with the cap that it is profiled at. Batches are small, so that the exchange matters.
_CASES = {
    "GPT": (Workload(GPT, _short_tokens, 1, 0), None),
    "48-layer MLP": (Workload(_deep_mlp, vector_batch, 1, 0), 0.25),
}


def measure() -> list[list[object]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["-m", "benchmarks.buckets", folder]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parents[1])
        results = json.loads(Path(folder, "seconds.json").read_text())
        return [row for name, result in results.items() for row in _rows(name, **result)]


def _rows(name: str, path: str, caps: list, seconds: list[list[float]]):
    summary = buckets.summarize(latest(RunReader(Path(path))))
    plan = summary.plan
    for cap, own in zip(caps, seconds, strict=True):
        count, predicted, ratio, is_advised = "", "cannot be told", "", False
        if plan:
            below = [one for one in plan.candidates if one.cap_mb <= (cap or 0)]
            one = plan.present if cap == caps[0] else below[-1]
            count, predicted = len(one.sizes_mb), f"{one.step_seconds * 1e3:.0f}"
            ratio, is_advised = f"{1 - one.gain:.2f} ± {one.error:.2f}", one.gain > one.error
        compared = [ratio, ratio_of_totals(list(zip(seconds[0], own, strict=True)))]
        if cap == caps[0]:
            compared = ["profiled", ""]
        measured = f"{statistics.median(own) * 1e3:.0f}"
        yield [name, cap or "default", count, predicted, measured, *compared, "yes" * is_advised]


def _time_on_this_rank(folder: str) -> None:
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    results = {name: _time_case(folder, *case) for name, case in _CASES.items()}
    if dist.get_rank() == 0:
        Path(folder, "seconds.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def _time_case(folder: str, workload: Workload, profiled_cap: float | None) -> dict:
    caps = [profiled_cap, *(cap for cap in _CAPS if cap != profiled_cap)]
    copies = [Training(workload) for _ in caps]
    for copy, cap in zip(copies, caps, strict=True):
        copy.model = nn.parallel.DistributedDataParallel(copy.model, bucket_cap_mb=cap)
        for _ in range(3):  # DDP rebuilds its buckets after the first
            copy.step()
    with vitals.watch(copies[0].model, copies[0].optimizer, dir=folder) as run:
        for step in range(14):
            if step == 3:
                run.profile(steps=8)
            copies[0].step()
    seconds = [[] for _ in caps]
    for turn in range(_ROUNDS):
        for position in range(len(caps)):
            index = (position + turn) % len(caps)
            dist.barrier()
            began = time.perf_counter()
            copies[index].step()
            seconds[index].append(time.perf_counter() - began)
    return {"path": str(run.path), "caps": caps, "seconds": seconds}


if __name__ == "__main__":
    _time_on_this_rank(sys.argv[1])
