import math
import runpy
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from exact import same_bits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from training import Net, Training, mlp, scaled_step, with_closure

import tensorvitals as vitals
from tensorvitals.analysis.layer_map import layer_map
from tensorvitals.analysis.report import build_report
from tensorvitals.capture.probes.base import BuiltInProbe
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.rules import TensorAllZero, TensorTooLarge
from tensorvitals.rules.engine.rule import EarlyRule
from tensorvitals.store import RunReader

Probe = vitals.probes.Probe
EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_probe.py"


class UnitMeans(Probe):
    signal = "unit_mean"

    def wants(self, name, module):
        return name == "0"

    def on_forward(self, step, name, module, inputs, output):
        step.record(name, output.mean(0))


class AdamRatio(Probe):
    signal = ("adam_ratio", "second_moment")

    def before_update(self, step, optimizer):
        for name, weight in step.parameters(optimizer):
            if state := optimizer.state.get(weight):
                ratio = step.grad(weight).square() / state["exp_avg_sq"]
                step.record(name, ratio.mean().sqrt(), signal="adam_ratio")

    def after_update(self, step, optimizer):
        for name, weight in step.parameters(optimizer):
            step.record_stats(name, optimizer.state[weight]["exp_avg_sq"], signal="second_moment")


def probe_of(function, signal="custom"):
    """Return a probe that calls `function(step, output)` after the layer "0"."""

    class Custom(UnitMeans):
        def on_forward(self, step, name, module, inputs, output):
            function(step, output)

    Custom.signal = signal
    return Custom()


def rows_of(recording, signal, **options):
    return recording.stats(signal=signal, **options).to_pylist()


def micro_batches(t):
    t.optimizer.zero_grad()
    for _ in range(3):
        (loss := t.loss()).backward()
    t.optimizer.step()
    return loss


def test_each_slot_merges_its_micro_batches_as_float64_does(any_reader):
    training = Training(step=micro_batches)
    seen = defaultdict(list)
    training.model[0].register_forward_hook(
        lambda _, __, output: seen[training.index].append(output.detach().double().mean(0))
    )
    rows = rows_of(training.record(3, probes=UnitMeans()), "unit_mean")
    assert [(r["step"], r["name"], r["slot"], r["calls"], r["count"]) for r in rows] == [
        (step, "0", slot, 3, 3) for step in range(3) for slot in range(8)
    ]
    for row in rows:
        values = torch.stack(seen[row["step"]])[:, row["slot"]].numpy()
        expected = [values.mean(), values.min(), values.max(), values.std()]
        found = [row[key] for key in ("mean", "min", "max", "std")]
        assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"step": with_closure}])
def test_optimizer_events_see_the_state_before_and_after(any_reader, options):
    training = Training(**options)
    weight = training.model[2].weight
    grads = []
    weight.register_hook(lambda grad: grads.append(grad.double()))
    recording = training.record(3, probes=[AdamRatio()])
    moment = 0
    ratios = []
    means = []
    for step, grad in enumerate(grads):
        if step:
            ratios.append((grad.square() / moment).mean().sqrt().item())
        moment = 0.999 * moment + 0.001 * grad.square()
        means.append(moment.mean().item())
    found = recording.stats("2.weight", signal="adam_ratio").to_pydict()
    assert (found["step"], found["mean"]) == ([1, 2], pytest.approx(ratios, rel=1e-4))
    found = recording.stats("2.weight", signal="second_moment").to_pydict()
    assert (found["count"], found["mean"]) == ([24] * 3, pytest.approx(means, rel=1e-4))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_carries_no_loss_scale(fused):
    class GradNorm(Probe):
        signal = "gradient_norm"

        def before_update(self, step, optimizer):
            for name, weight in step.parameters(optimizer):
                step.record(name, step.grad(weight).norm())

    def adam(model):
        return torch.optim.Adam(model.parameters(), fused=fused)

    recording = Training(step=scaled_step, optimizer=adam, scale=256.0).record(probes=GradNorm())
    norms = [r["rms"] * r["count"] ** 0.5 for r in rows_of(recording, "weight_grad")]
    assert [r["mean"] for r in rows_of(recording, "gradient_norm")] == pytest.approx(norms, 1e-4)


def test_a_probe_runs_outside_autograd_autocast_and_modes_and_changes_nothing():
    class Count(TorchDispatchMode):
        ops = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.ops += 1
            return function(*args, **kwargs or {})

    class Recompute(UnitMeans):
        def on_forward(self, step, name, module, inputs, output):
            again = module(*inputs)
            assert (again.dtype, again.requires_grad) == (torch.float32, False)
            step.record(name, again.mean(0))

    outcomes = []
    for probes in ([], [Recompute()]):
        training = Training(step=scaled_step, scale=2.0)
        with training.watch(probes=probes) as run, Count() as count:
            training.run(3)
        calls = vitals.load(run.path).stats("0", signal="output")["calls"].to_pylist()
        outcomes.append((training.outcome(), count.ops, calls))
    (plain, *counts), (probed, *probed_counts) = outcomes
    assert all(same_bits(plain[key], probed[key]) for key in plain)
    assert counts == probed_counts


def test_it_runs_once_for_a_checkpointed_call_and_only_in_recorded_steps():
    def model():
        return Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=mlp())

    class Calls(Probe):
        signal = "call"

        def wants(self, name, module):
            return isinstance(module, nn.Tanh)

        def on_forward(self, step, name, module, inputs, output):
            step.record(name, 1)

    rows = rows_of(Training(model).record(5, every=2, probes=Calls()), "call")
    assert [(r["step"], r["name"], r["calls"]) for r in rows] == [
        (s, "body.1", 1) for s in (0, 2, 4)
    ]


@pytest.mark.parametrize("grad", [False, True])
def test_validation_is_stored_as_eval(any_reader, grad):
    training = Training()
    with training.watch(probes=UnitMeans()) as run:
        training.run(2)
        with torch.set_grad_enabled(grad):
            training.model.eval()(torch.ones(2, 4))
        training.model.train()
        training.run(1)
    recording = vitals.load(run.path)
    assert [r["calls"] for r in rows_of(recording, "unit_mean")] == [1] * 24
    assert len(rows_of(recording, "unit_mean", mode="eval")) == 8


def test_a_model_that_trains_in_eval_mode_is_stored_as_training(any_reader):
    recording = Training(lambda: mlp().eval()).record(3, probes=UnitMeans())
    assert [r["step"] for r in rows_of(recording, "unit_mean")] == sorted([0, 1, 2] * 8)


def test_it_gets_the_arguments_of_the_call(any_reader):
    class Arguments(Probe):
        signal = "argument"

        def wants(self, name, module):
            return name == "inner"

        def on_forward(self, step, name, module, inputs, output):
            step.record(name, [len(inputs[0]), step.kwargs["factor"]])

    def model():
        inner = Net(lambda m, x, factor: m.fc(x) * factor, fc=nn.Linear(4, 2))
        return Net(lambda m, x: m.inner(x, factor=3), inner=inner)

    rows = rows_of(Training(model).record(2, probes=Arguments()), "argument")
    assert [row["mean"] for row in rows] == [6, 3, 6, 3]


def test_a_replay_runs_no_probe():
    calls = []
    training = Training(data=lambda t: torch.full((6, 4), math.nan if t.index == 2 else 1.0))
    recording = training.record(3, probes=probe_of(lambda step, output: calls.append(1)))
    assert recording.findings[0].incident is not None
    assert len(calls) == 3


def test_nonfinite_values_are_stored_and_raise_no_alarm(any_reader):
    values = torch.tensor([math.nan, -math.inf, 0.0])
    probe = probe_of(lambda step, output: step.record("0", values))
    rules = [*vitals.rules.defaults(), TensorAllZero(zero_percentage_ge=100, layers="0")]
    recording = Training().record(12, probes=probe, rules=rules, on_fault="raise")
    counts = [(r["nans"], r["infs"], r["zeros"]) for r in rows_of(recording, "custom", steps=5)]
    assert counts == [(1, 0, 0), (0, 1, 0), (0, 0, 1)]
    assert recording.findings == vitals.check(recording.path) == []
    assert not any("non-finite" in one.reason for one in build_report(recording.path).layers)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda step, output: 1 / 0, "ZeroDivisionError"),
        (lambda step, output: step.record("0", output), r"shape \(6, 8\)"),
        (lambda step, output: step.record("0", 1.0, signal="other"), "got 'other'"),
    ],
)
def test_a_failing_probe_costs_one_warning_and_the_others_continue(function, words):
    with pytest.warns(VitalsWarning, match=f"Custom.*{words}.*switched off") as caught:
        recording = Training().record(3, probes=[probe_of(function), UnitMeans()])
    assert len(caught) == 1
    assert len(rows_of(recording, "unit_mean")) == 24
    assert rows_of(recording, "custom") == []
    (gap,) = [gap for gap in recording.coverage if gap["signal"] == "custom"]
    assert "step 0" in gap["reason"]


def test_a_step_that_the_scaler_skips_runs_no_optimizer_event(any_reader):
    class Events(Probe):
        signal = "event"

        def before_update(self, step, optimizer):
            step.record("before", 1)

        def after_update(self, step, optimizer):
            step.record("after", 1)

    training = Training(step=scaled_step, scale=2.0**18)
    recording = training.record(6, probes=Events())
    updated = sorted(set(recording.stats(signal="update")["step"].to_pylist()))
    assert 0 < len(updated) < 6
    found = [(row["step"], row["name"]) for row in rows_of(recording, "event")]
    assert found == [(step, name) for step in updated for name in ("before", "after")]


def test_an_interrupt_passes_through_a_probe():
    def interrupt(step, output):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Training().record(probes=probe_of(interrupt))
    assert torch.is_grad_enabled()


def test_a_probe_that_records_nothing_is_a_gap():
    recording = Training().record(probes=UnitMeans(), exclude="0")
    assert [gap["name"] for gap in recording.coverage if gap["signal"] == "unit_mean"] == [""]


@pytest.mark.parametrize(
    ("probes", "words"),
    [
        (UnitMeans, "instances of"),
        (Probe(), "must set `signal`"),
        (probe_of(print, "output"), "built-in"),
        (probe_of(print, "weights"), "built-in"),
        (probe_of(print, "a/b"), "lower-case"),
        ([UnitMeans(), UnitMeans()], "more than once"),
    ],
)
def test_wrong_probes_raise_before_a_run_is_made(probes, words):
    with pytest.raises(vitals.UsageError, match=words):
        Training().watch(probes=probes)
    assert not Path("vitals").exists()


def test_the_signal_reaches_watchpoints_writers_sql_and_the_layer_map():
    class Names(vitals.writers.Writer):
        def write_metrics(self, step, values, time):
            written.update(values)

    written = {}
    probe = probe_of(lambda step, output: step.record("0", [1.0, -9.0, 2.0]))
    watchpoint = TensorTooLarge(signals="custom", abs_mean_gt=5)
    training = Training()
    with vitals.start(rules=[watchpoint], writers=Names(layer_stats="mean")) as run:
        run.watch(training.model, training.optimizer, probes=[probe])
        training.run(3)
    recording = vitals.load(run.path)
    for findings in (recording.findings, vitals.check(run.path)):
        assert [(f.where, f.signal, f.slot) for f in findings] == [("0", "custom", 1)]
    assert written["layers/custom/0:1/mean"] == -9
    query = "select max(mean) top from stats where signal = 'custom'"
    assert recording.sql(query).to_pylist() == [{"top": 2}]
    assert layer_map(RunReader(run.path), "custom", "mean").values["mean"][:, 0].tolist() == [
        1,
        -9,
        2,
    ]


def test_a_misspelt_signal_is_refused_with_the_choices():
    typo = [TensorTooLarge(signals="unit_means", max_gt=1)]
    recording = Training().record(probes=UnitMeans())
    for call in (
        lambda: recording.stats(signal="unit_means"),
        lambda: layer_map(RunReader(recording.path), "unit_means"),
        lambda: vitals.check(recording.path, typo),
        lambda: Training().watch(probes=UnitMeans(), rules=typo),
    ):
        with pytest.raises(vitals.UsageError, match=r"no signal 'unit_means'.*, unit_mean\."):
            call()


def test_the_signal_stays_readable_after_a_resume_without_the_probe():
    training = Training()
    training.record(2, name="run", probes=UnitMeans())
    assert len(rows_of(training.record(2, name="run", resume=True), "unit_mean")) == 16


def test_diff_ignores_probes():
    noise = np.random.default_rng(0)
    probe = probe_of(lambda step, output: step.record("0", noise.random()))
    a, b = (Training().record(probes=probe).path for _ in range(2))
    assert vitals.diff(a, b).first is None


def test_a_module_added_during_training_is_probed():
    class Tanhs(UnitMeans):
        def wants(self, name, module):
            return isinstance(module, nn.Tanh)

    training = Training()
    with training.watch(probes=Tanhs()) as run:
        training.run(1)
        training.model.append(nn.Tanh())
        training.run(2)
    assert {row["name"] for row in rows_of(vitals.load(run.path), "unit_mean")} == {"1", "3"}


def test_the_example_names_the_overloaded_expert_live_offline_and_in_the_report():
    example = runpy.run_path(str(EXAMPLE))
    path = example["run"].path
    for findings in (vitals.load(path).findings, vitals.check(path, example["rules"])):
        alarms = [(f.kind, f.where, f.slot) for f in findings if f.is_alarm]
        assert alarms == [("overloaded_expert", "1.router", 2)]
    peak = build_report(path).layers[-1]
    assert (peak.name, peak.reason[:22]) == ("1.router", "expert_load[2] ends at")


def steps_of(recording, signal):
    return sorted({row["step"] for row in rows_of(recording, signal)})


@pytest.mark.parametrize(("every", "steps"), [(1, [0, 4, 8, 12]), (3, [0, 6, 9, 12])])
def test_a_periodic_probe_runs_in_the_first_recorded_step_of_each_period(every, steps):
    probe = UnitMeans()
    probe.every = 4
    assert steps_of(Training().record(14, every=every, probes=probe), "unit_mean") == steps


class Sampled(BuiltInProbe):
    signal = "sampled"

    def __init__(self, ops=None):
        self.ops = ops
        self.calls = 0

    def __deepcopy__(self, memo):
        return self  # so that the test sees the calls

    def wants(self, name, module):
        return name == "0"

    def on_forward(self, step, name, module, inputs, output):
        self.calls += 1
        if self.ops is not None:
            step.add_cost(self.ops)
            step.record(name, 1.0)


def test_a_built_in_probe_runs_less_often_the_more_it_costs():
    cheap, costly = (
        steps_of(Training().record(70, probes=Sampled(ops)), "sampled") for ops in (0, 1000)
    )
    assert costly == [0, 1, 2]
    assert cheap[:3] == costly
    assert cheap[3] in (8, 16, 32)
    assert cheap[3:] == list(range(cheap[3], 70, cheap[3]))


def test_a_built_in_probe_that_does_not_apply_stops_and_is_no_gap():
    probe = Sampled()
    recording = Training().record(70, probes=probe)
    assert probe.calls == 3
    assert not [gap for gap in recording.coverage if gap["signal"] == "sampled"]


def test_a_step_between_those_of_a_probe_makes_no_call_for_it():
    def calls_in_a_step(probes):
        training = Training()
        calls = []
        with training.watch(probes=probes):
            training.run(11)
            sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
            training.run(1)
            sys.setprofile(None)
        return [code.co_name for code in calls if "tensorvitals" in code.co_filename]

    assert calls_in_a_step([Sampled(0)]) == calls_in_a_step([])


def test_an_early_rule_sees_each_step_once_and_soon_live_and_offline():
    class Early(EarlyRule):
        kind = "early"
        _signal = "unit_mean"

        def check(self, block):
            steps = block.stats("unit_mean").steps.tolist()
            assert steps == list(range(block.first, block.last + 1))
            assert block.stats("output").present.all()
            yield self.finding(step=block.first, where="", message=str(block.last), severity="note")

    recording = Training().record(150, probes=UnitMeans(), rules=[Early()])
    spans = sorted((finding.step, int(finding.message)) for finding in recording.findings)
    assert [step for first, last in spans for step in range(first, last + 1)] == list(range(150))
    assert spans[-3:-1] == [(113, 128), (129, 144)]
    assert vitals.check(recording.path, [Early()]) == recording.findings
