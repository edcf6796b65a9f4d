"""The commands on other tools' logs, and which log a folder stands for."""

import json
import subprocess
import sys

import pytest
from torch.utils.tensorboard import SummaryWriter

import tensorvitals as vitals
from tensorvitals.cli import main

BROKEN = "step,loss\n0,2\n1,nan\n"


@pytest.fixture
def command(capsys):
    def command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, *capsys.readouterr()

    return command


def save(path, text=BROKEN):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def board(folder):
    with SummaryWriter(folder) as writer:
        writer.add_scalar("loss", 1, 0)
        writer.add_histogram("weights", 1, 0)
    return folder


def test_ls_lists_each_log_once_beside_our_runs(tmp_path, command):
    with vitals.start(dir=tmp_path, name="ours") as run:
        run.log(loss=1)
    board(run.path / "tensorboard")
    save(run.path / "stats.json", '[{"epoch_num": 1, "global_step": 1, "loss": 7}]')
    for folder in ("keras/train", "keras/validation", "runs/train_vgg", "runs/test2"):
        board(tmp_path / folder)
    save(tmp_path / "lightning_logs/version_0/metrics.csv")
    save(tmp_path / "by_hand.csv")
    save(tmp_path / "labels.csv", "image,label\na.png,3\n")
    save(tmp_path / "config.json", '{"epochs": 3, "loss": "mse"}')
    for folder in ("bert/checkpoint-1", "bert/checkpoint-2"):
        save(tmp_path / folder / "trainer_state.json", '{"log_history": []}')
    board(tmp_path / "bert/runs/today")

    status, out, _ = command("ls", tmp_path, "--json")
    assert status == 0
    assert sorted((run["name"], run["alarms"]) for run in json.loads(out)) == [
        ("bert", 0),
        ("by_hand.csv", 1),
        ("keras", 0),
        ("lightning_logs/version_0", 1),
        ("ours", 0),
        ("runs/test2", 0),
        ("runs/train_vgg", 0),
    ]
    assert vitals.load(tmp_path).state == vitals.load(run.path).state == "finished"
    assert vitals.load(run.path / "stats.json").metrics()["value"].to_pylist() == [7]
    for record in (run.path / "manifest.json", *run.path.glob("rank-0/*")):
        assert command("report", record)[0] == 2


def test_every_command_reads_a_log_and_writes_nothing(tmp_path, command):
    file = save(tmp_path / "log.csv")
    for path in (file, tmp_path):
        status, out, _ = command("check", path)
        assert (status, "NaN at step 1" in out) == (1, True)
        assert command("check", path, "--off", "nonfinite")[0] == 0
        _, out, _ = command("report", path)
        assert all(part in out for part in ("imported from CSV", "NaN at step 1", "no layers"))
        assert "CSV" in command("ls", path)[1]
        query = "select kind, (select count(*) from metrics) as n from findings"
        assert json.loads(command("sql", query, path, "--json")[1]) == [
            {"kind": "nonfinite", "n": 2}
        ]
    assert vitals.load(file).stats().num_rows == 0
    assert list(tmp_path.iterdir()) == [file]


def test_a_log_with_no_loss_is_not_called_healthy(tmp_path, command):
    file = save(tmp_path / "log.csv", BROKEN.replace("loss", "cost"))
    status, _, error = command("check", file)
    assert (status, "nothing was checked" in error) == (2, True)
    assert "nothing was checked" in command("report", file)[1]
    assert command("check", file, "--set", "loss_spike.loss=cost")[0] == 1


@pytest.mark.parametrize("name", ["check", "report"])
def test_what_was_not_judged_is_listed(tmp_path, command, name):
    rows = "".join(f"{step},{30 - step},1,7\n" for step in range(20))
    status, out, _ = command(name, save(tmp_path / "log.csv", f"step,loss,aux_loss,speed\n{rows}"))
    assert (status, "speed: not judged" in out, "aux_loss: checked only" in out) == (0, True, True)
    assert "loss: not judged" not in out


@pytest.mark.parametrize("name", ["check", "report"])
def test_an_unreadable_log_is_a_message_and_status_2(tmp_path, command, name):
    status, _, error = command(name, save(tmp_path / "log.csv", "step,loss\n0,2,5\n"))
    assert (status, "line 2" in error) == (2, True)


def test_reading_imports_no_framework(tmp_path):
    code = """
import sys, tensorvitals as vitals
class Guard:  # also for what is not installed
    def find_spec(name, *_):
        if name in ("torch", "tensorflow", "tensorboard", "pandas"):
            sys.exit(name)
sys.meta_path.insert(0, Guard)
for path in sys.argv[1:]:
    recording = vitals.load(path)
    recording.metrics(), recording.findings, [dict(item.data) for item in recording.media()]
    recording.sql("select * from metrics, findings")
"""
    paths = board(tmp_path / "board"), save(tmp_path / "log.csv")
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
