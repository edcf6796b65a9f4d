"""The lines, live segments and file names of a run, and the values in an incident."""

import collections
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from faulty import findings_of, network
from hypothesis import given
from hypothesis import strategies as st
from mutation import folder_of, mutants, on_disk, only_our_complaints, spoil_json, texts_like

import tensorvitals as vitals
from tensorvitals.core.utils import strict_json
from tensorvitals.debugging.incidents import io
from tensorvitals.debugging.tracing import serialization
from tensorvitals.store.format import arrow_log, jsonl, layout, schemas

keys = st.text('ab$"\\\n é', max_size=4)
atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=9)
values = st.recursive(atoms, lambda one: st.lists(one) | st.dictionaries(keys, one), max_leaves=8)


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@given(values)
def test_a_line_is_strict_json_and_comes_back(value):
    line = jsonl.encode({"value": value})
    assert line.count(b"\n") == 1
    assert json.loads(line, parse_constant=refuse).keys() == {"value", "crc32"}
    assert repr(jsonl.decode(line)) == repr({"value": value})
    json.loads(strict_json.dumps(value), parse_constant=refuse)


DOCUMENT = {"kind": "epoch", "payload": {"step": 31, "loss": [0.5, float("inf")]}}


@given(mutants(jsonl.encode(DOCUMENT)))
def test_a_spoilt_line_is_never_taken_for_another(line):
    try:
        found = jsonl.decode(line)
    except jsonl.CorruptFileError:
        return
    assert found == DOCUMENT


def segment_of(appends):
    """Return a live segment of metrics, and where each of its records ends."""
    records = []
    for rows in appends:
        step, name, value = zip(*rows, strict=True)
        columns = [step, pa.array(name).dictionary_encode(), value, value, [0] * len(rows)]
        batch = pa.record_batch(columns, schema=schemas.SCHEMAS["metrics"])
        records.append(bytes(arrow_log.encode(batch, is_first=not records)))
    return b"".join(records), np.cumsum([len(record) for record in records])


def rows_in(table):
    return [(row["step"], row["name"], row["value"]) for row in table.to_pylist()]


rows = st.tuples(st.integers(0, 2**61), st.text(max_size=5), st.floats(allow_nan=False))


@given(st.lists(st.lists(rows, min_size=1, max_size=3), min_size=1, max_size=3), st.floats(0, 1))
def test_a_live_segment_is_an_arrow_stream_and_may_be_cut_anywhere(appends, share):
    data, ends = segment_of(appends)
    written = [row for rows in appends for row in rows]
    assert rows_in(pa.ipc.open_stream(data).read_all()) == written
    assert rows_in(arrow_log.decode(data, "metrics").rows) == written
    length = int(share * len(data))
    whole = [row for rows in appends[: (ends <= length).sum()] for row in rows]
    cut = arrow_log.decode(data[:length], "metrics")
    assert (rows_in(cut.rows), cut.is_damaged) == (whole, False)


APPENDS = [[(step, f"m{step}", step / 2)] for step in range(3)]


@given(mutants(segment_of(APPENDS)[0]))
def test_a_spoilt_live_segment_gives_only_its_first_rows(data):
    found = rows_in(arrow_log.decode(data, "metrics").rows)
    assert found == [row for [row] in APPENDS[: len(found)]]


counts = st.integers(0, 2**61)


@given(st.tuples(counts, counts), st.tuples(counts, counts), counts, st.integers(0, 2**32 - 1))
def test_a_segments_name_gives_back_what_it_was_made_of(numbers, steps, width, checksum):
    path = Path(layout.sealed_name(numbers, steps, width + 1, checksum))
    assert layout.parse_segment(path) == layout.Segment(path, *numbers, *steps, width + 1, checksum)
    assert layout.parse_segment(Path(layout.live_name(numbers[0]))).first_number == numbers[0]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The files of a small run with an incident, by their paths in it."""
    [finding] = findings_of(network(), dir=tmp_path_factory.mktemp("runs"))
    folder = Path(finding.incident).parents[1]
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


@on_disk
@given(st.data())
def test_a_file_under_a_spoilt_name_is_read_or_passed_over(run, data):
    kept = {name: run[name] for name in run if not name.startswith("incidents")}
    name = next(name for name in kept if "/stats/" in name)
    spoilt = data.draw(texts_like(name)).replace("\0", "")
    parts = [part[:99] for part in spoilt.split("/") if part.strip(".")]
    added = {"/".join(parts): run[name]} if len(parts) == 4 else {}
    with folder_of(kept | added) as folder, only_our_complaints():
        recording = vitals.load(folder)
        recording.stats(steps="1-")
        assert recording.findings


@on_disk
@given(st.data())
def test_an_incident_with_a_wrong_value_is_loaded_or_refused(run, data):
    kept = {Path(name).name: run[name] for name in run if name.startswith("incidents")}
    index = json.loads(kept["incident.json"])
    checksums = json.dumps(index.pop("checksums"))
    index = {key: index[key] for key in index if key not in ("series", "previous", "crc32")}
    spoilt = data.draw(mutants(json.dumps(index | {"previous": []}).encode(), change=spoil_json))
    # With valid checksums, so that the wrong value is reached.
    spoilt = jsonl.with_checksum(
        f'{spoilt.decode(errors="replace")[:-1]}, "checksums": {checksums}}}'
    )
    with folder_of(kept | {"incident.json": spoilt}) as folder, only_our_complaints():
        io.load(folder)


Pair = collections.namedtuple("Pair", "first second")
leaves = atoms | st.sampled_from([torch.float16, torch.device("cpu"), torch.ones(2)])
nested = st.recursive(
    leaves,
    lambda one: st.one_of(
        st.lists(one),
        st.tuples(one),
        st.builds(Pair, one, one),
        st.dictionaries(st.sampled_from(["tensor", "unsaved", 1, (2,)]), one),
    ),
    max_leaves=8,
)


@given(nested)
def test_the_inputs_of_a_call_come_back_from_strict_json(value):
    text = json.dumps(serialization.to_json(value, lambda tensor: "0"), allow_nan=False)
    found = serialization.from_json(json.loads(text), {"0": torch.ones(2)})
    assert repr(found).replace("Batch(", "Pair(") == repr(value)
