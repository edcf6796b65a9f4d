import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from recorded import finding, output_of, record, start, step_rows

from tensorvitals import load
from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import MetricsRecord
from tensorvitals.core.secrets.redact import redact_command
from tensorvitals.store import RunReader


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"name": "a/b"}, "path separator"),
        ({"name": ".."}, "cannot name a folder"),
        ({"name": ""}, "cannot name a folder"),
        ({"name": 3}, "cannot name a folder"),
        ({"step": -1}, "step takes a whole number"),
        ({"step": 1.5}, "step takes a whole number"),
        ({"rank": 4}, "from 0 to 3"),
        ({"disk_budget": 0}, "disk_budget"),
    ],
)
def test_wrong_argument_raises_before_anything_is_written(tmp_path, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        start(tmp_path, **arguments)
    assert not list(tmp_path.iterdir())


def test_dir_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="is a file"):
        start(tmp_path / "file" / "runs")


def test_name_in_use_gets_a_number_and_says_so(tmp_path, capsys):
    for steps in (3, 1):
        writer = start(tmp_path)
        record(writer, range(steps))
        writer.close(last_step=steps - 1)
    assert "this run is run-2" in capsys.readouterr().err
    assert load(tmp_path / "run").metrics().num_rows == 3
    assert load(tmp_path).name == "run-2"


def test_default_name_has_the_time_and_the_script(tmp_path, monkeypatch):
    (tmp_path / "train gpt.py").touch()
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "train gpt.py")])
    monkeypatch.chdir(tmp_path)
    writer = start(Path("runs"), None)
    monkeypatch.chdir("/")
    writer.close(last_step=None)
    assert re.fullmatch(r"\d{4}-\d{4}-train-gpt", writer.path.name)
    assert load(tmp_path / "runs").state == "finished"


def test_close_records_the_end_once_and_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    writer = start(tmp_path)
    assert load(tmp_path).state == "running"
    writer.close("failed", last_step=7, error="ValueError: no")
    writer.close(last_step=9)
    writer.flush()
    assert set(threading.enumerate()) <= before
    (attempt,) = load(tmp_path).manifest["attempts"]
    assert (attempt["state"], attempt["last_step"]) == ("failed", 7)
    assert (attempt["error"], attempt["pid"]) == ("ValueError: no", os.getpid())


def test_manifest_is_strict_json_whatever_the_config_holds(tmp_path):
    loop = []
    loop.append(loop)
    config = {"lr": np.float32(0.5), "clip": float("inf"), "out": Path("a"), 3: (1,), "loop": loop}
    writer = start(tmp_path, config=config)
    writer.update_manifest(modules=[{"name": "stem", "type": "Linear", "parameters": []}])
    writer.close(last_step=None)
    manifest = json.loads((writer.path / "manifest.json").read_text(), parse_constant=pytest.fail)
    expected = {"lr": 0.5, "clip": "inf", "out": repr(Path("a")), "3": [1], "loop": ["..."]}
    assert manifest["config"] == load(tmp_path).config == expected
    assert manifest["modules"][0]["name"] == "stem"
    assert set(manifest["versions"]) == {"tensorvitals", "python", "torch"}


def test_manifest_names_the_commit_of_the_script(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    script = tmp_path / "train.py"
    script.write_text("1")
    git("init", "-q")
    git("add", "train.py")
    git("commit", "-qm", "Add")
    script.write_text("22")
    monkeypatch.setattr(sys, "argv", [str(script)])
    start(tmp_path / "runs").close(last_step=None)
    expected = {"commit": git("rev-parse", "HEAD"), "dirty": True}
    assert load(tmp_path / "runs").manifest["git"] == expected


def test_no_file_of_a_run_holds_a_secret(tmp_path, monkeypatch):
    command = "t.py --api-key S3CRET --token=S3CRET hf_token=S3CRET +wandb.key=S3CRET"
    urls = ["postgres://me:S3CRET@db/x", "https://host/x?access_token=S3CRET&a=1"]
    monkeypatch.setattr(sys, "argv", [*command.split(), *urls, "hf_S3CRET" + "a" * 30])
    config = {"hub": {"apiKey": "S3CRET"}, "urls": urls, "args": "Args(password='S3CRET x', n=1)"}
    start(tmp_path, config=config).close(last_step=None)
    for file in tmp_path.rglob("*.json"):
        assert "S3CRET" not in file.read_text()
    assert load(tmp_path).manifest["command"][:4] == ["t.py", "--api-key", "***", "--token=***"]
    assert load(tmp_path).config["args"] == "Args(password=***, n=1)"


def test_arguments_that_only_sound_secret_are_kept():
    command = (
        "--max-tokens 512 --tokenizer gpt2 --pad-token <pad> --label-key y eos_token_id=2 "
        "--use-auth-token --lr 1 https://host:80/a@b task-specific-fine-tuning-of-models"
    )
    assert redact_command(command.split()) == command.split()


def test_resume_goes_on_after_the_last_step_of_the_latest_run(tmp_path):
    start(tmp_path, "zebra").close(last_step=None)
    writer = start(tmp_path, resume=True, config={"lr": 1})
    record(writer, range(4))
    writer.peek_open_rows = lambda: step_rows(4)
    writer.close("interrupted", last_step=None)

    writer = start(tmp_path, None, resume=True)
    assert (writer.path.name, writer.first_step) == ("run", 5)
    record(writer, [5])
    writer.close(last_step=5)
    assert load(tmp_path).stats("stem")["step"].to_pylist() == [0, 1, 2, 3, 4, 5]
    assert (load(tmp_path).state, load(tmp_path).config) == ("finished", {"lr": 1})


def test_resume_from_an_earlier_step_supersedes_what_followed_it(tmp_path):
    writer = start(tmp_path)
    record(writer, range(10))
    for step in (2, 8):
        writer.add_finding(finding(step=step))
        writer.add_event("skip", {"step": step})
    writer.close(last_step=9)

    writer = start(tmp_path, resume=True, step=5)
    writer.series.reverse()
    writer.add_rows(step_rows(5))
    writer.add_metrics(MetricsRecord(5, 0.0, ("loss",), (77.0,)))
    writer.close(last_step=5)

    recording = load(tmp_path)
    assert recording.metrics()["value"].to_pylist() == [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5, 77]
    assert recording.stats("stem")["count"].to_pylist() == [9] * 5 + [12]
    assert [f.step for f in recording.findings] == [2]
    assert RunReader(writer.path).events("skip") == [{"step": 2, "rank": 0}]
    for view, count in (("stats", 36), ("metrics", 6), ("findings", 1)):
        assert recording.sql(f"select count(*) n from {view}").to_pylist() == [{"n": count}]
    on_disk = f"select count(*) n from '{writer.path}/rank-0/attempt-0-*/metrics/*.parquet'"
    assert recording.sql(on_disk).to_pylist() == [{"n": 10}]
    writer = start(tmp_path, resume=True)
    writer.close(last_step=None)
    assert writer.first_step == 6


def test_run_whose_process_is_alive_cannot_be_resumed(tmp_path):
    writer = start(tmp_path)
    with pytest.raises(UsageError, match=f"process {os.getpid()} .* still recording"):
        start(tmp_path, resume=True)
    writer.close(last_step=None)


def test_writing_imports_nothing_heavy_even_while_merging(tmp_path):
    code = """
import numpy as np
class Spy:
    asked = set()
    def find_spec(self, name, *rest):
        self.asked.add(name)
sys.meta_path.insert(0, Spy())
from recorded import add_details, quick_rows, start
from tensorvitals.core.records import MetricsRecord
writer = start(sys.argv[1], disk_budget=200_000)
for step in range(1500):
    writer.add_rows(quick_rows(step))
    writer.add_metrics(MetricsRecord(step, 0.0, ("loss",), (1.0,)))
    add_details(writer, step)
writer.close(last_step=step)
print(sorted(Spy.asked & {"torch", "pandas", "duckdb", "pyarrow.compute", "pyarrow.dataset"}))
"""
    assert output_of(code, tmp_path) == "[]\n"
    assert load(tmp_path).stats("stem").num_rows < 1500
