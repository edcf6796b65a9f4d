"""The commands' options in `[tool.tensorvitals]` of pyproject.toml."""

import json
import sys
from pathlib import Path

import pytest

import tensorvitals as vitals
from tensorvitals.cli import main
from tensorvitals.integrations.script import Script


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").touch()
    monkeypatch.chdir(tmp_path / "code")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)


def write(settings, header="[tool.tensorvitals]", encoding="utf-8"):
    Path("../pyproject.toml").write_text(f"{header}\n{settings}\n", encoding)


@pytest.fixture
def options_of_run(monkeypatch):
    seen = []
    monkeypatch.setattr(Script, "run", lambda script: seen.append(script._options))

    def run(*arguments):
        main(["run", *arguments, "train.py"])
        return seen.pop()

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_command_line_wins_and_the_output_names_what_the_file_gave(
    options_of_run, capsys, tmp_path, encoding
):
    settings = 'dir = "runs"\nevery = 5\non_fault = "skip"\nlayers = "a*"\nresume = true\nsteps = 3'
    write(settings, encoding=encoding)
    options = options_of_run("--every", "auto", "--no-resume")
    assert options.pop("dir").resolve() == tmp_path / "runs"
    assert options == {"on_fault": "skip", "layers": ["a*"]}
    said = "tensorvitals: using dir, on-fault, layers from ../pyproject.toml\n"
    assert capsys.readouterr().err == said


@pytest.mark.parametrize(
    ("settings", "alarms"),
    [
        ("", 1),
        ('off = ["loss_spike"]', 0),
        ("set.loss_spike.sigmas = 1e9", 0),
        ('set = ["loss_spike.sigmas=1e9"]', 0),
    ],
)
def test_check_finds_the_projects_runs_and_takes_its_rule_settings(settings, alarms, capsys):
    with vitals.start(dir="../runs") as run:
        for step in range(400):
            run.log(loss=50 if 300 <= step < 310 else 2 - step / 400 + step % 7 / 100)
    write(f'dir = "runs"\njson = true\n{settings}')
    with pytest.raises(SystemExit, match=str(alarms)):
        main(["check"])
    assert json.loads(capsys.readouterr().out)["alarms"] == alarms


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("evry = 2", "no setting 'evry'. Did you mean every?"),
        ('on-fault = "stop"', "on-fault in [tool.tensorvitals] is invalid"),
        ('resume = "yes"', "true or false"),
        ("name = true", "one number or text, not true"),
        ("layers = [[1]]", "a list of texts"),
        ("steps = 1.5", "steps in [tool.tensorvitals] is invalid"),
        ("every = 0", "--every takes"),
        ('on-fault = "skip"\non_fault = "warn"', "twice"),
        ("name = baseline", "is not TOML"),
        ("[tensorvitals]", "below a line [tool.tensorvitals]"),
        ('off = "platoe"', "There is no rule 'platoe'"),
    ],
)
def test_mistake_is_refused_before_the_script_starts(options_of_run, settings, complaint, capsys):
    write(settings)
    with pytest.raises(SystemExit, match="2"):
        options_of_run()
    said = capsys.readouterr().err
    assert complaint in said
    assert "pyproject.toml" in said


def test_file_that_does_not_mention_us_is_not_read(options_of_run, capsys):
    write("not TOML", header="[project]")
    assert options_of_run().keys() == {"dir"}
    assert capsys.readouterr().err == ""
