"""On a device, a routine step waits just before the update's launch, and is judged after it."""

import math

import pytest
import torch
from crossing import slow
from torch import nn
from training import (
    Training,
    assert_same_outcome,
    nan_backward,
    plain_step,
    with_closure,
    with_culprit,
    zero_at,
)

import tensorvitals as vitals
from tensorvitals.debugging.incidents import io
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.stats.device import PendingTransfer

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")

ROUTINE = 11  # a step that inspects nothing, as does the one before


def foreach(model):
    return torch.optim.AdamW(model.parameters(), foreach=True)


def fused(model):
    return torch.optim.SGD(model.parameters(), 0.01, fused=True)


def first_group_one_by_one(model):
    *first, last = model.parameters()
    return torch.optim.SGD([{"params": first}, {"params": [last], "foreach": True}], 0.01)


def first_group_unused(model):
    groups = [{"params": [nn.Parameter(torch.ones(1))]}, {"params": model.parameters()}]
    return torch.optim.SGD(groups, 0.01, foreach=True)


def noting(events, monkeypatch, owner, name, label):
    original = getattr(owner, name)

    def note(*args, **kwargs):
        events.append(label(*args))
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, note)


def test_only_the_loss_is_judged_between_the_wait_and_the_launch(monkeypatch):
    t = Training(optimizer=foreach)
    events = []
    with t.watch(audit=False):
        t.run(ROUTINE)
        noting(events, monkeypatch, t.optimizer, "_init_group", lambda *_: "prepare")
        noting(events, monkeypatch, PendingTransfer, "wait", lambda *_: "wait")
        noting(events, monkeypatch, torch, "_foreach_addcdiv_", lambda *_: "launch")
        noting(events, monkeypatch, RecordDispatcher, "add_metric", lambda *args: args[2])
        t.run()
        expected = ["prepare", "wait", "optimizer/objective", "launch", "optimizer/grad_norm"]
        assert events[events.index("prepare") :] == expected


@pytest.mark.parametrize(
    "arguments",
    [
        {"optimizer": foreach},
        slow({"optimizer": fused}),
        slow({"optimizer": foreach, "step": with_closure}),
        slow({"optimizer": first_group_one_by_one}),
        slow({"optimizer": first_group_unused}),
    ],
)
def test_a_nan_in_backward_is_replayed_on_the_weights_from_before_the_update(arguments):
    def training():
        return Training(lambda: with_culprit(nan_backward), data=zero_at(ROUTINE), **arguments)

    bare = training().run(ROUTINE + 1).outcome()
    t = training()
    [finding] = t.record(ROUTINE + 1, audit=False).findings
    assert (finding.step, finding.where) == (ROUTINE, "culprit")
    assert finding.op is not None
    assert_same_outcome(t.outcome(), bare)


@pytest.mark.parametrize("groups", [1, slow(2)])
def test_an_update_on_another_path_does_not_put_the_blame_on_the_weights(groups):
    def optimizer(model):
        weights = list(model.parameters())
        parts = [weights] if groups == 1 else [weights[:2], weights[2:]]
        return torch.optim.SGD([{"params": part} for part in parts], 0.01, foreach=True)

    def step(t):
        t.optimizer.param_groups[0]["foreach"] = t.index != ROUTINE
        return plain_step(t)

    t = Training(lambda: with_culprit(nan_backward), step, optimizer, zero_at(ROUTINE))
    [finding] = t.record(ROUTINE + 1, audit=False).findings
    assert (finding.step, finding.phase, finding.where) == (ROUTINE, "backward", "culprit")
    assert finding.incident is None


def saved_weights(finding, recording):
    return io.load(recording.path / finding.incident).weights


@pytest.mark.parametrize(
    ("added", "kind", "step"), [(1e4, "loss_spike", 21), slow(math.nan, "nonfinite", ROUTINE)]
)
def test_a_bad_loss_with_finite_gradients_is_saved_before_the_update(added, kind, step):
    def train(t):
        t.optimizer.zero_grad()
        (loss := t.loss() + (added if t.index == step else 0.0)).backward()
        t.optimizer.step()
        return loss

    t = Training(lambda: nn.Linear(4, 3), train, foreach)
    with t.watch(audit=False, rules=[vitals.rules.LossSpike(), vitals.rules.NonFinite()]) as run:
        before = t.run(step).model.weight.detach().clone()
        t.run()
    recording = vitals.load(run.path)
    [finding] = recording.findings
    assert (finding.kind, finding.step) == (kind, step)
    assert torch.equal(saved_weights(finding, recording)["weight"], before)


@pytest.mark.slow
def test_a_later_hook_that_changes_the_weights_comes_after_the_wait():
    def descend(optimizer, *_):
        for weight in optimizer.param_groups[0]["params"]:
            weight.data -= 0.001 * weight.grad

    t = Training(lambda: with_culprit(nan_backward), optimizer=foreach, data=zero_at(ROUTINE))
    with t.watch(audit=False) as run:
        t.optimizer.register_step_pre_hook(descend)
        t.run(ROUTINE + 1)
    [finding] = run.findings
    assert (finding.step, finding.where) == (ROUTINE, "culprit")
    assert finding.op is not None
