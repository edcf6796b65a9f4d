"""The gradient norm is the whole model's, or absent with a reason."""

import pytest
import torch
from torch import nn
from training import Net, Training, column, series

import tensorvitals as vitals


def stepping_in_backward(training, set_to_none):
    """Give each weight an optimizer in a hook. Return those, and each step's squared norm."""
    optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in training.model.parameters()}
    squares = [0.0] * 3

    def step(weight):
        squares[training.index] += weight.grad.square().sum().item()
        optimizers[weight].step()
        optimizers[weight].zero_grad(set_to_none)

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(step)
    return list(optimizers.values()), squares


def backward_only(t):
    (loss := t.loss()).backward()
    return loss


def gaps(recording):
    return {gap["name"] for gap in recording.coverage}


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_consumed_in_backward_give_no_rows_and_no_norm(set_to_none, any_reader):
    training = Training(step=backward_only, optimizer=lambda model: None)
    stepping_in_backward(training, set_to_none)
    recording = training.record()
    assert series(recording, "optimizer/grad_norm") == []
    assert recording.stats(signal="weight_grad").num_rows == 0
    assert "optimizer/grad_norm" in gaps(recording)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_watched_optimizers_inside_backward_give_the_whole_norm(set_to_none, any_reader):
    training = Training(step=backward_only)
    training.optimizer, squares = stepping_in_backward(training, set_to_none)
    norms = column(training.record().metrics("optimizer/grad_norm"), "value")
    assert norms == pytest.approx([square**0.5 for square in squares], rel=1e-4)


def test_a_hook_that_only_looks_costs_no_norm():
    training = Training(lambda: Net(lambda m, x: m.fc(x), fc=nn.Linear(4, 4), idle=nn.Linear(1, 1)))
    for weight in training.model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: None)
    assert len(series(training.record(), "optimizer/grad_norm")) == 3


def test_an_unreadable_gradient_gives_no_norm(any_reader):
    training = Training(lambda: Net(lambda m, x: m.fc(x), fc=nn.Linear(4, 4)))
    training.model.hidden = nn.Linear(1, 1, device="meta")
    training.model.hidden.weight.grad = torch.ones(1, 1, device="meta")
    training.optimizer = torch.optim.SGD(training.model.fc.parameters(), 0.1)
    with pytest.warns(match="cannot read"), training.watch() as run:
        training.run(2)
    recording = vitals.load(run.path)
    assert series(recording, "optimizer/grad_norm") == []
    assert "optimizer/grad_norm" in gaps(recording)
