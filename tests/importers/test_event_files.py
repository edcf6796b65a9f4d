"""Event files from the real writers, read as the real TensorBoard reads them."""

import math
import struct

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter

import tensorvitals as vitals
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils import tfrecords
from tensorvitals.core.utils.console import VitalsWarning


def ours(path):
    found = {}
    for row in vitals.load(path).metrics().to_pylist():
        found.setdefault(row["name"], []).append((row["step"], row["value"], row["time"]))
    return found


def theirs(path):
    events = EventAccumulator(str(path), {"scalars": 0}).Reload()
    found = {
        tag: sorted(
            ((e.step, e.value, e.wall_time) for e in events.Scalars(tag)), key=lambda p: p[0]
        )
        for tag in events.Tags()["scalars"]
    }
    return {tag: points for tag, points in found.items() if points}


def write(folder, steps, name="loss", **options):
    with SummaryWriter(folder, **options) as writer:
        for step in steps:
            writer.add_scalar(name, 1 / (step + 1), step)
    return max(folder.glob("events*"))


def write_events(folder, summaries):
    with (folder / "events.out.tfevents.1.host").open("wb") as file:
        for step, summary in enumerate(summaries):
            event = Event(step=step, wall_time=1.5e9, summary=summary)
            RecordWriter(file).write(event.SerializeToString())


def test_checksums_agree_with_tensorboard_at_every_length():
    for length in (*range(300), 1024, 4097, 69_000):
        data = np.random.default_rng(length).bytes(length)
        assert tfrecords.masked_crc32c(data) == struct.pack("<I", masked_crc32c(data))


def test_scalars_are_those_of_tensorboard(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in (-1, 0, 1, 127, 128, 128, 2**14, 2**40, 2**60):
            for tag in ("a", "损失/é", "x" * 118, "y" * 119, "z" * 300):
                writer.add_scalar(tag, step / 7, step)
            writer.add_scalar("zero", 0, step)
            writer.add_scalar("infinite", -math.inf, step)
    assert ours(tmp_path) == ours(next(tmp_path.iterdir())) == theirs(tmp_path)


def test_scalars_in_tensors_are_read_though_only_the_first_names_its_plugin(tmp_path):
    def bare(value):
        return Summary(value=[{"tag": "loss", "tensor": make_tensor_proto(value)}])

    packed = {"dtype": 1, "tensor_content": struct.pack("<f", 4)}
    brain = {"dtype": 14, "half_val": [0x40A0]}
    others = [Summary(value=[{"tag": "loss", "tensor": tensor}]) for tensor in (packed, brain)]
    numbers = [bare(np.float64(0.1)), bare(np.float16(2)), bare(np.int64(3))]
    write_events(tmp_path, [scalar_pb("loss", 0.5), *numbers, *others])
    assert [value for _, value, _ in ours(tmp_path)["loss"]] == [0.5, 0.1, 2, 3, 4, 5]


def test_a_restart_supersedes_later_steps_as_in_tensorboard(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in range(10):
            writer.add_scalar("loss", 9, step)
            writer.add_text("note", "early", step)
    write(tmp_path, range(4, 7), purge_step=4).rename(tmp_path / "events.out.tfevents.9999999999")
    assert ours(tmp_path) == theirs(tmp_path)
    assert [step for step, _, _ in ours(tmp_path)["loss"]] == list(range(7))
    assert [item.step for item in vitals.load(tmp_path).media()] == [0, 1, 2, 3]


def test_a_file_cut_anywhere_gives_its_whole_records_in_silence(tmp_path):
    file = write(tmp_path, range(3))
    data, whole = file.read_bytes(), ours(file)["loss"]
    counts = set()
    for size in range(len(data)):
        file.write_bytes(data[:size])
        points = ours(file).get("loss", [])
        assert points == whole[: len(points)]
        counts.add(len(points))
    assert counts == {0, 1, 2}


def test_any_wrong_byte_is_reported_and_costs_one_record(tmp_path):
    file = write(tmp_path, range(4))
    data, whole = file.read_bytes(), ours(file)["loss"]
    for at in range(len(data)):
        file.write_bytes(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        with pytest.warns(VitalsWarning, match=f"{file.name} is damaged"):
            points = ours(file)["loss"]
        assert set(points) <= set(whole)
        assert len(points) >= 3


def test_a_file_with_no_event_in_it_is_an_error(tmp_path):
    (tmp_path / "events.out.tfevents.1.host").write_text("version https://git-lfs.github.com/")
    with pytest.raises(ReadError, match="No event can be read"):
        vitals.load(tmp_path)


def test_only_tags_that_subfolders_share_are_prefixed(tmp_path):
    write(tmp_path / "train", range(3))
    write(tmp_path / "train", range(3), "lr")
    write(tmp_path / "validation", range(3))
    assert set(ours(tmp_path)) == {"train/loss", "validation/loss", "lr"}
    assert set(ours(tmp_path / "train")) == {"loss", "lr"}


def test_the_subfolders_of_add_scalars_and_add_hparams_are_part_of_the_run(tmp_path):
    config = {"lr": 0.1, "layers": 3, "optimizer": "adam", "amp": True}
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalars("loss", {"train": 1, "val": 2}, 0)
        writer.add_hparams(config, {"best": 0.5})
    assert set(ours(tmp_path)) == {"loss_train/loss", "loss_val/loss", "best"}
    assert vitals.load(tmp_path).config == config


def test_folders_of_ranks_are_ranks(tmp_path):
    for rank in range(2):
        write(tmp_path / f"rank{rank}", range(2))
    table = vitals.load(tmp_path).metrics("loss")
    assert (table["step"].to_pylist(), table["rank"].to_pylist()) == ([0, 0, 1, 1], [0, 1, 0, 1])


def test_media_have_the_data_of_logged_ones(tmp_path):
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    values = np.arange(100.0)
    with SummaryWriter(tmp_path) as writer:
        writer.add_image("picture", pixels, 1, dataformats="HWC")
        writer.add_histogram("weights", values, 2, bins=4)
        writer.add_text("note", "héllo", 3)
        writer.add_pr_curve("pr", np.array([0, 1, 1]), np.array([0.1, 0.3, 0.9]), 4, 3)
        writer.add_tensor("matrix", torch.eye(2), 5)
        writer.add_audio("sound", torch.zeros(10), 6)
    recording = vitals.load(tmp_path)
    image, histogram, text, curve, *_ = recording.media()
    assert np.array_equal(image.data["pixels"], pixels[None])
    counts, edges = np.histogram(values, 4)
    assert histogram.data["edges"].tolist() == edges.tolist()
    assert histogram.data["counts"].tolist() == counts.tolist()
    assert [histogram.data[key] for key in ("count", "max", "sum")] == [100, 99, 4950]
    assert (text.name, text.step, dict(text.data)) == ("note", 3, {"text": "héllo"})
    assert curve.data["thresholds"].tolist() == [0, 0.5, 1]
    assert (curve.data["tp"].tolist(), curve.data["fp"].tolist()) == ([2, 1, 0], [1, 0, 0])
    assert recording.media("matrix")[0].data["values"].tolist() == [[1, 0], [0, 1]]
    assert "sound" in {gap["name"] for gap in recording.coverage}

    next(tmp_path.iterdir()).write_bytes(bytes(10_000))
    with pytest.raises(ReadError, match="Cannot read the image"):
        image.data["pixels"]


def test_histograms_of_tensorflow_2_are_read(tmp_path):
    write_events(tmp_path, [histogram_pb("weights", np.arange(9.0), buckets=2)])
    (item,) = vitals.load(tmp_path).media(kind="histogram")
    assert (item.data["edges"].tolist(), item.data["counts"].tolist()) == ([0, 4, 8], [4, 5])


def test_a_live_folder_is_read_again_when_it_grows(tmp_path):
    write(tmp_path, range(2))
    recording = vitals.load(tmp_path)
    assert (recording.metrics().num_rows, recording.findings) == (2, [])
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", math.nan, 2)
    assert recording.metrics().num_rows == 3
    assert [(finding.kind, finding.step) for finding in recording.findings] == [("nonfinite", 2)]


def test_steps_that_go_back_unmarked_are_kept_and_pointed_out(tmp_path):
    write(tmp_path, [0, 1, 2, 0, 1])
    assert ours(tmp_path) == theirs(tmp_path)
    assert "steps go back" in vitals.load(tmp_path).coverage[1]["reason"]
