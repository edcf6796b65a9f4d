import pytest
import torch
from torch import nn

import tensorvitals as vitals


def alarms(folder, backward, lr=0.05, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr)
    with vitals.watch(model, optimizer, dir=folder, **options) as run:
        for _ in range(60):
            x = torch.randn(64, 4)
            loss = (model(x) - x).square().mean()
            optimizer.zero_grad()
            backward(loss)
            optimizer.step()
            run.log(loss=loss)
    assert vitals.check(run.path) == run.findings
    return [(one.kind, one.where, one.step) for one in run.findings if one.is_alarm]


@pytest.mark.parametrize(
    "backward",
    [lambda loss: torch.tensor(loss.item(), requires_grad=True).backward(), lambda loss: None],
    ids=["the loss is made anew", "backward is forgotten"],
)
def test_a_loss_that_is_cut_off_from_the_whole_model_is_named(tmp_path, backward):
    assert alarms(tmp_path, backward) == [("no_gradient", "", 0)]


@pytest.mark.parametrize("lr", [0.05, 0.0])
@pytest.mark.parametrize("signals", [["weight", "update"], ["output", "weight", "update"]])
def test_gradients_that_are_only_not_recorded_are_no_alarm(tmp_path, signals, lr):
    assert alarms(tmp_path, torch.Tensor.backward, lr, signals=signals) == []
