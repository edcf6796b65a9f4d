"""NaN and Inf that are there on purpose raise nothing, and take no blame."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from training import (
    Net,
    Training,
    alarms,
    error,
    harmless,
    leaves,
    loss_of,
    mlp,
    nan_backward,
    nan_forward,
    plain_step,
    step_with_loss,
    summary,
    with_culprit,
    zero_at,
)

pytestmark = pytest.mark.usefixtures("any_reader")

FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)


def mask_of_zeros(body):
    mask = Net(lambda m: torch.zeros(6, 6).masked_fill(FUTURE, -math.inf))
    attend = Net(lambda m, y, mask: (y @ y.T + mask).softmax(-1) @ y)
    return Net(lambda m, x: m.attend(m.body(x), m.mask()), body=body, mask=mask, attend=attend)


def masked_scores(body):
    scores = Net(lambda m, y: (y @ y.T).masked_fill(FUTURE, -math.inf))
    parts = {"scores": scores, "softmax": nn.Softmax(-1)}
    return Net(lambda m, x: m.softmax(m.scores(m.body(x))), body=body, **parts)


def masked_scores_ahead(body):
    ahead = masked_scores(nn.Linear(4, 4))
    return Net(lambda m, x: m.body(x) + m.ahead(x)[:, :3] + m.body(x), ahead=ahead, body=body)


def biased_mask_as_input(body):
    def forward(m, x, mask):
        y = m.body(x)
        return m.attention(y, y, y, attn_mask=mask)[0]

    return Net(forward, body=body, attention=nn.MultiheadAttention(3, 1))


def with_biased_mask(t):
    t.loss = lambda: loss_of(t.model(t.batch(), torch.rand(6, 6).masked_fill(FUTURE, -math.inf)))
    return plain_step(t)


def masked_logits(body):
    banned = torch.tensor([False, False, True])
    return Net(lambda m, x: m.body(x).masked_fill(banned, -math.inf), body=body)


def forbidden_by_a_weight(body):
    bias = nn.Parameter(torch.tensor([0.0, 0.5, -math.inf]))
    return Net(lambda m, x: (m.body(x) + m.bias).softmax(-1), body=body, bias=bias)


def labels_with_holes(body):
    def forward(m, x, labels):
        known = ~labels.isnan()
        return F.mse_loss(m.body(x)[known], labels[known])

    return Net(forward, body=body)


def labels_handed_back(body):
    scored = labels_with_holes(body).function
    return Net(lambda m, x, labels: {"loss": scored(m, x, labels), "labels": labels}, body=body)


def with_labels(t):
    labels = torch.randn(6, 3).masked_fill(FUTURE[:, :3], math.nan)
    t.loss = lambda: leaves(t.model(t.batch(), labels))[0]
    return plain_step(t)


DELIBERATE = {
    "mask of zeros": (mask_of_zeros, plain_step),
    "masked scores": (masked_scores, plain_step),
    "masked scores in another branch": (masked_scores_ahead, plain_step),
    "mask with biases as input": (biased_mask_as_input, with_biased_mask),
    "masked logits": (
        masked_logits,
        step_with_loss(lambda y, x: F.cross_entropy(y, torch.zeros(6, dtype=torch.long))),
    ),
    "-inf weight": (forbidden_by_a_weight, plain_step),
    "NaN labels": (labels_with_holes, with_labels),
    "NaN labels, handed back": (labels_handed_back, with_labels),
}


@pytest.mark.parametrize("case", DELIBERATE)
def test_deliberate_nan_and_inf_raise_nothing(case, capsys):
    model, step = DELIBERATE[case]
    training = Training(lambda: model(with_culprit(harmless)), step)
    with training.watch() as run:
        training.run(5)
        with torch.no_grad():
            training.loss()
    assert run.findings == []
    assert capsys.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize(("fault", "phase"), [(nan_forward, "forward"), (nan_backward, "backward")])
@pytest.mark.parametrize("case", DELIBERATE)
def test_deliberate_nan_and_inf_are_not_blamed_for_a_real_fault(case, fault, phase, at):
    model, step = DELIBERATE[case]
    training = Training(lambda: model(with_culprit(fault)), step, data=zero_at(at))
    assert summary(training.record(5).findings) == error(at, phase, "body.culprit")


def test_a_fully_masked_row_is_blamed_on_the_softmax_that_got_it():
    def model():
        scores = Net(lambda m, y, x: (y @ y.T).masked_fill(FUTURE | (x[:, :1] == 0), -math.inf))
        parts = {"fc": nn.Linear(4, 4), "scores": scores, "softmax": nn.Softmax(-1)}
        return Net(lambda m, x: m.softmax(m.scores(m.fc(x), x)), **parts)

    recording = Training(model, data=zero_at(2)).record(4)
    assert summary(recording.findings) == error(2, "forward", "softmax")


@pytest.mark.parametrize("since", [0, 2])
def test_missing_values_that_the_model_fills_in_raise_no_alarm(since):
    def data(t):
        return torch.randn(6, 4).masked_fill(FUTURE[:, :4] & (t.index >= since), math.nan)

    def model():
        return nn.Sequential(nn.Flatten(), Net(lambda m, x: x.nan_to_num()), mlp())

    assert alarms(Training(model, data=data).record(5)) == []
