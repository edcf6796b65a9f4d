"""The cost that a run reports for itself."""

import pytest
import torch
from torch import nn
from training import Training, nan_forward, with_culprit, zero_at

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.capture import overhead

AUDITS = True


@pytest.mark.usefixtures("either_engine")
@pytest.mark.parametrize("defer", [False, True])
def test_each_call_of_a_hook_is_counted_once(defer, monkeypatch):
    hour = 3600  # so that the measured time does not matter
    monkeypatch.setattr(overhead, "_SECONDS_TO_CALL_A_HOOK", hour)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with vitals.watch(model, optimizer, defer=defer) as run:
        for _ in range(24):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    calls = build_report(run.path).cost.hook_ms_per_step / 1000 / hour
    assert calls == pytest.approx(2 * len(list(model.modules())), abs=0.01)


def test_an_audit_and_a_diagnosis_are_listed_apart():
    healthy = Training().record(6, audit=True, rules=vitals.rules.defaults())
    faulty = Training(lambda: with_culprit(nan_forward), data=zero_at(1)).record(2, audit=False)
    kinds = [set(build_report(run.path).cost.one_off_seconds) for run in (healthy, faulty)]
    assert kinds == [{"audit"}, {"diagnosis"}]
