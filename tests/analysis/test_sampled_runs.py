"""Reading runs in which most steps have only the weights' gradients, as on a GPU."""

import numpy as np
import pytest
import recorded
import torch
from training import Training, mlp

import tensorvitals as vitals
from tensorvitals.analysis.layer_map import layer_map
from tensorvitals.analysis.report import build_report
from tensorvitals.core.records import SeriesKey
from tensorvitals.store import RunReader

pytestmark = pytest.mark.usefixtures("one_step_in_16")


def record(folder, steps, odd_batch_at=None):
    def data(t):
        return torch.randn(64, 4) + 0.01 * (t.index == odd_batch_at)

    training = Training(mlp, optimizer=lambda m: torch.optim.Adam(m.parameters(), 1e-4), data=data)
    return training.record(steps, dir=folder, audit=False)


def test_the_report_says_what_was_sampled_and_uses_the_read_steps(tmp_path):
    path = record(tmp_path, 76).path
    report = build_report(path)
    assert "read in one step of 16" in report.uncovered[0].reason
    assert "update" in {layer.signal for layer in report.layers}
    assert layer_map(RunReader(path)).first.tolist() == [*range(33), 48, 64]


def test_diff_does_not_blame_what_it_did_not_read(tmp_path):
    usual = record(tmp_path, 50)
    assert vitals.diff(usual, record(tmp_path, 50)).verdict == "identical"
    diff = vitals.diff(usual, record(tmp_path, 50, odd_batch_at=40))
    assert (diff.first.step, diff.first.signal, diff.cause) == (40, "weight_grad", "unknown")
    assert "layers were not read" in diff.explanation[0]


def test_a_shard_that_one_rank_read_alone_is_not_shown_as_the_weight(tmp_path):
    series = [SeriesKey("w", "weight_grad", 0, "train"), SeriesKey("w", "weight", 0, "train")]
    writers = [
        recorded.start(tmp_path, series=series, rank=r, world_size=2, job="a") for r in (0, 1)
    ]
    for rank, writer in enumerate(writers):
        placement = {"rank": rank, "batch": rank, "shards": {"w": f"{rank}/2"}}
        writer.add_event("fact", {"kind": "placement", "step": 0, "data": placement})
        shard = np.arange(4.0) + rank
        writer.add_rows(recorded.rows_of(0, [shard, shard]))
        writer.add_rows(recorded.rows_of(1, [shard, shard][: 1 + rank]))
    writers[1].add_event("fact", {"kind": "extra_read", "step": 1, "data": {}})
    for writer in writers:
        writer.close("finished", last_step=1, error=None)
    rows = (
        vitals.load(writers[0].path)
        .stats(merge_ranks=True)
        .select(["step", "signal", "count"])
        .to_pylist()
    )
    expected = [(0, "weight_grad", 8), (0, "weight", 8), (1, "weight_grad", 8)]
    assert [tuple(row.values()) for row in rows] == expected
