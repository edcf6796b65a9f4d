"""CSV and JSON logs, from their real writers and as people save them."""

import json
import math

import pytest

import tensorvitals as vitals
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils.console import VitalsWarning

CLEAN = "step,loss,val_loss\n0,2.5,\n500,1.125,nan\n1000,0.5,-0.25\n"
EXPECTED = [
    (0, "loss", "2.5"),
    (500, "loss", "1.125"),
    (500, "val_loss", "nan"),
    (1000, "loss", "0.5"),
    (1000, "val_loss", "-0.25"),
]
ROWS = [
    {"step": 0, "loss": 2.5, "val_loss": None},
    {"step": 500, "loss": 1.125, "val_loss": math.nan},
    {"step": 1000, "loss": 0.5, "val_loss": -0.25},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def load(contents, name="log.csv"):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return vitals.load(tmp_path / name)

    return load


def points(recording):
    return [(r["step"], r["name"], repr(r["value"])) for r in recording.metrics().to_pylist()]


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "legacy encoding": f"Résultats\n{CLEAN}".encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "padded": CLEAN.replace(",", "  ,   "),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "# step loss val_loss\n0  2.5 -\n500 1.125 nan\n 1000 0.5 -0.25\n",
    "decimal commas": EUROPEAN,
    "commas and points": EUROPEAN.replace("0,25", "0.25"),
    "thousands": EUROPEAN.replace("1000", "1.000"),
    "quoted thousands": CLEAN.replace("1000", '"1,000"'),
    "sep line": f"sep=;\n{EUROPEAN}",
    "title": f"Loss by step, second try\nlr,0.1\n\n{CLEAN}",
    "comments": CLEAN.replace("\n500", "\n# resumed, at last\n500"),
    "empty rows and columns": CLEAN.replace("\n", ",,\n,,,,\n"),
    "not available": CLEAN.replace("2.5,", "2.5,NA"),
    "repeated header": CLEAN.replace("\n500", "\nstep,loss,val_loss\n500"),
    "changed header": "step,loss\n0,2.5\nloss,val_loss,step\n1.125,nan,500\n0.5,-0.25,1000\n",
    "no last line end": CLEAN.rstrip(),
    "torn row": f"{CLEAN}1500,0.4",
    "torn number": f"{CLEAN}1500,0.4,1e-",
    "zeros after a crash": CLEAN + "\0" * 100,
    "index": ",step,loss,val_loss\n0,0,2.5,\n1,500,1.125,nan\n2,1000,0.5,-0.25\n",
    "text column": CLEAN.replace("\n", ",note\n"),
    "tensors": CLEAN.replace("0.5,", "\"tensor(0.5, device='cuda:0')\","),
    "long": "Step,Tag,Value\n" + "".join(f"{s},{n},{v}\n" for s, n, v in EXPECTED),
    "lines": LINES,
    "lines in utf-16": LINES.replace("\n", "\r\n").encode("utf-16"),
    "torn line": f'{LINES}{{"step": 1500, "lo',
    "nan as text": LINES.replace("NaN", '"NaN"'),
    "nan as Python prints it": LINES.replace("NaN", "nan"),
    "list": json.dumps(ROWS, indent=2),
    "lists": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_result_of_the_clean_one(load, form):
    assert points(load(SAVED[form])) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("padding", ["", "\0" * 64, "\x1a"], ids=["none", "zeros", "ctrl-z"])
def test_names_with_accents_are_kept_in_each_encoding(load, encoding, padding):
    contents = f"step,précision\n0,0.5\n{padding}".encode(encoding)
    assert points(load(contents)) == [(0, "précision", "0.5")]


def test_a_log_that_ends_within_a_character_keeps_its_names(load):
    contents = '{"step": 0, "损失": 2}\n{"step": 1, "损失": 1}\n{"step": 2, "损'.encode()[:-1]
    assert points(load(contents)) == [(0, "损失", "2.0"), (1, "损失", "1.0")]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "is empty"),
        ("0,2.5\n1,2.4\n", "no row of column names"),
        ("Dear diary,\nnothing converged.\n", "no row of column names"),
        ("step,loss\n0,2,5\n", "line 2: there are 3 cells under 2"),
        ('step,loss\n0,"1,234"\n', "line 2: the comma in '1,234'"),
        ("step,loss,loss\n0,1,2\n", "two columns are called 'loss'"),
        ("step,loss\n0.5,1\n", "a step is a whole number"),
        ("step,loss\n0,1.5 nats\n", "loss is '1.5 nats'"),
        (b"PK\x03\x04....", "Save the log as CSV"),
        (b"\x80\x02\x00\x00\x01", "is not text"),
        ('{"log_history": [{"step": 1, "lo', "ends in the middle"),
        ('[{"step": 1,}]', "line 1, column"),
        ("[1, 2]", "no log"),
        ("[" * 100_000, "JSON"),
    ],
    ids=lambda case: repr(case)[:30],
)
def test_what_cannot_be_read_names_the_cause(load, contents, cause):
    with pytest.raises(ReadError, match=cause):
        load(contents)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (CLEAN.replace("2.5,", "2.5,#DIV/0!"), "line 2 has '#DIV/0!' for val_loss"),
        (f"{CLEAN}mean,1.4,0\n", "line 5 has 'mean' for step"),
        (LINES.replace("\n", '\n{"step": 3, "lo\n', 1), "line 2 is not a JSON object"),
    ],
)
def test_a_stray_cell_or_line_is_reported_and_the_rest_is_read(load, contents, cause):
    with pytest.warns(VitalsWarning, match=cause):
        assert points(load(contents)) == EXPECTED


def reasons(recording):
    return {gap["name"]: gap["reason"] for gap in recording.coverage}


@pytest.mark.parametrize(
    ("contents", "column", "last"),
    [
        ("step,lr,loss\n0,1,2.3026\n1,1,2.1734\n2,1,2.0", "loss", (2, "lr", "1.0")),
        ("step,lr,loss\n0,1,12.30\n1,1,12.17\n2,1,1", "loss", (2, "lr", "1.0")),
        ("step;lr;loss\n0;1;2,302\n1;1;2,173\n2;1;2,", "loss", (2, "lr", "1.0")),
        ("step,loss,lr\n0,3,0.001\n1,2,0.0001\n2,1,9.8765", "lr", (2, "loss", "1.0")),
        ("loss,step\n3,0\n2,500\n1,10", "step", (500, "loss", "2.0")),
        ("#" * 4069 + "\nstep,lr,loss\n0,1,2\n1,1,1.5", "loss", (1, "lr", "1.0")),
    ],
    ids=["decimals", "no point", "comma", "exponent", "step", "at a block's end"],
)
def test_a_last_number_that_may_be_cut_is_left_out_with_a_reason(load, contents, column, last):
    assert points(recording := load(contents))[-1] == last
    assert "may be cut off" in reasons(recording)[column]
    assert column not in reasons(load(f"{contents}\n"))


@pytest.mark.parametrize(
    "cells",
    [["10.25", "9.75"], ["2.5", "1.125", "0.5"], ["2.302", '"2.1"'], ["2.302", "inf"], ["2.5"]],
)
def test_a_spreadsheet_with_no_last_line_end_keeps_its_last_number(load, cells):
    recording = load("step,loss" + "".join(f"\n{step},{cell}" for step, cell in enumerate(cells)))
    assert points(recording)[-1] == (len(cells) - 1, "loss", cells[-1].strip('"'))


@pytest.mark.parametrize(
    ("contents", "steps"),
    [
        ("loss\n3\n2\n1\n", [0, 1, 2]),
        ("epoch,loss\n1/3,3\n2/3,2\n3/3,1\n", [1, 2, 3]),
        ("epoch,loss\n0.5,3\n1.0,2\n", [0, 1]),
        ("epoch,step,loss\n0,0,4\n0,1,3\n1,0,2\n1,1,1\n", [0, 1, 2, 3]),
        ("epoch,batch,loss\n1,10,4\n1,20,3\n2,10,2\n", [10, 20, 30]),
        ('{"step": 7, "loss": 2}\n{"val": {"loss": 1}}\n', [7, 7]),
        ("step,loss\n", []),
    ],
)
def test_steps_come_from_the_step_or_the_epoch_or_the_row(load, contents, steps):
    recording = load(contents)
    assert [step for step, _, _ in points(recording)] == steps
    assert recording.findings == []


def test_a_time_is_the_clock_unless_it_goes_up_and_down(load):
    dated = load("step,time,loss\n0,1970-01-02T00:00:00Z,1\n").metrics()
    assert dated["time"].to_pylist() == [86400]
    assert load("step,time,loss\n0,0.3,1\n1,0.2,1\n").metrics("time").num_rows == 2


def test_a_download_from_tensorboard_is_named_after_its_tag(load):
    recording = load("Wall time,Step,Value\n1700000000.5,3,2\n", "run-a-tag-train_loss (1).csv")
    assert recording.metrics().to_pylist() == [
        {"step": 3, "name": "train_loss", "value": 2, "time": 1700000000.5, "rank": 0}
    ]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_an_export_reads_back_as_the_same_metrics(tmp_path, suffix):
    from tensorvitals.cli import main

    with vitals.start(dir=tmp_path, rules=[]) as run:
        for value in (0.1, math.nan, math.inf, -math.inf, -1e-300):
            run.log(dict.fromkeys(["=1+1", "-x", "'a", 'é,"b";', "step", "nan", "1,5"], value))
    file = tmp_path / f"exported.{suffix}"
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(run.path), "--format", suffix, "-o", str(file)])
    exported, original = (vitals.load(path).metrics().to_pylist() for path in (file, run.path))
    assert repr(exported) == repr(original)


def test_lightnings_csv_logger_is_read(tmp_path):
    from lightning.fabric.loggers import CSVLogger

    logger = CSVLogger(tmp_path)
    for step in range(4):
        logger.log_metrics({"train_loss": 4 - step, "epoch": step // 2}, step)
    logger.log_metrics({"val_loss": 0.5, "epoch": 1}, 3)
    logger.finalize("success")
    recording = vitals.load(tmp_path)
    assert points(recording)[-2:] == [(3, "train_loss", "1.0"), (3, "val_loss", "0.5")]
    assert (recording.name, recording.epochs) == ("version_0", [(1, 1), (2, 3)])


def test_a_trainers_folder_is_read_from_its_last_checkpoint(tmp_path):
    from transformers.trainer_callback import TrainerState

    history = [{"step": step, "epoch": step / 40, "loss": 1 / step} for step in range(10, 101, 10)]
    for step in (90, 100):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        state = TrainerState(max_steps=200, log_history=history[: step // 10])
        state.save_to_json(folder / "trainer_state.json")
    recording = vitals.load(tmp_path)
    assert points(recording) == [(row["step"], "loss", repr(row["loss"])) for row in history]
    assert (recording.epochs, recording.config["max_steps"]) == ([(1, 40), (2, 80)], 200)


def test_tensorpacks_stats_are_read(load, tmp_path):
    rows = [{"epoch_num": n, "global_step": 50 * n, "a/b": math.nan, "time": n} for n in range(3)]
    load(json.dumps(rows), "stats.json")
    recording = vitals.load(tmp_path)
    assert points(recording)[-2:] == [(100, "a/b", "nan"), (100, "time", "2.0")]
    assert recording.epochs == [(1, 50), (2, 100)]


def test_a_live_file_is_read_again_when_it_grows(load, tmp_path):
    recording = load("step,loss,val_loss\n")
    (tmp_path / "log.csv").write_text(CLEAN)
    assert points(recording) == EXPECTED


def test_training_and_validation_rows_that_share_columns_become_separate_metrics(load):
    recording = load("step,phase,loss\n0,train,2.0\n0,val,3.0\n1,train,1.0\n1,val,2.5\n")
    assert points(recording) == [
        (0, "train/loss", "2.0"),
        (0, "val/loss", "3.0"),
        (1, "train/loss", "1.0"),
        (1, "val/loss", "2.5"),
    ]
