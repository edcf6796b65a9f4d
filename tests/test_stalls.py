"""Stalls are found, and pauses that are no fault are not."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

import tensorvitals as vitals
from tensorvitals.analysis.check import check
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.pipeline.user_log.logger import UserLogger
from tensorvitals.pipeline.watchdog import Watchdog
from tensorvitals.rules import Stall, defaults
from tensorvitals.store import RunReader, open_run

SECONDS = 0.3
PRELUDE = f"""
import sys, time
import tensorvitals as vitals
from tensorvitals.rules import Stall
rules = [Stall(seconds={SECONDS})]

def train(run, pause=lambda: None):
    for step in range(30):
        run.log(loss=1.0)
        time.sleep(0.005)
        if step == 20:
            pause()
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def stalls():
    with contextlib.suppress(vitals.Error):
        return [finding for finding in vitals.load().findings if finding.kind == "stall"]
    return []


def write_script(text):
    Path("train.py").write_text(PRELUDE + textwrap.dedent(text))


@contextlib.contextmanager
def running(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *arguments], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


class Driven:
    """A run whose watchdog looks when told to, at a training thread that does as told."""

    def __init__(self, rank=0, world_size=1, **settings):
        options = {"config": None, "resume": True, "step": None, "world_size": world_size}
        rule = Stall(**settings)
        self.dispatcher = RecordDispatcher(
            open_run(Path("vitals"), "run", rank=rank, **options), [rule], rank
        )
        self.watchdog = Watchdog(self.dispatcher, rule)
        self.watchdog.stop(has_finished=False)
        self.watchdog._stopped.clear()

    def train(self, steps=10, seconds=1):
        for _ in range(steps):
            UserLogger(self.dispatcher).log({"loss": 1.0}, None, None)
            self.dispatcher.logged_at = None  # which is by the real clock
            self.wait(seconds, self.in_the_loop)
        return self

    def wait(self, seconds, place=None):
        gate, arrived = threading.Lock(), threading.Event()
        gate.acquire()
        thread = threading.Thread(target=place or self.in_the_loop, args=[arrived, gate])
        thread.start()
        arrived.wait()
        self.watchdog._starter = thread
        for _ in range(seconds):
            self.watchdog._poll(1.0)
        gate.release()
        thread.join()

    @staticmethod
    def in_the_loop(arrived, gate):
        for _ in range(1):
            arrived.set()
            gate.acquire()

    @staticmethod
    def after_the_loop(arrived, gate):
        arrived.set()
        gate.acquire()

    @staticmethod
    def save_checkpoint(arrived, gate):
        Driven.in_the_loop(arrived, gate)

    @property
    def findings(self):
        return list(self.dispatcher.findings.values())


@pytest.fixture
def driven():
    runs = []
    yield lambda *args, **settings: runs.append(Driven(*args, **settings)) or runs[-1]
    for run in runs:
        run.dispatcher.close("finished", None)


def severities(findings):
    return [finding.severity for finding in findings]


def test_a_hang_is_found_once_with_its_line_and_every_stack():
    write_script("""
        import threading
        threading.Thread(target=lambda: time.sleep(999), name="loader", daemon=True).start()
        def fetch():
            assert "torch" not in sys.modules
            time.sleep(999)
        train(vitals.start(rules=rules), fetch)
    """)
    with running("train.py") as process:
        (finding,) = until(stalls)
        process.terminate()
        printed = process.stderr.read()
    assert (finding.severity, finding.step, finding.where) == ("warning", 20, "")
    file, line = finding.source.rsplit(":", 1)
    assert Path(file).read_text().splitlines()[int(line) - 1].strip() == "time.sleep(999)"
    assert printed == f"tensorvitals: {finding}\n"
    assert len(printed.splitlines()) <= 4
    assert "in fetch" in Path(finding.message.rsplit(" in ", 1)[1]).read_text()
    (fact,) = RunReader(vitals.load().path).events("fact")
    assert {"MainThread", "loader"} <= {name.split()[0] for name in fact["data"]["stacks"]}
    assert check() == stalls() == [finding]
    assert check(rules=[Stall(seconds=999)]) == []


def test_a_stall_names_its_module_and_is_a_note_once_training_goes_on(capsys):
    import torch

    class Waits(torch.nn.Module):
        def forward(self, x):
            if run.step == 10:
                until(lambda: run.findings)
            return x

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), Waits())
    with vitals.watch(model, rules=[Stall(seconds=SECONDS, patience=100)]) as run:
        for _ in range(12):
            model(torch.ones(1, 2)).sum().backward()
    (finding,) = run.findings
    assert (finding.severity, finding.step, finding.where) == ("note", 10, "1")
    assert "then continued" in finding.message
    assert "Stall at step 10, in 1" in capsys.readouterr().err
    assert check() == [finding]


def test_a_validation_pass_that_logs_is_no_stall():
    with vitals.start(rules=[Stall(seconds=1)]) as run:
        for step in range(10):
            run.log(loss=1.0)
            for _ in range(40 if step == 8 else 1):
                run.log(val_loss=1.0, step=step)
                time.sleep(0.05)
    assert run.findings == []


def test_a_validation_pass_that_runs_layers_is_no_stall(driven):
    run = driven().train()
    run.dispatcher.open_rows = lambda: os.urandom(8)
    run.wait(2000)
    assert run.findings == []


def test_the_first_steps_get_longer_and_only_a_note(driven):
    run = driven().train(1)
    run.wait(1100)
    assert run.findings == []
    run.wait(200)
    assert severities(run.findings) == ["note"]
    run.train().wait(140)  # and they do not count as a usual pause
    assert severities(run.findings) == ["note", "warning"]


def test_saving_gets_longer_and_only_a_note(driven):
    run = driven().train()
    run.wait(1100, run.save_checkpoint)
    assert run.findings == []
    run.wait(200, run.save_checkpoint)
    assert severities(run.findings) == ["note"]


def test_a_pause_seen_before_is_no_stall(driven):
    run = driven().train()
    for seconds in (200, 200, 350):
        run.wait(seconds)
        run.train()
    assert severities(run.findings) == ["note"]


def test_slow_steps_raise_the_limit(driven):
    run = driven().train(seconds=50)
    run.wait(400)
    assert run.findings == []
    run.wait(100)
    assert severities(run.findings) == ["warning"]


def test_other_work_after_training_is_no_alarm(driven):
    run = driven().train()
    run.wait(2000, run.after_the_loop)
    assert severities(run.findings) == ["note"]
    assert "left the training loop" in run.findings[0].message


def test_work_is_a_note_until_it_comes_to_a_stop(driven):
    run = driven().train()
    for _ in range(10):
        run.wait(10)
        run.wait(10, lambda *args: run.in_the_loop(*args))
    assert severities(run.findings) == ["note"]
    run.wait(100)
    assert severities(run.findings) == ["warning"]


def test_stalls_are_bounded_in_number(driven):
    run = driven(seconds=4, factor=1, pause_factor=0.1).train()
    for _ in range(25):
        run.wait(6)
        run.train(2)
    assert len(run.findings) == 20


def test_one_rank_raises_the_alarm_and_names_the_one_behind(driven):
    ranks = [driven(rank, 3) for rank in range(3)]
    for run, steps in zip(ranks, (10, 9, 10), strict=True):
        run.train(steps).wait(100)
    for run in ranks:
        run.wait(40)
    assert [severities(run.findings) for run in ranks] == [["note"], ["warning"], ["note"]]
    for run in ranks:
        assert "Look at rank 1: it is behind, at step 8" in run.findings[0].message
        assert "ranks 0, 2: step 9" in run.findings[0].message


def test_a_rank_that_has_failed_or_is_silent_is_named(driven):
    first, second, _ = (driven(rank, 3).train() for rank in range(3))
    first.wait(140)
    assert "ranks 1, 2: each does not answer" in first.findings[0].message
    first.dispatcher.close("failed", "MemoryError")
    second.wait(140)
    assert "rank 0: it has failed" in second.findings[0].message
    assert severities(second.findings) == ["warning"]


def test_waiting_for_a_rank_that_validates_is_no_stall(driven):
    first, second = (driven(rank, 2).train() for rank in range(2))
    first.dispatcher.open_rows = lambda: os.urandom(8)
    first.wait(100)
    second.wait(1000)
    assert first.findings == second.findings == []


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("flags", "pause", "answer"),
    [([], "breakpoint", "continue"), ([], "lambda: input()", ""), (["-i"], "lambda: None", "")],
    ids=["debugger", "input", "prompt"],
)
def test_waiting_for_a_person_is_no_stall(flags, pause, answer):
    write_script(f"""
        def pause():
            print(flush=True)
            ({pause})()
        run = vitals.start(rules=rules)
        train(run, pause)
    """)
    with running(*flags, "train.py") as process:
        process.stdout.readline()
        time.sleep(4 * SECONDS)
        process.communicate(f"{answer}\n")
    assert (vitals.load().state, stalls()) == ("finished", [])


def test_a_suspended_process_has_not_stalled():
    write_script("""
        import os, signal
        def suspend():
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.05)
        train(vitals.start(rules=rules), suspend)
    """)
    with running("train.py") as process:
        os.waitpid(process.pid, os.WUNTRACED)
        time.sleep(3 * SECONDS)
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 0
    assert stalls() == []


def test_the_thread_lives_only_while_a_run_with_the_rule_is_open():
    def count():
        return sum(thread.name == "tensorvitals-stalls" for thread in threading.enumerate())

    before = count()
    with vitals.start(rules=defaults(stall=False)):
        assert count() == before
    with vitals.start():
        assert count() == before + 1
    assert count() == before


@pytest.mark.slow
def test_a_hang_under_torchrun_names_the_rank_and_sigterm_ends_both(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    write_script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters())
        with vitals.watch(model, optimizer, rules=[Stall(seconds=3, patience=99)]) as run:
            for step in range(99):
                if step == 20 and dist.get_rank() == 1:
                    time.sleep(999)
                model(torch.randn(4, 2)).sum().backward()
                optimizer.step()
    """)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    with running(*launch, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "train.py"):
        until(lambda: len(stalls()) == 2, seconds=180)
    alarm, note = stalls()
    assert (alarm.severity, alarm.rank, alarm.step, note.severity) == ("warning", 1, 19, "note")
    assert "rank 1: it is behind" in alarm.message
    assert "rank 0: step 20, in backward" in alarm.message
    reader = RunReader(vitals.load().path)
    assert [reader.status(attempt)["error"] for attempt in reader.attempts()] == ["SIGTERM"] * 2
