import contextlib
import math
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorvitals as vitals
from tensorvitals.writers import Terminal


@pytest.fixture(autouse=True)
def _runs_go_to_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_step_is_one_line_sorted_by_name_with_five_digits(capsys):
    writer = pickle.loads(pickle.dumps(Terminal(every=2)))
    for _ in range(2):
        with vitals.start(writers=writer) as run:
            for step in range(3):
                run.log({"b": step / 3, "a": 1234567, "system/cpu": 1})
        assert capsys.readouterr().out.splitlines() == [
            "step 1  a: 1.2346e+06  b: 0.33333",
            "step 2  a: 1.2346e+06  b: 0.66667",
        ]


def test_an_epoch_is_one_line_and_a_nan_is_not_passed_over(capsys):
    with vitals.start(writers=Terminal(every="epoch"), rules=[]) as run:
        for step, x in enumerate([1, 2, math.nan, 4]):
            run.log({"x": x} | ({"rare": 7} if step == 0 else {}))
            if step % 2:
                run.end_epoch()
    assert capsys.readouterr().out.splitlines() == [
        "epoch 1  step 1  rare: 7  x: 2",
        "step 2  x: nan",
        "epoch 2  step 3  x: 4",
    ]


def test_the_system_is_shown_on_request_and_control_characters_are_spelled_out(capsys):
    with vitals.start(writers=Terminal(include="*", stream="stderr")) as run:
        run.log({"system/cpu": 1, "a\x1b[2J\n\x9bé": 2})
    assert capsys.readouterr().err == "step 0  a\\x1b[2J\\n\\x9bé: 2  system/cpu: 1\n"


@pytest.mark.parametrize("alarms", [False, True])
def test_an_alarm_is_repeated_only_on_request(alarms, capsys):
    with vitals.start(writers=Terminal(alarms=alarms)) as run:
        run.log(loss=math.nan)
    headline, printed = run.findings[0].message.split("\n")[0], capsys.readouterr()
    assert (printed.err.count(headline), printed.out.count(headline)) == (1, alarms)


def test_a_wrong_stream_is_refused():
    with pytest.raises(vitals.Error, match="stream"):
        Terminal(stream=sys.stdout)


WITH_A_BAR = """
import sys, tensorvitals as vitals
from tensorvitals.writers import Terminal
with vitals.start(writers=Terminal(), system=False) as run:
    run.log(x=0)
    run.flush()
    assert "tqdm" not in sys.modules
    from tqdm import tqdm
    bar = "a bar that is longer than a line {n}"
    for x in tqdm(range(1, 4), bar_format=bar, ncols=80, nrows=24):
        run.log(x=x)
        run.flush()
"""


def test_lines_go_above_a_tqdm_bar_and_leave_none_of_it_behind():
    ours, theirs = pytest.importorskip("pty").openpty()
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        subprocess.run([sys.executable, "-c", WITH_A_BAR], stdout=theirs, stderr=theirs, check=True)
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while chunk := terminal.read(4096):
                output += chunk
    screen = []
    for row in output.decode().split("\n"):
        shown = ""
        for part in row.split("\r"):
            shown = part + shown[len(part) :]
        screen.append(shown.rstrip())
    lines = [f"step {x}  x: {x}" for x in range(4)]
    assert screen == [*lines, "a bar that is longer than a line 3", ""]


def test_the_example_runs():
    example = Path(__file__).parents[2] / "examples" / "logging_and_writers.py"
    process = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert len(re.findall(r"^epoch \d  step \d+  .*val/loss", process.stdout, re.MULTILINE)) == 3
    assert "best val/loss" in process.stdout
    assert vitals.writers.StatsJson.load_existing_epoch_number(vitals.load("vitals").path) == 3
