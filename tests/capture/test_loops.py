"""Whatever the training loop, steps are cut in the right places and gradients are the true ones."""

import copy
import math

import pytest
import torch
from crossing import cross
from torch import nn
from torch.nn.utils import clip_grad_norm_
from training import (
    Net,
    Training,
    Witness,
    assert_faithful,
    assert_last_norm_is_that_of,
    assert_untouched,
    by_hand,
    column,
    loss_of,
    plain_step,
    scaled_step,
    series,
)

import tensorvitals as vitals

pytestmark = pytest.mark.usefixtures("any_reader")


def clipped(t):
    t.optimizer.zero_grad()
    loss = t.loss()
    t.scaler.scale(loss).backward()
    t.scaler.unscale_(t.optimizer)
    clip_grad_norm_(t.model.parameters(), 1e-3)
    t.scaler.step(t.optimizer)
    t.scaler.update()
    return loss


def accumulated(t):
    for _ in range(3):
        loss = t.loss() / 3
        t.scaler.scale(loss).backward()
    t.scaler.step(t.optimizer)
    t.scaler.update()
    t.optimizer.zero_grad(set_to_none=False)
    return loss


def two_views(t):
    t.optimizer.zero_grad()
    loss = t.loss() * t.loss()
    loss.backward()
    t.optimizer.step()
    return loss


def with_closure(by_keyword):
    def step(t):
        x = t.batch()

        def closure():
            t.optimizer.zero_grad()
            loss = loss_of(t.model(x))
            loss.backward()
            return loss

        return t.optimizer.step(closure=closure) if by_keyword else t.optimizer.step(closure)

    return step


def validated(context):
    def step(t):
        loss = plain_step(t)
        t.model.eval()
        with context():
            t.model(t.batch() + 5)
            t.model(t.batch()[:2])
        t.model.train()
        return loss

    return step


def penalised(t):
    t.optimizer.zero_grad()
    x = t.batch().requires_grad_()
    (slope,) = torch.autograd.grad(t.model(x).sum(), x, create_graph=True)
    loss = slope.square().sum() + t.loss()
    loss.backward()
    t.optimizer.step()
    return loss


def autocast_to_bfloat16(t):
    with torch.autocast("cpu", torch.bfloat16):
        return plain_step(t)


def in_order(*order):
    def step(t):
        loss = t.loss()
        loss.backward()
        for index in order:
            t.optimizer[index].step()
            t.optimizer[index].zero_grad()
        return loss

    return step


def two_optimizers(model):
    return [torch.optim.SGD(model[0].parameters(), 0.5), torch.optim.Adam(model[2].parameters())]


def fused(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


class Subclassed(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def subclassed(model):
    torch.optim.SGD(model.parameters())  # from now on the parent's step fires the hooks too
    return Subclassed(model.parameters(), lr=0.1)


def normalised():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


LOOPS = {
    "clipping": {"step": clipped},
    "accumulation": {"step": accumulated},
    "two forwards for one backward": {"step": two_views},
    "gradient penalty": {"step": penalised},
    "closure": {"step": with_closure(False)},
    "closure by keyword": {"step": with_closure(True)},
    "LBFGS": {
        "step": with_closure(False),
        "optimizer": lambda model: torch.optim.LBFGS(model.parameters(), max_iter=4),
    },
    "subclassed optimizer": {"optimizer": subclassed},
    "fused optimizer": {"optimizer": fused},
    "two optimizers": {"step": in_order(0, 1), "optimizer": two_optimizers},
    "two optimizers, out of order": {"step": in_order(1, 0), "optimizer": two_optimizers},
    "no optimizer": {"step": by_hand, "optimizer": lambda model: None},
    "validation": {"model": normalised, "step": validated(torch.no_grad)},
    "validation in inference mode": {"model": normalised, "step": validated(torch.inference_mode)},
    "training in eval mode": {"model": lambda: normalised().eval()},
    "bfloat16 autocast": {"step": autocast_to_bfloat16},
    "loss scale": {"step": scaled_step, "scale": 256.0},
    "loss scale, fused": {"step": scaled_step, "scale": 256.0, "optimizer": fused},
    "loss scale, clipping": {"step": clipped, "scale": 256.0},
    "loss scale, clipping, fused": {"step": clipped, "scale": 256.0, "optimizer": fused},
    "loss scale, accumulation": {"step": accumulated, "scale": 256.0},
}


@pytest.mark.usefixtures("either_engine")
@cross(case=LOOPS, either_engine=["kernel", "reference"])
def test_every_row_matches_float64_and_training_is_bit_identical(case):
    assert_faithful(**LOOPS[case])


@pytest.mark.parametrize("optimizer", [lambda m: torch.optim.Adam(m.parameters()), fused])
def test_a_step_that_the_scaler_skips_is_a_step_with_no_update_and_no_finding(optimizer):
    arguments = {"step": scaled_step, "scale": 2.0**20, "optimizer": optimizer}
    recording = assert_untouched(8, **arguments)
    twin, taken = Training(**arguments), []
    for step in range(8):
        scale = twin.scaler.get_scale()
        taken += [step] * (twin.run().scaler.get_scale() == scale)
    assert 0 < len(taken) < 8
    assert column(recording.stats("0.weight", signal="update"), "step") == taken
    assert column(recording.stats("0.weight", signal="weight_grad"), "step") == list(range(8))
    norms = series(recording, "optimizer/grad_norm")
    assert [step for step, norm in norms if math.isfinite(norm)] == taken
    assert recording.findings == []


def test_each_group_has_the_learning_rate_that_its_step_used():
    def groups(model):
        first = {"params": model[0].parameters(), "lr": torch.tensor(0.5)}
        return torch.optim.SGD([first, {"params": model[2].parameters()}], lr=0.25)

    training = Training(optimizer=groups)
    schedule = torch.optim.lr_scheduler.ExponentialLR(training.optimizer, 0.5)
    with training.watch() as run:
        for _ in range(2):
            training.run()
            schedule.step()
    recording = vitals.load(run.path)
    assert series(recording, "optimizer/lr/0") == [(0, 0.5), (1, 0.25)]
    assert series(recording, "optimizer/lr/1") == [(0, 0.25), (1, 0.125)]


def test_alternating_optimizers_each_record_the_gradient_that_they_used():
    def step(t):
        maker, critic = t.model.values()
        for optimizer, part, sign in zip(t.optimizer, (critic, maker), (1, -3), strict=True):
            optimizer.zero_grad()
            loss = sign * critic(maker(t.batch())).mean()
            loss.backward()
            used.append(part.weight.grad.abs().mean().item())
            optimizer.step()
        return loss

    used = []
    recording = Training(
        lambda: nn.ModuleDict({"maker": nn.Linear(4, 4), "critic": nn.Linear(4, 1)}),
        step,
        lambda m: [torch.optim.SGD(p.parameters(), lr) for p, lr in [(m.critic, 1), (m.maker, 2)]],
    ).record(2)
    for name, wanted in [("critic.weight", used[::2]), ("maker.weight", used[1::2])]:
        found = column(recording.stats(name, signal="weight_grad"), "abs_mean")
        assert found == pytest.approx(wanted, rel=1e-4)
    assert series(recording, "optimizer/lr/0.0") == [(0, 1), (1, 1)]
    assert series(recording, "optimizer/lr/1.0") == [(0, 2), (1, 2)]


def test_gradients_set_by_hand_are_recorded():
    def step(t):
        loss, weights = t.loss(), list(t.model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        t.optimizer.step()
        return loss

    assert_faithful(step=step, twin={"step": plain_step})


def test_gradients_set_by_hand_replace_those_of_a_backward_that_was_thrown_away():
    def step(t):
        t.loss().backward()
        loss, weights = t.loss(), list(t.model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        t.optimizer.step()
        return loss

    training = Training(step=step)
    assert_last_norm_is_that_of(training.model, training.record(1))


def test_gradients_copied_from_a_clone_are_recorded():
    def step(t):
        learner = copy.deepcopy(t.model)  # as in first-order meta-learning
        (loss := loss_of(learner(t.batch()))).backward()
        for weight, learned in zip(t.model.parameters(), learner.parameters(), strict=True):
            weight.grad = learned.grad
        t.optimizer.step()
        t.optimizer.zero_grad()
        return loss

    norms = series(Training(step=step).record(), "optimizer/grad_norm")
    assert [norm for _, norm in norms] == pytest.approx(Witness(Training()).grad_norms, rel=1e-4)


def test_a_model_that_calls_backward_inside_its_forward_is_recorded_whole():
    def forward(m, x):
        hidden = m.first(x)
        loss_of(hidden).backward()  # a local loss, as in greedy layer-wise training
        return m.second(hidden.detach())

    assert_faithful(model=lambda: Net(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 2)))
