"""What any writer is given, and what its troubles may cost."""

import math
import re
import subprocess
import sys
import threading

import pytest
from torch import ones
from torch.optim import SGD
from training import Training, nan_forward, with_culprit, zero_at

import tensorvitals as vitals
from tensorvitals.core.findings import Finding
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.store import open_run
from tensorvitals.writers import Writer, dispatch


@pytest.fixture(autouse=True)
def _runs_go_to_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Keeper(Writer):
    def __init__(self, **options):
        super().__init__(**options)
        self.calls, self.findings = [], []

    def open(self, run):
        self.run = run

    def write_metrics(self, step, values, time):
        self.calls.append((step, values))

    def write_media(self, media):
        self.calls.append((media.step, media.name))

    def write_finding(self, finding):
        self.findings.append(finding)

    def end_epoch(self, epoch, step):
        self.calls.append((step, epoch))

    def close(self, state):
        self.state = state


def test_a_writer_gets_the_run_and_each_step_whole():
    keeper = Keeper()
    with vitals.start(name="run", config={"lr": 1, "token": "x7Kq2mZ9"}, writers=keeper) as run:
        run.log(a=1, step=0)
        run.log(b=2, step=0)
        run.log(a=3, step=0)
        run.log(a=4, step=1)
        run.end_epoch()
        run.log(note="text", step=1)
    assert keeper.calls == [
        (0, {"a": 1, "b": 2}),
        (0, {"a": 3}),
        (1, {"a": 4}),
        (1, 1),
        (1, "note"),
    ]
    assert (keeper.run.path, keeper.run.config) == (run.path, {"lr": 1, "token": "***"})
    assert keeper.state == "finished"
    assert "user-writer" not in str(threading.enumerate())


def test_media_and_findings_do_not_overtake_an_earlier_step():
    keeper = Keeper(exclude="loss")
    keeper.findings = keeper.calls
    with vitals.start(writers=keeper) as run:
        run.log(a=0)
        run.log(note="text", a=1)
        run.log(loss=math.nan)
    assert keeper.calls == [(0, {"a": 0}), (1, "note"), (1, {"a": 1}), *run.findings]


def test_patterns_choose_by_name_and_exclude_wins():
    keeper = Keeper(include=["val/*", re.compile("loss$")], exclude="*/skip*")
    with vitals.start(writers=[keeper]) as run:
        run.log({"val/a": 1, "val/skip": 2, "the_loss": 3, "lr": 4, "note": "", "val/note": ""})
    assert keeper.calls == [(0, "val/note"), (0, {"val/a": 1, "the_loss": 3})]


def test_an_interval_thins_but_loses_no_rare_value_and_no_nan():
    by_five, by_epoch = Keeper(every=5), Keeper(every="epoch", include="x")
    with vitals.start(writers=[by_five, by_epoch], rules=[]) as run:
        for step in range(12):
            run.log({"x": math.inf if step == 6 else step} | ({"rare": 1} if step == 2 else {}))
            if step == 10:
                run.end_epoch()
    later = [(10, {"x": 10}), (10, 1), (11, {"x": 11})]
    first = [(2, {"rare": 1}), (4, {"x": 4})]
    assert by_five.calls == [*first, (6, {"x": math.inf}), (9, {"x": 9}), *later]
    assert by_epoch.calls == [(6, {"x": math.inf}), *later]


def test_findings_come_always_and_layer_statistics_on_request():
    plain, layers = Keeper(), Keeper(layer_stats="rms", every=2, include="layers/output/first/*")
    t = Training(lambda: with_culprit(nan_forward), data=zero_at(3))
    recording = t.record(4, writers=[plain, layers])
    assert [(f.step, f.where, f.op) for f in layers.findings] == [(3, "culprit", "div")]
    assert plain.findings == layers.findings
    rms = recording.stats("first", signal="output")["rms"].to_pylist()
    assert layers.calls == [(step, {"layers/output/first/rms": rms[step]}) for step in (1, 3)]
    assert not any(name.startswith("layers") for _, values in plain.calls for name in values)


def test_an_interval_keeps_the_layers_of_its_last_read_step(one_step_in_16):
    keeper = Keeper(layer_stats="rms", every=20, include="layers/*/0*")
    Training(
        optimizer=lambda model: SGD(model.parameters(), 0),
        data=lambda t: ones(6, 4) + t.index / 1e3,
    ).record(60, writers=[keeper])
    steps = {name: step for step, values in keeper.calls for name in values}
    assert steps["layers/output/0/rms"] == 48
    assert steps["layers/weight_grad/0.weight/rms"] == 59


def test_only_rank_0_writes_unless_asked(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    keepers = [Keeper(), Keeper(ranks="all"), Keeper(ranks=[1, 2])]
    with vitals.start(writers=keepers) as run:
        run.log(a=1)
    assert [len(keeper.calls) for keeper in keepers] == [0, 1, 1]


def test_rank_0_passes_on_the_alarm_of_another_rank(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    keeper = Keeper()
    with vitals.start(writers=keeper) as run:
        place = {"rank": 1, "world_size": 2, "job": run._dispatcher.writer.job}
        other = open_run(run.path.parent, run.path.name, config=None, resume=False, step=0, **place)
        alarm = Finding(
            kind="mine", severity="error", step=0, rank=1, where="", message="!", advice=""
        )
        other.add_finding(alarm)
        other.close(last_step=0)
    assert keeper.findings == [alarm]


class Broken(Keeper):
    def write_metrics(self, step, values, time):
        raise OSError("no route")


def test_a_writer_that_fails_is_dropped_with_one_warning():
    broken, sound = Broken(), Keeper()
    with (
        pytest.warns(VitalsWarning, match="Broken failed .OSError: no route") as caught,
        vitals.start(writers=[broken, sound]) as run,
    ):
        [run.log(a=step) or run.flush() for step in range(3)]
    assert (len(caught), len(sound.calls), broken.state) == (1, 3, "failed")
    assert vitals.load(run.path).metrics().num_rows == 3


def test_on_request_its_failure_is_raised_and_nothing_is_lost():
    with vitals.start(writers=Broken(on_error="raise")) as run:
        run.log(a=0)
        with pytest.raises(vitals.WriterError, match="no route") as caught:
            run.flush()
        run.log(a=1)
    assert isinstance(caught.value.__cause__, OSError)
    assert vitals.load(run.path).metrics().num_rows == 2


class Stuck(Keeper):
    def __init__(self):
        super().__init__()
        self.released = threading.Event()

    def open(self, run):
        self.released.wait()


def test_a_stuck_writer_holds_up_nobody_and_its_queue_is_bounded(monkeypatch, recwarn):
    monkeypatch.setattr(dispatch, "QUEUE_BYTES", 20_000)
    monkeypatch.setattr(dispatch, "FLUSH_SECONDS", 0.1)
    stuck, sound = Stuck(), Keeper()
    with vitals.start(writers=[stuck, sound]) as run:
        for step in range(200):
            run.log(loss=1.0 if step < 199 else math.nan)
            while step % 20 == 19 and len(sound.calls) <= step:
                run.flush()
        stuck.released.set()
    assert ["Stuck is not keeping up" in str(caught.message) for caught in recwarn] == [True]
    assert 0 < len(stuck.calls) < len(sound.calls) == 200
    assert [finding.step for finding in stuck.findings] == [199]


def test_closing_gives_up_on_a_writer_that_never_answers(monkeypatch):
    monkeypatch.setattr(dispatch, "CLOSE_SECONDS", 0.05)
    stuck = Stuck()
    with (
        pytest.warns(VitalsWarning, match="misses its last 1 records"),
        vitals.start(writers=stuck) as run,
    ):
        run.log(a=1)
    [thread] = [thread for thread in threading.enumerate() if "user-writer" in thread.name]
    stuck.released.set()
    thread.join()
    assert vitals.load(run.path).state == "finished"


UNCLOSED = """
import atexit, tensorvitals as vitals
class Early(vitals.writers.Writer):
    closes_with_main_thread = True
    def write_metrics(self, step, values, time): print(values)
    def close(self, state): print(state)
run = vitals.start(writers=Early())
atexit.register(print, "the client ends")
run.log(a=1, b=vitals.Average(1, over=100))
raise KeyError
"""


def test_a_writer_can_close_before_its_clients_exit_hook_and_says_what_that_costs():
    process = subprocess.run([sys.executable, "-c", UNCLOSED], capture_output=True, text=True)
    assert process.stdout.splitlines() == ["{'a': 1.0}", "failed", "the client ends"]
    assert process.stderr.count("Early had to close when the main thread ended") == 1


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"include": 3},
        {"ranks": "some"},
        {"layer_stats": "p99"},
        {"on_error": "ignore"},
    ],
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(vitals.Error, match=next(iter(options))):
        Writer(**options)
