"""Trains with and without a run whose disk goes bad, and prints the outcomes as JSON.

python bad_disk.py FOLDER FAULT...   The mounts that it makes need a mount namespace of its own.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import torch
from exact import same_bits
from training import Training, nan_forward, with_culprit, zero_at

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.store.write import writer

BEFORE, DURING, AFTER = 4, 8, 3
NAN_STEP = BEFORE + DURING - 1


@contextlib.contextmanager
def full(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(2**16))
    yield
    (disk / "filler").unlink()


@contextlib.contextmanager
def mounted_read_only(disk):
    subprocess.check_call(["mount", "--bind", "-o", "ro", disk, disk])
    yield
    subprocess.check_call(["umount", "--lazy", disk])


@contextlib.contextmanager
def not_permitted(disk):
    subprocess.call(["chmod", "-fR", "a-w", disk])
    assert not os.access(disk, os.W_OK)
    yield
    subprocess.call(["chmod", "-fR", "u+w", disk])


@contextlib.contextmanager
def deleted(disk):
    shutil.rmtree(disk / "runs", ignore_errors=True)
    yield


@contextlib.contextmanager
def stalled(disk):
    """Any thread that touches the disk waits. Should the training thread, it is noted."""
    answers, touches = threading.Event(), []

    def wait(event, arguments):
        if not answers.is_set() and arguments and str(arguments[0]).startswith(str(disk)):
            if threading.current_thread() is threading.main_thread():
                touches.append((event, arguments[0]))
            else:
                answers.wait()

    sys.addaudithook(lambda event, arguments: event[:2] in ("op", "os") and wait(event, arguments))
    patience, writer.STALL_SECONDS = writer.STALL_SECONDS, 1.5
    yield
    writer.STALL_SECONDS = patience
    answers.set()
    assert touches == []


def new_training():
    return Training(lambda: with_culprit(nan_forward), data=zero_at(NAN_STEP))


def train(disk, fault, is_early, recovers):
    """Every kind of record is made while the disk is bad, and an incident too."""
    training = new_training()

    def steps(count):
        for _ in range(count):
            training.run()
            run.log(loss=training.losses[-1], picture=vitals.Image(np.eye(8) * run.step / 20))
            run.log_samples("seen", number=[run.step])
            if run.step % 4 == 3:
                run.flush()

    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as trouble:
        warnings.simplefilter("always")
        if is_early:
            trouble.enter_context(fault(disk))
        with training.watch(dir=disk / "runs", name="run", dump=BEFORE + 5) as run:
            run.profile(range(BEFORE + 1, BEFORE + 2))
            steps(BEFORE)
            if not is_early:
                trouble.enter_context(fault(disk))
            steps(DURING)
            if recovers:
                trouble.close()
            steps(AFTER)
    for thread in threading.enumerate():
        if thread.name.startswith("tensorvitals"):
            thread.join()
    return training.outcome(), run, [str(warning.message) for warning in caught]


def outcome_of(disk, case):
    name, *options = case.split()
    disk.mkdir()
    if name in ("full", "mounted_read_only"):
        subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=8m", "none", disk])
    bare = new_training().run(BEFORE + DURING + AFTER).outcome()
    watched, run, said = train(disk, globals()[name], "early" in options, "recovers" in options)
    found = {
        "changed": [key for key in bare if not same_bits(watched[key], bare[key])],
        "warnings": said,
        "findings": [(finding.kind, finding.step) for finding in run.findings],
    }
    if (run.path / "manifest.json").exists():
        recording = vitals.load(run.path)
        found["stats"] = recording.stats("first", signal="output")["step"].to_pylist()
        found["metrics"] = recording.metrics("loss")["step"].to_pylist()
        found["kept_findings"] = [(finding.kind, finding.step) for finding in recording.findings]
        found["damaged"] = build_report(run.path).damaged
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = enumerate(sys.argv[2:])
    print(json.dumps({case: outcome_of(Path(sys.argv[1], str(n)), case) for n, case in cases}))
