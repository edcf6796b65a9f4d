"""Adam's ratio, clipping and the noise scale, against float64 and known answers."""

import numpy as np
import pytest
import torch
from crossing import slow
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report


def every_step(signal):
    """Return the built-in probe of a signal. It runs in the first three steps."""
    (probe,) = [probe for probe in vitals.probes.defaults() if probe.signal == signal]
    probe.every = 1
    return [probe]


def means(run, signal, name=None):
    return vitals.load(run.path).stats(name, signal=signal)["mean"].to_pylist()


@pytest.mark.parametrize(
    ("fused", "scaled", "defer"),
    [(True, True, False), slow(False, True, False), (False, False, True)],
)
def test_adams_ratio_uses_the_corrected_moment_from_before_the_update(fused, scaled, defer):
    model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 4))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=scaled)
    moments = dict.fromkeys(dict(model.named_parameters()), 0.0)
    expected = {name: [] for name in moments}
    with vitals.watch(model, optimizer, probes=every_step("adam_ratio"), defer=defer) as run:
        for step in range(12):
            optimizer.zero_grad()
            loss = (model(torch.randn(64, 128)) - torch.randn(64, 4)).square().mean()
            scaler.scale(loss * (5 if step == 11 else 1)).backward()
            for name, weight in model.named_parameters():
                g = weight.grad.double() / scaler.get_scale()
                if step:
                    root = (moments[name] / (1 - 0.95**step)).sqrt() + 1e-8
                    expected[name].append(float((g / root).square().mean().sqrt()))
                moments[name] = 0.95 * moments[name] + 0.05 * g**2
            scaler.step(optimizer)
            scaler.update()
    assert means(run, "adam_ratio", "2.weight") == pytest.approx(expected["2.weight"], rel=1e-4)
    sampled = means(run, "adam_ratio", "0.weight")
    assert sampled[-4:] == pytest.approx(expected["0.weight"][-4:], rel=0.05)
    assert sampled[-1] > 4 > 1.5 > sampled[-2]
    assert "adam_ratio" not in [layer.signal for layer in build_report(run.path).layers]


def divide(model):
    for weight in model.parameters():
        weight.grad /= 3


def clip(model):
    return float(nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1)


def clamp(model):
    is_over = any(weight.grad.abs().max() > 0.5 for weight in model.parameters())
    nn.utils.clip_grad_value_(model.parameters(), 0.5)
    return float(is_over)


@pytest.mark.parametrize(
    ("change", "defer"),
    [
        (clip, True),
        (clamp, False),
        (lambda model: divide(model) or clip(model), False),
        slow(lambda model: None, False),
    ],
)
def test_clipped_steps_are_told_from_divided_ones(change, defer):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    expected = []
    with vitals.watch(model, optimizer, probes=every_step("clipped"), defer=defer) as run:
        for step in range(9):
            optimizer.zero_grad()
            (model(torch.randn(16, 8)).square().mean() * (0.01 if step % 3 else 100)).backward()
            expected.append(change(model))
            optimizer.step()
    assert means(run, "clipped") == [value for value in expected if value is not None]
    assert expected in ([None] * 9, [1, 0, 0] * 3)
    said = [layer.reason for layer in build_report(run.path).layers if layer.signal == "clipped"]
    fraction = "gradients were clipped in 33% of the last 9 sampled steps"
    assert said == ([fraction] if any(expected) else [])


@pytest.mark.parametrize("limit", [0.25, 1.5, None])
def test_clipping_is_told_from_dividing_in_bfloat16(limit):
    model = nn.Linear(16, 16).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with vitals.watch(model, optimizer, probes=every_step("clipped"), rules=[]) as run:
        for step in range(40):
            optimizer.zero_grad()
            model(torch.randn(8, 16).bfloat16()).square().sum().backward()
            if limit:
                assert nn.utils.clip_grad_norm_(model.parameters(), limit) > limit
            else:
                for weight in model.parameters():
                    weight.grad /= 300 + step % 7
            optimizer.step()
    rows = means(run, "clipped")
    assert set(rows) == {float(bool(limit))}
    assert len(rows) >= 25


def test_a_divided_gradient_whose_norm_is_round_by_chance_was_not_clipped():
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with vitals.watch(model, optimizer, probes=every_step("clipped"), rules=[]) as run:
        for gradient in (1.7, 1.5, 12.0, 0.6):
            optimizer.zero_grad()
            model(torch.tensor([gradient])).sum().backward()
            divide(model)
            clip(model)
            optimizer.step()
    assert means(run, "clipped") == [0, 0, 1, 0]


@pytest.mark.parametrize("parts", [4, slow(1)])
def test_the_noise_scale_is_that_of_the_planted_gradients(parts):
    model = nn.Linear(2048, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with vitals.watch(model, optimizer, probes=every_step("noise_scale"), rules=[]) as run:
        for _ in range(12):
            optimizer.zero_grad()
            for _ in range(parts):  # a sample's gradient has a mean of 1 and a variance of 64
                (model(1 + 8 * torch.randn(8, 2048)).mean() / parts).backward()
            optimizer.step()
    found = means(run, "noise_scale")
    assert found == [] if parts == 1 else np.mean(found) == pytest.approx(64 / 32, rel=0.15)


@pytest.mark.parametrize("shares_forward", [True, False])
def test_the_losses_of_two_tasks_are_no_micro_batches(shares_forward):
    model = nn.Linear(16, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    x = torch.randn(64, 16)
    with vitals.watch(model, optimizer, probes=every_step("noise_scale"), rules=[]) as run:
        for _ in range(8):
            optimizer.zero_grad()
            output = model(x)
            (output * torch.tensor([1.0, 0.7])).square().mean().backward(retain_graph=True)
            other = (
                (output * torch.tensor([0.9, 0.7])).square() if shares_forward else model(x).abs()
            )
            other.mean().backward()
            optimizer.step()
    assert means(run, "noise_scale") == []
