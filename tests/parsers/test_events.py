"""Event files, written with TensorBoard's own protos and framing."""

import io
import math

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mutation import folder_of, mutants, on_disk, only_our_complaints, read_all
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import summary

import tensorvitals as vitals
from tensorvitals.core.utils import tfrecords
from tensorvitals.core.utils.console import VitalsWarning

NAME = "events.out.tfevents.1.host"


def framed(*records):
    writer = RecordWriter(file := io.BytesIO())
    for record in records:
        writer.write(record)
    return file.getvalue()


def event(step=1, **fields):
    return Event(step=step, wall_time=1.5e9, **fields).SerializeToString()


def holding(tag="loss", **fields):
    return Summary(value=[Summary.Value(tag=tag, **fields)])


def picture(kind):
    PIL.Image.new("RGB", (3, 2), "red").save(file := io.BytesIO(), kind)
    return Summary.Image(encoded_image_string=file.getvalue())


steps = st.integers(0, 9) | st.integers(0, 2**61)
numbers = st.tuples(st.text(min_size=1, max_size=130), st.floats(width=32), st.booleans())


@on_disk
@given(st.lists(st.tuples(steps, numbers | st.none()), max_size=12), st.sampled_from([64, 2**20]))
def test_numbers_come_back_but_for_those_that_a_restart_supersedes(script, chunk):
    records, expected = [event(file_version="brain.Event:2")], []
    for step, number in script:
        if number is None:
            records.append(event(step, session_log=SessionLog(status=SessionLog.START)))
            expected = [point for point in expected if point[0] < step]
        else:
            tag, value, is_plain = number
            held = holding(tag, simple_value=value) if is_plain else scalar_pb(tag, value)
            records.append(event(step, summary=held))
            expected.append((step, tag, repr(value)))
    with folder_of({NAME: framed(*records)}) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfrecords, "_CHUNK", chunk)
        rows = vitals.load(folder).metrics().to_pylist()
    found = [(row["step"], row["name"], repr(row["value"])) for row in rows]
    assert found == sorted(expected, key=lambda point: point[0])


@on_disk
@given(st.lists(st.binary(max_size=40), min_size=9, max_size=9), st.sampled_from([64, 2**20]))
def test_rubbish_between_records_costs_none_of_them(rubbish, chunk):
    records = [framed(event(step, summary=holding(simple_value=step))) for step in range(9)]
    data = b"?" + b"".join(extra + record for extra, record in zip(rubbish, records, strict=True))
    with folder_of({NAME: data}) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfrecords, "_CHUNK", chunk)
        with pytest.warns(VitalsWarning, match="byte 0 has a wrong length"):
            assert vitals.load(folder).metrics()["value"].to_pylist() == list(range(9))


SUMMARIES = [
    holding(simple_value=2.5),
    holding("epoch", simple_value=0.5),
    scalar_pb("loss", 2.5),
    histogram_pb("weights", np.arange(9.0), buckets=2),
    summary.histogram("weights", np.arange(9.0), bins=2),
    summary.pr_curve("curve", np.array([0, 1]), np.array([0.2, 0.7]), num_thresholds=2),
    text_pb("note", "```\ntext\n```"),
    hparams_pb({"lr": 0.1, "kind": "adam"}, start_time_secs=1),
    *(holding("picture", image=picture(kind)) for kind in ("PNG", "GIF", "BMP")),
    *(holding(tensor=make_tensor_proto(np.ones((2, 3), kind))) for kind in ("f2", "f4", "i1")),
    holding(tensor=make_tensor_proto([1.5, 2], shape=(2, 3))),
]
EVENTS = [event(summary=Summary.FromString(one.SerializeToString())) for one in SUMMARIES]
ODD = {
    int: [0, -1, 1, 2, 3, 7, 14, 19, 22, 2**31 - 1, 2**62, 2**63 - 1, -(2**63)],
    float: [0.0, -1.0, 3e38, math.nan, math.inf, -math.inf],
    str: ["", "scalars", "images", "histograms", "pr_curves", "text", "hparams"],
    bytes: [b"", b"\xff" * 4, b"\xff" * 48],
}


def spoil_field(data, random):
    """Keep it an event, with one field left out, repeated or odd."""
    if fields := list(fields_of(message := Event.FromString(data))):
        holder, name, value = random.choice(fields)
        if random.random() < 0.15:
            holder.ClearField(name)
        elif type(value) in ODD:
            odd = random.choice(ODD[type(value)])
            setattr(holder, name, odd if name in ("step", "size") else fitted(odd))
        elif hasattr(value, "extend") and type(value[0]) in ODD:
            value[random.randrange(len(value)) :] = [fitted(random.choice(ODD[type(value[0])]))]
        elif hasattr(value, "extend"):
            value.extend(list(value))
    return message.SerializeToString()


def fitted(value):
    return value % 2**31 if isinstance(value, int) else value


def fields_of(message):
    for field, value in message.ListFields():
        yield message, field.name, value
        if field.message_type:
            for inner in value if hasattr(value, "extend") else [value]:
                yield from fields_of(inner)


@pytest.mark.parametrize(
    "spoilt",
    [
        mutants(framed(*EVENTS)),
        mutants(*EVENTS).map(lambda record: framed(*EVENTS[:2], record)),
        mutants(*EVENTS, change=spoil_field).map(lambda record: framed(*EVENTS[:2], record)),
    ],
    ids=["framing", "bytes under a good checksum", "fields"],
)
@on_disk
@given(data=st.data())
def test_a_spoilt_file_is_read_or_refused(spoilt, data):
    with folder_of({NAME: data.draw(spoilt)}) as folder, only_our_complaints():
        read_all(folder)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"num": math.inf, "bucket": [1], "bucket_limit": [1]}, "a count is"),
        ({"num": 1, "bucket": [math.nan], "bucket_limit": [1]}, "a count is"),
        ({"num": 1, "bucket": [1, 2], "bucket_limit": [1]}, "2 counts for 1 buckets"),
    ],
)
def test_an_impossible_histogram_is_an_error_and_no_wrong_number(fields, cause):
    with folder_of({NAME: framed(event(summary=holding(histo=fields)))}) as folder:
        [item] = vitals.load(folder).media()
        with pytest.raises(vitals.Error, match=f"{NAME}: .*{cause}"):
            dict(item.data)


@pytest.mark.parametrize("step", [2**63 - 1, -(2**63)])
def test_an_impossible_step_costs_its_record(step):
    data = framed(EVENTS[0], event(step, summary=holding(simple_value=1)))
    with folder_of({NAME: data}) as folder, pytest.warns(VitalsWarning, match="is no step"):
        assert vitals.load(folder).metrics()["step"].to_pylist() == [1]
