"""Loops that give the optimizer something other than the mean gradient, and their look-alikes."""

import pytest
import torch
import torch.nn.functional as F
from audit.gradient_runs import findings_of
from torch import nn
from torch.nn.utils import clip_grad_norm_

WORDS = 12
PARTS = 4


class Loop:
    """A language model with the pieces of a training step."""

    def __init__(self, optimizer=torch.optim.SGD):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(WORDS, 8), nn.Tanh(), nn.Linear(8, WORDS))
        self.weights = list(self.model.parameters())
        self.optimizer = optimizer(self.weights, 1e-4)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

    def batch(self, length=8):
        ids = torch.randint(WORDS, (2, 33))
        return ids[:, :-1], ids[:, 1:].masked_fill(torch.arange(32) >= length, -100)

    def uneven(self):
        return [self.batch(length) for length in (2, 30, 4, int(torch.randint(16, 32, ())))]

    def loss(self, batch=None, **options):
        ids, labels = batch or self.batch()
        return F.cross_entropy(self.model(ids).transpose(1, 2), labels, **options)

    def multiply(self, factor):
        for weight in self.weights:
            weight.grad *= factor

    def update(self, scaled=False):
        if scaled:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()


def mean_of_means(t):
    for batch in t.uneven():
        (t.loss(batch) / PARTS).backward()
    t.update()


def mean_of_means_with_an_auxiliary_loss(t):
    for batch in t.uneven():
        (t.loss(batch) + 0.01 * t.weights[0].mean(0).sum()).backward()
    t.update()


def masked_mean_of_means(t):
    for batch in t.uneven():
        t.scaler.scale(t.loss(batch, reduction="none").sum() / (batch[1] >= 0).sum()).backward()
    t.update(scaled=True)


def mean_of_tokens(t):
    batches = t.uneven()
    count = sum((labels >= 0).sum() for _, labels in batches)
    for batch in batches:
        (t.loss(batch, reduction="sum") / count).backward()
    clip_grad_norm_(t.weights, 0.01)
    t.update()


def mean_of_sequences(t):
    for batch in t.uneven():
        (t.loss(batch, reduction="none").sum(1) / (batch[1] >= 0).sum(1)).mean().backward()
    t.update()


def summed(t):
    for batch in t.uneven():
        t.loss(batch, reduction="sum").backward()
    t.update()


def means_in_one_backward(t):
    (sum(map(t.loss, t.uneven())) / PARTS).backward()
    t.update()


def tokens_in_one_backward(t):
    (sum(t.loss(batch, reduction="sum") for batch in t.uneven()) / 64).backward()
    t.update()


def divided_by_the_running_count(t):
    for count in range(1, PARTS + 1):
        (t.loss() / count).backward()
    t.update()


def only_the_last_divided(t):
    for _ in range(PARTS - 1):
        t.loss().backward()
    (t.loss() / PARTS).backward()
    t.update()


def weighted_sources(t):
    for weight in (1.0, 0.5, 0.25, 0.1):
        (weight * t.loss()).backward()
    t.update()


def short_last_micro_batch(t):
    for length in (8, 8, 8, 2):
        (t.loss(t.batch(length), reduction="sum") / 52).backward()
    t.update()


def divided_twice(t):
    for _ in range(PARTS):
        (t.loss() / PARTS / PARTS).backward()
    t.update()


def divided_again_by_hand(t):
    for _ in range(PARTS):
        (t.loss() / PARTS).backward()
    t.multiply(1 / PARTS)
    t.update()


def divided_by_hand(t):
    for _ in range(PARTS):
        t.loss().backward()
    t.multiply(1 / PARTS)
    t.update()


def cleared_between(t):
    for _ in range(PARTS):
        t.optimizer.zero_grad(set_to_none=False)
        (t.loss() / PARTS).backward()
    clip_grad_norm_(t.weights, 0.01)
    t.update()


def accumulated_by_hand(t):
    sums = [torch.zeros_like(weight) for weight in t.weights]
    for _ in range(PARTS):
        t.optimizer.zero_grad()
        t.loss().backward()
        for total, weight in zip(sums, t.weights, strict=True):
            total += weight.grad
    for total, weight in zip(sums, t.weights, strict=True):
        weight.grad.copy_(total / PARTS)
    t.update()


def second_pass_at_other_weights(t):
    """As in SAM, or in first-order meta-learning."""
    t.loss().backward()
    moves = [0.05 * weight.grad for weight in t.weights]
    for weight, move in zip(t.weights, moves, strict=True):
        weight.data += move
    t.optimizer.zero_grad()
    t.loss().backward()
    for weight, move in zip(t.weights, moves, strict=True):
        weight.data -= move
    t.update()


def clipped_between(t):
    for _ in range(PARTS):
        t.loss().backward()
        clip_grad_norm_(t.weights, 0.1)
    t.update()


def clipped_for_each_loss(t):
    (100 * t.loss(reduction="sum")).backward()
    clip_grad_norm_(t.weights, 0.1)
    t.weights[0].square().mean().backward()
    t.update()


def reference_gradient(t):
    """As in A-GEM, while the two gradients do not conflict."""
    t.loss().backward()
    t.optimizer.zero_grad()
    t.loss().backward()
    t.update()


def running_mean(t):
    total = 0
    for batch in t.uneven():
        count = int((batch[1] >= 0).sum())
        if total:
            t.multiply(total / (total + count))
        total += count
        (t.loss(batch, reduction="sum") / total).backward()
    t.update()


def clipped_while_scaled(t):
    t.scaler.scale(t.loss()).backward()
    clip_grad_norm_(t.weights, 1.0)
    t.update(scaled=True)


def clipped_after_unscaling(t):
    t.scaler.scale(t.loss()).backward()
    t.scaler.unscale_(t.optimizer)
    clip_grad_norm_(t.weights, 0.01)
    t.update(scaled=True)


def clipped_to_a_scaled_limit(t):
    t.scaler.scale(t.loss()).backward()
    clip_grad_norm_(t.weights, 0.1 * t.scaler.get_scale())
    t.update(scaled=True)


def never_unscaled(t):
    t.scaler.scale(t.loss()).backward()
    t.update()


def unscaled_twice(t):
    t.scaler.scale(t.loss()).backward()
    t.multiply(1 / t.scaler.get_scale())
    t.update(scaled=True)


def clipped_by_value(t):
    t.loss().backward()
    nn.utils.clip_grad_value_(t.weights, 0.01)
    t.update()


def with_noise(t):
    t.loss().backward()
    for weight in t.weights:
        weight.grad += torch.randn_like(weight)
    t.update()


def fused_adam(weights, rate):
    return torch.optim.Adam(weights, rate, fused=True)


def verdicts(folder, step, optimizer=torch.optim.SGD, **options):
    loop = Loop(optimizer)
    findings = findings_of(folder, loop.model, loop.optimizer, lambda _: step(loop), 4, **options)
    return [(f.severity, f.message) for f in findings if f.kind == "gradient_misscaled"]


FAULTS = {
    mean_of_means: "very different numbers of labels",
    mean_of_means_with_an_auxiliary_loss: "very different numbers of labels",
    masked_mean_of_means: "very different numbers of labels",
    divided_by_the_running_count: "weigh 1, 0.5, 0.333",
    only_the_last_divided: "weigh 1, 1, 1",
    divided_twice: "add up to 1/4",
    divided_again_by_hand: "add up to 1/4",
    cleared_between: "3 of 4 micro-batches",
    clipped_between: "cut to a norm of 0.1,",
    clipped_while_scaled: "clipped to a norm of 1 while they carry a loss scale of 1024",
    never_unscaled: "1024 times too large",
    unscaled_twice: "1024 times too small",
}
HEALTHY = [
    *(tokens_in_one_backward, weighted_sources, short_last_micro_batch),
    *(mean_of_tokens, mean_of_sequences, summed, divided_by_hand, accumulated_by_hand),
    *(second_pass_at_other_weights, running_mean, clipped_after_unscaling),
    *(clipped_to_a_scaled_limit, clipped_by_value, clipped_for_each_loss),
]
QUICK = (mean_of_means, mean_of_sequences, clipped_while_scaled, clipped_after_unscaling)
deferred = pytest.mark.parametrize("defer", [False, pytest.param(True, marks=pytest.mark.slow)])


def each(steps):
    marked = [
        step if step in QUICK else pytest.param(step, marks=pytest.mark.slow) for step in steps
    ]
    return pytest.mark.parametrize("step", marked)


@deferred
@each(FAULTS)
def test_a_misscaled_gradient_is_named_with_its_numbers(tmp_path, step, defer):
    [(severity, message)] = verdicts(tmp_path, step, defer=defer)
    assert severity == "warning"
    assert FAULTS[step] in message


@deferred
@each(HEALTHY)
def test_a_correct_loop_gives_no_finding(tmp_path, step, defer):
    assert verdicts(tmp_path, step, defer=defer) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "severities"),
    [
        (divided_twice, ["note"]),
        (means_in_one_backward, ["note"]),
        (with_noise, ["note"]),
        (reference_gradient, ["note"]),
        (clipped_while_scaled, ["warning"]),
        (clipped_after_unscaling, []),
    ],
)
def test_under_adam_only_what_changes_the_training_is_an_alarm(tmp_path, step, severities):
    assert [severity for severity, _ in verdicts(tmp_path, step, fused_adam)] == severities
