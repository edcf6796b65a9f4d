"""`run.log_samples`, and the samples of incidents."""

import errno
import gc
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref

import duckdb
import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tensorvitals as vitals
from tensorvitals.samples import Worst, shards
from tensorvitals.store import RunReader
from tensorvitals.store.write import queues, sample_writer, writer


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kept(run, *fields, name="val"):
    rows = [tuple(row[field] for field in fields) for row in vitals.load(run.path).samples(name)]
    return rows if len(fields) > 1 else [value for (value,) in rows]


def gaps(run):
    return [(g["what"], g["step"], g["last_step"]) for g in RunReader(run.path).events("gap")]


def test_every_kind_of_field_comes_back_as_it_was_at_the_call():
    pixels = np.arange(2 * 6 * 5 * 3, dtype=np.uint8).reshape(2, 6, 5, 3)
    weight = torch.ones(2, 3, requires_grad=True)
    hidden, texts, pictures = weight * 2, ["a", None], [*map(PIL.Image.fromarray, pixels)]
    with vitals.start() as run:
        fields = {"name": texts, "blob": [b"\0", b""], "picture": pictures}
        run.log_samples("val", fields, hidden=hidden, half=hidden.bfloat16(), step=3)
        hidden.detach().zero_(), texts.clear(), pictures[0].paste(0, (0, 0, 5, 6))
        graph = weakref.ref(weight)
        del hidden, weight
        gc.collect()
        assert graph() is None
    assert kept(run, "name", "blob", "step", "rank") == [("a", b"\0", 3, 0), (None, b"", 3, 0)]
    assert np.array_equal([np.array(picture) for picture in kept(run, "picture")], pixels)
    for field in ("hidden", "half"):
        assert np.array_equal(kept(run, field), np.full((2, 3), 2))
    files = f"{run.path}/rank-0/attempt-*/samples/val-*/*.parquet"
    assert duckdb.sql(f"select name, step from '{files}'").fetchall() == [("a", 3), (None, 3)]
    assert not [one for one in threading.enumerate() if one.name == "tensorvitals-samples"]


LOSSES = st.sampled_from([math.nan, math.inf, -math.inf, -1.0, 0.0, 1.0, 2.0, 3.0, None])
CALLS = st.tuples(st.lists(LOSSES, max_size=7), st.sampled_from(["", "", "step", "epoch", "flush"]))


@settings(max_examples=20)
@given(
    st.lists(CALLS, min_size=1, max_size=10),
    st.builds(
        Worst, st.integers(1, 5), per=st.sampled_from(["step", "epoch"]), lowest=st.booleans()
    ),
)
def test_the_worst_are_those_that_sorting_all_rows_finds(calls, worst):
    def badness(row):
        if row[1] is None or math.isnan(row[1]):
            return (-1 if row[1] is None else 1), 0
        return 0, -row[1] if worst.lowest else row[1]

    def expected():
        chosen = (sorted(rows, key=badness, reverse=True)[: worst.k] for rows in periods.values())
        return sorted((number, step) for rows in chosen for number, _, step in rows)

    periods, count, now = {}, 0, {"step": 0, "epoch": 0}
    with vitals.start() as run:
        for losses, then in [([0.5], ""), *calls]:
            ids = list(range(count, count := count + len(losses)))
            run.log_samples("val", id=ids, loss=losses, keep=worst, step=now["step"])
            rows = [(*row, now["step"]) for row in zip(ids, losses, strict=True)]
            periods.setdefault(now[worst.per], []).extend(rows)
            if then == "flush":
                run.flush()
                assert kept(run, "id", "step") == expected()
            elif then:
                now[then] += 1
                if then == "epoch":
                    run.end_epoch()
    assert kept(run, "id", "step") == expected()


def test_ways_of_keeping_can_be_mixed_under_one_name():
    with vitals.start() as run:
        for at in range(1, 4):
            run.log_samples("val", loss=[at, -at], keep=Worst(1))
            run.log_samples("val", loss=[at, -at], keep=Worst(1, lowest=True))
            run.log_samples("val", loss=[0])
    assert sorted(kept(run, "loss")) == [-3, 0, 0, 0, 3]


def test_the_worst_take_bounded_memory_even_if_each_batch_is_worse():
    images = np.zeros((8, 2**14), np.float32)  # 64 KiB a row, and 100 MiB in all
    with vitals.start() as run:
        run.log_samples("val", image=images, loss=np.zeros(8), keep=Worst(10))
        run.flush()
        tracemalloc.start()
        for at in range(200):
            run.log_samples("val", image=images, loss=np.arange(8.0) + 8 * at, keep=Worst(10))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 15 * 2**20
    assert kept(run, "loss") == list(range(1590, 1600))


def test_a_share_is_even_repeatable_and_draws_on_no_global_stream():
    def states():
        return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()

    before, chosen = states(), []
    for _ in range(2):
        with vitals.start() as run:
            for ids in np.arange(20_000).reshape(-1, 100):
                run.log_samples("val", id=ids, keep=0.1)
        chosen.append(kept(run, "id"))
    np.testing.assert_equal(states(), before)
    assert chosen[0] == chosen[1]
    assert np.histogram(chosen[0], 4)[0] == pytest.approx([500] * 4, abs=80)
    assert len({number % 100 for number in chosen[0]}) == 100


@pytest.mark.parametrize("keep", [None, Worst(3, by="id", lowest=True)])
def test_arrays_may_change_their_lengths_from_batch_to_batch(keep):
    with vitals.start() as run:
        for at, length in enumerate([2, 3, 5]):
            run.log_samples("val", id=[at], tokens=torch.arange(length)[None], keep=keep)
            run.flush()
    assert [row.tolist() for row in kept(run, "tokens")] == [[0, 1], [0, 1, 2], [0, 1, 2, 3, 4]]


def test_a_batch_may_be_empty_or_short():
    greys = torch.randint(256, (5, 6, 7), dtype=torch.uint8)
    counts = [0, 5, 4, 3, 1, 0]
    with vitals.start() as run:
        for count in counts:
            fields = {"loss": torch.ones(count, 1).squeeze(), "text": map(str, range(count))}
            run.log_samples("val", fields, image=vitals.Image(greys[:count]))
    assert kept(run, "loss", "text") == [(1, str(at)) for count in counts for at in range(count)]
    expected = torch.cat([greys[:count] for count in counts])
    assert np.array_equal([np.array(image) for image in kept(run, "image")], expected)


@pytest.mark.parametrize("keep", [None, Worst(2, by="reward")])
def test_a_later_batch_may_need_wider_types_or_hold_odd_files(keep):
    third = torch.full((1, 2), 1 / 3)
    red = PIL.Image.new("RGB", (2, 2), "red")
    with vitals.start() as run:
        run.log_samples("val", reward=[1], x=third.bfloat16(), file=["a"], image=[red], keep=keep)
        run.flush()
        odd = {"file": iter([os.fsdecode(b"\xff")]), "image": [red.convert("CMYK")]}
        run.log_samples("val", odd, reward=[0.1], x=third, keep=keep)
    assert kept(run, "reward", "file") == [(1, "a"), (0.1, "\\udcff")]
    assert [float(x[0]) for x in kept(run, "x")] == [third.bfloat16()[0, 0].item(), third[0, 0]]
    assert [image.getpixel((0, 0)) for image in kept(run, "image")] == [(255, 0, 0)] * 2


@pytest.mark.parametrize(
    ("wrong", "told"),
    [
        ({"label": [1, "cat"]}, "'val'. Row 1, field 'label'"),
        ({"label": [1]}, "Row 1 lacks the field 'label'"),
        ({"label": torch.tensor(1)}, "one value for each row.*reduction"),
        ({"x": np.zeros((2, 3, 1))}, r"Row 0, field 'x'.*\(3, 1\)"),
        ({"more": [1, 2]}, "'more'"),
        ({"rank": [1, 2]}, "Rename"),
        ({"keep": 100}, "Worst"),
        ({"keep": 0}, "above 0"),
        ({"keep": True}, "True"),
        ({"keep": Worst(1)}, r"by='loss'.*\['label'\]"),
        ({"keep": Worst(1, by="x")}, "one number in each row"),
        ({"step": -1}, "whole number from 0"),
    ],
)
def test_a_wrong_call_raises_at_once_and_keeps_nothing(wrong, told):
    fields = {"label": [1, 2], "x": np.zeros((2, 3))}
    with vitals.start() as run:
        run.log_samples("val", **fields)
        with pytest.raises(vitals.Error, match=told):
            run.log_samples("val", **fields | wrong)
        run.log_samples("val", **fields)
    assert kept(run, "label") == [1, 2, 1, 2]


def test_other_wrong_calls_say_what_to_do():
    run = vitals.start()
    for call, told in [
        (lambda: run.log_samples({"a": [1]}), "need a name"),
        (lambda: run.log_samples("incidents", a=[1]), "another name"),
        (lambda: run.log_samples("val"), "no fields"),
        (lambda: run.log_samples("val", [1]), "dict"),
        (lambda: run.log_samples("val", {"a": [1]}, a=[1]), "twice"),
        (lambda: Worst(0), "whole number from 1"),
        (lambda: Worst(1, per="batch"), "epoch"),
        (lambda: vitals.load(run.path).samples("val"), "log_samples"),
        (lambda: (run.close(), run.log_samples("val", a=[1])), "closed"),
    ]:
        with pytest.raises(vitals.Error, match=told):
            call()
    assert vitals.current().log_samples("val", {"a": [1]}, keep=0.5) is None


def test_names_that_look_alike_to_a_disk_stay_apart():
    names = ["val/a", "val-a", "VAL/A", "..", "验证"]
    with vitals.start() as run:
        for name in names:
            run.log_samples(name, text=[name])
        run.log_samples("nothing", text=[])
    assert vitals.load(run.path).sample_names == names
    assert [kept(run, "text", name=name) for name in names] == [[name] for name in names]


def test_another_tools_log_has_none(tmp_path):
    (tmp_path / "log.csv").write_text("step,loss\n0,1\n1,0.5\n")
    assert vitals.load("log.csv").sample_names == []


def test_a_resume_supersedes_later_steps_and_no_others():
    with vitals.start(name="run") as run:
        for step in range(4):
            run.log_samples("val", id=[step], step=step)
        run.log_samples("late", id=[0])
    with vitals.start(name="run", resume=True, step=2) as run:
        run.log_samples("val", id=[20])
    vitals.start(name="run", resume=True).close()
    assert kept(run, "step", "id") == [(0, 0), (1, 1), (2, 20)]
    assert vitals.load(run.path).sample_names == ["val"]


RANK = """
import os
import tensorvitals as vitals
rank = int(os.environ["RANK"])
vitals.start(name="run").log_samples("val", loss=[rank, rank + 10], keep=vitals.samples.Worst(1))
"""


def test_ranks_that_never_close_their_run_commit_at_exit_and_are_read_as_one():
    places = [os.environ | {"RANK": rank, "WORLD_SIZE": "2"} for rank in "01"]
    ranks = [subprocess.Popen([sys.executable, "-c", RANK], env=place) for place in places]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert kept(vitals.load("vitals/run"), "rank", "loss") == [(0, 10), (1, 11)]


def test_threads_lose_and_double_no_row():
    def log(first):
        for number in range(first, first + 100):
            run.log_samples("val", id=[number])

    with vitals.start() as run:
        threads = [threading.Thread(target=log, args=[first]) for first in (0, 100, 200)]
        for thread in threads:
            thread.start()
        for thread in threads:
            run.flush()
            thread.join()
    assert sorted(kept(run, "id")) == list(range(300))


class Disk:
    """Takes the sample stores' shards, unless it is full or has stalled."""

    def __init__(self, write):
        self.is_full, self.answers, self.threads, self._write = False, threading.Event(), [], write
        self.answers.set()

    def __call__(self, *arguments, **options):
        self.threads.append(threading.current_thread())
        self.answers.wait()
        if self.is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        self._write(*arguments, **options)


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(shards, "write_file", disk := Disk(shards.write_file))
    monkeypatch.setattr(sample_writer, "RETRY_SECONDS", 0.01)
    yield disk
    disk.answers.set()
    for thread in disk.threads:
        thread.join()  # which raises if it is the training thread


@pytest.mark.parametrize("recovers", [True, False])
@pytest.mark.parametrize("keep", [None, Worst(1, by="id", per="step")])
def test_a_full_disk_costs_one_warning_and_at_worst_a_gap(disk, capsys, keep, recovers):
    with vitals.start() as run:
        for step in range(4):
            run.log_samples("val", id=[step], step=step, keep=keep)
            run.flush()
            disk.is_full = True
        disk.is_full = not recovers
    assert kept(run, "id") == ([0, 1, 2, 3] if recovers else [0])
    # The worst of step 0 were still to be made final.
    assert gaps(run) == ([] if recovers else [("samples", 0 if keep else 1, 3)])
    warning = capsys.readouterr().err
    assert warning.count("tensorvitals:") == 1
    assert "No space left" in warning


def test_a_stalled_disk_holds_up_neither_training_nor_closing(disk, monkeypatch, capsys):
    monkeypatch.setattr(queues, "MEDIA_LIMIT", 1)
    monkeypatch.setattr(writer, "STALL_SECONDS", 1.0)
    monkeypatch.setattr(writer, "ROOM_SECONDS", 0.01)
    disk.answers.clear()
    with vitals.start() as run:
        for step in range(3):
            run.log_samples("val", id=[step], step=step)
            run.log(loss=1.0, step=step)
    assert {step for _, first, last in gaps(run) for step in range(first, last + 1)} == {0, 1, 2}
    assert vitals.load(run.path).metrics("loss").num_rows == 3
    assert capsys.readouterr().err.count("tensorvitals:") == 1


def test_a_healthy_disk_loses_nothing_when_the_backlog_is_full(monkeypatch):
    monkeypatch.setattr(queues, "MEDIA_LIMIT", 1)
    with vitals.start() as run:
        for number in range(10):
            run.log_samples("val", id=[number])
    assert kept(run, "id") == list(range(10))


def test_a_deleted_run_gets_the_worst_so_far_again():
    with vitals.start() as run:
        run.log_samples("val", loss=[3, 1], keep=Worst(2))
        run.flush()
        run.path.rename("gone")
        shutil.rmtree("gone")
        run.log_samples("val", loss=[2], keep=Worst(2))
    assert kept(run, "loss") == [3, 2]


@pytest.mark.slow
def test_a_run_that_keeps_no_samples_does_not_import_the_sample_store():
    code = """
import sys, torch, tensorvitals as vitals
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with vitals.watch(model, optimizer) as run:
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    run.log(loss=1.0, image=vitals.Image(torch.ones(2, 2)))
assert "tensorvitals.samples" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


ENDLESS = """
import itertools, sys
import tensorvitals as vitals
run = vitals.start(name="run")
run.log(loss=1.0)
run.flush()
assert not [name for name in sys.modules if name.endswith(".samples")]
worst = vitals.samples.Worst(3, per="step")
for at in itertools.count():
    run.log_samples("val", loss=[4 * at + n for n in range(4)], keep=worst, step=at // 50)
    assert "torch" not in sys.modules
"""


def test_a_live_reader_and_a_kill_find_whole_commits(tmp_path):
    def checked_steps():
        found = vitals.load("vitals/run").samples("val")
        steps, losses = found.column("step").reshape(-1, 3), found.column("loss").reshape(-1, 3)
        assert steps.tolist() == [[step] * 3 for step in range(len(steps))]
        assert losses[:-1, 0].tolist() == [200 * step + 197 for step in range(len(steps) - 1)]
        assert (np.diff(losses) == 1).all()
        return len(steps)

    counts = set()
    with subprocess.Popen([sys.executable, "-c", ENDLESS]) as process:
        try:
            while len(counts) < 3:
                assert process.poll() is None
                if any(log.stat().st_size for log in tmp_path.rglob("samples.jsonl")):
                    counts.add(checked_steps())
                time.sleep(0.05)
        finally:
            process.send_signal(signal.SIGKILL)
    assert checked_steps() >= max(counts)


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def forward(self, x, mask, table):
        return self.linear(x.sqrt() * mask) + table.sum()


def train(value, steps=3, **options):
    """In the last step, sample 2 of the second micro-batch holds `value`."""
    torch.manual_seed(0)
    model = Root()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with vitals.watch(model, optimizer, **options) as run:
        for step in range(steps):
            for micro_batch in range(2):
                x = torch.rand(4, 3) + 1
                if (step, micro_batch) == (steps - 1, 1):
                    x[2, 1] = value
                run.set_sample_ids(f"{micro_batch}-{at}" for at in range(4))
                loss = model(x, mask=torch.ones(4, 3).bool(), table=torch.ones(7)).square().mean()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
    return vitals.load(run.path), x[2].numpy()


@pytest.mark.parametrize(
    ("value", "kind", "steps"),
    [(-1.0, "nonfinite", 3), (math.nan, "nonfinite", 3), (1e6, "loss_spike", 60)],
)
def test_an_incidents_guilty_samples_are_kept(value, kind, steps):
    recording, guilty = train(value, steps)
    (row,) = recording.samples("incidents")
    np.testing.assert_equal(row.pop("input_0"), guilty)
    assert row.pop("mask").tolist() == [True] * 3
    about = {"kind": kind, "where": "", "micro_batch": 1, "sample": 2, "sample_id": "1-2"}
    assert row == about | {"step": steps - 1, "rank": 0}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("limits", [{"save_batches": False}, {"max_bytes": 8}, {"max_count": 0}])
def test_guilty_samples_stay_within_the_limits_of_incidents(limits):
    recording, _ = train(-1.0, incidents=vitals.Incidents(**limits))
    assert recording.findings[0].samples == [2]
    assert recording.sample_names == []


def test_a_failure_to_keep_them_leaves_the_incident_whole(monkeypatch, capsys):
    monkeypatch.setattr(writer.RunWriter, "add_samples", lambda *_: 1 / 0)
    recording, _ = train(-1.0)
    assert "could not save the samples" in capsys.readouterr().err
    assert vitals.replay(recording.findings[0].incident).op == "sqrt"
