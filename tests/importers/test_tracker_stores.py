"""The folders and databases of W&B and MLflow, which reading must leave as they are."""

import math
import sqlite3
import sys
from contextlib import closing

import pytest
from tracker_files import MLFLOW_FILES, database_with, wandb_file

import tensorvitals as vitals
from tensorvitals.analysis.listing import list_runs
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.dashboard.run_registry import RunRegistry

VALUES = [2.5, math.nan, math.inf, -math.inf, 0.125]


def series(path, name="loss"):
    return [(r["step"], repr(r["value"])) for r in vitals.load(path).metrics(name).to_pylist()]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.mark.slow
def test_what_wandb_wrote_comes_back(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    config = {"lr": 0.1, "api_key": "c0ffee1234567890"}
    try:
        with wandb.init(dir=tmp_path, mode="offline", name="first", config=config) as run:
            for step, value in enumerate(VALUES):
                row = {"loss": value, "eval": {"acc": 0.5}, "text": "x" * 40_000}
                run.log(row | {"weights": wandb.Histogram([1, 2])}, step=10 * step)
    finally:
        wandb.teardown()
    recording = vitals.load(tmp_path)
    assert series(tmp_path) == [(10 * step, repr(value)) for step, value in enumerate(VALUES)]
    assert set(recording.metrics()["name"].to_pylist()) == {"loss", "eval.acc"}
    assert recording.manifest["name"] == "first"
    assert recording.manifest["config"] == {"lr": 0.1, "api_key": "***"}
    assert len(list_runs(tmp_path)) == 1


def test_a_cut_or_damaged_wandb_file_gives_the_rest(tmp_path):
    rows = [{"_step": i, "train/global_step": 5 * i, "loss": i, "x": "x" * 9000} for i in range(12)]
    data = wandb_file(rows)
    path = tmp_path / "run-a.wandb"
    path.write_bytes(data[:-100])
    assert series(tmp_path) == [(5 * i, repr(float(i))) for i in range(11)]
    path.write_bytes(data[:10_000] + b"?" + data[10_001:])
    with pytest.warns(VitalsWarning, match="checksum"):
        assert [step // 5 for step, _ in series(path)] == [0, *range(4, 12)]


def test_without_wandb_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb.proto.wandb_internal_pb2", None)
    (tmp_path / "run-a.wandb").touch()
    with pytest.raises(ReadError, match=r"tensorvitals\[wandb\]"):
        vitals.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["mlruns", "mlflow.db"])
def test_what_mlflow_wrote_comes_back(tmp_path, monkeypatch, store):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    path = tmp_path / store
    client = mlflow.MlflowClient(f"sqlite:///{path}" if path.suffix else path.as_uri())
    experiment = client.create_experiment("one")
    kept, deleted = (client.create_run(experiment, run_name=n).info.run_id for n in ("a", "b"))
    client.log_param(kept, "lr", 0.1)
    for step, value in enumerate(VALUES):
        client.log_metric(kept, "train/loss", value, step=10 * step)
    client.log_metric(deleted, "train/loss", 9.0)
    client.delete_run(deleted)
    before = snapshot(tmp_path)
    assert series(path, "train/loss") == [(10 * i, repr(x)) for i, x in enumerate(VALUES)]
    assert vitals.load(tmp_path).manifest["name"] == "a"
    assert vitals.load(path).manifest["config"] == {"lr": "0.1"}
    assert len(list_runs(tmp_path)) == 1
    assert snapshot(tmp_path) == before


def test_a_file_store_is_read_without_its_half_written_line(tmp_path):
    write(tmp_path, MLFLOW_FILES)
    assert series(tmp_path, "train/loss") == [(0, "2.5"), (10, "nan")]
    assert series(tmp_path, "acc") == [(0, "0.25"), (1, "0.5")]


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_each_run_of_a_database_can_be_chosen(tmp_path, capsys, journal):
    path = tmp_path / "mlflow.db"
    path.write_bytes(database_with({"z" * 32: ("old", 2.0), "a" * 32: ("new/er", 1.0)}))
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"pragma journal_mode={journal}")
    before = snapshot(tmp_path)
    assert [(run.name, run.loss) for run in list_runs(tmp_path)] == [
        ("mlflow.db/old-zzzzzzzz", 2.0),
        ("mlflow.db/new_er-aaaaaaaa", 1.0),
    ]
    assert series(path) == [(3, "1.0")]
    assert str(path / "old-zzzzzzzz") in capsys.readouterr().err
    for name in ("old-zzzzzzzz", "old", "z" * 32):
        assert series(path / name) == [(3, "2.0")]
    with pytest.raises(ReadError, match="no runs called other"):
        vitals.load(path / "other")
    for served in (tmp_path, path, path / "old"):
        registry = RunRegistry(served)
        reader = registry.open(registry.entries()[0].name)
        assert reader.rows("metrics")["value"].to_pylist() == [2.0]
    assert snapshot(tmp_path) == before


def test_another_programs_database_is_skipped_or_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "study.db")) as connection:
        connection.execute("create table trials (number)")
    assert list_runs(tmp_path) == []
    with pytest.raises(ReadError, match="as MLflow's database"):
        vitals.load(tmp_path / "study.db")
