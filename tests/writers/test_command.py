import copy
import json
import math
import pickle
import sys
import time
from pathlib import Path

import psutil
import pytest

import tensorvitals as vitals
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.writers import Command

NOTE = [sys.executable, "-S", "note.py"]


@pytest.fixture(autouse=True)
def _a_folder_with_a_program_that_notes_its_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "import json, sys; print(json.dumps(sys.argv[1:]), file=open('calls', 'a'))"
    Path("note.py").write_text(program)


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def test_it_runs_once_every_value_is_there_and_then_waits_for_new_ones():
    args = [*NOTE, "{val/loss:.3f}", "{{{a.b[0]:d}}}", "{run} {epoch}:{step:03d}"]
    writer = pickle.loads(pickle.dumps(copy.deepcopy(Command(args, names="go"))))
    with vitals.start(name="run", writers=writer) as run:
        for epoch in range(2):
            run.log({"a.b[0]": epoch, "go": 1})
            run.log({"val/loss": 1 / 3})
            run.end_epoch()
        run.log({"val/loss": 9, "a.b[0]": 9})
    assert calls() == [["0.333", "{0}", "run 1:001"], ["0.333", "{1}", "run 2:003"]]


def test_a_text_stays_one_argument_and_goes_with_its_own_step():
    texts = [
        "a b; touch made",
        "$(touch made) `touch made` '\"",
        "{step} {x.real}",
        "--now",
        "a\0\nb",
    ]
    with vitals.start(writers=Command([*NOTE, "{text}", "{x:.0f}"])) as run:
        for step, text in enumerate(texts):
            run.log(text=text, x=-1 - step)
    given = [*texts[:3], " --now", "a\nb"]
    assert calls() == [[text, str(-1 - step)] for step, text in enumerate(given)]
    assert not Path("made").exists()


def test_a_shell_script_gets_values_as_variables_or_arguments():
    script = 'printf "%s|%s" "$TEXT" "$1" > said'
    writer = Command(["sh", "-c", script, "sh", "{text}"], env={"TEXT": "{text}"})
    with vitals.start(writers=writer) as run:
        run.log(text='"; touch made; "')
    assert Path("said").read_text() == '"; touch made; "|"; touch made; "'
    assert not Path("made").exists()


@pytest.mark.parametrize(
    "args",
    [
        ["{x}"],
        ["sh", "{x}"],
        ["sh", "-c", "echo {x}"],
        ["/bin/bash", "-o", "pipefail", "-ec", "--", "echo {x}"],
        ["bash", "--rcfile", "setup.sh", "-c", "echo {x}"],
        ["env", "A=1", "nice", "sh", "-c", "echo {x}"],
        ["env", "-S", "echo {x}"],
        ["python3", "-u", "-c", "print({x})"],
        ["python3", "-m", "{x}"],
        ["perl", "-e", "1;", "-e", "print {x}"],
        ["ssh", "host", "echo", "{x}"],
    ],
)
def test_a_value_is_refused_where_it_would_be_code(args):
    with pytest.raises(vitals.Error, match=r"could be run as code.*env="):
        Command(args)


def test_a_scripts_own_options_are_not_taken_for_code():
    assert Command([*NOTE, "-c", "{x}"]).names == {"x"}


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ("echo {x}", {}, "list of strings"),
        (["echo", 3], {}, "list of strings"),
        (["no-such-program", "{x}"], {}, "cannot find"),
        (["echo", "{x"], {}, "Double"),
        (["echo", "{}"], {}, "placeholder"),
        (["echo", "{x!r}"], {}, "placeholder"),
        (["echo", "{x:{y}}"], {}, "placeholder"),
        (["echo", "{x:.3q}"], {}, "placeholder"),
        (["echo", "{step}"], {}, "never run"),
        (["echo", "{finding.kind}"], {}, "findings="),
        (["echo"], {"findings": "all"}, "findings"),
        (["echo"], {"names": 3}, "names"),
        (["echo", "{x}"], {"timeout": 0}, "timeout"),
        (["echo", "{x}"], {"env": {"A=": "b"}}, "env"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(args, options, message):
    with pytest.raises(vitals.Error, match=message):
        Command(args, **options)


def test_it_can_run_on_findings():
    args = [*NOTE, "{finding.kind}", "{step}", "{finding.message}", "{lr}", "{never}"]
    with vitals.start(writers=Command(args, findings="warning")) as run:
        run.log(loss=1, lr=0.5)
        run.log(loss=math.nan)
    assert calls() == [["nonfinite", "1", run.findings[0].message, "0.5", ""]]


def test_the_time_limit_kills_what_the_command_started_too():
    writer = Command(["sh", "-c", "sleep 600 & echo $! > pid; wait"], "x", timeout=1)
    with pytest.warns(VitalsWarning, match="killed after 1 s"), vitals.start(writers=writer) as run:
        run.log(x=1)

    def is_running():
        try:
            return psutil.Process(int(Path("pid").read_text())).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert any(not is_running() or time.sleep(0.1) for _ in range(300))


def test_failures_are_told_once_and_counted_at_the_end(recwarn, capfd):
    with vitals.start(writers=Command(["sh", "-c", "echo no luck >&2; exit 3"], "x")) as run:
        [run.log(x=x) for x in range(5)]
    first, last = (str(caught.message) for caught in recwarn)
    assert "sh ended with status 3 (no luck)" in first
    assert "failed 5 times" in last
    assert capfd.readouterr().err == ""


def test_on_request_a_failure_is_raised():
    run = vitals.start(writers=Command(["false"], "x", on_error="raise"))
    run.log(x=1)
    with pytest.raises(vitals.WriterError, match="status 1"):
        run.close()


def test_a_misspelt_name_is_pointed_out_at_the_end():
    with (
        pytest.warns(VitalsWarning, match="never ran.*named 'los'"),
        vitals.start(writers=Command([*NOTE, "{los}", "{x}"])) as run,
    ):
        run.log(loss=1, x=1)
