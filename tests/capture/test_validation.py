"""A call in eval mode without no_grad is validation, unless the model is trained on it."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn
from training import (
    Net,
    Training,
    assert_faithful,
    assert_untouched,
    by_hand,
    column,
    loss_of,
    plain_step,
    rows_of,
    series,
    summary,
)

import tensorvitals as vitals


@pytest.fixture(autouse=True, params=["at once", pytest.param("deferred", marks=pytest.mark.slow)])
def _either_reader(request):
    if request.param == "deferred":
        request.getfixturevalue("as_on_a_gpu")


def normalised():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


@contextlib.contextmanager
def in_eval_mode(model):
    modes = [(module, module.training) for module in model.modules()]
    yield model.eval()
    for module, mode in modes:
        module.training = mode


def validate(t):
    with in_eval_mode(t.model):
        for size in (5, 9):
            t.kept = t.model(torch.full((size, 4), 50.0))  # its graph outlives the pass


def after_the_step(t, aside):
    loss = plain_step(t)
    aside(t)
    return loss


def before_the_step(t, aside):
    aside(t)
    return plain_step(t)


def between_micro_batches(t, aside):
    t.optimizer.zero_grad()
    t.loss().backward()
    aside(t)
    (loss := t.loss()).backward()
    t.optimizer.step()
    return loss


def between_forward_and_backward(t, aside):
    t.optimizer.zero_grad()
    loss = t.loss()
    aside(t)
    loss.backward()
    t.optimizer.step()
    return loss


def with_no_optimizer(t, aside):
    loss = by_hand(t)
    aside(t)
    return loss


def record(place, aside, model=normalised, **options):
    """Return all that is stored of four steps, each followed by a logged metric."""
    arguments = {"optimizer": lambda model: None} if place is with_no_optimizer else {}
    training = Training(model, lambda t: place(t, aside), **arguments)
    with training.watch(**options) as run:
        for index in range(4):
            training.run()
            run.log(index=index)
    recording = vitals.load(run.path)
    assert series(recording, "index") == [(index, index) for index in range(4)]
    assert recording.findings == []
    return recording


def assert_same_records(found, wanted):
    assert rows_of(found) == rows_of(wanted)
    for metric in ("optimizer/objective", "optimizer/grad_norm"):
        assert series(found, metric) == series(wanted, metric)
    assert histograms_of(found) == histograms_of(wanted)


def histograms_of(recording):
    return sorted(map(str, recording.histograms().to_pylist()))


@pytest.mark.parametrize(
    "place",
    [
        after_the_step,
        before_the_step,
        between_micro_batches,
        between_forward_and_backward,
        with_no_optimizer,
    ],
)
def test_validation_is_recorded_as_it_is_under_no_grad(place):
    found = record(place, validate)
    assert set(column(found.stats("", signal="input", mode="eval"), "mean")) == {50}
    assert_same_records(found, record(place, torch.no_grad()(validate)))


@pytest.mark.parametrize("options", [{"every": 2}, {"defer": True}])
def test_validation_is_recorded_as_it_is_under_no_grad_with_options(options):
    found = record(after_the_step, validate, **options)
    assert_same_records(found, record(after_the_step, torch.no_grad()(validate), **options))


@pytest.mark.parametrize("how", ["backward", "grad"])
@pytest.mark.parametrize("place", [after_the_step, before_the_step])
def test_an_attack_or_a_saliency_pass_is_no_training(place, how):
    def saliency(t):
        x = torch.full((5, 4), 50.0, requires_grad=torch.is_grad_enabled())
        with in_eval_mode(t.model):
            score = t.model(x).max()
        if x.requires_grad:
            score.backward() if how == "backward" else torch.autograd.grad(score, x)

    assert_same_records(record(place, saliency), record(place, torch.no_grad()(saliency)))


def with_frozen_norm():
    model = normalised()
    model[1].eval()
    return model


def with_only_the_head_in_train_mode():
    model = normalised().eval()
    model[3].train()
    return model


@pytest.mark.parametrize("model", [with_frozen_norm, with_only_the_head_in_train_mode])
def test_validation_is_told_from_training_that_has_parts_in_eval_mode(model):
    wanted = record(after_the_step, torch.no_grad()(validate), model)
    assert_same_records(record(after_the_step, validate, model), wanted)


@pytest.mark.parametrize("from_step", [0, 2])
def test_training_that_is_left_in_eval_mode_is_still_training(from_step):
    def step(t):
        t.model.train(t.index < from_step)
        return plain_step(t)

    assert_faithful(5, model=normalised, step=step)


def test_the_first_step_in_eval_mode_has_its_histograms_and_dumps():
    def recording_of(is_training):
        return Training(lambda: nn.Linear(4, 3).train(is_training)).record(2, dump=True)

    found, wanted = recording_of(False), recording_of(True)
    assert_same_records(found, wanted)
    assert found.units().to_pylist() == wanted.units().to_pylist() != []
    assert len(found.tensors()) == len(wanted.tensors()) > 0


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_backbone_in_eval_mode_that_is_called_by_itself_is_part_of_training(is_frozen):
    def model():
        backbone = normalised().eval().requires_grad_(not is_frozen)
        return nn.ModuleDict({"backbone": backbone, "head": nn.Linear(3, 2)})

    def step(t):
        t.loss = lambda: loss_of(t.model.head(t.model.backbone(t.batch())))
        return plain_step(t)

    assert_faithful(model=model, step=step)


def test_a_critic_that_is_put_in_eval_mode_for_the_generator_is_part_of_training():
    def step(t):
        maker, critic = t.model.values()
        for optimizer in t.optimizer:
            critic.train(optimizer is t.optimizer[0])
            optimizer.zero_grad()
            (loss := critic(maker(t.batch())).mean()).backward()
            optimizer.step()
        return loss

    recording = assert_untouched(
        model=lambda: nn.ModuleDict({"maker": nn.Linear(4, 4), "critic": normalised()}),
        step=step,
        optimizer=lambda m: [torch.optim.SGD(part.parameters()) for part in (m.critic, m.maker)],
    )
    for signal in ("output", "output_grad"):
        assert column(recording.stats("critic", signal=signal), "calls") == [2, 2, 2]
    assert len(recording.stats(mode="eval")) == 0


def test_gradients_set_by_hand_in_eval_mode_make_training_steps():
    def step(t):
        loss, weights = t.loss(), list(t.model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        t.optimizer.step()
        return loss

    recording = Training(lambda: normalised().eval(), step).record()
    assert column(recording.stats("", signal="output"), "step") == [0, 1, 2]
    assert len(recording.stats(mode="eval")) == 0


def inputs_of(run, name="", mode="train"):
    rows = vitals.load(run.path).stats(name, signal="input", mode=mode).to_pylist()
    return [(row["step"], row["mean"]) for row in rows]


def filled(value):
    return torch.full((2, 4), float(value))


@pytest.mark.parametrize("validation", ["no_grad", "grad", "features", "all in eval mode"])
def test_a_frozen_backbone_is_recorded_like_the_head_that_follows_it(validation, tmp_path):
    backbone = normalised().requires_grad_(False)
    head = nn.Linear(3, 2)
    model = nn.ModuleDict({"backbone": backbone, "head": head})
    model.train(validation != "all in eval mode")
    optimizer = torch.optim.SGD(head.parameters())
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        for index in range(4):
            head.train(validation != "all in eval mode")
            optimizer.zero_grad()
            loss_of(head(backbone.eval()(filled(index)))).backward()
            optimizer.step()
            model.eval()
            with torch.set_grad_enabled(validation in ("grad", "features")):
                features = backbone(filled(50))
                if validation != "features":
                    head(features)
    assert inputs_of(run, "backbone") == [(index, index) for index in range(4)]
    assert inputs_of(run, "backbone", "eval") == [(index, 50) for index in range(4)]


def test_a_backward_that_an_update_follows_is_no_saliency_pass(tmp_path):
    model = normalised()
    optimizer = torch.optim.SGD(model.parameters())
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        for index in range(3):
            optimizer.zero_grad()
            loss_of(model.eval()(filled(index).requires_grad_())).backward()
            model.train()
            optimizer.step()
    assert inputs_of(run) == [(0, 0), (1, 1), (2, 2)]
    assert column(vitals.load(run.path).stats("", signal="output_grad"), "step")[-2:] == [1, 2]


@pytest.mark.parametrize("takes_gradients", [True, False])
def test_with_no_optimizer_and_no_train_mode_each_forward_is_a_step(takes_gradients, tmp_path):
    model = normalised().train(takes_gradients)
    with vitals.watch(model, dir=tmp_path) as run:
        for index in range(3):
            loss = loss_of(model.eval()(filled(index)))
            if takes_gradients:
                torch.autograd.grad(loss, list(model.parameters()))
    assert inputs_of(run) == [(0, 0), (1, 1), (2, 2)]


def test_with_no_optimizer_validation_may_come_first(tmp_path):
    model = normalised()
    with vitals.watch(model, dir=tmp_path) as run:
        model.eval()(filled(50))
        loss_of(model.train()(filled(1))).backward()
    assert inputs_of(run) == [(0, 1)]


@pytest.mark.parametrize("place", [before_the_step, between_forward_and_backward, after_the_step])
def test_validation_is_told_from_training_that_is_wholly_in_eval_mode(place):
    def recording_of(aside):
        return Training(lambda: normalised().eval(), lambda t: place(t, aside)).record(4)

    def training_rows(recording):
        return {k: row for k, row in rows_of(recording).items() if k[1] == "train" and k[0] < 4}

    found, wanted = recording_of(validate), recording_of(torch.no_grad()(validate))
    assert training_rows(found) == training_rows(wanted)
    assert [h for h in found.histograms().to_pylist() if h["step"] < 4] == (
        wanted.histograms().to_pylist()
    )
    validation = found.stats("", signal="input", mode="eval")
    assert (set(column(validation, "mean")), sum(column(validation, "calls"))) == ({50}, 8)
    timed = [1, 2, 3] if place is between_forward_and_backward else []
    assert column(found.timings(), "step") == timed
    assert "step time" in [gap["name"] for gap in found.coverage]


def test_a_long_validation_in_eval_mode_costs_only_the_time_of_the_next_step():
    training = Training(lambda: normalised().eval())
    with training.watch() as run:
        training.run(3)
        for _ in range(40):
            training.model(filled(50))
        training.run(2)
    recording = vitals.load(run.path)
    assert column(recording.stats("", signal="input"), "calls") == [1] * 5
    validation = recording.stats("", signal="input", mode="eval").to_pylist()
    assert [(row["step"], row["calls"], row["mean"]) for row in validation] == [(3, 40, 50)]
    assert column(recording.timings(), "step") == [1, 2, 4]


@pytest.mark.parametrize("uses", ["both outputs", "an inner layer", "autograd.grad"])
def test_two_forwards_for_one_loss_in_eval_mode_are_both_training(uses):
    def step(t):
        outputs = []
        inner = t.model[0].register_forward_hook(lambda *call: outputs.append(call[-1]))
        if uses == "an inner layer" and t.index:
            for _ in range(2):
                t.model(t.batch())
        else:
            outputs = [t.model(t.batch()) for _ in range(2)]
        inner.remove()
        loss = loss_of(outputs)
        if uses == "autograd.grad":
            (t.model[0].weight.grad,) = torch.autograd.grad(loss, t.model[0].weight)
        else:
            loss.backward()
        t.optimizer.step()
        return loss

    recording = Training(lambda: normalised().eval(), step).record()
    assert column(recording.stats("0", signal="output"), "calls") == [2, 2, 2]
    gradients = column(recording.stats("0", signal="output_grad"), "calls")
    is_missed = any(
        gap["signal"] == "output_grad" and not gap["name"] for gap in recording.coverage
    )
    assert (gradients, is_missed) == (
        ([2, 2], True) if uses == "autograd.grad" else ([2] * 3, False)
    )


def test_a_critic_in_eval_mode_is_training_when_its_generator_is_not_watched():
    def recording_of(switches):
        def step(t):
            t.maker = getattr(t, "maker", None) or nn.Linear(4, 4)
            loss = plain_step(t)
            loss_of(t.model.train(not switches)(t.maker(t.batch()))).backward()
            t.model.train()
            return loss

        return Training(step=step).record(4)

    found = recording_of(True)
    assert rows_of(found) == rows_of(recording_of(False))
    assert column(found.timings(), "step") == [0, 2, 3, 4]


def test_a_nan_that_the_loop_skips_in_eval_mode_is_still_replayed():
    training = Training(lambda: root_of_input().eval())
    with training.watch() as run:
        training.run(2).model(filled(-20))
        training.run()
    assert [(f.step, f.where, f.op) for f in run.findings] == [(2, "0", "sqrt")]


def root_of_input():
    return nn.Sequential(Net(lambda m, x: (x + 10).sqrt()), nn.Linear(4, 3))


@pytest.mark.parametrize("is_validation", [True, False])
def test_a_nan_is_reported_once_and_as_it_would_be_in_the_usual_mode(is_validation):
    def findings(is_usual):
        training = Training(root_of_input)
        bad = torch.full((2, 4), -20.0)
        with training.watch() as run:
            if is_validation:
                model = training.run(2).model.eval()
                with torch.set_grad_enabled(not is_usual):
                    model(bad)
            else:
                loss_of(training.model.train(is_usual)(bad)).backward()
                training.optimizer.step()
        return summary(run.findings)

    assert findings(False) == findings(True) != []


def test_a_pending_call_keeps_no_tensor_alive():
    training = Training(root_of_input)
    gc.disable()
    try:
        with training.watch():
            x = torch.full((2, 4), -20.0)
            tensors = [weakref.ref(x), weakref.ref(training.run().model.eval()(x))]
            del x
            assert [tensor() for tensor in tensors] == [None, None]
    finally:
        gc.enable()
