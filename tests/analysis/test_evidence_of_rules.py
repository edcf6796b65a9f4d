"""Each fault of a kind gets its own chart, from what the real rule reports and in any wording."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from crossing import slow
from faults import faulty, kit, later
from recorded import finding, rows_of, start
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.check import check
from tensorvitals.analysis.evidence import evidence_for
from tensorvitals.core.records import SeriesKey, pack_timing
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules import MemoryGrowth, Underflow, UpdateSize
from tensorvitals.store import RunReader

OWN_CASES = []
case = kit.collect_into(OWN_CASES)


@case("not_updating")
def weights_restored_after_each_update():
    model = kit.mlp()
    saved = {name: value.clone() for name, value in model.state_dict().items()}
    return model, kit.adam(model), kit.loop(before=lambda *_: model.load_state_dict(saved))


@case("input_scale")
def second_input_is_raw():
    def data(step):
        x, y = kit.vectors(step)
        return x, 50_000 + 20_000 * x, y

    model = kit.Net(lambda m, x, raw: m.body(x + raw), body=kit.mlp(nn.Tanh))
    return model, kit.adam(model), kit.loop(data)


@case("activation_growth", "pair")
def second_output_grows():
    def grow(step, log):
        pair.gain = 1.3**step

    pair = kit.Net(lambda m, x: (m.fc(x), m.fc(x) * m.gain), fc=nn.Linear(16, 4))
    model = kit.Net(lambda m, x: sum(map(torch.tanh, m.pair(x))), pair=pair)
    return model, kit.sgd(model, 1e-9), kit.loop(before=grow, steps=40)


@case("update_size")
def rate_jumps_midway():
    model = kit.mlp(nn.GELU)
    optimizer = kit.adam(model, 1e-3)
    return model, optimizer, kit.loop(before=kit.at(30, lambda: kit.set_rate(optimizer, 0.3)))


CASES = {one.name: one for one in [*faulty.CASES, *later.CASES, *OWN_CASES]}


def charted(path, found):
    """Return a finding's series, which must not depend on its message."""
    return evidence_for(RunReader(path), replace(found, message="Reworded.")).series


def train(name, folder, **options):
    """Return the finding of a case's kind, and its series."""
    model, optimizer = CASES[name].build()
    with vitals.watch(model, optimizer, dir=folder, audit=False, system=False, **options) as run:
        CASES[name].train(model, optimizer, run.log)
    stored = vitals.load(run.path).findings
    found = next(one for one in stored if one.kind == CASES[name].expect["kind"])
    return found, charted(run.path, found)


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        (
            "functional_relu_dies_midway",
            ["fc2 output_grad: fraction of zeros", "fc2 output: mean"],
        ),
        slow("most_channels_dead", ["{} output: fraction of zeros"]),
        slow("float16_without_a_scaler", ["{} output_grad: fraction of zeros"]),
        slow("pure_bfloat16_with_a_small_rate", ["{} update: fraction of zeros"]),
        slow("weights_restored_after_each_update", ["weight: rms, median of all weights"]),
        slow("cleared_before_the_update", ["update: rms, median of all weights"]),
        slow("second_output_grows", ["pair output 1: rms"]),
        ("second_input_is_raw", [f"the model input 1: {one}" for one in ("rms", "min", "max")]),
    ],
)
def test_a_fault_shows_the_series_that_its_rule_judged(tmp_path, name, labels):
    found, series = train(name, tmp_path)
    where = module_label(found.where)
    assert [one.label for one in series] == [label.format(where) for label in labels]
    assert (found.signal, found.parameter) == (None, None)  # a `slot` does not make it a watchpoint


@pytest.mark.slow
def test_gradients_below_eps_show_the_weight_that_the_message_names(tmp_path):
    found, (series,) = train("gradients_below_adams_eps", tmp_path)
    assert found.where == ""
    assert series.label == re.search(r"In (\S+) their", found.message)[1] + " weight_grad: rms"


@pytest.mark.parametrize(
    "name",
    [
        "learning_rate_a_thousand_times_too_high",
        slow("rmsprop_with_a_rate_meant_for_sgd"),
        slow("rate_jumps_midway"),
    ],
)
def test_large_updates_show_the_weight_and_the_ratio_in_the_message(tmp_path, name):
    found, (ratio, weight) = train(name, tmp_path)
    step, named, said = re.search(r"Step (\d+) moved (\S+) by (\S+)", found.message).groups()
    assert weight.label == f"{named} weight: rms"
    assert ratio.values[ratio.steps == int(step)] == pytest.approx([float(said)], rel=0.05)


def test_the_chart_of_large_updates_follows_the_rules_settings(tmp_path):
    model = kit.mlp(nn.Tanh)
    groups = [{"params": layer.parameters()} for layer in model[::2]]
    optimizer = torch.optim.Adam(groups, betas=(0.0, 0.0))  # each value moves by the rate

    def rises(step, log):
        kit.set_rate(optimizer, 0.002 + 0.0001 * step)
        if step >= 50:  # the default settings would name this layer
            optimizer.param_groups[0]["lr"] = 0.1

    rules = [UpdateSize(ratio=0.01, steps=40)]
    with vitals.watch(model, optimizer, dir=tmp_path, rules=rules, audit=False) as run:
        kit.loop(before=rises)(model, optimizer, run.log)
    (found,) = run.findings
    step, named, said = re.search(r"Step (\d+) moved (\S+) by (\S+)", found.message).groups()
    ratio, weight = charted(run.path, found)
    assert (found.where, weight.label) == ("", f"{named} weight: rms")
    assert found.weight_step == int(step) > found.step + 20
    assert ratio.values[ratio.steps == int(step)] == pytest.approx([float(said)], rel=0.2)


@pytest.mark.slow
def test_gradients_below_eps_show_a_weight_that_the_rule_covers(tmp_path):
    found, (series,) = train("gradients_below_adams_eps", tmp_path, rules=[Underflow(layers="4")])
    assert series.label == f"{found.weight} weight_grad: rms" == "4.weight weight_grad: rms"


@pytest.mark.parametrize(
    ("name", "signal"),
    [
        ("learning_rate_a_thousand_times_too_high", "update"),
        slow("gradients_below_adams_eps", "weight_grad"),
    ],
)
def test_a_finding_that_was_stored_without_its_weight_still_has_a_chart(tmp_path, name, signal):
    found, _ = train(name, tmp_path)
    (path,) = tmp_path.iterdir()
    older = replace(found, weight=None, weight_step=None)
    (median,) = charted(path, replace(older, where=""))
    assert median.label == f"{signal}: rms, median of all weights"
    own = charted(path, replace(older, where="2.weight"))[0]
    assert (own.label.startswith("2.weight"), own.signal) == (True, signal)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("functional_tanh_with_large_weights", "tanh"),
        slow("hidden_sigmoid_with_large_weights", "sigmoid"),
        slow("tanh_rnn_with_a_large_bias", "tanh"),
    ],
)
def test_saturation_shows_the_slope_in_the_message(tmp_path, name, function):
    found, (series,) = train(name, tmp_path)
    said = float(re.search(r"slope is (\S+) of", found.message)[1])
    assert f"slope of the {function}" in series.label
    at_streak_end = series.values[series.steps == found.step + 19]
    assert at_streak_end == pytest.approx([said], rel=0.05, abs=1e-6)


@pytest.mark.parametrize("growing_steps", [1000, 200], ids=["lasting", "levelled off"])
@pytest.mark.parametrize("on_device", [False, True])
def test_memory_growth_shows_the_memory_that_grew(tmp_path, on_device, growing_steps):
    writer = start(tmp_path, world_size=1)
    for step in range(1000):
        memory = [(1000 + 10 * min(step, growing_steps)) << 20, 500 << 20]
        spent = [0, 0, 0, 0.5, 0, 0, 0]
        writer.add_timing(pack_timing(step, step / 2, spent, memory[:: -1 if on_device else 1]))
    writer.close(last_step=999)
    (found,) = check(writer.path, rules=[MemoryGrowth(steps=6)])
    assert ("levelled off" in found.message) == (growing_steps < 1000)
    assert np.ptp(charted(writer.path, found)[0].values) > 0


def test_of_two_routers_in_a_module_the_one_with_idle_experts_is_shown(tmp_path):
    routers = ("moe.even", "moe.skewed")
    keys = [SeriesKey(name, "expert_load", slot, "train") for name in routers for slot in (0, 1)]
    writer = start(tmp_path, series=keys, world_size=1)
    writer.add_rows(rows_of(0, [[0.5], [0.5], [1.0], [0.0]]))
    writer.close(last_step=0)
    series = charted(writer.path, finding(kind="expert_collapse", where="moe", step=0))
    assert [list(one.values) for one in series] == [[1], [1], [0]]
