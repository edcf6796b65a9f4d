"""Watchpoints, against NumPy on the tensors of a real run."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from recorded import rows_of, start
from torch import nn

import tensorvitals as vitals
from tensorvitals.cli import main
from tensorvitals.core.records import SIGNALS, SeriesKey
from tensorvitals.rules import (
    TensorAllZero,
    TensorChangeAboveThreshold,
    TensorChangeBelowThreshold,
    TensorOverflow,
    TensorRange,
    TensorTooLarge,
    TensorTooSmall,
    TensorUnchanged,
    from_toml,
)
from tensorvitals.rules.watchpoints import aggregate, values

STEPS = 14  # more than one block
BUDGET, MANY = 100_000, 4000


def train(folder, rules, steps=STEPS, before_step=None, width=16, kind=torch.optim.SGD, **options):
    """Layer 0 is frozen, and every odd batch is the one before it."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 2)
    )
    model[0].requires_grad_(False)
    optimizer = kind([p for p in model.parameters() if p.requires_grad], lr=0.05)
    batches = torch.randn(steps, 12, 8)
    with vitals.watch(model, optimizer, dir=folder, rules=rules, **options) as run:
        for step in range(steps):
            batch = batches[step // 2].clone()
            if before_step is not None:
                before_step(step, model, batch)
            (model(batch) - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert sorted(vitals.check(run.path), key=repr) == sorted(run.findings, key=repr)
    return run


def hits(findings):
    return [finding for finding in findings if finding.measured is not None]


def notes(findings):
    return [finding for finding in findings if finding.measured is None]


def share(start, end):
    return lambda now, _: 100 * np.mean((start <= now) & (now <= end))


def ratio(now, before, epsilon=1e-9):
    return np.abs(now - before).mean() / (np.abs(before).mean() + epsilon)


def within(start, end, **threshold):
    return threshold | {"range_start_inclusive": start, "range_end_inclusive": end}


CASES = [
    (TensorTooLarge, {"abs_mean_gt": 0.3}, lambda now, _: np.abs(now).mean()),
    (TensorTooLarge, {"max_gt": 1.2}, lambda now, _: now.max()),
    (TensorTooLarge, {"min_gt": -0.1}, lambda now, _: now.min()),
    (TensorTooLarge, {"mean_gt": 0.1}, lambda now, _: now.mean()),
    (TensorTooSmall, {"abs_mean_lt": 0.01}, lambda now, _: np.abs(now).mean()),
    (TensorTooSmall, {"max_lt": 0.1}, lambda now, _: now.max()),
    (TensorTooSmall, {"min_lt": -1.0}, lambda now, _: now.min()),
    (TensorTooSmall, {"mean_lt": -0.02}, lambda now, _: now.mean()),
    (TensorAllZero, {"zero_percentage_ge": 40}, lambda now, _: 100 * np.mean(now == 0)),
    (TensorRange, {"max_min_gt": 2.0}, lambda now, _: np.ptp(now)),
    (TensorRange, {"max_min_lt": 0.05}, lambda now, _: np.ptp(now)),
    (TensorRange, within(-1, 0, range_percentage_gt=45), share(-1, 0)),
    (TensorRange, within(-0.3, 0.3, range_percentage_lt=60), share(-0.3, 0.3)),
    (TensorRange, within(0.1, np.inf, range_percentage_gt=30), share(0.1, np.inf)),
    (TensorChangeAboveThreshold, {"abs_mean_update_ratio_gt": 0.02}, ratio),
    (
        TensorChangeBelowThreshold,
        {"abs_mean_update_ratio_lt": 0.01, "epsilon": 0.5},
        lambda now, before: ratio(now, before, 0.5),
    ),
    (
        TensorUnchanged,
        {"atol": 0.004, "rtol": 0.01},
        lambda now, before: max((np.abs(now - before) - 0.01 * np.abs(before)).max(), 0),
    ),
]
each_case = pytest.mark.parametrize(("condition", "settings", "measure"), CASES)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The same training with and without a dump, under every case at once."""
    rules = [condition(**settings) for condition, settings, _ in CASES]
    return [train(tmp_path_factory.mktemp("run"), rules, dump=dump) for dump in (True, None)]


@pytest.fixture(scope="module")
def arrays(runs):
    saved = vitals.load(runs[0].path).tensors()
    return {(t.name, t.signal, t.step): t.value().astype(np.float64) for t in saved}


def by_numpy(arrays, condition, settings, measure):
    """Return the measured value of every hit."""
    parameter, threshold = next(iter(settings.items()))
    test = {"gt": np.greater, "lt": np.less, "ge": np.greater_equal}.get(
        parameter[-2:], np.less_equal
    )
    measured = {
        (name, signal, step): measure(now, arrays.get((name, signal, step - 1)))
        for (name, signal, step), now in arrays.items()
        if step or not condition.compares
    }
    return {key: value for key, value in measured.items() if test(value, threshold)}


def one_for_each_signal(condition, settings):
    return [condition(**settings, signals=signal) for signal in SIGNALS]


@pytest.fixture
def unbounded(monkeypatch):
    monkeypatch.setattr(aggregate, "MAX_HITS", 1000)
    monkeypatch.setattr(aggregate, "_MAX_HITS_PER_TENSOR", 1000)


@pytest.mark.one_in(3)
@each_case
def test_with_a_dump_the_stretches_are_those_that_numpy_finds(
    runs, arrays, unbounded, condition, settings, measure
):
    expected = by_numpy(arrays, condition, settings, measure)
    firsts = {k: v for k, v in expected.items() if (*k[:2], k[2] - 1) not in expected}
    found = vitals.check(runs[0].path, one_for_each_signal(condition, settings))
    assert 0 < len(expected) < len(arrays)
    assert {(f.where, f.signal, f.step): f.measured for f in hits(found)} == pytest.approx(
        firsts, rel=1e-4, abs=1e-7
    )
    assert {(f.parameter, f.threshold) for f in hits(found)} == {next(iter(settings.items()))}
    assert all(re.search("no previous value|checked nothing", f.message) for f in notes(found))


@pytest.mark.one_in(2)
@each_case
def test_without_a_dump_every_hit_is_true_and_none_is_passed_over_in_silence(
    runs, arrays, unbounded, condition, settings, measure
):
    expected = by_numpy(arrays, condition, settings, measure)
    found = vitals.check(runs[1].path, one_for_each_signal(condition, settings))
    assert {(f.where, f.signal, f.step) for f in hits(found)} <= expected.keys()
    unsure = {f.signal for f in notes(found) if "no saved value" in f.message}
    assert {(f.where, f.signal) for f in hits(found)} >= {
        key[:2] for key in expected if key[1] not in unsure
    }


def test_watchpoints_of_one_class_keep_their_own_findings(tmp_path):
    rules = [TensorTooLarge(max_gt=limit, layers="0.weight") for limit in (0, 0.1)]
    rules.append(TensorTooLarge(max_gt=0.2, min_gt=-9, layers="0.weight", name="own"))
    recording = vitals.load(train(tmp_path, rules).path)
    rows = recording.sql(
        "select kind, parameter, threshold, measured > 0.2 as is_over from findings"
    )
    assert sorted(tuple(row.values()) for row in rows.to_pylist()) == [
        ("own", "max_gt", 0.2, True),
        ("tensor_too_large", "max_gt", 0, True),
        ("tensor_too_large_2", "max_gt", 0.1, True),
    ]
    assert re.fullmatch(
        r"Watchpoint hit at step 0 in the weight of 0.weight: max is 0.3\d+, over max_gt=0.2.\n"
        r"Also, min is -0.3\d+, over min_gt=-9.\nIt held in 14 steps, up to 13.",
        next(f.message for f in recording.findings if f.kind == "own"),
    )


def test_findings_are_bounded_and_say_how_many_more_there_are(runs, arrays):
    found = vitals.check(runs[1].path, [TensorTooLarge(max_gt=-1e9)])
    text = "\n".join(finding.message for finding in found)
    assert text.count("Watchpoint hit") == aggregate.MAX_HITS >= len(found)
    assert f"Not listed: {len(arrays) // STEPS - aggregate.MAX_HITS} more hits" in text


def test_the_hits_that_are_listed_are_the_first_to_be_computed(tmp_path, monkeypatch):
    def spoil(step, model, batch):
        model[2].bias.data[0] = np.inf

    monkeypatch.setattr(aggregate, "MAX_HITS", 1)
    rule = TensorOverflow(signals=["output", "weight"])
    (hit,) = train(tmp_path, [rule], steps=1, before_step=spoil).findings
    assert (hit.where, hit.signal) == ("2.bias", "weight")


def test_steps_that_were_merged_give_a_note(tmp_path):
    writer = start(tmp_path, series=[SeriesKey("a", "output", 0, "train")], disk_budget=BUDGET)
    for step in range(MANY):
        writer.add_rows(rows_of(step, [[step, 1.5]]))
    writer.close(last_step=MANY - 1)
    (note,) = vitals.check(writer.path, [TensorOverflow()])
    assert "merged to stay within the disk budget" in note.message
    assert not vitals.check(writer.path, [TensorOverflow(steps=MANY - 1)])


def test_tensors_and_steps_can_be_chosen(tmp_path):
    choice = {"layers": ["2", "4"], "exclude": "*.bias", "signals": "weight"}
    rule = TensorTooLarge(max_gt=0, steps=range(3, 12, 4), severity="error", **choice)
    found = train(tmp_path, [rule]).findings
    assert [(f.where, f.step, f.severity) for f in found] == [
        ("2.weight", 3, "error"),
        ("4.weight", 3, "error"),
    ]
    assert found[0].message.endswith("It held in 3 steps, up to 11.")


@pytest.mark.parametrize("choice", [{"layers": "head"}, {"steps": "99-"}, {"mode": "eval"}])
def test_a_choice_of_nothing_gives_a_note(runs, choice):
    (note,) = vitals.check(runs[1].path, [TensorOverflow(**choice)])
    assert not note.is_alarm
    assert "no recorded tensor matches" in note.message


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "Inf")])
def test_only_overflow_judges_a_tensor_that_is_not_finite(tmp_path, value, word):
    def spoil(step, model, batch):
        batch[0, :3] = value if step == 2 else 0

    choice = {"signals": "input", "steps": 2}
    rules = [TensorOverflow(**choice), TensorTooLarge(max_gt=0, **choice)]
    hit, note = train(tmp_path, rules, steps=3, before_step=spoil).findings
    assert (hit.kind, hit.step, hit.measured) == ("tensor_overflow", 2, 3)
    assert note.message.endswith(f"the input of the model at step 2: it holds {word}.")


def test_the_dump_that_a_note_asks_for_settles_it(tmp_path):
    rule = TensorChangeAboveThreshold(
        abs_mean_update_ratio_gt=0.5, layers="3", signals="output", steps=10
    )
    (note,) = train(tmp_path, [rule]).findings
    assert 'dump=vitals.Dump("3", signals="output", steps="9-10")' in note.advice
    (hit,) = train(tmp_path, [rule], dump=vitals.Dump("3", signals="output", steps="9-10")).findings
    assert hit.is_alarm


@pytest.mark.parametrize("options", [{"every": 3}, {"defer": True}])
def test_a_weight_is_judged_by_its_update(tmp_path, arrays, options):
    rule = TensorChangeAboveThreshold(
        abs_mean_update_ratio_gt=0, layers="2.weight", signals="weight"
    )
    (hit,) = hits(train(tmp_path, [rule], **options).findings)
    now, before = (arrays["2.weight", "weight", step] for step in (1, 0))
    assert (hit.step, hit.measured) == (1, pytest.approx(ratio(now, before), rel=1e-4))
    assert "sample" not in hit.message


def test_an_update_that_is_a_sample_is_called_one(tmp_path):
    rule = TensorChangeBelowThreshold(
        abs_mean_update_ratio_lt=1, layers="2.weight", signals="weight"
    )
    (hit,) = hits(train(tmp_path, [rule], steps=2, width=1024, kind=torch.optim.Adam).findings)
    assert "on a sample of 4,096 of its 8,192 values" in hit.message


def test_a_weight_that_moves_outside_the_optimizer_is_not_called_unchanged(tmp_path):
    def nudge(step, model, batch):
        model[2].weight.data.mul_(1.5)

    rule = TensorUnchanged(atol=0.1, layers="2.weight", signals="weight")
    assert not hits(train(tmp_path, [rule], steps=3, before_step=nudge).findings)


def test_a_dump_too_large_to_hold_is_left_to_check(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "MAX_HELD_BYTES", 8)
    rule = TensorRange(**within(0, 1, range_percentage_gt=20), signals="input")
    torch.manual_seed(0)
    model = nn.Linear(64, 1)
    with vitals.watch(model, dir=tmp_path, rules=[rule], dump=True) as run:
        model(torch.randn(8, 64))
    assert "only `check` can evaluate it" in run.findings[0].message
    assert hits(vitals.check(run.path))


def test_on_fault_can_name_a_watchpoint(tmp_path):
    with pytest.raises(vitals.Error, match="over max_gt=0"):
        train(tmp_path, [TensorTooLarge(max_gt=0)], on_fault={"tensor_too_large": "raise"})


@pytest.mark.parametrize(
    ("condition", "settings", "complaint"),
    [
        (TensorTooLarge, {}, "needs a threshold"),
        (TensorTooLarge, {"max_lt": 1}, "no setting 'max_lt'"),
        (TensorTooLarge, {"max_gt": "1"}, "finite number"),
        (TensorTooLarge, {"max_gt": np.nan}, "finite number"),
        (TensorAllZero, {"zero_percentage_ge": 101}, "0 to 100"),
        (TensorRange, {"range_percentage_gt": 1}, "needs both"),
        (TensorRange, within(1, 0, range_percentage_gt=1), "from its start"),
        (TensorUnchanged, {"rtol": -1}, "from 0"),
        (TensorOverflow, {"signals": "grad"}, "no signal 'grad'"),
        (TensorOverflow, {"steps": "8-5"}, "chooses no steps"),
        (TensorOverflow, {"severity": "fatal"}, "one of note"),
        (TensorOverflow, {"name": "nonfinite"}, "no built-in"),
    ],
)
def test_a_wrong_setting_raises_at_once(condition, settings, complaint):
    with pytest.raises(vitals.Error, match=complaint):
        condition(**settings)


ENTRY = '[[watchpoint]]\ncondition = "TensorTooLarge"\nlayers = "0.bias"\nmax_gt = 0\n'


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "has no watchpoints"),
        ("max_gt = 1", "has 'max_gt', which is not a watchpoint"),
        (ENTRY + "min_gt = 0,5", "is not TOML.*line 5"),
        (ENTRY + "[[watchpoint]]", "watchpoint 2: It has no `condition`. Choose from"),
        (ENTRY + "max = 1", "watchpoint 1: TensorTooLarge has no setting 'max'"),
        (2 * (ENTRY + "name = 'a'\n"), "watchpoint 2: Two rules are named 'a'"),
    ],
)
def test_a_wrong_file_is_named_with_its_entry(tmp_path, text, complaint):
    (file := tmp_path / "points.toml").write_text(text)
    with pytest.raises(vitals.Error, match=f"points.toml.*{complaint}"):
        from_toml(file)


def test_the_example_presets_load():
    assert len(from_toml(Path(__file__).parents[2] / "examples" / "watchpoints.toml")) == 7


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_adds_a_file_to_the_watchpoints_of_the_run(tmp_path, capsys, encoding):
    (file := tmp_path / "points.toml").write_text(ENTRY, encoding=encoding)
    run = train(tmp_path, [TensorTooLarge(max_gt=0, layers="0.weight")], steps=2)

    def found(*flags):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="1"):
            main(["check", str(run.path), "--json", "--watchpoints", str(file), *flags])
        return {f["kind"]: f["where"] for f in json.loads(capsys.readouterr().out)["findings"]}

    assert found() == {"tensor_too_large": "0.weight", "tensor_too_large_2": "0.bias"}
    assert found("--off", "tensor_too_large") == {"tensor_too_large_2": "0.bias"}


def test_judging_dumped_tensors_imports_no_torch(runs):
    code = (
        "import sys, tensorvitals as vitals; "
        "assert vitals.check(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, str(runs[0].path)], check=True)
