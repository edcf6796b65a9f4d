"""A run is killed at random moments and resumed, again and again."""

import itertools
import random
import signal
import threading
from collections import Counter

import numpy as np
import pytest
from recorded import python

from tensorvitals import load
from tensorvitals.store import RunReader
from tensorvitals.store.format import layout

# It prints each step with its age on a clock that a loaded machine cannot make run ahead of it:
# the lesser of wall time and its own CPU time. While the disk syncs, it waits too.
LIFE = """
import hashlib, itertools, os, re, threading, time
from recorded import quick_rows, start
from tensorvitals.core.records import MetricsRecord
folder, aim, delay, skipped = sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4])
began = time.monotonic(), time.process_time()
def now():
    return min(time.monotonic() - began[0], time.process_time() - began[1])

syncing, fsync = threading.Lock(), os.fsync
def wait_for_sync(descriptor):
    with syncing:
        fsync(descriptor)
os.fsync = wait_for_sync

def die_at_aim(event, arguments, count=itertools.count()):
    action, _, part = aim.partition(" ")
    is_aim = event == action and re.search(part, str(arguments[0])) and os.path.exists(arguments[0])
    if is_aim and now() > delay and next(count) >= skipped:
        os.kill(os.getpid(), 9)
sys.addaudithook(die_at_aim)

print("ready", flush=True)
writer, work = start(folder, resume=True, disk_budget=400_000), bytes(2**20)
for step in itertools.count(writer.first_step):
    writer.add_rows(quick_rows(step))
    writer.add_metrics(MetricsRecord(step, 0.0, ("loss",), (float(step),)))
    os.write(1, f"{step} {now()}\\n".encode())
    with syncing:
        pass
    hashlib.sha256(work)  # like a step of torch, this lets go of the GIL
    if now() > delay + 20:
        sys.exit("The aim never came.")
"""
# A file operation to die at, and what that leaves on the disk.
AIMS = {
    "os.rename by_1[.]": "half sealed",
    "os.remove [0-9].arrows": "sealed twice",
    "os.rename by_(?!1[.])": "half merged",
    "os.remove .parquet": "merged twice",
}


def live_and_die(folder, aim, chance):
    """Return the steps of one process, and the age of each at its end."""
    delay = chance.uniform(1.0, 2.2) if aim else chance.uniform(0, 3)
    with python(LIFE, folder, aim, delay, chance.randrange(3)) as process:
        assert process.stdout.readline() == "ready\n"
        killer = threading.Timer(delay, process.kill)
        if not aim:
            killer.start()
        lines = list(process.stdout)
    assert process.returncode == -signal.SIGKILL
    steps, times = np.array([line.split() for line in lines], float).reshape(-1, 2).T
    return steps.astype(int), times.max(initial=0) - times


def leftovers(run):
    for folder in [*run.glob("*/*/stats"), *run.glob("*/*/metrics")]:
        current = {segment.path for segment in layout.list_segments(folder)}
        for path in set(folder.iterdir()) - current:
            if path.suffix == ".partial":
                yield "half sealed" if ".by_1." in path.name else "half merged"
            else:
                yield "sealed twice" if path.suffix == ".arrows" else "merged twice"


def steps_in(run):
    """Return how often each step is in the statistics, and in the metrics."""
    recording = load(run)
    assert recording.state == "killed"
    rows, losses = recording.stats("stem").to_pydict(), recording.metrics().to_pydict()
    assert losses["value"] == losses["step"]
    assert (rows["min"], rows["max"]) == (rows["step"], rows["last_step"])
    spans = list(zip(rows["step"], rows["last_step"], strict=True))
    assert rows["calls"] == [last - first + 1 for first, last in spans]
    in_stats = Counter(step for first, last in spans for step in range(first, last + 1))
    return in_stats, Counter(losses["step"])


def kill_again_and_again(folder, aims, seed):
    chance, owed = random.Random(seed), set()
    next_step, kept = 0, (Counter(), Counter())
    for aim in aims:
        steps, ages = live_and_die(folder, aim, chance)
        assert steps[:1].tolist() in ([], [next_step])
        owed.update(steps[ages > 1].tolist())
        for before, after in zip(kept, kept := steps_in(folder / "run"), strict=True):
            assert set(after.values()) <= {1}
            assert not (owed | before.keys()) - after.keys()
        next_step = max([-1, *kept[0], *kept[1]]) + 1
        assert not aim or AIMS[aim] in leftovers(folder / "run")
    reader = RunReader(folder / "run")
    assert (reader.check_files(2**30), reader.damage) == (0, {})
    assert [path.name for path in folder.iterdir()] == ["run"]
    assert owed


def test_run_opens_resumes_and_has_every_step_older_than_a_second(tmp_path):
    kill_again_and_again(tmp_path, ["os.remove .parquet", "", "os.rename by_1[.]"], seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 6))
def test_the_same_after_a_hundred_kills(tmp_path, seed):
    aims = itertools.islice(itertools.cycle([*AIMS, *[""] * 6]), 20)
    kill_again_and_again(tmp_path, aims, seed)
