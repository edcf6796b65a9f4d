"""Tries the best fusion groups under torch.compile, in a process of their own."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

from tensorvitals.analysis.performance.fusion import CompileTrial, Fusion, FusionGroup
from tensorvitals.core.errors import UsageError

# Not imported, because it loads torch. A test checks that it exists.
BENCHMARK_MODULE = f"{__package__}.fusion_benchmark"


def verify(summary: Fusion, *, candidates: int = 3, seconds: float = 180) -> Fusion:
    """Return the summary with a `trial` for each of its best groups, within `seconds` in all."""
    if candidates < 1 or not 0 < seconds <= 86_400:
        raise UsageError(
            f"Cannot verify {candidates} groups in {seconds} seconds. "
            "Give at least one group, and more than 0 seconds up to a day."
        )
    chosen = [group for group in summary.groups[:candidates] if group.recipe]
    if not chosen:
        return summary
    job = {"peaks": dataclasses.asdict(summary.peaks), "recipes": [one.recipe for one in chosen]}
    answers, failure = _run_in_subprocess(job, seconds)
    answers += [{"failure": failure}] * (len(chosen) - len(answers))
    tried = [
        dataclasses.replace(group, trial=_trial(group, answer, summary.step_seconds))
        for group, answer in zip(chosen, answers, strict=True)
    ]
    return dataclasses.replace(summary, groups=[*tried, *summary.groups[len(tried) :]])


def _trial(group: FusionGroup, answer: dict[str, Any], step_seconds: float | None) -> CompileTrial:
    if "failure" in answer:
        return CompileTrial(failure=answer["failure"])
    eager = answer["eager"]
    compiled = answer["compiled"]
    saved = (eager - compiled) * group.count
    # A machine that is slower now cannot save more of the step than the ops took in it.
    if group.seconds is not None and saved > 0:
        saved = min(saved, group.seconds * (1 - compiled / eager))
    return CompileTrial(
        eager_seconds=eager,
        compiled_seconds=compiled,
        saved_seconds=saved,
        gain=saved / step_seconds if step_seconds else None,
    )


def _run_in_subprocess(job: dict[str, Any], seconds: float) -> tuple[list[dict[str, Any]], str]:
    """Benchmark in a subprocess. Return the results that came, and why any others did not."""
    with tempfile.TemporaryDirectory(prefix="tensorvitals-") as folder:
        job_file, results_file, log = (Path(folder, name) for name in ("job", "answers", "log"))
        job_file.write_text(json.dumps(job))
        results_file.touch()
        with log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-m", BENCHMARK_MODULE, job_file, results_file],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"},
                start_new_session=True,
            )
        try:
            status = child.wait(seconds)
            last_lines = log.read_text(errors="replace").strip().splitlines()[-1:]
            failure = ": ".join([f"the trial ended with status {status}", *last_lines])
        except subprocess.TimeoutExpired:
            failure = f"not done within {seconds:g} s"
        finally:
            _kill(child)
        whole_lines = results_file.read_text().split("\n")[:-1]
    return [json.loads(line) for line in whole_lines], failure


def _kill(child: "subprocess.Popen[bytes]") -> None:
    """Kill the subprocess, and the compilers that it has started."""
    with contextlib.suppress(OSError, psutil.Error):
        if sys.platform == "win32":
            for process in psutil.Process(child.pid).children(recursive=True):
                process.kill()
        else:
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.wait()
