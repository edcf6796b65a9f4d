"""Shards, appending, commits, killed writers, and the files as other tools see them."""

import errno
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import PIL.Image
import pytest

import tensorvitals as vitals
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.samples import Writer, load
from tensorvitals.samples.batch import Batch
from tensorvitals.samples.reading import load_together
from tensorvitals.samples.writing import LiveWriter

DYING = [sys.executable, Path(__file__).with_name("dying.py")]


def add(writer, start, stop):
    ids = range(start, stop)
    writer.add_batch(id=ids, data=[bytes([n % 256]) * 1000 for n in ids])


def count_whole_rows(samples):
    assert list(samples) == [
        {"id": n, "data": bytes([n % 256]) * 1000} for n in range(len(samples))
    ]
    return len(samples)


def assert_all_readers_see(path, count):
    assert count_whole_rows(load(path)) == count
    assert pd.read_parquet(path)["id"].tolist() == list(range(count))
    assert duckdb.sql(f"select id from '{path}/*.parquet'").fetchall() == [*zip(range(count))]


def test_shards_are_cut_by_size(tmp_path):
    with Writer(tmp_path, shard_mb=0.1) as writer:
        add(writer, 0, 1000)
    lengths = [len(pd.read_parquet(file)) for file in sorted(tmp_path.glob("*.parquet"))]
    assert len(lengths) == 10
    assert all(100 <= length <= 105 for length in lengths[:-1])
    assert_all_readers_see(tmp_path, 1000)


def test_a_row_larger_than_a_shard_is_kept(tmp_path):
    with Writer(tmp_path, shard_mb=0.0001) as writer:
        add(writer, 0, 3)
    assert_all_readers_see(tmp_path, 3)


def test_many_small_appends_leave_few_files(tmp_path):
    for n in range(30):
        with Writer(tmp_path, append=True) as writer:
            add(writer, n, n + 1)
    assert len(list(tmp_path.iterdir())) <= 7
    assert_all_readers_see(tmp_path, 30)


def test_floats_take_about_their_own_size_on_disk(tmp_path):
    values = np.random.default_rng(0).standard_normal((300, 768), np.float32)
    with Writer(tmp_path) as writer:
        writer.add_batch(embedding=values)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.02 * values.nbytes


def test_a_reader_keeps_the_commit_it_opened_while_shards_are_merged(tmp_path):
    readers = []
    with Writer(tmp_path, shard_mb=0.02) as writer:
        for start in range(0, 60, 3):
            add(writer, start, start + 3)
            readers.append(load(tmp_path))
            writer.commit()
    assert list(map(count_whole_rows, readers)) == list(range(0, 60, 3))


def test_provisional_rows_are_replaced_but_not_under_a_reader(tmp_path):
    with LiveWriter(tmp_path) as writer:
        writer.set_provisional(Batch.of({"id": [8, 9]}))
        writer.commit()
        early = load(tmp_path)
        writer.add(id=0)
        writer.set_provisional(Batch.of({"id": [7]}))
    with Writer(tmp_path, append=True) as writer:
        writer.add(id=1)
    assert early.column("id").tolist() == [8, 9]
    assert load(tmp_path).column("id").tolist() == [0, 7, 1]


def test_several_stores_read_as_one_each_up_to_its_step(tmp_path):
    with Writer(tmp_path / "a") as a, Writer(tmp_path / "b") as b:
        a.add_batch(step=[0, 1, 2], loss=[3, 1, 9])
        b.add_batch(step=[2], loss=[1.5], note=["new"])
    samples = load_together([(tmp_path / "a", 2), (tmp_path / "b", None)])
    rows = [tuple(row.values()) for row in samples.sort("loss")]
    assert rows == [(1, 1, None), (2, 1.5, "new"), (0, 3, None)]


def test_an_error_in_the_block_leaves_the_last_commit(tmp_path):
    def fail():
        with Writer(tmp_path, shard_mb=0.02) as writer:
            add(writer, 0, 5)
            writer.commit()
            add(writer, 5, 100)
            add(writer, 100, 101)
            assert_all_readers_see(tmp_path, 5)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert_all_readers_see(tmp_path, 5)
    assert not list(tmp_path.glob("*.hidden"))


@pytest.mark.parametrize("failing", [0, 1], ids=["shard", "manifest"])
def test_a_commit_can_be_repeated_after_a_full_disk(tmp_path, monkeypatch, failing):
    calls = []

    def fsync(_):
        calls.append(None)
        if len(calls) > failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    with Writer(tmp_path) as writer:
        add(writer, 0, 5)
        writer.commit()
        add(writer, 5, 10)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            with pytest.raises(OSError, match="No space"):
                writer.commit()
        assert_all_readers_see(tmp_path, 5)
    assert_all_readers_see(tmp_path, 10)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_writer_that_is_never_closed_says_what_was_lost(tmp_path):
    writer = Writer(tmp_path)
    add(writer, 0, 2)
    writer.commit()
    add(writer, 2, 5)
    with pytest.warns(VitalsWarning, match="only 2 of 5 rows are in the store"):
        del writer
    assert_all_readers_see(tmp_path, 2)


def test_what_is_there_is_never_overwritten(tmp_path):
    with Writer(tmp_path / "store") as writer:
        add(writer, 0, 3)
        with pytest.raises(vitals.Error, match="Another writer"):
            Writer(tmp_path / "store", append=True)
    for path, options, message in [
        ("store", {}, "append=True"),
        ("store", {"append": True, "schema": {"id": "int8"}}, "has the schema"),
        ("store", {"append": True, "index": []}, "has the index"),
        (".", {"append": True}, "not a sample store"),
        ("store/_lock/below", {}, "Cannot write in"),
    ]:
        with pytest.raises(vitals.Error, match=message):
            Writer(tmp_path / path, **options)
    with pytest.raises(vitals.Error, match="closed"):
        add(writer, 3, 4)
    assert_all_readers_see(tmp_path / "store", 3)


def test_a_writer_killed_from_outside_leaves_its_last_commit_and_no_lock(tmp_path):
    with subprocess.Popen([*DYING, "forever", tmp_path], stdout=subprocess.PIPE) as process:
        try:
            for _ in range(10):
                told = int(process.stdout.readline())
                assert count_whole_rows(load(tmp_path)) >= told
        finally:
            process.kill()
        told = max([told, *map(int, process.stdout.read().split())])
    count = count_whole_rows(load(tmp_path))
    assert count in (told, told + 10)
    with Writer(tmp_path, append=True) as writer:
        add(writer, count, count + 1)
    assert_all_readers_see(tmp_path, count + 1)


@pytest.mark.slow
def test_a_kill_at_any_file_operation_leaves_a_whole_commit(tmp_path):
    subprocess.run([*DYING, "every-moment", tmp_path], check=True)
    counts = set()
    for record in tmp_path.glob("*.told"):
        path, told = record.with_suffix(""), max(map(int, record.read_text().split()), default=0)
        count = count_whole_rows(load(path)) if (path / "_manifest.json").exists() else 0
        assert count in (told, told + 10)
        counts.add(count)
        with Writer(path, append=True) as writer:
            add(writer, count, count + 1)
        assert_all_readers_see(path, count + 1)
        assert not list(path.glob("*.hidden"))
    assert counts == {0, 10, 20, 30, 40}


def test_a_folder_can_be_moved_and_appended_to(tmp_path):
    with Writer(tmp_path / "here", shard_mb=0.02) as writer:
        add(writer, 0, 50)
    assert len(load(tmp_path / "here")[49]) == 2
    shutil.copytree(tmp_path / "here", moved := tmp_path / "über all" / "there")
    shutil.rmtree(tmp_path / "here")
    with Writer(moved, append=True) as writer:
        add(writer, 50, 60)
    assert_all_readers_see(moved, 60)


@pytest.mark.parametrize(
    "read",
    [pd.read_parquet, lambda path: duckdb.sql(f"from '{path}/*.parquet'").df()],
    ids=["pandas", "duckdb"],
)
def test_other_tools_read_every_kind_of_field(tmp_path, read):
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    plain = {"n": [2**64 - 1, 0], "ok": [True, False], "loss": [0.5, -2], "text": ["é", ""]}
    with Writer(tmp_path, shard_mb=1e-6) as writer:
        writer.add_batch(
            plain,
            raw=[b"\0", b"\xff"],
            image=[PIL.Image.fromarray(pixels), None],
            grid=np.arange(8, dtype=np.float16).reshape(2, 2, 2),
            ragged=[[[1, 2]], [[3], [4], [5]]],
        )
    frame = read(tmp_path)
    assert frame[list(plain)].to_dict("list") == plain
    assert list(map(bytes, frame["raw"])) == [b"\0", b"\xff"]
    assert np.array_equal(PIL.Image.open(io.BytesIO(frame["image"][0])), pixels)
    assert pd.isna(frame["image"][1])
    assert list(frame["grid"][1]) == [4, 5, 6, 7]
    ragged = frame["ragged"][1]
    assert np.reshape(ragged["values"], ragged["shape"]).tolist() == [[3], [4], [5]]


def test_writing_and_reading_import_neither_torch_nor_pandas(tmp_path):
    script = """
import sys
from tensorvitals.samples import Writer, load
with Writer(sys.argv[1]) as writer:
    writer.add(label="a", loss=0.5, x=[1, 2])
assert load(sys.argv[1]).where(label="a").sort("loss").page(0)
assert not {"torch", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
