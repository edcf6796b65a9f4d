import json
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tensorvitals as vitals

EXAMPLE = Path(__file__).parents[2] / "examples" / "flipped_labels.py"
RANDOM = np.random.default_rng(0)
LABEL, PREDICTION = RANDOM.integers(3, size=(2, 40)).tolist()
LOSS = RANDOM.random(40).tolist()
HOSTILE = "[red]\x1b[2J' or 1=1 --"


@pytest.fixture
def ask(cli):
    with vitals.start() as run:
        run.log_samples("val", step=0, label=[0], prediction=[0], loss=[99.0], note=["old"])
        notes = [HOSTILE, *["fine"] * 39]
        run.log_samples("val", step=5, label=LABEL, prediction=PREDICTION, loss=LOSS, note=notes)
        run.log_samples("wild", text=["a", "b"], pixels=np.zeros((2, 3, 8, 8), np.float32))
    return lambda *flags: json.loads(cli("samples", "--json", *flags), parse_constant=pytest.fail)


def test_the_last_step_is_summed_up_with_no_flags(ask, cli):
    found = ask()
    assert [row["loss"] for row in found["rows"]] == sorted(LOSS, reverse=True)[:10]
    assert dict(found["categories"]["counts"]) == Counter(LABEL)
    pairs = Counter(zip(LABEL, PREDICTION, strict=True))
    assert {(a, b): count for a, b, count in found["confusion"]["counts"]} == pairs
    matrix = [line.split()[1:] for line in cli("samples").splitlines()[-3:]]
    assert matrix == [[str(pairs[a, b] or "·") for b in range(3)] for a in range(3)]


def test_steps_conditions_and_order_can_be_chosen(ask):
    assert ask("--steps", "all")["rows"][0]["note"] == ask("--steps", "0-4")["rows"][0]["note"]
    wanted = sorted(x for x, label in zip(LOSS, LABEL, strict=True) if label == 1 and x > 0.5)
    flags = ["--where", "label=1", "--where", "loss > 0.5", "--worst", "loss", "--lowest"]
    assert [row["loss"] for row in ask(*flags, "--limit", "99")["rows"]] == wanted
    assert ask("--name", "wild")["rows"][0]["pixels"] == "float32[3, 8, 8]"
    assert [row["note"] for row in ask("--where", "step<5")["rows"]] == ["old"]
    assert ask("--where", "label=7")["count"] == 0


def test_text_stays_text(ask, cli):
    screen = cli("samples", "--where", f"note={HOSTILE}")
    assert screen.startswith("val: 1 sample of step 5")
    assert "[red]\\x1b[2J' or 1=1 --" in screen


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--name", "test"], "wild"),
        (["--steps", "9"], "from step 0 to 5"),
        (["--where", "label"], "label=3"),
        (["--where", "label=cat"], "int64"),
        (["--worst", "los"], "loss"),
        (["--by", "colour"], "label"),
    ],
)
def test_a_wrong_choice_says_what_there_is(ask, cli, flags, told):
    assert told in cli("samples", *flags, status=2)


def test_a_store_on_its_own_with_too_many_classes_for_a_matrix(cli):
    with vitals.samples.Writer("store") as writer:
        writer.add_batch(target=[*range(30), 4, 4], guess=[*range(30), 9, 9])
    assert cli("samples", "store").splitlines()[-1].split() == ["4", "9", "2"]


def test_a_run_with_none_says_how_to_keep_some(cli):
    vitals.start().close()
    assert "run.log_samples" in cli("samples", status=2)


def test_the_example_finds_the_flipped_labels(cli):
    names = runpy.run_path(str(EXAMPLE))
    worst = json.loads(cli("samples", "--json", "--limit", "30"))["rows"]
    assert len(names["flipped"].intersection(row["id"] for row in worst)) >= 24
    alarms = {finding.kind for finding in vitals.load().findings if finding.is_alarm}
    assert alarms <= {"data_bound"}  # which on a busy machine is true of so small a model


def test_the_worst_of_a_training_epoch_are_shown_whole(cli):
    with vitals.start() as run:
        for step in range(30):
            run.log_samples("train", step=step, loss=[0.0, step], keep=vitals.samples.Worst(20))
    assert cli("samples").startswith("train: 20 samples of steps 10–29")
    with vitals.start(name="epochs") as run:
        for step in range(8):
            run.log_samples("train", step=step, loss=[0.0, 1.0], keep=vitals.samples.Worst(4))
            if step % 4 == 3:
                run.end_epoch()
    assert cli("samples", str(run.path)).startswith("train: 4 samples of steps 4–7")
