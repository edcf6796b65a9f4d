import csv
import io
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from recorded import finding, output_of, record, start
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tensorvitals as vitals
from tensorvitals.cli import main
from tensorvitals.core.records import MetricsRecord
from tensorvitals.core.utils import table_export

pytestmark = pytest.mark.filterwarnings("ignore:::tensorboard")

VALUES = (0.1 + 0.2, -1e-300, 5e-324, -0.0, 1e308, math.inf, -math.inf, math.nan)
FORMULAS = ("=1+1", "+a", "-a", "@a", "\ta", "\ra", " =a")


@pytest.fixture
def export(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["export", *map(str, arguments)])
        captured = capsys.readouterr()
        assert stop.value.code == status, captured.err
        return captured.err if status else captured.out

    return run


@pytest.fixture
def run(tmp_path):
    writer = start(tmp_path / "vitals", world_size=1)
    record(writer, range(5))
    writer.add_metrics(MetricsRecord(5, 1.5, tuple(f"odd/{n}" for n in range(len(VALUES))), VALUES))
    writer.add_finding(finding(message='=NaN, "here"\nmore', samples=[1], sample_ids=["a", 2]))
    writer.close("finished", last_step=5)
    return writer.path


def logged(values, **options):
    with vitals.start(**options) as run:
        run.log(values)
    return run.path


def csv_rows(contents):
    return list(csv.DictReader(io.StringIO(contents, newline="")))


def json_rows(contents):
    return [json.loads(line, parse_constant=pytest.fail) for line in contents.splitlines()]


def bits(values):
    return [float(value).hex() for value in values]


def test_floats_come_back_exactly_in_every_format(export, run):
    rows = csv_rows(export("--name", "odd/*"))
    assert list(rows[0]) == ["step", "name", "value", "time", "rank"]
    assert bits(row["value"] for row in rows) == bits(VALUES)
    assert [row["value"] for row in rows[1::5]] == ["-1e-300", " -inf"]
    values = [row["value"] for row in json_rows(export("--format", "jsonl", "--steps", "5"))]
    assert bits(values) == bits(VALUES)
    assert values[-3:] == ["Infinity", "-Infinity", "NaN"]
    assert export(run, "-o", "out/all.parquet") == "Wrote 13 rows to out/all.parquet.\n"
    assert bits(pyarrow.parquet.read_table("out/all.parquet")["value"][5:].to_pylist()) == bits(
        VALUES
    )


def test_no_text_in_a_csv_is_a_formula_and_excel_is_told_the_encoding(export):
    harmless = ('a,"b"\nc', "a-b", "损失")
    logged(dict.fromkeys(FORMULAS + harmless, -1))
    export("-o", "out.CSV")
    contents = Path("out.CSV").read_bytes()
    assert contents.startswith(b"\xef\xbb\xbfstep,")
    assert export().encode() == contents
    rows = csv_rows(contents.decode("utf-8-sig"))
    assert [row["name"] for row in rows] == [*(f"'{name}" for name in FORMULAS), *harmless]
    assert {row["value"] for row in rows} == {"-1.0"}
    assert [row["name"] for row in json_rows(export("--format", "jsonl"))] == [*FORMULAS, *harmless]


def test_a_terminal_is_sent_no_control_characters(export, monkeypatch):
    logged({"\x1b[2J": 1})
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\\x1b[2J" in export()


def test_statistics_keep_both_modes_and_whole_fingerprints(export, run):
    expected = vitals.load(run).stats("head", steps=[1, 3], mode=None).to_pylist()
    chosen = ("--table", "stats", "--name", "head", "--steps", "1,3")
    assert json_rows(export(*chosen, "--format", "jsonl")) == expected
    rows = csv_rows(export(*chosen))
    assert [row["fingerprint"] for row in rows] == [hex(row["fingerprint"]) for row in expected]
    assert {row["mode"] for row in rows} == {"train", "eval"}


def test_findings(export, run):
    (row,) = csv_rows(export("--table", "findings"))
    assert (row["message"], row["samples"], row["op"]) == ('\'=NaN, "here"\nmore', "[1]", "")
    (row,) = json_rows(export("--table", "findings", "--format", "jsonl", "--name", "st*"))
    assert (row["sample_ids"], row["op"]) == (["a", "2"], None)
    export("--table", "findings", "-o", "found.parquet")
    assert pyarrow.parquet.read_table("found.parquet").to_pylist() == [row]
    assert not csv_rows(export("--table", "findings", "--steps", "4"))


@pytest.mark.parametrize("table", ["metrics", "stats", "findings"])
def test_an_empty_run_gives_a_header(export, table):
    vitals.start().close()
    assert export("--table", table, "--steps", "0-9").count("\n") == 1


def test_tensorboard_gets_metrics_media_and_config(export):
    media = {"image": vitals.Image(np.eye(5)), "words": vitals.Embedding(np.eye(2), "ab")}
    path = logged({"loss": math.nan, "x": 2} | media, config={"lr": 1})
    export("--format", "tensorboard", "-o", "tb")
    assert "--force" in export("--format", "tensorboard", "-o", "tb", status=2)
    export("--format", "tensorboard", "-o", "tb", "--force")
    events = EventAccumulator("tb").Reload()
    (x,) = events.Scalars("x")
    assert (x.value, x.wall_time) == (2, vitals.load(path).metrics("x")["time"][0].as_py())
    assert events.Tags()["images"] == ["image"]
    assert {"findings/nonfinite", "_hparams_/session_start_info"} <= {*events.Tags()["tensors"]}
    assert "words:00000" in Path("tb/projector_config.pbtxt").read_text()
    assert sorted(path.name for path in Path().iterdir()) == ["tb", "vitals"]


def test_tensorboard_gets_a_folder_for_each_rank(export, tmp_path):
    for rank in (0, 1):
        writer = start(tmp_path / "vitals", rank=rank, world_size=2, resume=bool(rank), step=0)
        for step in (0, 1, 1):
            writer.add_metrics(MetricsRecord(step, 1.0, ("x",), (rank,)))
        writer.close("finished", last_step=1)
    export("--format", "tensorboard", "-o", "tb")
    for rank in (0, 1):
        events = EventAccumulator(f"tb/rank{rank}").Reload().Scalars("x")
        assert [(e.step, e.value) for e in events] == [(0, rank), (1, rank), (1, rank)]


def test_nothing_is_replaced_unasked_and_no_folder_of_the_users_at_all(export, run):
    Path("mine").mkdir()
    (file := Path("mine/out.csv")).write_text("mine")
    assert "--force" in export("-o", file, status=2)
    assert "not a file" in export("-o", "mine", "--format", "csv", "--force", status=2)
    assert "alone" in export("-o", "mine", "--format", "tensorboard", "--force", status=2)
    assert file.read_text() == "mine"
    export("-o", file, "--force")
    assert file.read_text().startswith("step,")


def test_a_failure_halfway_leaves_the_earlier_file(export, run, monkeypatch):
    def fill_the_disk(table):
        yield "step"
        raise OSError(28, "No space left on device")

    Path("out.csv").write_text("mine")
    monkeypatch.setitem(table_export.CHUNKS, "csv", fill_the_disk)
    assert "Cannot write out.csv: No space" in export("-o", "out.csv", "--force", status=2)
    assert Path("out.csv").read_text() == "mine"
    assert sorted(path.name for path in Path().iterdir()) == ["out.csv", "vitals"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o out.xlsx", "--format csv|jsonl|parquet|tensorboard"),
        ("--format xlsx", "xlsx"),
        ("--format parquet", "with -o"),
        ("--format tensorboard -o tb --table stats", "Leave out --table"),
        ("--format tensorboard -o tb --steps last", "0,5-8"),
        ("nowhere -o out.csv", "nowhere"),
    ],
)
def test_a_wrong_call_names_its_cause_and_writes_nothing(export, run, arguments, cause):
    assert cause in export(*arguments.split(), status=2)
    assert [path.name for path in Path().iterdir()] == ["vitals"]


def test_a_closed_pipe_is_quiet(run):
    command = [sys.executable, "-m", "tensorvitals", "export", run]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0


def test_exporting_imports_no_torch(run, tmp_path):
    code = """
from tensorvitals.cli import main
try:
    main(["export", sys.argv[1], "--format", "tensorboard", "-o", sys.argv[2]])
finally:
    print("torch" in sys.modules)
"""
    assert output_of(code, run, tmp_path / "tb").endswith("False\n")


def test_another_tools_log_is_exported_and_never_overwritten(export):
    Path("log.csv").write_text("step,loss\n0,2.5\n1,1.5\n")
    assert [row["value"] for row in json_rows(export("log.csv", "--format", "jsonl"))] == [2.5, 1.5]
    export("log.csv", "--format", "tensorboard", "-o", "tb")
    assert [event.value for event in EventAccumulator("tb").Reload().Scalars("loss")] == [2.5, 1.5]
    assert "being exported" in export("log.csv", "-o", "log.csv", "--force", status=2)
