"""Numbers, epochs, averages, config and the current run."""

import argparse
import dataclasses
import enum
import gc
import math
import os
import signal
import subprocess
import sys
import threading
import weakref
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch
from training import Training, column, series

import tensorvitals as vitals
from tensorvitals.capture import watcher
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.pipeline.user_log import logger
from tensorvitals.pipeline.user_log.entries import LogEntry
from tensorvitals.pipeline.user_log.intervals import AverageTerm


def logged(run):
    table = vitals.load(run.path).metrics()
    return list(zip(*(column(table, name) for name in ("step", "name", "value")), strict=True))


def test_nested_dicts_are_joined_by_slashes():
    with vitals.start() as run:
        run.log(
            {"val": {"loss": 0.5, "iou": {0: np.float32(0.25), "all": torch.tensor(1)}}}, n=True
        )
    names = [(name, value) for _, name, value in logged(run)]
    assert names == [("val/loss", 0.5), ("val/iou/0", 0.25), ("val/iou/all", 1.0), ("n", 1.0)]


@pytest.mark.parametrize("wrap", [float, np.float32, np.array, torch.tensor, Decimal])
def test_nan_and_inf_are_stored_as_they_are(wrap):
    with vitals.start(rules=[]) as run:
        run.log(a=wrap(math.nan), b=wrap(math.inf), c=wrap(-math.inf), d=wrap(-0.0))
    assert [repr(value) for _, _, value in logged(run)] == ["nan", "inf", "-inf", "-0.0"]


ring = {}
ring["again"] = ring


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (None, "it is a NoneType"),
        (b"bytes", "it is a bytes"),
        (1j, "complex"),
        (10**400, "too large"),
        (["a", "b"], "real numbers"),
        ([[1], [1, 2]], "one array"),
        (torch.zeros(2, dtype=torch.complex64), "real numbers"),
        (torch.zeros((), device="meta"), "meta"),
        (ring, "in a cycle"),
        (vitals.Average(torch.zeros(3), over=5), "one number"),
        (vitals.Average(1.0, over="week"), "over='week'"),
        (vitals.Histogram([1, 2], bins=[2, 1]), "edges"),
        (vitals.PRCurve([0, 2], [0.1, 0.2]), "0 or 1"),
        (vitals.Embedding(np.zeros((3, 2)), ["a"]), "3 vectors and 1 labels"),
        (vitals.Image(np.zeros((3, 8, 3))), 'HWC or CHW. Say which, as in Image.x, layout="CHW"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_named_by_its_key_and_costs_nothing_else(value, reason):
    with vitals.start() as run:
        run.log(loss=1.0)
        with pytest.raises(vitals.Error, match=f"'val/bad[^']*': .*{reason}"):
            run.log({"loss": 2.0, "note": "text", "val": {"bad": value}})
        run.log(loss=3.0)
    assert logged(run) == [(0, "loss", 1.0), (1, "loss", 3.0)]
    assert vitals.load(run.path).media() == []


def test_threads_log_side_by_side_and_each_call_stays_whole():
    def log(number):
        for index in range(500):
            run.log({f"{number}/a": index, f"{number}/b": -index})
            run.log(mean=vitals.Average(number, over="epoch"))

    with vitals.start() as run:
        threads = [threading.Thread(target=log, args=[number]) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    recording = vitals.load(run.path)
    for number in range(4):
        first, second = series(recording, f"{number}/a"), series(recording, f"{number}/b")
        assert [value for _, value in first] == list(range(500))
        assert [(step, -value) for step, value in second] == first
    assert series(recording, "mean") == [(3999, 1.5)]


class Chatty(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        vitals.current().log(in_worker=index)
        return torch.ones(4) * bool(vitals.current())


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_loader_workers_find_no_run_and_disturb_none():
    loader = torch.utils.data.DataLoader(Chatty(), num_workers=2, multiprocessing_context="fork")
    with vitals.start(system=0.01) as run:
        for _ in range(3):
            for batch in loader:
                run.log(seen=batch.sum())
    assert [row for row in logged(run) if "system" not in row[1]] == [
        (step, "seen", 0.0) for step in range(24)
    ]


@pytest.fixture(params=["cpu", "device"])
def on_any_device(request, monkeypatch):
    monkeypatch.setattr(watcher, "is_remote", lambda tensor: request.param == "device")


@pytest.mark.usefixtures("on_any_device")
def test_averages_are_logged_at_the_end_of_each_interval_and_epoch():
    t = Training()
    with t.watch() as run:
        for step in range(10):
            t.run()
            loss = t.losses[-1]
            run.log(
                by_four=vitals.Average(loss, over=4),
                by_epoch=vitals.Average(loss, over="epoch", weight=step + 1),
            )
            if step in (2, 7):
                run.end_epoch()
        assert run.epoch == 2
    recording, losses = vitals.load(run.path), np.array(t.losses, np.float64)
    assert recording.epochs == [(1, 2), (2, 7)]
    for name, ends, weights in [
        ("by_four", [4, 8, 10], np.ones(10)),
        ("by_epoch", [3, 8, 10], np.arange(1, 11)),
    ]:
        spans = list(map(slice, [0, *ends], ends))
        steps, values = zip(*series(recording, name), strict=True)
        assert list(steps) == [end - 1 for end in ends]
        assert values == pytest.approx([np.average(losses[s], weights=weights[s]) for s in spans])


def test_an_average_follows_the_steps_that_are_given_and_keeps_a_nan():
    with vitals.start(rules=[]) as run:
        for step, value in [(0, 1), (5, 3), (30, 5), (41, math.nan), (42, 1)]:
            run.log(x=vitals.Average(value, over=10), step=step)
            run.log(empty=vitals.Average(math.nan, over=10, weight=0), step=step)
    assert repr(logged(run)) == "[(5, 'x', 2.0), (30, 'x', 5.0), (42, 'x', nan)]"


@pytest.mark.usefixtures("on_any_device")
def test_latest_and_history_know_what_was_logged_by_anyone():
    t = Training()
    with t.watch() as run:
        assert (run.latest("loss"), run.history("loss")) == (None, [])
        for _ in range(3):
            run.log({"loss": t.run().losses[-1], "loss[*]": 0})
        assert run.latest("loss") == run.latest("optimizer/objective") == t.losses[-1].item()
        assert run.history("loss") == list(enumerate(map(float, t.losses)))
        assert run.history("loss*") == []


def test_latest_is_the_last_whatever_it_was_logged_with():
    random, expected = np.random.default_rng(0), {}
    with vitals.start() as run:
        for step in range(300):
            values = dict.fromkeys(map(str, random.integers(200, size=3)), step)
            run.log(values)
            expected |= values
        assert {name: run.latest(name) for name in expected} == expected


def test_a_resumed_run_goes_on_with_its_epochs_and_history():
    with vitals.start(name="run") as run:
        for step in range(6):
            run.log(loss=step)
            if step % 2:
                run.end_epoch()
    with vitals.start(name="run", resume=True, step=4) as run:
        assert (run.epoch, run.latest("loss")) == (2, 3)
        run.log(loss=9)
        run.end_epoch()
        assert run.history("loss") == [(0, 0), (1, 1), (2, 2), (3, 3), (4, 9)]
    assert vitals.load(run.path).epochs == [(1, 1), (2, 3), (3, 4)]


class Schedule(enum.Enum):
    COSINE = 1


@dataclasses.dataclass
class Config:
    data: Path
    optimizer: object
    schedule: Schedule = Schedule.COSINE
    api_key: str = "hunter2"


def test_a_config_may_be_a_dataclass_or_a_namespace_at_any_depth():
    optimizer = argparse.Namespace(lr=0.1, betas=(0.9, 0.99))
    with vitals.start(config=Config(Path("data"), optimizer)) as run:
        pass
    assert vitals.load(run.path).config == {
        "data": "data",
        "optimizer": {"lr": 0.1, "betas": [0.9, 0.99]},
        "schedule": "COSINE",
        "api_key": "***",
    }


@pytest.mark.parametrize("option", ["config", "writers", "system"])
def test_a_wrong_option_is_refused_before_a_folder_is_made(option):
    with pytest.raises(vitals.Error, match=f"{option} takes"):
        vitals.start(**{option: [1]})
    assert list(Path().iterdir()) == []


def test_current_is_the_newest_open_run():
    assert not vitals.current()
    with vitals.start() as outer:
        with vitals.start() as inner:
            vitals.current().log(depth=2)
        vitals.current().log(depth=1)
    vitals.current().log(depth=0)
    assert (logged(outer), logged(inner)) == ([(0, "depth", 1)], [(0, "depth", 2)])


def test_current_reaches_a_run_that_nobody_kept_and_holds_no_model():
    t = Training()
    path = t.watch().path
    gc.collect()
    t.run(2)
    vitals.current().log(deep=1)
    model = weakref.ref(t.model)
    del t
    gc.collect()
    assert model() is None
    vitals.current().close()
    assert series(vitals.load(path), "deep") == [(1, 1)]


def test_with_no_run_current_takes_every_call_and_imports_nothing():
    code = """
import sys, tensorvitals as vitals
run = vitals.current()
run.log({"a": object()}, step=3); run.end_epoch(); run.flush(); run.set_sample_ids([1])
assert (run.latest("a"), run.history("a"), run.step) == (None, [], 0)
assert "numpy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_call_from_a_signal_handler_in_the_middle_of_another_waits_its_turn():
    class Interrupting(float):
        def __float__(self):
            signal.raise_signal(signal.SIGUSR1)
            return 1.0

    earlier = signal.signal(signal.SIGUSR1, lambda *_: run.log(mean=vitals.Average(3, over="step")))
    with vitals.start() as run:
        # Read late, as from a GPU, this value sets off the handler inside the logbook.
        entry = LogEntry(parts=[("mean", 1, AverageTerm(Interrupting(), 1))])
        with pytest.MonkeyPatch.context() as patch:
            calls = iter([lambda *_: entry, logger.classify_values])
            patch.setattr(logger, "classify_values", lambda *given: next(calls)(*given))
            run.log(mean=None)
    signal.signal(signal.SIGUSR1, earlier)
    assert logged(run) == [(0, "mean", 1), (1, "mean", 3)]


def test_a_call_that_a_close_overtakes_says_that_it_was_lost():
    class Slow:
        def __array__(self, *_, **__):
            run.close()
            return np.ones(2)

    run = vitals.start()
    with pytest.warns(VitalsWarning, match="closed while 'slow' was being logged"):
        run.log(slow=Slow())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_ask_for_the_latest_value_while_the_lock_is_held():
    with vitals.start() as run:
        run.log(loss=7)
        held, done = threading.Event(), threading.Event()

        def hold():
            with run._dispatcher.lock:
                held.set()
                done.wait()

        threading.Thread(target=hold).start()
        held.wait()
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(int(run.latest("loss")))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        done.set()
    assert status == 7
