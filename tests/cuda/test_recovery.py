"""Recovering a model whose weights are on a GPU."""

import math

import pytest
import torch
from torch import nn

import tensorvitals as vitals

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_snapshot_comes_back_to_the_device(tmp_path, on_disk):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    recovery = vitals.Recovery(snapshot_every=5, folder=tmp_path if on_disk else None)
    states = []
    options = {"on_fault": recovery, "audit": False, "incidents": False}
    with vitals.watch(model, optimizer, dir=tmp_path, **options) as run:
        for step in range(20):
            if step == 19:
                model[2].weight.data.fill_(math.nan)
            optimizer.zero_grad()
            model(torch.randn(6, 4).cuda()).square().mean().backward()
            optimizer.step()
            held = [tensor for state in optimizer.state.values() for tensor in state.values()]
            states.append(
                [tensor.cpu().clone() for tensor in (*model.state_dict().values(), *held)]
            )
    [restore] = [finding for finding in run.findings if finding.cause == "restore"]
    restored = int(restore.message.split("state of step ")[1].split(",")[0])
    assert restored > 0
    torch.testing.assert_close(states[-1], states[restored - 1], rtol=0, atol=0)
