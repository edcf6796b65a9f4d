"""No name or value can be mistaken for the framing of a live segment."""

import zlib
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pytest
from recorded import rows_of, start

import tensorvitals as vitals
from tensorvitals.core.records import MetricsRecord, SeriesKey
from tensorvitals.store.format import arrow_log
from tensorvitals.store.write.encoding import BatchEncoder

MARK = "tensorvitals-record:"
NAMES = [
    MARK,
    MARK + "0123456789abcdef",
    MARK + "0" * 16,
    MARK + "0000001000000000",
    f"$\0\0\0{MARK}{'z' * 16}\0",
    "\U0010ffff\uffff\xff\xff\xff\xff\n",
]


def record(step, names, values, is_first=False):
    batch = BatchEncoder(0, []).metrics([MetricsRecord(step, 0.0, tuple(names), tuple(values))])
    return bytes(arrow_log.encode(batch, is_first=is_first))


def as_values(data):
    return np.frombuffer(data + bytes(-len(data) % 8), np.float64).tolist()


def confusing_records():
    """Names that look like stamps, and values whose bytes are a whole valid record."""
    inner = as_values(record(9, ["inner"], [1.0]))
    return [
        record(0, NAMES, range(len(NAMES)), is_first=True),
        record(1, ["loss"] * len(inner), inner),
        record(2, NAMES, range(len(NAMES))),
    ]


def steps_in(contents):
    return sorted(set(contents.rows["step"].to_pylist()))


@pytest.mark.parametrize("name", NAMES)
def test_metric_and_layer_names_come_back_from_a_live_run(tmp_path, name):
    writer = start(tmp_path, series=[SeriesKey(name, "output", 0, "train")])
    for step in range(3):
        writer.add_metrics(MetricsRecord(step, 0.0, ("loss", name), (1.0, 2.0)))
        writer.add_rows(rows_of(step, [np.ones(2)]))
        writer.flush()
    writer.peek_open_rows = lambda: rows_of(3, [np.ones(2)])
    writer.flush()
    assert vitals.load(writer.path).metrics()["name"].to_pylist() == ["loss", name] * 3
    assert vitals.load(writer.path).stats()["name"].to_pylist() == [name] * 4
    writer.close(last_step=3)


def test_name_with_a_valid_checksum_does_not_end_its_record():
    blank = record(0, [MARK + "0" * 16], [1.0], is_first=True)
    length = blank.index(MARK.encode()) + 36
    name = f"{MARK}{length:08x}{zlib.crc32(blank[:length]):08x}"
    contents = arrow_log.decode(record(0, [name], [1.0], is_first=True), "metrics")
    assert (contents.rows["name"].to_pylist(), contents.is_damaged) == ([name], False)


def test_rows_are_those_that_arrow_itself_reads():
    data = b"".join(confusing_records())
    expected = pa.ipc.open_stream(data).read_all()
    rows = arrow_log.decode(data, "metrics").rows
    assert rows["name"].to_pylist() == expected["name"].to_pylist()
    assert rows["value"].to_numpy().tobytes() == expected["value"].to_numpy().tobytes()


def test_a_cut_at_any_byte_is_a_torn_record_and_no_damage():
    records = confusing_records()
    data = b"".join(records)
    ends = list(accumulate(map(len, records)))
    for size in range(len(data) + 1):
        contents = arrow_log.decode(data[:size], "metrics")
        whole = [step for step, end in enumerate(ends) if end <= size]
        assert (steps_in(contents), contents.is_damaged) == (whole, False), size
    assert not arrow_log.decode(data + bytes(512), "metrics").is_damaged


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_any_flipped_bit_is_damage_and_costs_only_the_records_from_there(stride):
    records = confusing_records()
    data = b"".join(records)
    ends = list(accumulate(map(len, records)))
    for bit in range(0, 8 * len(data), stride):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        contents = arrow_log.decode(bytes(changed), "metrics")
        before = [step for step, end in enumerate(ends) if end <= bit // 8]
        assert (steps_in(contents), contents.is_damaged) == (before, True), bit
