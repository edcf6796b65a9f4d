"""NaN and Inf are laid at the door of what made them, once."""

import math

import pytest
import torch
from crossing import cross
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import (
    Net,
    Training,
    alarms,
    error,
    inf_forward,
    loss_of,
    mlp,
    nan_backward,
    nan_forward,
    scaled_step,
    step_with_loss,
    summary,
    trigger,
    with_culprit,
    zero_at,
)

import tensorvitals as vitals

pytestmark = pytest.mark.usefixtures("any_reader")


def with_block(block):
    return Net(lambda m, x: m.last(m.block(x)), block=block, last=mlp())


def parent(function):
    return with_block(Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4)))


def checkpointed(fault, reentrant):
    return with_culprit(fault, lambda *args: checkpoint(*args, use_reentrant=reentrant))


FAULTS = {
    "NaN": (lambda: with_culprit(nan_forward), "forward", "culprit"),
    "Inf": (lambda: with_culprit(inf_forward), "forward", "culprit"),
    "in backward": (lambda: with_culprit(nan_backward), "backward", "culprit"),
    "checkpointed": (lambda: checkpointed(nan_forward, False), "forward", "culprit"),
    "reentrant": (lambda: checkpointed(nan_forward, True), "forward", "culprit"),
    "between children": (
        lambda: parent(lambda m, x: m.b(nan_forward(m.a(x), x))),
        "forward",
        "block",
    ),
    "after children": (
        lambda: parent(lambda m, x: nan_forward(m.b(m.a(x)), x)),
        "forward",
        "block",
    ),
    "between children, in backward": (
        lambda: parent(lambda m, x: m.b(nan_backward(m.a(x), x))),
        "backward",
        "block",
    ),
}


@pytest.mark.one_in(4)
@pytest.mark.usefixtures("either_engine")
@cross(fault=FAULTS, step=[3, 0], either_engine=["kernel", "reference"])
def test_the_producer_is_named_once_and_not_those_that_passed_it_on(fault, step, capsys):
    model, phase, where = FAULTS[fault]
    recording = Training(model, data=zero_at(step)).record(6)
    assert summary(recording.findings) == error(step, phase, where)
    assert capsys.readouterr().err.count(f"at step {step}") == 1


def test_the_message_names_the_module_in_a_later_step_with_no_replay():
    training = Training(lambda: with_culprit(nan_forward), data=zero_at(3))
    [finding] = training.record(6, incidents=False).findings
    assert "born in culprit" in finding.message


def test_the_alarm_comes_in_the_step_of_the_fault(capsys, any_reader):
    training = Training(lambda: with_culprit(nan_forward), data=zero_at(2))
    with training.watch() as run:
        training.run(4 if any_reader == "a step late" else 3)
        assert summary(run.findings) == error(2, "forward", "culprit")
        assert "culprit" in capsys.readouterr().err
        run.log(loss=training.losses[-1])
        training.run()
    assert len(run.findings) == 1


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_input_is_blamed_on_the_data(value):
    def data(t):
        x = zero_at(2)(t)
        return x.masked_fill(x == 0, value)

    assert summary(Training(data=data).record(4).findings) == error(2, "input", "")


@pytest.mark.parametrize(
    ("loss", "phase"),
    [
        (lambda y, x: nan_forward(y, x).mean(), "forward"),
        (lambda y, x: (y.square().mean() - 1e6 * (1 - trigger(x))).log(), "forward"),
        (lambda y, x: nan_backward(y, x).mean(), "backward"),
    ],
    ids=["NaN", "NaN with finite gradients", "in backward"],
)
def test_a_fault_in_the_loss_is_blamed_on_no_layer(loss, phase):
    recording = Training(step=step_with_loss(loss), data=zero_at(2)).record(5)
    assert summary(recording.findings) == error(2, phase, "")


@pytest.mark.parametrize("steps", [1, 3])
def test_an_optimizer_that_makes_nan_of_finite_gradients_is_named(steps):
    def data(t):
        return torch.randn(6, 4).index_fill(1, torch.tensor(0), 0).half()  # Adam divides 0 by 0

    recording = Training(lambda: nn.Linear(4, 3, bias=False).half(), data=data).record(steps)
    assert summary(recording.findings) == error(0, "optimizer", "weight")


def test_a_poisoned_buffer_is_found_though_the_output_is_finite():
    def forward(m, x):
        m.mean.copy_(nan_forward(m.mean, x))
        return x

    def model():
        tracker = Net(forward)
        tracker.register_buffer("mean", torch.ones(4))
        return with_block(tracker)

    recording = Training(model, data=zero_at(2)).record(5)
    assert summary(recording.findings) == error(2, "forward", "block")


def test_nan_in_validation_is_one_warning():
    training = Training(lambda: with_culprit(nan_forward))
    with training.watch() as run:
        for _ in range(2):
            training.run(2)
            with torch.no_grad():
                run.log({"val/loss": training.model(torch.zeros(2, 4)).mean()})
    assert alarms(run) == [("nonfinite", "warning", 1, "forward", "culprit")]


def test_a_forward_fault_is_an_error_under_a_loss_scale_too():
    training = Training(
        lambda: with_culprit(nan_forward), scaled_step, data=zero_at(6), scale=2**20
    )
    assert summary(training.record(8).findings) == error(6, "forward", "culprit")


def test_a_fault_in_a_step_that_is_not_recorded_is_one_alarm_and_no_later():
    training = Training(lambda: with_culprit(nan_forward), data=zero_at(1))
    assert [alarm[:3] for alarm in alarms(training.record(6, every=4))] == [
        ("nonfinite", "error", 1)
    ]


@pytest.mark.parametrize("options", [{"every": 2}, {"signals": ["weight", "update"]}])
def test_bad_gradients_that_were_not_looked_at_are_not_blamed_on_the_optimizer(options):
    training = Training(lambda: with_culprit(nan_backward), data=zero_at(1))
    (finding,) = training.record(4, **options).findings
    assert (finding.severity, finding.step) == ("error", 1)
    assert finding.phase in ("backward", None)


def test_a_fault_in_a_layer_that_was_left_out_is_not_pinned_on_another():
    training = Training(lambda: with_culprit(nan_forward), data=zero_at(2))
    recording = training.record(4, exclude="culprit")
    assert alarms(recording) in (error(2, "forward", "culprit"), error(2, "forward", ""))


@pytest.mark.one_in(2)
def test_a_second_fault_is_found_after_a_checkpoint_has_mended_the_first():
    training = Training(lambda: with_culprit(nan_forward), data=zero_at(1))
    training.optimizer = torch.optim.SGD(training.model.parameters())
    saved = {name: value.clone() for name, value in training.model.state_dict().items()}
    with training.watch() as run:
        training.run(3).model.load_state_dict(saved)
        training.run()
        training.batch = lambda: torch.full((6, 4), math.nan)
        training.run()
    assert summary(run.findings) == error(1, "forward", "culprit") + error(4, "input", "")


@pytest.mark.one_in(2)
def test_a_bad_batch_that_the_loop_skipped_is_not_blamed_for_the_next_fault():
    training = Training(lambda: with_culprit(nan_backward), data=zero_at(1))
    with training.watch() as run:
        training.run().model(torch.full((6, 4), math.nan))
        training.run()
    assert alarms(run)[-1:] == error(1, "backward", "culprit")


def test_the_nan_of_a_model_that_is_not_watched_raises_nothing():
    training = Training()
    with training.watch() as run:
        loss_of(mlp()(torch.full((1, 4), math.nan))).backward()
        training.run(2)
    assert run.findings == []


def test_a_logged_loss_that_turns_nan_is_an_alarm_with_no_model():
    with vitals.start(rules=[vitals.rules.NonFinite()]) as run:
        for loss in (1.0, 0.5, math.nan, math.nan):
            run.log(loss=loss, best_val_loss=math.inf, accuracy=math.nan)
    assert [alarm[:3] for alarm in summary(run.findings)] == [("nonfinite", "error", 2)]
