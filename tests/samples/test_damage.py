"""A damaged file is named, and never gives a wrong value."""

import json

import numpy as np
import pytest
from crossing import slow

import tensorvitals as vitals
from tensorvitals.samples import Writer, load, shards

ROWS = [
    {"id": n, "name": f"n{n % 3}", "data": np.random.default_rng(n).bytes(900)} for n in range(25)
]


@pytest.fixture
def files(tmp_path):
    with Writer(tmp_path, shard_mb=0.009) as writer:
        for row in ROWS:
            writer.add(row)
    first, middle, last = sorted(tmp_path.glob("*.parquet"))
    return {"first": first, "shard": middle, "last": last, "manifest": tmp_path / "_manifest.json"}


def assert_named(file):
    shards._footer_slot.cache_clear()  # as in a new process
    with pytest.raises(vitals.Error) as caught:
        list(load(file.parent))
    assert str(file) in str(caught.value)


@pytest.mark.parametrize(
    ("which", "stride"), [("shard", 61), ("manifest", 61), slow("first", 1), slow("manifest", 1)]
)
def test_a_flipped_bit_anywhere_names_the_file(files, which, stride):
    whole = files[which].read_bytes()
    size = len(whole)
    # In place, since truncating a file waits for the disk.
    with files[which].open("r+b", buffering=0) as file:
        for place in {*range(0, size, stride), *range(32), *range(size - 12, size)}:
            file.seek(place)
            file.write(bytes([whole[place] ^ 1 << place % 8]))
            assert_named(files[which])
            file.seek(place)
            file.write(whole[place : place + 1])
    assert list(load(files[which].parent)) == ROWS


@pytest.mark.parametrize("which", ["shard", "manifest"])
def test_a_cut_grown_or_missing_file_is_named(files, which):
    whole = files[which].read_bytes()
    for data in (b"", whole[:4], whole[: len(whole) // 2], whole[:-1], whole + b"\0"):
        files[which].write_bytes(data)
        assert_named(files[which])
    files[which].unlink()
    assert_named(files[which])


def test_a_manifest_that_was_only_indented_still_opens(files, tmp_path):
    document = json.loads(files["manifest"].read_text())
    files["manifest"].write_text(json.dumps(document, indent=2) + "\n", newline="\r\n")
    assert list(load(tmp_path)) == ROWS
    with Writer(tmp_path, append=True) as writer:
        writer.add(ROWS[0])
    assert list(load(tmp_path)) == ROWS + ROWS[:1]


def test_a_shard_in_the_place_of_another_is_named(files):
    files["shard"].write_bytes(files["first"].read_bytes())
    assert_named(files["shard"])


def test_damage_after_a_first_read_is_still_noticed(files, tmp_path):
    samples = load(tmp_path)
    assert list(samples) == ROWS
    data = files["shard"].read_bytes()
    files["shard"].write_bytes(data.replace(ROWS[12]["data"][:8], bytes(8)))
    with pytest.raises(vitals.Error, match=files["shard"].name):
        samples[12]


def test_the_other_shards_and_new_rows_outlive_a_damaged_one(files, tmp_path):
    files["last"].write_bytes(b"")
    with Writer(tmp_path, append=True) as writer:
        for row in ROWS:
            writer.add(row)
    samples = load(tmp_path)
    assert samples.take([*range(20), *range(25, 50)]) == ROWS[:20] + ROWS
    assert_named(files["last"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: json.dumps(json.loads(text) | {"format": 2}), "format 2.*Upgrade"),
        (lambda text: '{"format": 2}', "format 2.*Upgrade"),
        (lambda text: text[:-1], "damaged"),
        (lambda text: "[]", "damaged"),
    ],
)
def test_a_newer_or_damaged_store_is_refused_and_left_alone(files, tmp_path, change, message):
    files["manifest"].write_text(change(files["manifest"].read_text()))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for attempt in (load, Writer, lambda path: Writer(path, append=True)):
        with pytest.raises(vitals.Error, match=rf"_manifest\.json.*{message}"):
            attempt(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_store_is_read_and_checked_without_pread_as_on_windows(files, tmp_path, monkeypatch):
    monkeypatch.delattr("os.pread")
    shards._footer_slot.cache_clear()
    assert [row["data"] for row in load(tmp_path)] == [row["data"] for row in ROWS]
    files["shard"].write_bytes(files["shard"].read_bytes()[::-1])
    assert_named(files["shard"])
