"""Where one step ends and the next begins."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from training import (
    Net,
    Training,
    assert_last_norm_is_that_of,
    by_hand,
    column,
    loss_of,
    mlp,
    series,
)

import tensorvitals as vitals

pytestmark = pytest.mark.usefixtures("any_reader")


def test_with_no_optimizer_parts_that_are_called_in_turn_share_a_step():
    def step(t):
        t.loss = lambda: loss_of(t.model.decoder(t.model.encoder(t.batch())))
        return by_hand(t)

    def model():
        return nn.ModuleDict({"encoder": nn.Linear(4, 2), "decoder": nn.Linear(2, 4)})

    recording = Training(model, step, lambda model: None).record()
    assert column(recording.stats("encoder", signal="output"), "step") == [0, 1, 2]


def look_at_a_weight(t):
    t.model.weight.norm()


def validate(t):
    with torch.no_grad():
        t.loss()


def train_another_model(t):
    loss_of(mlp()(t.batch())).backward()


@pytest.mark.parametrize("aside", [validate, look_at_a_weight, train_another_model])
def test_a_step_lasts_until_the_next_training_forward(aside):
    training = Training(lambda: parametrizations.weight_norm(nn.Linear(4, 3)))
    with training.watch() as run:
        for step in range(3):
            aside(training.run())
            run.log(after=step)
    assert series(vitals.load(run.path), "after") == [(0, 0), (1, 1), (2, 2)]


def test_two_runs_that_train_in_turn_keep_to_their_own_models():
    first, second = Training(), Training()
    with first.watch(name="first") as run, second.watch(name="second"):
        for _ in range(3):
            first.run()
            second.run(2)
    assert run.step == 2
    assert_last_norm_is_that_of(first.model, vitals.load(run.path))
    assert column(vitals.load("vitals/second").stats("", signal="output"), "step") == [*range(6)]


def fails_on_request(error):
    def forward(m, x):
        if len(x) == 1:
            raise error
        return x

    return nn.Sequential(nn.Linear(4, 4), Net(forward), nn.Linear(4, 2))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("during", ["training", "validation"])
def test_modes_and_steps_are_right_after_a_forward_was_cut_short(error, during):
    training = Training(lambda: fails_on_request(error))
    with training.watch() as run:
        training.run()
        with torch.set_grad_enabled(during == "training"), pytest.raises(error):
            training.model(torch.ones(1, 4))
        if during == "training":
            validate(training)
        training.run(2)
    recording = vitals.load(run.path)
    trained = recording.stats("2", signal="output")
    assert (column(trained, "step"), column(trained, "calls")) == ([0, 1, 2], [1, 1, 1])
    assert len(recording.stats("2", signal="output", mode="eval")) == (during == "training")


def test_steps_go_on_after_an_optimizer_raised():
    training = Training()
    with training.watch() as run:
        training.run()
        with contextlib.suppress(ZeroDivisionError):
            training.optimizer.step(lambda: 1 / 0)
        training.run(2)
    assert column(vitals.load(run.path).stats("0.weight", signal="update"), "step") == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["replaced", "compiled"])
def test_an_optimizer_that_steps_out_of_sight_does_not_stop_the_clock_in_silence(how):
    training = Training()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with training.watch() as run:
            optimizer = training.run(2).optimizer
            if how == "replaced":
                training.optimizer = torch.optim.SGD(training.model.parameters())
            else:
                optimizer.step = torch.compile(optimizer.step, backend="eager")
            training.run(300)
    warned = any("tensorvitals:" in str(warning.message) for warning in caught)
    assert run.step == 301 or warned or vitals.load(run.path).coverage
