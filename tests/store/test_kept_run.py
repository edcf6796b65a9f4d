"""The run of format 1 that is kept, against a NumPy twin of the training that made it."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures.make_every_kind import DUMP, FAULT, KEPT, LAST, PROFILE, RESUME, make
from recorded import describe, record, start

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.core.records import MEDIA_KINDS
from tensorvitals.store import RunReader
from tensorvitals.store.format.schemas import SCHEMAS

LR = 2**-8
RANKS = (0, 1)


@pytest.fixture(scope="module", params=["kept", pytest.param("new", marks=pytest.mark.slow)])
def recording(request, tmp_path_factory):
    is_kept = request.param == "kept"
    return vitals.load(KEPT if is_kept else make(tmp_path_factory.mktemp("made") / "run"))


@pytest.fixture(scope="module")
def twin():
    """Each tensor by (name, signal), and the loss, for each (step, rank)."""
    weight, bias, known = np.arange(1.0, 7.0).reshape(2, 3) / 8, np.ones(2), {}
    for step in range(LAST + 1):
        of_weight, of_bias = 0, 0
        for rank in RANKS:
            x = 1 + (np.arange(12).reshape(4, 3) + step + 2 * rank) % 5 / 4
            if (step, rank) == (FAULT, 0):
                x[2] = -8
            hidden = x @ weight.T + bias
            root = np.sqrt(np.where(hidden < 0, np.nan, hidden))
            of_root = 2 * (root - 2) / root.size
            of_hidden = of_root / (2 * root)
            of_weight, of_bias = of_weight + of_hidden.T @ x / 2, of_bias + of_hidden.sum(0) / 2
            known[step, rank] = {
                "loss": np.mean((root - 2) ** 2),
                ("", "input"): x,
                ("fc", "output"): hidden,
                ("fc", "output_grad"): of_hidden,
                **{(name, "output"): root for name in ("root", "")},
                **{(name, "output_grad"): of_root for name in ("root", "")},
            }
        for name, value, gradient in (("fc.weight", weight, of_weight), ("fc.bias", bias, of_bias)):
            for rank in RANKS:
                known[step, rank] |= {(name, "weight"): value, (name, "weight_grad"): gradient}
                known[step, rank] |= {} if step == FAULT else {(name, "update"): -LR * gradient}
        if step != FAULT:
            weight, bias = weight - LR * of_weight, bias - LR * of_bias
    return known


def close_to(expected):
    return pytest.approx(expected, rel=1e-3, abs=1e-6, nan_ok=True)


def test_it_says_what_it_is_and_has_no_damage(recording):
    assert (recording.name, recording.state) == ("every-kind", "killed")
    assert recording.config == {"lr": LR, "note": "½"}
    assert recording.manifest["format_version"] == 1
    attempts = [(a["rank"], a["first_step"], a["state"]) for a in recording.manifest["attempts"]]
    assert attempts == [(r, *a) for r in RANKS for a in ((0, "finished"), (RESUME, "killed"))]
    assert recording.epochs == [(1, 99)]
    report = build_report(recording.path)
    assert (report.last_step, report.ranks, report.gaps) == (LAST, 2, [])
    assert (report.damaged, report.unchecked_files) == ({}, 0)


def test_statistics_whether_merged_sealed_live_or_open(recording, twin):
    seen = []
    for row in recording.stats().to_pylist():
        key, steps = (row["name"], row["signal"]), range(row["step"], row["last_step"] + 1)
        expected = describe(np.ravel([twin[step, row["rank"]][key] for step in steps]))
        assert {name: row[name] for name in expected} == close_to(expected), row
        assert row["calls"] == len(steps)
        seen += [(step, row["rank"], key) for step in steps]
    assert sorted(seen) == sorted((*at, key) for at in twin for key in twin[at] if key != "loss")
    validation = recording.stats("fc", mode="eval", ranks=1).to_pydict()
    assert (validation["step"][0] <= 99 <= validation["last_step"][0], validation["count"]) == (
        True,
        [8],
    )
    query = "select sum(calls)::int n from stats where name = 'fc.bias' and signal = 'weight'"
    assert recording.sql(query).to_pylist() == [{"n": len(twin)}]


def test_metrics_and_timings(recording, twin):
    losses = {(r["step"], r["rank"]): r["value"] for r in recording.metrics("loss").to_pylist()}
    assert losses == close_to({at: known["loss"] for at, known in twin.items()})
    attempts = recording.metrics("attempt")["value"].to_pylist()
    assert attempts == [step >= RESUME for step, _ in twin]
    timings = recording.timings().to_pylist()
    assert [(row["step"], row["rank"]) for row in timings] == list(twin)[:-2]
    assert all(0 < row["forward"] + row["backward"] < row["total"] for row in timings)


def test_histograms_and_units(recording, twin):
    steps = [0, 1, 2, 4, 8, 16, 32, 64, 128, *(RESUME + n for n in (0, 1, 2, 4, 8, 16))]
    bins = recording.histograms("", signal="input").to_pylist()
    for row in bins:
        x = twin[row["step"], row["rank"]]["", "input"]
        assert row["count"] == ((row["lower"] <= x) & (x < row["upper"])).sum()
    assert sum(row["count"] for row in bins) == 12 * len(RANKS) * len(steps)
    units = recording.units("fc").to_pylist()
    assert [row["step"] for row in units] == [step for step in steps for _ in range(4)]
    for row in units:
        values = twin[row["step"], row["rank"]]["fc", "output"][:, row["unit"]]
        assert (row["samples"], row["active"], row["abs_mean"]) == close_to((4, 1, values.mean()))


@pytest.mark.parametrize("rank", RANKS)
def test_media(recording, rank):
    found = {item.kind: item.data for item in recording.media(steps=99, ranks=rank)}
    assert found.keys() == set(MEDIA_KINDS)
    assert found["image"]["pixels"].tolist() == (np.arange(120).reshape(2, 4, 5, 3) + rank).tolist()
    assert found["image"]["caption"] == "ramps"
    assert (found["histogram"]["counts"].tolist(), found["histogram"]["sum"]) == ([1, 2, 1], 6)
    assert [found["pr_curve"][key].tolist() for key in ("tp", "fp")] == [[2, 1, 0], [1, 0, 0]]
    assert found["embedding"]["vectors"].tolist() == np.eye(3).tolist()
    assert found["embedding"]["labels"] == ["a", "b", "c"]
    assert found["text"]["text"] == f"rank {rank} says ½"
    assert found["tensor"]["values"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert found["tensor"]["dtype"] == "bfloat16"
    assert {"addmm", "sqrt"} < {node["op"] for node in found["graph"]["nodes"]}


def test_dumps_graph_and_profiles(recording, twin):
    tensors = recording.tensors()
    assert len(tensors) == 13 * len(RANKS)
    for tensor in tensors:
        assert tensor.value() == close_to(twin[DUMP, tensor.rank][tensor.name, tensor.signal])
    assert [node.name for node in recording.graph.nodes(source="train.py")] == ["root"]
    assert [(one.rank, one.first_step) for one in recording.profiles] == [
        (0, PROFILE),
        (1, PROFILE),
    ]
    for profile in recording.profiles:
        assert {(one.name, one.calls) for one in profile.modules} > {("fc", 1), ("root", 1)}
    for stored in RunReader(recording.path).profiles():
        assert "aten::sqrt" in {e["name"] for e in json.loads(stored.timeline())["traceEvents"]}


def test_finding_is_kept_found_again_and_replayed(recording):
    stored = recording.findings[0]
    for finding in (stored, vitals.check(recording.path)[0], vitals.replay(stored.incident)):
        assert (finding.kind, finding.step, finding.rank) == ("nonfinite", FAULT, 0)
        assert (finding.where, finding.op, finding.samples) == ("root", "sqrt", [2])
    assert Path(stored.incident) == recording.path / "incidents" / str(FAULT)


def test_samples_and_explanation(recording):
    rows = [
        (r["rank"], r["step"], r["label"], r["loss"], r["text"]) for r in recording.samples("val")
    ]
    each = [(0, 0.25, "x"), (1, 0.5, "y")]
    assert rows == [(r, 99, *row) for r in RANKS for row in (*each, (1, 1 + r, "z"))]
    assert recording.samples("val")[1]["image"].ravel().tolist() == list(range(60, 120))
    (guilty,) = recording.samples("incidents")
    assert (guilty["step"], guilty["input_0"].tolist()) == (FAULT, [-8] * 3)
    (explained,) = recording.samples("explanations")
    assert explained["probability"] == close_to(1 / (1 + np.exp(-5)))
    assert json.loads(explained["explanation"])["layers"][0]["boxes"] == [[0, 0, 4, 4]]


def test_it_stays_readable_when_a_statistic_is_added(monkeypatch):
    before = vitals.load(KEPT).stats()
    added = pa.field("kurtosis", pa.float64(), nullable=False)
    monkeypatch.setitem(SCHEMAS, "stats", SCHEMAS["stats"].insert(10, added))
    reader = RunReader(KEPT)
    rows = reader.rows("stats")
    assert np.isnan(rows["kurtosis"].to_numpy()).all()
    assert reader.damage == {}
    recording = vitals.load(KEPT)
    after = recording.stats().select(before.column_names)
    assert repr(after.to_pylist()) == repr(before.to_pylist())
    query = "select count(*) n from stats where coalesce(isnan(kurtosis), true)"
    assert recording.sql(query).to_pylist() == [{"n": rows.num_rows}]


def test_a_file_without_a_column_of_counts_is_damaged(monkeypatch):
    added = pa.field("negatives", pa.int64(), nullable=False)
    monkeypatch.setitem(SCHEMAS, "stats", SCHEMAS["stats"].append(added))
    reader = RunReader(KEPT, warn=False)
    reader.rows("stats", keep=lambda rows: np.zeros(rows.num_rows, bool))
    assert "it does not have the columns of stats" in reader.damage.values()


def test_it_can_be_resumed(tmp_path):
    before = vitals.load(KEPT).stats(ranks=0)
    shutil.copytree(KEPT, tmp_path / "run")
    writer = start(tmp_path, resume=True)
    record(writer, [writer.first_step])
    writer.close(last_step=writer.first_step)
    assert writer.first_step == LAST + 1
    after = vitals.load(tmp_path).stats(ranks=0, steps=range(LAST + 1))
    assert repr(after.to_pylist()) == repr(before.to_pylist())


def test_it_has_each_kind_of_segment_and_tells_nothing_of_the_machine_that_made_it():
    for pattern in ("stats/*by_1.*", "stats/*by_64.*", "stats/*.arrows", "open-step.arrows"):
        assert list(KEPT.rglob(pattern))
    for path in filter(Path.is_file, KEPT.rglob("*")):
        data = path.read_bytes()
        if path.suffix == ".gz":
            data = gzip.decompress(data)
        elif path.suffix == ".parquet":
            data = repr(pq.ParquetFile(path).read().to_pylist()).encode()
        assert not re.findall(rb"""["' ]/[a-z]+/[\w./-]+""", data), path
    attempts = vitals.load(KEPT).manifest["attempts"]
    assert {(one["host"], *one["command"], one["git"]) for one in attempts} == {
        ("host", "train.py", None)
    }
