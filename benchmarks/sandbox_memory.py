"""The peak memory that the audit and the diagnosis of a NaN add, children included, on Linux.

Run `python -m benchmarks.sandbox_memory`.
"""

import contextlib
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.checklist import checklist
from tensorvitals.debugging.tracing import sandbox
from tensorvitals.store import RunReader

# Vocabulary, width, blocks, samples and tokens of a language model.
JOBS = {
    "weights": (256, 1024, 6, 4, 8),
    "activations": (256, 64, 6, 4, 2048),
    "vocabulary": (50_000, 32, 1, 2, 512),
}
PHASES = ("audit", "nan")
_FIRST_STEPS = {"audit": 2, "nan": 4}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, -1)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).squeeze(1)
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    """Its gradient is NaN if the batch has token 0, so that a replay needs the backward too."""

    def __init__(self, vocabulary: int, width: int, blocks: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = (self.embedding(ids).square() * (ids > 0).unsqueeze(-1)).sqrt()
        return self.head(self.blocks(x))


def measure(job: str, where: str) -> dict[str, float]:
    """Return the job's own peak in MB, and the fraction that each phase adds to it.

    `where` is "child" or "process". A child counts with the pages that it does not share.
    """
    line = [sys.executable, "-m", "benchmarks.sandbox_memory", job, where]
    root = Path(__file__).parents[1]
    sampled = [0]
    peaks = []
    with subprocess.Popen(line, cwd=root, stdout=subprocess.PIPE, text=True) as training:
        sampler = threading.Thread(target=_sample, args=(training, sampled))
        sampler.start()
        for own_peak in training.stdout:
            peaks.append(max(int(own_peak), sampled[-1]))
            sampled.append(0)
    sampler.join()
    if training.returncode:
        raise subprocess.CalledProcessError(training.returncode, line)
    added = {phase: peak / peaks[0] - 1 for phase, peak in zip(PHASES, peaks[1:], strict=True)}
    return {"peak": peaks[0] / 1e6, **added}


def _sample(training: subprocess.Popen, sampled: list[int]) -> None:
    while training.returncode is None:
        with contextlib.suppress(psutil.Error, OSError):
            # `Process.children` would read every process of the machine.
            lists = Path(f"/proc/{training.pid}/task").glob("*/children")
            if pids := [int(pid) for path in lists for pid in path.read_text().split()]:
                children = sum(psutil.Process(pid).memory_full_info().uss for pid in pids)
                own = psutil.Process(training.pid).memory_info().rss
                sampled[-1] = max(sampled[-1], own + children)
        time.sleep(0.02)


def _print_peak() -> None:
    status = Path("/proc/self/status").read_text()
    print(int(status.partition("VmHWM:")[2].split()[0]) * 1024, flush=True)


def _train(job: str, where: str, folder: str) -> None:
    if where == "process":
        sandbox.can_fork = lambda: False
    vocabulary, width, blocks, samples, tokens = JOBS[job]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = LanguageModel(vocabulary, width, blocks)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with vitals.watch(model, optimizer, dir=folder, audit=True) as run:
        for step in range(_FIRST_STEPS["nan"] + 1):
            if step in _FIRST_STEPS.values():
                _print_peak()
            ids = torch.randint(1, vocabulary, (samples, tokens + 1))
            ids[1, 3] *= step != _FIRST_STEPS["nan"]
            logits = model(ids[:, :-1])
            nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
            del logits
            optimizer.step()
            optimizer.zero_grad()
    _print_peak()
    # Work that was skipped would take no memory.
    checks = checklist(RunReader(run.path), run.findings)
    assert {check.kind: check.status for check in checks}["future_leak"] == "passed"
    assert [finding.op for finding in run.findings] == ["sqrt"]


if __name__ == "__main__":
    if sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary:
            _train(sys.argv[1], sys.argv[2], temporary)
    else:
        for name in JOBS:
            for place in ("child", "process"):
                print(name, place, measure(name, place), flush=True)
