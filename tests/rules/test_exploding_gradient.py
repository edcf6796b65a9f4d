"""The gradient's norm is compared with the loss of the whole step."""

import pytest
import torch
import torch.nn.functional as F
from audit.gradient_runs import findings_of
from faults.kit import vectors
from torch import nn


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_dummy", "steepness", "explodes"),
    [
        (lambda step, part: part == 1, 0, False),
        (lambda step, part: step == 0, 0, False),
        (lambda step, part: part == 1, 1e5, True),
    ],
    ids=["the last micro-batch", "the first step", "a steep loss"],
)
def test_a_dummy_batch_does_not_make_a_scaled_gradient_look_large(
    tmp_path, is_dummy, steepness, explodes
):
    torch.manual_seed(0)
    model = nn.Linear(16, 4)
    optimizer = torch.optim.Adam(model.parameters())

    def step(number):
        optimizer.zero_grad()
        for part in range(2):
            x, y = vectors(2 * number + part)
            logits = model(x)
            logits = logits + steepness * (logits - logits.detach())
            loss = F.cross_entropy(logits, y, reduction="sum") * (not is_dummy(number, part))
            (128 * loss).backward()
        for weight in model.parameters():
            weight.grad /= 128 * 64
        optimizer.step()

    found = findings_of(tmp_path, model, optimizer, step, 10)
    assert ("exploding_gradient" in [f.kind for f in found]) == explodes
