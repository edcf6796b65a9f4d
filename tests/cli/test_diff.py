import json
import math

import numpy as np
import pytest
from recorded import rows_of, start

from tensorvitals.cli import main
from tensorvitals.core.records import MetricsRecord, SeriesKey


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def run(*arguments, status):
        with pytest.raises(SystemExit) as stop:
            main(["diff", *map(str, arguments)])
        captured = capsys.readouterr()
        assert stop.value.code == status, captured.err
        return captured.out + captured.err

    return run


@pytest.fixture
def make(tmp_path):
    def run(name, factor=1.0, *, layer="stem", loss="loss", config=None):
        series = [SeriesKey(layer, "output", 0, "train")]
        writer = start(tmp_path, name, series=series, world_size=1, config=config)
        for step in range(300):
            scale = factor if step >= 3 else 1.0
            writer.add_rows(rows_of(step, [np.array([0.3, 0.6]) * scale]))
            writer.add_metrics(MetricsRecord(step, 0.0, (loss,), (scale,)))
        writer.close("finished", last_step=step)
        return writer.path

    return run


def test_equal_runs_exit_0_and_say_how_much_was_compared(cli, make):
    text = cli(make("a"), make("b"), status=0)
    assert "Identical in 300 tensors and 300 metric values of steps 0–299" in text


def test_a_difference_exits_1_and_fits_one_screen(cli, make):
    config = {f"key{n}": "x" * 200 for n in range(50)}
    a, b = make("a"), make("b", 1.01, config=config)
    text = cli(a, b, status=1)
    assert "The runs diverge at step 3, in stem output" in text
    assert "and 40 more" in text
    assert len(text.splitlines()) <= 45
    assert "Within rtol=0.1" in cli(a, b, "--rtol", 0.1, status=0)


def test_json_is_strict(cli, make):
    text = cli(make("a"), make("b", math.nan), "--json", status=1)
    result = json.loads(text, parse_constant=pytest.fail)
    expected = {"step": 3, "rank": 0, "name": "stem", "signal": "output", "gap": "Infinity"}
    assert expected.items() <= result["first"].items()


def test_nothing_in_common_exits_2_until_it_is_renamed(cli, make):
    a, b = make("a"), make("b", layer="trunk", loss="error")
    text = cli(a, b, status=2)
    assert "Nothing could be compared" in text
    assert "identical" not in text.lower()
    assert "Identical in 300 tensors" in cli(a, b, "--rename", "stem=trunk", status=0)


def test_names_stay_text(cli, make):
    name = "[red]\x1b[2J"
    text = cli(make("a", layer=name), make("b", 2.0, layer=name, config={name: name}), status=1)
    assert "\x1b" not in text
    assert r"in [red]\x1b[2J output" in text


def test_a_wrong_call_exits_2(cli, make, tmp_path):
    a = make("a")
    assert "does not exist" in cli(a, tmp_path / "absent", status=2)
    assert "rtol takes" in cli(a, a, "--rtol=-1", status=2)
    assert "--rename takes" in cli(a, a, "--rename", "stem", status=2)
