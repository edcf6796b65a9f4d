"""A model that changes after `watch` is recorded as if it had been watched from then on."""

import copy
import gc
import math
import weakref

import pytest
import torch
from exact import assert_stats_match, exact_stats
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from training import (
    Net,
    Training,
    Witness,
    assert_last_norm_is_that_of,
    assert_same_outcome,
    column,
    mlp,
    plain_step,
    rows_of,
    series,
)

import tensorvitals as vitals
from tensorvitals.rules import defaults


def hold_all(t):
    """Make the optimizer hold exactly the model's parameters."""
    t.optimizer.param_groups[0]["params"] = list(t.model.parameters())


def pruned(t):
    prune.l1_unstructured(t.model[0], "weight", 0.5)


def pruned_for_good(t):
    pruned(t)
    t.run()
    prune.remove(t.model[0], "weight")


def weight_normed(t):
    parametrizations.weight_norm(t.model[2])
    hold_all(t)


def parametrized_and_back(t):
    parametrize.register_parametrization(t.model[0], "weight", nn.Tanh())
    t.run()
    parametrize.remove_parametrizations(t.model[0], "weight")


def new_head(t):
    t.model[2] = nn.Linear(8, 5)
    t.optimizer.add_param_group({"params": t.model[2].parameters()})


def new_layers(t):
    t.model.extend([nn.BatchNorm1d(3), nn.Linear(3, 2)])
    t.optimizer.add_param_group({"params": t.model[3:].parameters()})


def renumbered(t):
    t.model.insert(0, nn.Linear(4, 4))
    hold_all(t)


def removed(t):
    del t.model[1:]


def assigned(t):
    t.model.load_state_dict(mlp().state_dict(), assign=True)
    hold_all(t)


def resized(t):
    t.model[2].weight.data = torch.randn(7, 8)
    t.model[2].bias.data = torch.zeros(7)
    t.optimizer.state.clear()


def with_adapters(t):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0", "2"], r=2), t.model)
    t.optimizer.add_param_group({"params": [p for p in t.model.parameters() if p.requires_grad]})


CHANGES = [
    pruned,
    pruned_for_good,
    weight_normed,
    parametrized_and_back,
    new_head,
    new_layers,
    renumbered,
    removed,
    assigned,
    resized,
    with_adapters,
]


def changed(training, change):
    training.run(2).model.zero_grad()
    change(training)
    return training


@pytest.mark.parametrize("change", CHANGES)
def test_rows_norm_and_description_are_those_of_the_changed_model(change, any_reader):
    twin = changed(Training(), change)
    first = twin.index
    witness = Witness(twin, 2)
    bare = twin.outcome()
    training = Training()
    with training.watch() as run:
        changed(training, change).run(2)
    assert_same_outcome(training.outcome(), bare)

    recording = vitals.load(run.path)
    rows = {(k[0] - first, *k[1:]): row for k, row in rows_of(recording).items() if k[0] >= first}
    assert rows.keys() == witness.rows.keys()
    for key, stats in witness.rows.items():
        assert_stats_match(rows[key], stats, key)
    norms = [norm for _, norm in series(recording, "optimizer/grad_norm")[first:]]
    assert norms == pytest.approx(witness.grad_norms, rel=1e-4)

    modules = recording.manifest["modules"]
    assert [module["name"] for module in modules] == list(dict(twin.model.named_modules()))
    shapes = {p["name"]: p["shape"] for module in modules for p in module["parameters"]}
    assert shapes == {name: list(p.shape) for name, p in twin.model.named_parameters()}
    assert not any(module._forward_hooks for module in training.model.modules())


def learning(model=mlp):
    def step(t):
        x = t.batch()
        t.loss = lambda: (t.model(x) - x[:, :1]).square().mean()
        return plain_step(t)

    return Training(model, step, data=lambda t: torch.randn(32, 4))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.one_in(3)
def test_a_healthy_change_raises_no_alarm(change):
    training = learning()
    with training.watch(rules=defaults()) as run:
        change(training.run(25))
        training.model.zero_grad()
        training.run(45)
    assert [finding for finding in run.findings if finding.is_alarm] == []
    assert [finding for finding in vitals.check(run.path) if finding.is_alarm] == []


def test_the_leftover_gradient_of_a_replaced_layer_is_not_stale():
    training = learning()
    training.optimizer.zero_grad = training.model.zero_grad
    with training.watch(rules=defaults()) as run:
        new_head(training.run(5))
        training.run(40)
    assert [finding for finding in run.findings if finding.is_alarm] == []


def test_a_new_layer_that_no_optimizer_holds_is_reported():
    training = learning()
    with training.watch(rules=defaults()) as run:
        training.run(5).model.append(nn.Linear(3, 3))
        training.run(30)
    assert [(f.kind, f.where) for f in run.findings if f.is_alarm] == [("not_optimized", "3")]


def test_rows_from_before_a_replacement_are_not_judged_as_the_new_type():
    training = learning(lambda: nn.Sequential(nn.Linear(4, 8), nn.Softplus(0.1), nn.Linear(8, 3)))
    with training.watch(rules=[vitals.rules.Saturated()]) as run:
        training.run(150).model[1] = nn.Tanh()
        training.run(10)
    assert run.findings == []


def test_a_teacher_copied_later_is_no_alarm():
    def forward(m, x):
        with torch.no_grad():
            target = m.teacher(x) if hasattr(m, "teacher") else 0
        return m.student(x) + 0.1 * target

    training = learning(lambda: Net(forward, student=mlp()))
    with training.watch(rules=defaults()) as run:
        training.run(13)
        training.model.teacher = copy.deepcopy(training.model.student)
        hold_all(training)
        training.run(40)
    assert [(f.kind, f.severity) for f in run.findings] == [("no_gradient", "note")]


def test_weights_that_are_untied_get_rows_of_their_own():
    training = Training(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    training.model[1].weight = training.model[0].weight
    with training.watch() as run:
        training.run().model[1].weight = nn.Parameter(torch.eye(4))
        training.run()
    recording = vitals.load(run.path)
    assert column(recording.stats("1.weight", signal="weight"), "mean") == [0.25]
    assert_last_norm_is_that_of(training.model, recording)


def test_a_layer_made_by_the_forward_counts_in_that_step(any_reader):
    def forward(m, x):
        if not hasattr(m, "late"):
            m.late = nn.Linear(4, 4)
        return m.late(m.fc(x))

    training = Training(lambda: Net(forward, fc=nn.Linear(4, 4)))
    assert_last_norm_is_that_of(training.model, training.record(1))


def test_a_new_layer_is_seen_in_validation_and_can_be_dumped():
    training = Training()
    with training.watch() as run:
        training.run().model.append(nn.ReLU())
        run.dump_next("3", signals="output")
        with torch.no_grad():
            training.model(training.batch())
        x = training.batch()
        expected = copy.deepcopy(training.model)(x)
        training.batch = lambda: x
        training.run()
    recording = vitals.load(run.path)
    assert column(recording.stats("3", mode="eval"), "step") == [0]
    assert_stats_match(recording.stats("3", signal="output").to_pylist()[0], exact_stats(expected))
    assert recording.tensors("3")[0].value().tolist() == expected.tolist()


def test_infinities_that_a_new_module_starts_with_are_no_fault(any_reader):
    observer = Net(lambda m, x: x, floor=nn.Parameter(torch.tensor([-math.inf, 0])))
    observer.register_buffer("low", torch.tensor([math.inf, 0]))
    training = Training()
    with training.watch() as run:
        training.run(2).model.append(observer)
        training.run(3)
    assert run.findings == []


def test_a_nan_in_a_new_layer_is_traced_to_it_and_its_buffers_are_restored():
    training = Training()
    with training.watch(on_fault="skip") as run:
        training.run(4).model.extend([Net(lambda m, x: (x - 99).sqrt()), nn.BatchNorm1d(3)])
        training.run()
    assert [(f.where, f.op) for f in run.findings] == [("3", "sqrt")]
    assert training.model[4].running_mean.tolist() == [0, 0, 0]


def test_a_removed_module_is_not_kept_alive_and_does_not_spoil_a_replay():
    training = Training(lambda: nn.Sequential(mlp(), nn.ReLU(), nn.BatchNorm1d(3, affine=False)))
    with training.watch() as run:
        gone = weakref.ref(training.run(4).model[2])
        del training.model[2]
        training.run()
        gc.collect()
        assert gone() is None
        training.model[1] = Net(lambda m, x: (x - 99).sqrt())
        training.run()
    assert [(f.where, f.op) for f in run.findings] == [("1", "sqrt")]


def test_parts_that_are_called_directly_may_be_renamed():
    training = Training(lambda: nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]))
    training.loss = lambda: training.model[-1](training.batch()).square().mean()
    with training.watch() as run:
        del training.run().model[0]
        training.run(2)
    recording = vitals.load(run.path)
    assert column(recording.stats("0", signal="output"), "step") == [2]
    assert_last_norm_is_that_of(training.model, recording)


def test_a_layer_added_to_a_compiled_model_gets_no_hook_in_the_graph():
    training = Training()
    compiled = torch.compile(training.model, backend="eager", fullgraph=True)
    training.loss = lambda: compiled(training.batch()).square().mean()
    with training.watch() as run:
        new_layers(training.run())
        training.run()
    torch.compiler.reset()  # other tests count the graphs of the same model
    recording = vitals.load(run.path)
    assert column(recording.stats("4.weight", signal="update"), "step") == [1]
    assert any(gap["name"] == "4" and "compile" in gap["reason"] for gap in recording.coverage)
    assert_last_norm_is_that_of(training.model, recording)


def learning_rates(run):
    return column(vitals.load(run.path).metrics("optimizer/lr/0"), "value")


@pytest.mark.parametrize("change", [lambda t: None, new_head, assigned, with_adapters])
def test_a_new_optimizer_is_watched_from_its_first_step(change, any_reader):
    training = Training()
    first = training.optimizer
    with training.watch() as run:
        training.run(2).model.zero_grad()
        training.optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)  # takes the change
        change(training)
        training.optimizer = torch.optim.SGD(training.model.parameters(), 0.1)
        training.run(12)
    assert learning_rates(run) == [0.01] * 2 + [0.1] * 12
    recording = vitals.load(run.path)
    gradients = recording.stats(signal="weight_grad", steps=13).to_pylist()
    updates = {r["name"]: r["rms"] for r in recording.stats(signal="update", steps=13).to_pylist()}
    assert updates == {r["name"]: pytest.approx(0.1 * r["rms"], rel=0.01) for r in gradients}
    assert not training.optimizer._optimizer_step_pre_hooks
    assert not first._optimizer_step_pre_hooks


def test_a_new_optimizer_with_a_closure_takes_over():
    training = Training()
    with training.watch() as run:
        training.run(2)
        lbfgs = torch.optim.LBFGS(training.model.parameters(), 0.5, max_iter=2)
        for _ in range(2):
            lbfgs.step(lambda: lbfgs.zero_grad() or (loss := training.loss()).backward() or loss)
    assert learning_rates(run) == [0.01, 0.01, 0.5, 0.5]


@pytest.mark.parametrize("comes_first", [False, True])
def test_an_optimizer_that_steps_beside_the_watched_one_does_not_replace_it(comes_first):
    training = Training()
    with training.watch() as run:
        both = [training.optimizer, torch.optim.SGD(training.model[0].parameters(), 0.1)]
        for _ in range(4):
            training.loss().backward()
            for optimizer in reversed(both) if comes_first else both:
                optimizer.step()
    assert learning_rates(run)[1:] == [0.01] * 3


def head_optimizer(t, replaces):
    """Replace the head or append one, and return an optimizer of that layer alone."""
    if replaces:
        del t.model[2]
    t.model.append(nn.Linear(8 if replaces else 3, 3))
    return torch.optim.SGD(t.model[-1].parameters(), 0.1)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("clears", [False, True])
def test_the_optimizer_of_a_replaced_head_takes_over_with_its_own_gradients(is_frozen, clears):
    training = learning()
    with training.watch(rules=defaults()) as run:
        training.run(3).loss().backward()  # leaves gradients on the backbone
        training.optimizer.step()
        training.model.requires_grad_(not is_frozen)
        optimizer = head_optimizer(training, replaces=True)
        for _ in range(12):
            if clears:
                optimizer.zero_grad()
            training.loss().backward()
            optimizer.step()
    assert learning_rates(run) == [0.01] * 4 + [0.1] * 12
    assert any("not cleared" in str(finding) for finding in run.findings) != clears


@pytest.mark.parametrize(
    ("steps_before", "is_added"), [(3, True), (0, True), (3, False), (0, False)]
)
def test_the_optimizer_of_a_new_phase_takes_over_at_once(steps_before, is_added, capsys):
    training = Training(optimizer=lambda model: torch.optim.Adam(model[0].parameters(), 0.01))
    with training.watch() as run:
        training.run(steps_before)
        if is_added:
            training.optimizer = head_optimizer(training, replaces=False)
        else:
            training.optimizer = torch.optim.SGD(training.model[-1].parameters(), 0.1)
        training.run(20)
    assert learning_rates(run) == [0.01] * steps_before + [0.1] * 20
    assert set(column(vitals.load(run.path).stats("", signal="output"), "calls")) == {1}
    assert capsys.readouterr().err.count("merges") == 0


def test_the_optimizer_of_a_later_phase_may_be_made_before_the_first_step():
    training = Training(optimizer=lambda model: torch.optim.Adam(model[0].parameters(), 0.01))
    with training.watch() as run:
        second = torch.optim.SGD(training.model[-1].parameters(), 0.1)
        training.run(3).optimizer = second
        training.run(4)
    assert learning_rates(run) == [0.01] * 3 + [0.1] * 4


def in_parts():
    """Return a training that calls the first and the last layer alone, and watches the first."""
    training = Training(optimizer=lambda model: torch.optim.Adam(model[0].parameters(), 0.01))
    training.loss = lambda: training.model[-1](training.model[0](training.batch())).square().mean()
    return training


def test_the_optimizer_of_another_part_takes_over_once_the_watched_one_has_stopped(capsys):
    training = in_parts()
    with training.watch(rules=defaults()) as run:
        second = torch.optim.SGD(training.model[-1].parameters(), 0.1)
        training.run(3).optimizer = second
        training.run(20)
    assert learning_rates(run) == [0.01] * 3 + [0.1] * 5
    recording = vitals.load(run.path)
    for table in (recording.metrics("optimizer/lr/0"), recording.stats(), recording.timings()):
        assert sorted(set(column(table, "step"))) == [0, 1, 2, 3, 19, 20, 21, 22]
    merged = "step 3 merges the 16 iterations"
    assert merged in capsys.readouterr().err
    assert any(merged in gap["reason"] for gap in vitals.load(run.path).coverage)


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_head_optimizer_beside_the_watched_one_adds_no_step(replaces, order):
    training = Training()
    with training.watch() as run:
        both = [training.optimizer, head_optimizer(training, replaces)]
        for _ in range(20):
            training.loss().backward()
            for optimizer in both[::order]:
                optimizer.step()
    assert learning_rates(run)[1:] == [0.01] * 19


@pytest.mark.parametrize(("is_in_model", "repeats"), [(True, 1), (True, 5), (False, 20)])
def test_a_critic_that_steps_more_often_adds_no_step(is_in_model, repeats):
    training = in_parts()
    with training.watch() as run:
        critic = torch.optim.SGD(mlp().parameters(), 0.1)
        if is_in_model:
            critic = torch.optim.SGD(training.model[-1].parameters(), 0.1)
        for _ in range(5):
            for _ in range(repeats):
                training.loss().backward()
                critic.step()
            training.run()
    assert learning_rates(run) == [0.01] * 5


def test_turns_on_the_whole_model_add_steps_only_in_the_first_round():
    training = Training(optimizer=lambda model: torch.optim.Adam(model[0].parameters(), 0.01))
    with training.watch() as run:
        other = torch.optim.SGD(training.model[-1].parameters(), 0.1)
        for _ in range(20):
            training.loss().backward()
            other.step()
            training.run()
    assert learning_rates(run) == [0.1] + [0.01] * 20
    assert any("pass both" in gap["reason"] for gap in vitals.load(run.path).coverage)


def test_a_critic_that_is_added_later_is_watched_only_until_the_first_optimizer_steps_again():
    training = Training()
    with training.watch() as run:
        critic = head_optimizer(training.run(), replaces=False)
        for _ in range(5):
            for _ in range(2):
                training.loss().backward()
                critic.step()
            training.run()
    assert learning_rates(run) == [0.01, 0.1, 0.1] + [0.01] * 5
    assert any("pass both" in gap["reason"] for gap in vitals.load(run.path).coverage)


@pytest.mark.parametrize("replaced", [[0], [1], [0, 1]], ids=["first", "last", "both"])
def test_a_new_optimizer_replaces_the_one_of_several_whose_weights_it_has(replaced, capsys):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizers = [torch.optim.SGD(layer.parameters(), 0.01) for layer in model]
    with vitals.watch(model, list(optimizers), rules=[]) as run:
        for step in range(6):
            for index in replaced if step == 3 else ():
                optimizers[index] = torch.optim.SGD(model[index].parameters(), 0.02)
            model.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    recording = vitals.load(run.path)
    for index in range(2):
        updates, gradients = (
            recording.stats(f"{index}.weight", signal=signal)["rms"].to_numpy()
            for signal in ("update", "weight_grad")
        )
        rates = [0.01] * 3 + [0.02 if index in replaced else 0.01] * 3
        assert updates / gradients == pytest.approx(rates, rel=1e-3)
    assert not capsys.readouterr().err
