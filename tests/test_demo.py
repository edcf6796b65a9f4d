"""The demo, through the real command."""

import sys
from pydoc_data.topics import topics

import forked
import pytest
from training import column

import tensorvitals as vitals
from tensorvitals.cli import main
from tensorvitals.demo.text import batches, read_lines
from tensorvitals.demo.train import faulty_model, mended_model

LINES = [line.strip() for line in topics["types"].splitlines() if line.strip()][:80]


@pytest.fixture
def demo(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "tensorvitals", "demo", *map(str, arguments)]
        return forked.run(command, cwd=tmp_path)

    return run


def alarms(recording):
    return [finding for finding in recording.findings if finding.is_alarm]


def test_the_text_sets_off_the_bug_partway_and_attention_is_named(demo_command):
    folder, process = demo_command
    recording = vitals.load(folder)
    (alarm,) = alarms(recording)
    assert (alarm.kind, alarm.phase, alarm.where) == ("nonfinite", "forward", "blocks.0.attn")
    lines = read_lines(None)
    met = [numbers for numbers, _ in batches(lines, recording.config["steps"])]
    has_empty_line = [not all(lines[number - 1] for number in numbers) for numbers in met]
    assert alarm.step == has_empty_line.index(True) > 50
    losses = column(recording.metrics("loss"), "value")
    assert losses[alarm.step - 1] < losses[0] - 1
    assert [lines[met[alarm.step][sample] - 1] for sample in alarm.samples] == [""] * len(
        alarm.samples
    )
    for told in (
        "blocks.0.attn",
        "scores.softmax(dim=-1)",
        f"line {met[alarm.step][alarm.samples[0]]}",
    ):
        assert told in process.stderr
    assert vitals.replay(alarm.incident, faulty_model()).samples == alarm.samples
    assert vitals.replay(alarm.incident, mended_model()) is None
    assert "Next: tensorvitals " in process.stdout


@pytest.mark.slow
def test_the_silent_bug_is_named_by_the_audit(demo, tmp_path):
    process = demo("--silent", "--steps", 5)
    assert process.returncode == 0, process.stderr
    (alarm,) = alarms(vitals.load(tmp_path / "vitals"))
    assert (alarm.kind, alarm.where) == ("future_leak", "blocks.0.attn")


@pytest.mark.slow
def test_the_mended_model_learns_the_same_text_with_no_alarm(demo, tmp_path):
    process = demo("--healthy")
    assert process.returncode == 0, process.stderr
    recording = vitals.load(tmp_path / "vitals")
    losses = column(recording.metrics("loss"), "value")
    assert alarms(recording) == []
    assert len(losses) == recording.config["steps"]
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
@pytest.mark.parametrize("gap", ["\n", "\n\n"], ids=["no empty line", "empty lines"])
def test_a_text_of_ones_own_sets_off_the_bug_only_with_an_empty_line(gap, demo, tmp_path):
    (tmp_path / "own.txt").write_text(gap.join(LINES), encoding="utf-8")
    process = demo("--text", "own.txt", "--steps", 10, "--dir", "runs")
    assert process.returncode == 0, process.stderr
    kinds = [alarm.kind for alarm in alarms(vitals.load(tmp_path / "runs"))]
    assert kinds == ([] if gap == "\n" else ["nonfinite"])
    assert ("needs an empty line" in process.stderr) == (gap == "\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_read_in_the_usual_encodings(encoding, tmp_path):
    (tmp_path / "own.txt").write_bytes(("café crème\r\n" * 60).encode(encoding))
    assert read_lines(tmp_path / "own.txt") == ["café crème"] * 60


@pytest.mark.parametrize(
    ("content", "told"),
    [(None, "Cannot read"), (b"one line\n" + b"\n" * 99, "1 line"), (b"\x89PNG\0\0", "not text")],
    ids=["missing", "short", "binary"],
)
def test_a_bad_file_is_refused_with_no_traceback_and_no_run(
    content, told, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--text", "bad.txt"])
    complaint = capsys.readouterr().err
    assert told in complaint
    assert "Traceback" not in complaint
    assert not (tmp_path / "vitals").exists()
