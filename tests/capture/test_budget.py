"""`every="auto"`: which steps read layers, and what the other steps still do."""

from collections import Counter

import pytest
import torch
from crossing import slow
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint
from training import (
    Net,
    Training,
    Witness,
    alarms,
    assert_rows_match,
    assert_same_outcome,
    assert_untouched,
    loss_of,
    mlp,
    nan_backward,
    nan_forward,
    rows_of,
    scaled_step,
    series,
    with_culprit,
    zero_at,
)

import tensorvitals as vitals
from tensorvitals.capture import budget, watcher
from tensorvitals.capture.hooks import hidden
from tensorvitals.capture.probes.base import BuiltInProbe
from tensorvitals.distributed import rendezvous
from tensorvitals.rules.engine import runner
from tensorvitals.store import RunReader

EARLY = list(range(budget.EARLY_STEPS))


def steps_with(recording, signal="output", name=None):
    return sorted(
        {key[0] for key in rows_of(recording) if key[3] == signal and name in (None, key[2])}
    )


def with_outliers(steps):
    return lambda t: torch.randn(64, 4) * (1000 if t.index in steps else 1)


def linear():
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))


def slowly(model):
    return torch.optim.Adam(model.parameters(), lr=1e-5)


def test_on_a_cpu_every_step_reads_the_layers():
    assert steps_with(Training().record(50)) == list(range(50))


@pytest.mark.parametrize("defer", [False, slow(True)])
def test_unread_steps_have_gradients_and_no_other_rows(one_step_in_16, as_on_a_gpu, defer):
    def model():
        return nn.Sequential(mlp(), nn.BatchNorm1d(3))

    arguments = {"model": model, "optimizer": slowly, "data": with_outliers(())}
    recording = assert_untouched(50, {"defer": defer}, **arguments)
    witness = Witness(Training(**arguments), 50)
    rows = witness.rows.items()
    read = [*EARLY, 48]
    assert_rows_match(recording, {k: v for k, v in rows if k[0] in read or k[3] == "weight_grad"})
    norms = [norm for _, norm in series(recording, "optimizer/grad_norm")]
    assert norms == pytest.approx(witness.grad_norms, rel=1e-4)
    for metric in ("optimizer/objective", "optimizer/lr/0"):
        assert [step for step, _ in series(recording, metric)] == list(range(50))


def test_a_jump_in_the_loss_is_followed_by_read_steps(one_step_in_16):
    recording = Training(linear, optimizer=slowly, data=with_outliers([37])).record(52)
    assert steps_with(recording) == [*EARLY, *range(38, 38 + budget.BURST_STEPS), 48]


def test_a_load_is_followed_by_read_steps(one_step_in_16):
    training = Training(linear, optimizer=slowly, data=with_outliers(()))
    with training.watch(audit=False) as run:
        training.run(37)
        training.model.load_state_dict(training.model.state_dict())
        training.run(10)
    assert steps_with(vitals.load(run.path)) == [*EARLY, *range(37, 37 + budget.BURST_STEPS)]


@pytest.mark.slow
def test_a_noisy_run_stays_within_the_budget(one_step_in_16):
    data = with_outliers(range(40, 400, 30))
    read = steps_with(Training(linear, optimizer=slowly, data=data).record(400))
    extra = [step for step in read if step not in EARLY and step % 16]
    assert 2 * budget.BURST_STEPS < len(extra) <= 4 * budget.BURST_STEPS


@pytest.mark.one_in(2)
@pytest.mark.parametrize("fault", [nan_forward, nan_backward])
def test_a_nan_is_caught_in_an_unread_step(one_step_in_16, as_on_a_gpu, fault):
    recording = Training(lambda: with_culprit(fault), data=zero_at(45)).record(47)
    assert [alarm[:3] for alarm in alarms(recording)] == [("nonfinite", "error", 45)]


@pytest.mark.parametrize("period", [1, 4])
def test_overflows_that_keep_coming_get_their_layer(one_step_in_16, period):
    def batch(t):
        return zero_at(t.index if t.index in range(37, 80, period) else -1)(t)

    training = Training(lambda: with_culprit(nan_backward), scaled_step, data=batch, scale=256.0)
    findings = training.record(80, incidents=False, audit=False).findings
    [collapse] = [finding for finding in findings if "collapsed" in finding.message]
    assert collapse.where == "culprit"


def test_a_nan_in_a_small_buffer_is_caught_in_an_unread_step(one_step_in_16):
    def forward(m, x):
        m.norm(x / x[0, 0])
        return m.fc(x)

    def model():
        return Net(forward, norm=nn.BatchNorm1d(4, affine=False), fc=nn.Linear(4, 3))

    recording = Training(model, optimizer=slowly, data=zero_at(45)).record(47)
    assert [alarm[2] for alarm in alarms(recording)] == [45]


@pytest.mark.parametrize(("value", "expected"), [(torch.nan, [("warning", 35)]), (1.0, [])])
def test_validation_is_checked_in_an_unread_step(one_step_in_16, as_on_a_gpu, value, expected):
    training = Training(linear, optimizer=slowly, data=with_outliers(()))
    with training.watch(audit=False) as run:
        training.run(36)
        with torch.no_grad():
            for given in [1.0] * budget.VALIDATION_CALLS + [value]:
                training.model(torch.full([2, 4], given))
        training.run(2)
    assert [(finding.severity, finding.step) for finding in run.findings] == expected
    assert all("in the output of the model" in finding.message for finding in run.findings)


def validate(model, batches):
    model.eval()
    with torch.no_grad():
        outputs = [model(batch) for batch in batches]
    model.train()
    return outputs


def validated_steps(run):
    return sorted({key[0] for key in rows_of(vitals.load(run.path)) if key[1] == "eval"})


@pytest.mark.slow
def test_a_validation_pass_is_read_beside_a_teacher(one_step_in_16, as_on_a_gpu):
    training = Training(linear, optimizer=slowly, data=with_outliers(()))
    with training.watch(audit=False) as run:
        for step in range(60):
            training.run()
            with torch.no_grad():
                training.model(torch.ones(2, 4))
            if step == 55:
                outputs = validate(training.model, torch.randn(5, 2, 4))
    assert validated_steps(run) == [*EARLY, 48, 55]
    rows = vitals.load(run.path).stats("1", signal="output", mode="eval", steps=55)
    assert rows["mean"].to_pylist() == pytest.approx([torch.cat(outputs[:2]).mean().item()])


def test_frequent_validation_stays_within_the_budget(one_step_in_16):
    training = Training(linear, optimizer=slowly, data=with_outliers(()))
    with training.watch(audit=False) as run:
        for _ in range(60):
            training.run(2)
            validate(training.model, torch.ones(2, 2, 4))
    assert 8 < len([step for step in validated_steps(run) if step not in EARLY]) <= 14


@pytest.mark.slow
def test_a_nan_in_the_first_validation_call_names_its_layer(one_step_in_16, as_on_a_gpu):
    training = Training(lambda: with_culprit(nan_forward), data=zero_at(-1))
    with training.watch(audit=False) as run:
        training.run(46)
        validate(training.model, [zero_at(46)(training)])
    assert [(f.step, f.where) for f in run.findings if f.kind == "nonfinite"] == [(45, "culprit")]


def test_an_update_is_not_blamed_for_a_nan_of_an_earlier_unread_step(one_step_in_16):
    training = Training(linear, optimizer=slowly, data=with_outliers(()))
    training.model.register_parameter("unused", nn.Parameter(torch.ones(3)))
    with training.watch(audit=False) as run:
        training.run(37)
        training.model.unused.data[0] = torch.nan
        training.run(13)
    assert [(f.where, f.phase) for f in run.findings if f.kind == "nonfinite"] == [("unused", None)]


def test_the_blocks_of_a_large_model_follow_the_period(one_step_in_16, monkeypatch):
    monkeypatch.setattr(runner, "_HEAVY_STEP_VALUES", 1)
    monkeypatch.setattr(runner, "_EARLY_STEPS", 20)
    ends = []

    class Blocks(vitals.rules.Rule):
        kind = "blocks"

        def check(self, block):
            ends.append(block.last)
            return []

    recording = Training(linear).record(56, rules=[Blocks()], audit=False)
    assert ends[:4] == [9, 19, 35, 51]
    ends.clear()
    vitals.check(recording.path, rules=[Blocks()])
    assert ends[:4] == [9, 19, 35, 51]


def period_of(monkeypatch, width, rows, **options):
    monkeypatch.setattr(watcher, "is_on_device", lambda *_: True)

    def model():
        return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 3))

    recording = Training(model, data=lambda t: torch.randn(rows, 4)).record(3, **options)
    facts = RunReader(recording.path).events("fact")
    return [fact["data"]["period"] for fact in facts if fact["kind"] == "cadence"][-1]


def test_the_period_is_a_power_of_two_that_follows_the_budget(monkeypatch):
    period = period_of(monkeypatch, 8, 6)
    assert period.bit_count() == 1
    assert period_of(monkeypatch, 8, 6, budget=0.08) == period / 4


def test_a_costly_built_in_probe_runs_rarely_and_a_users_makes_reads_rarer(
    as_on_a_gpu, monkeypatch
):
    class Costly(vitals.probes.Probe):
        signal = "costly"

        def before_update(self, step, optimizer):
            step.add_cost(1000)
            step.record("", 1.0)

    class BuiltIn(Costly, BuiltInProbe):
        pass

    periods = [period_of(monkeypatch, 8, 6, probes=one) for one in ([], BuiltIn(), Costly())]
    assert periods[0] == periods[1] < periods[2]
    rows = Training().record(10, probes=BuiltIn()).stats(signal="costly")
    assert rows["step"].to_pylist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("read", "steady", "period"),
    [(0.001, 0, 1), (0.32, 0, 16), (0.33, 0, 32), (0.32, 0.005, 32), (0.3, 0.5, 32)],
)
def test_the_period_is_the_shortest_that_fits(read, steady, period):
    assert budget.choose_period(read, steady, 0.02) == period


@pytest.mark.parametrize(
    "options", [{"every": "often"}, {"every": 0}, {"budget": 0}, {"budget": 2}, {"budget": "2%"}]
)
def test_a_wrong_cadence_is_refused(options):
    with pytest.raises(vitals.Error, match=next(iter(options))):
        Training().watch(**options)


def test_ranks_agree_on_the_longest_period(one_step_in_16, monkeypatch):
    runs = []
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setattr(rendezvous, "_runs_opened", Counter())  # as in a process of its own
        training = Training(linear, optimizer=slowly, data=with_outliers(()))
        runs.append((training, training.watch(name="job", audit=False), 4 << 2 * rank))
    for _ in range(50):
        for training, _, period in runs:
            monkeypatch.setattr(budget, "choose_period", lambda *_, own=period: own)
            training.run()
    for _, run, _ in runs:
        run.close()
    for rank in (0, 1):
        rows = vitals.load(run.path).stats("0", signal="output", ranks=rank)
        assert rows["step"].to_pylist() == [*EARLY, 48]


def with_large_frozen_layer():
    frozen = nn.Linear(1024, 1024).requires_grad_(False)
    return nn.Sequential(nn.Linear(4, 1024), frozen)


def test_large_frozen_weights_are_read_with_histograms_and_when_they_change():
    training = Training(with_large_frozen_layer)
    with training.watch(audit=False) as run:
        training.run(6)
        with torch.no_grad():
            training.model[1].weight.mul_(2)
        training.run(4)
        training.model[1].requires_grad_(True)
        training.run(2)
    recording = vitals.load(run.path)
    assert steps_with(recording, "weight", "1.weight") == [0, 1, 2, 4, 6, 8, 10, 11]
    assert steps_with(recording, "weight", "0.weight") == list(range(12))


def test_a_frozen_weight_that_is_written_through_data_is_read_at_every_step():
    training = Training(with_large_frozen_layer)
    with training.watch(audit=False) as run:
        for _ in range(7):
            training.run()
            training.model[1].weight.data.mul_(0.99)
    assert steps_with(vitals.load(run.path), "weight", "1.weight") == list(range(7))


def test_every_1_reads_frozen_weights_at_every_step():
    recording = Training(with_large_frozen_layer).record(4, every=1, audit=False)
    assert steps_with(recording, "weight", "1.weight") == [0, 1, 2, 3]


def test_a_frozen_inf_is_no_news_when_it_is_read_again():
    def model():
        made = with_large_frozen_layer()
        made.register_parameter("mask", nn.Parameter(torch.full([3], torch.inf), False))
        return made

    assert Training(model).record(6, audit=False).findings == []


@pytest.mark.parametrize("recomputes", [False, True])
def test_inner_modules_have_no_hooks_while_an_unread_step_runs(recomputes):
    hooked = []

    def note(module, x):
        hooked.append(bool(module._forward_pre_hooks or module._forward_hooks))
        return x.sin()

    def forward(m, x):
        y = m.fc(x)
        return checkpoint(m.inner, y, use_reentrant=False) if recomputes else m.inner(y)

    training = Training(lambda: Net(forward, fc=nn.Linear(4, 4), inner=Net(note)))
    recording = training.record(5, every=4, audit=False)
    assert hooked == [step % 4 == 0 for step in range(5) for _ in range(1 + recomputes)]
    assert steps_with(recording, "output", "inner") == [0, 4]


def test_a_child_that_is_first_called_in_an_unread_step_begins_it():
    training = Training()
    with training.watch(every=4) as run:
        training.run(2)
        training.loss = lambda: loss_of(training.model[0](training.batch()))
        training.run(3)
    assert steps_with(vitals.load(run.path), "output", "0") == [0, 4]


@pytest.mark.parametrize("added_at", [0, 3])
def test_a_hook_of_the_users_keeps_its_place(added_at):
    def rows(every):
        training = Training()
        with training.watch(every=every) as run:
            training.run(added_at)
            training.model[0].register_forward_hook(lambda module, args, output: output + 100)
            training.run(5 - added_at)
        return rows_of(vitals.load(run.path))[4, "train", "0", "output", 0]

    assert rows(4) == rows(1)


def test_hooks_that_are_removed_while_suspended_stay_removed():
    modules = [nn.Identity() for _ in range(3)]
    key = hidden.new_key()
    members = [hidden.HiddenHooks(module, key, min, min) for module in modules]
    group = hidden.HookGroup(members)
    group.suspend()
    members[0].remove()
    members[1].remove()
    replacement = hidden.HiddenHooks(modules[1], key, max, max)
    group.resume()
    hooks = [(one._forward_pre_hooks.get(key), one._forward_hooks.get(key)) for one in modules]
    members[2].remove()
    replacement.remove()
    assert hooks == [(None, None), (max, max), (min, min)]


def test_running_out_of_memory_in_an_unread_step_names_the_layer():
    def allocate(module, x):
        if training.index == 2:
            raise MemoryError
        return x

    training = Training(lambda: nn.Sequential(mlp(), nn.Sequential(Net(allocate))))
    with pytest.raises(MemoryError), training.watch(every=4, rules=None) as run:
        training.run(4)
    assert [(f.kind, f.where) for f in run.findings] == [("out_of_memory", "1.0")]


def compile_whole(model, backend):
    return torch.compile(model, backend=backend)


def compile_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


def compile_child(model, backend):
    model.inner.compile(backend=backend)
    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")
@pytest.mark.parametrize("way", [compile_whole, compile_forward, compile_child])
def test_unread_steps_do_not_recompile(way):
    def train(**options):
        torch.compiler.reset()
        counter = CompileCounter()

        def model():
            inner = Net(lambda m, x: m.layers(x), layers=mlp())
            return way(Net(lambda m, x: m.inner(x), inner=inner), counter)

        training = Training(model)
        training.record(6, audit=False, **options)
        return counter.frame_count, training.outcome()

    frames, outcome = train(every=2)
    assert frames == 1
    assert_same_outcome(outcome, train(every=1)[1])
