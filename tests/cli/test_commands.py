import json
import math
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
from recorded import finding, output_of, record, rows_of, start

from tensorvitals import __version__
from tensorvitals.core.records import MetricsRecord, SeriesKey

COMMAND = [sys.executable, "-m", "tensorvitals"]


@pytest.fixture
def run(tmp_path):
    writer = start(tmp_path / "vitals", "gpt")
    record(writer, range(20))
    writer.add_metrics(MetricsRecord(20, 0.0, ("loss",), (math.nan,)))
    writer.add_finding(finding(step=20))
    writer.close("failed", last_step=20, error="RuntimeError: boom")
    return writer.path


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_version(cli):
    assert cli("--version") == f"tensorvitals {__version__}\n"


def test_ls_lists_every_run_even_one_it_cannot_read(cli, run):
    (run.parent / "future").mkdir()
    manifest = '{"format": "tensorvitals", "format_version": 2}'
    (run.parent / "future" / "manifest.json").write_text(manifest)
    _, gpt, future = (line.split() for line in cli("ls").splitlines())
    assert gpt[:2] + gpt[-3:] == ["gpt", "failed", "20", "NaN", "1"]
    assert future[:2] == ["future", "unreadable"]
    assert strict(cli("ls", "--json"))[0]["loss"] == "NaN"


def test_report_shows_state_loss_and_findings_of_the_latest_run(cli, run):
    text = cli("report")
    for part in ("gpt · failed · 21 steps", "boom", "best 0.05 at step 19", "▁!", "Try: Look."):
        assert part in text
    report = strict(cli("report", run, "--json"))
    assert report["losses"][0]["last"] == "NaN"
    assert report["findings"] == [vars(finding(step=20))]


def test_report_names_a_damaged_file(cli, run):
    (path,) = run.rglob("stats/*.parquet")
    path.write_bytes(path.read_bytes()[:-1])
    assert "Damaged" in cli("report")
    assert list(strict(cli("report", "--json"))["damaged"]) == [str(path.relative_to(run))]


def test_every_command_reads_a_run_with_nothing_in_it(cli):
    start("vitals").close(last_step=None)
    assert "no steps" in cli("report")
    assert "finished" in cli("ls")
    assert "No rows" in cli("sql", "select * from stats")


@pytest.mark.one_in(2)
@pytest.mark.parametrize("width", [80, 100])
def test_report_of_a_big_troubled_run_fits_a_screen(cli, monkeypatch, width):
    names = [f"model.encoder.layers.{index}.self_attention.projection" for index in range(300)]
    signals = ("output", "weight", "weight_grad", "update")
    writer = start("vitals", series=[SeriesKey(n, s, 0, "train") for n in names for s in signals])
    for step in range(2):
        writer.add_rows(rows_of(step, [[1 + step * index] for index in range(1200)]))
        for name in ("loss", "val_loss"):
            writer.add_metrics(MetricsRecord(step, 0.0, (name,), (2.0 - step,)))
    for name in names:
        writer.add_finding(finding(where=name, message=f"NaN in {name}\n" + "Because. " * 30))
    gaps = [{"name": name, "signal": None, "reason": f"{name} is odd " * 5} for name in names]
    writer.add_event("coverage", {"gaps": gaps})
    writer.close(last_step=1)
    monkeypatch.setenv("COLUMNS", str(width))
    lines = cli("report").splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= width
    assert any("more: tensorvitals report --json" in line for line in lines)


def test_text_from_a_run_is_neither_markup_nor_an_escape_sequence(cli):
    nasty = "[red]loss[/blue]\x1b]0;x\x07"
    writer = start("vitals", "[bold]a")
    writer.add_metrics(MetricsRecord(0, 0.0, (nasty,), (1.0,)))
    writer.add_finding(finding(message=nasty, advice=nasty))
    writer.add_event("coverage", {"gaps": [{"name": nasty, "signal": None, "reason": nasty}]})
    writer.close("failed", last_step=0, error=nasty)
    assert "[bold]a" in cli("ls")
    outputs = [cli("report"), cli("sql", "from metrics"), cli("report", nasty, status=2)]
    for text in outputs:
        assert r"[red]loss[/blue]\x1b]0;x\x07" in text
        assert "\x1b" not in text


def test_sql_takes_query_and_path_in_either_order(cli, run):
    query = "select count(*) n, sum(step) total, max(value) worst from metrics"
    expected = [{"n": 21, "total": 210, "worst": "NaN"}]
    for arguments in ([query], [query, run], [run, query]):
        assert strict(cli("sql", *arguments, "--json")) == expected
    assert cli("sql", query).split() == ["n", "total", "worst", "21", "210", "NaN"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["report", "nowhere"], "nowhere does not exist"),
        (["ls", "nowhere"], "nowhere does not exist"),
        (["sql", "nowhere", "select 1"], "nowhere does not exist"),
        (["sql", "select nope from stats"], "nope"),
        (["report", "--nope"], "--nope"),
        (["demo", "--steps", "0"], "--steps"),
    ],
)
def test_wrong_call_exits_with_2_and_its_cause(cli, run, arguments, cause):
    assert cause in cli(*arguments, status=2)


def test_demo_passes_its_options_on_and_names_the_next_command(cli, monkeypatch, tmp_path):
    calls = []
    train = types.SimpleNamespace(run_demo=lambda **o: calls.append(o) or tmp_path / "out/a b")
    monkeypatch.setitem(sys.modules, "tensorvitals.demo.train", train)
    text = cli("demo", "--healthy", "--steps", 3, "--dir", "out", "--text", "a.txt")
    options = {"text": Path("a.txt"), "healthy": True, "silent": False, "steps": 3}
    assert calls == [options | {"dir": Path("out")}]
    assert text == "Next: tensorvitals report 'out/a b'\n"


def test_reading_commands_import_no_torch(run):
    code = """
from tensorvitals.cli import main
for arguments in (["ls"], ["report"], ["sql", "from stats"]):
    try:
        main([*arguments, sys.argv[1]])
    except SystemExit as stop:
        assert not stop.code
print("torch" in sys.modules)
"""
    assert output_of(code, run).endswith("\nFalse\n")


def test_closed_pipe_is_quiet(run):
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*COMMAND, "report", run], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (0, b"")


def test_report_is_readable_on_a_terminal_without_unicode(run):
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    text = subprocess.check_output([*COMMAND, "report", run], env=environment).decode("ascii")
    assert "gpt - failed" in text
    assert "\\" not in text


@pytest.mark.parametrize("command", ["report", "check", "diff", "profile", "replay", "export"])
def test_a_name_from_ls_is_answered_with_the_runs_path(cli, run, command):
    assert f"give {Path('vitals/gpt')}." in cli(command, "gpt", status=2)


def test_report_tells_a_note_from_an_alarm_without_colour(cli, tmp_path):
    writer = start(tmp_path / "vitals", "gpt")
    writer.add_finding(finding(step=1, message="Grave"))
    writer.add_finding(finding(step=2, message="Slight", severity="note"))
    writer.close("finished", last_step=2)
    assert {"  Grave", "  Note: Slight"} <= set(cli("report").splitlines())
