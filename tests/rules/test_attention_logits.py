import math

import pytest
import torch
import torch.nn.functional as F
from training import Net

import tensorvitals as vitals
from tensorvitals.capture.probes import AttentionProbe
from tensorvitals.core.findings import QUERIES_AND_KEYS, Finding
from tensorvitals.rules import AttentionLogits
from tensorvitals.rules.engine.root_cause import RootCauseFilter


def train(logit, loss, steps=180):
    """Train a model in which head 1 has a given largest logit. Return its alarms, and when."""

    def attend(m, x, scale):
        q = x * torch.tensor([1.0, scale])[:, None, None]
        return F.scaled_dot_product_attention(q, x, m.value(x), scale=1.0)

    attention = Net(attend, value=torch.nn.Linear(2, 2))
    model = Net(lambda m, x, scale: m.attention(x, scale), attention=attention)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    x = torch.eye(2).expand(1, 2, 2, 2)
    told = {}
    options = {"audit": False, "incidents": False, "rules": [AttentionLogits()]}
    probes = [probe for probe in vitals.probes.defaults() if "attention_entropy" in probe.signal]
    with vitals.watch(model, optimizer, probes=probes, **options) as run:
        for step in range(steps):
            (0 * model(x, logit(step)).sum() + loss(step)).backward()
            optimizer.step()
            for finding in run.findings:
                if finding.is_alarm:
                    told.setdefault(finding, step)
    assert vitals.check(run.path) == vitals.load(run.path).findings
    return {step: finding for finding, step in told.items()}


@pytest.fixture(autouse=True)
def _sample_as_for_a_larger_model(monkeypatch):
    monkeypatch.setattr("tensorvitals.capture.probes.schedule._BUDGET", math.inf)
    monkeypatch.setattr(AttentionProbe, "every", 16)


def runaway(step):
    return 2 * 1.04**step  # passes 200 at step 118, and 500 at step 141


def test_it_names_the_head_within_16_steps_while_the_loss_is_still_flat():
    ((step, finding),) = train(runaway, lambda step: 2.0).items()
    assert 141 <= step <= 141 + 16
    assert (finding.where, finding.slot) == ("attention", 1)
    assert finding.measured == pytest.approx(runaway(144))
    assert 100 <= finding.step < 120


def test_the_loss_is_current_although_some_blocks_have_no_sample():
    (finding,) = train(lambda step: 2 * 1.08**step, lambda step: 2 + step / 50, 90).values()
    step = round(math.log(finding.measured / 2, 1.08))
    assert f" to {2 + (step - 11.5) / 50:.3g} in those steps" in finding.message


@pytest.mark.slow
def test_a_rising_loss_brings_it_sooner():
    (step,) = train(runaway, lambda step: 2 + max(step - 80, 0) / 100)
    assert 118 <= step < 141


@pytest.mark.parametrize(
    ("logit", "loss"),
    [
        pytest.param(lambda step: 3000 + 1500 * math.sin(step), lambda step: 2.0, id="pretrained"),
        pytest.param(runaway, lambda step: 3 * 0.995**step, id="sharpens_as_the_loss_falls"),
        pytest.param(lambda step: 5000 if step == 96 else 20, lambda step: 2.0, id="one_odd_batch"),
    ],
)
@pytest.mark.one_in(3)
def test_a_healthy_look_alike_is_no_alarm(logit, loss):
    assert train(logit, loss) == {}


@pytest.mark.slow
def test_a_second_runaway_is_a_second_finding():
    told = train(lambda step: runaway(step if step < 170 else step - 110), lambda step: 2.0, 280)
    assert [step > 170 for step in told] == [False, True]


@pytest.mark.parametrize(
    ("step", "growth_is_first", "alarm"),
    [
        (20, True, "activation_growth"),
        (20, False, "attention_logits"),
        (80, True, "attention_logits"),
        (300, False, "attention_logits"),
    ],
)
def test_growing_queries_and_their_logits_are_one_alarm(step, growth_is_first, alarm):
    shared = {"severity": "warning", "step": step, "message": "", "advice": ""}
    logits = Finding(kind="attention_logits", where="attn", **shared)
    growth = Finding(kind="activation_growth", where="attn.q", cause=QUERIES_AND_KEYS, **shared)
    latest = {}
    causes = RootCauseFilter(lambda finding: latest.update({finding.kind: finding}))
    for finding in (growth, logits) if growth_is_first else (logits, growth):
        causes.submit([finding])
    assert [kind for kind, finding in latest.items() if finding.is_alarm] == [alarm]
