"""Starts real jobs on this host, and reads what their scenarios left."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

import tensorvitals as vitals

HERE = Path(__file__).parent
_LIMIT_SECONDS = 1800  # only a hang takes this long, even with four ranks on a busy machine


def start_torchrun(ranks, script, *arguments, options=(), cwd=None):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", *options]
    command += [f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", str(script), *map(str, arguments)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    paths = filter(None, [os.getenv("PYTHONPATH"), str(HERE.parent)])
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    if shutil.which("chrt"):
        # Gloo's threads spin on a lock. With few cores, one that wakes must not preempt its holder.
        command = ["chrt", "--batch", "0", *command]
    return subprocess.Popen(command, env=environment, cwd=cwd, **pipes)


def finish(process, succeeds=True):
    try:
        output, _ = process.communicate(timeout=_LIMIT_SECONDS)
    finally:
        process.terminate()  # torchrun passes that on to its workers
    assert (process.returncode == 0) == succeeds, output
    return output


@dataclass
class Outcome:
    folder: Path
    ranks: list[dict]  # what the scenario returned on each, with what it "said" and "warned"

    @property
    def recording(self):
        return vitals.load(self.folder)

    @property
    def alarms(self):
        return [finding for finding in self.recording.findings if finding.is_alarm]

    @property
    def said(self):
        return "".join(rank["said"] for rank in self.ranks)


class Job:
    """Plays a batch of scenarios when one is first read, since starting takes much of the time."""

    def __init__(self, folder, size, batches):
        self.size = size
        self._folder = folder
        self._unplayed = list(batches)

    def __getitem__(self, scenario):
        for batch in [batch for batch in self._unplayed if scenario in batch]:
            self._unplayed.remove(batch)
            finish(start_torchrun(self.size, HERE / "scenarios.py", self._folder, *batch))
        files = (self._folder / f"{scenario}.{rank}.pt" for rank in range(self.size))
        return Outcome(self._folder / scenario, [torch.load(file) for file in files])
