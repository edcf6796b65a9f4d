import dataclasses
import inspect
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from faulty import (
    BAD_SAMPLE,
    BAD_STEP,
    Code,
    adam,
    batch,
    findings_of,
    network,
    train,
    unit_length,
    watch,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorvitals as vitals
from tensorvitals.analysis.check import check


def test_the_finding_names_op_line_and_sample_and_is_printed_once(capsys):
    [finding] = findings_of(network())
    line = inspect.getsourcelines(unit_length)[1] + 1
    assert (finding.step, finding.where, finding.phase) == (BAD_STEP, "middle", "forward")
    assert (finding.op, finding.samples) == ("div", [BAD_SAMPLE])
    assert finding.source == f"{inspect.getfile(unit_length)}:{line}"
    printed = capsys.readouterr().err
    for text in ("x / x.norm(", "1 zero to divide by", "previous batch passes", "replay vitals/"):
        assert printed.count(text) == 1


@pytest.mark.slow
def test_a_forward_that_takes_gradients_itself_is_replayed():
    def middle(m, x):
        [slope] = torch.autograd.grad(x.square().sum(), x, create_graph=True)
        return unit_length(m, slope)

    [finding] = findings_of(network(middle))
    assert (finding.op, finding.samples) == ("div", [BAD_SAMPLE])


def test_the_offline_check_gives_the_same_finding():
    assert findings_of(network()) == check()


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0].abs().sum(-1, keepdim=True)


def masked_entropy(_, x):
    logs = x.masked_fill(x == 0, -math.inf)
    return logs.exp() * logs


def discarded_first(_, x):
    harmless = torch.log(-x.detach().abs()).nan_to_num(0, 0, 0)
    return x.abs().log() + harmless


@pytest.mark.parametrize(
    ("middle", "phase", "op"),
    [
        (lambda _, x: x.clone().div_(x.detach().abs().amax(-1, keepdim=True)), "forward", "div"),
        (lambda _, x: x.square().sum(-1, keepdim=True).rsqrt() * x, "forward", "rsqrt"),
        (masked_entropy, "forward", "mul"),
        (discarded_first, "forward", "log"),
        (lambda _, x: x.square().sum(-1, keepdim=True).sqrt() + x, "backward", "sqrt"),
        (lambda _, x: torch.where(x == 0, x, x.detach().sign() / x), "backward", "div"),
        (lambda _, x: Steep.apply(x), "backward", "steep"),
        (lambda m, x: checkpoint(unit_length, m, x, use_reentrant=False), "forward", "div"),
        (
            lambda _, x: checkpoint(lambda y: y.abs().sqrt(), x, use_reentrant=True),
            "backward",
            "sqrt",
        ),
        (
            lambda _, x: checkpoint(lambda y: y.abs().sqrt(), x, use_reentrant=False),
            "backward",
            "sqrt",
        ),
    ],
)
@pytest.mark.one_in(3)
def test_the_op_that_reaches_the_failure_is_named(middle, phase, op):
    [finding] = findings_of(network(middle))
    assert (finding.where, finding.phase, finding.op) == ("middle", phase, op)
    assert finding.samples == [BAD_SAMPLE]
    assert Path(finding.source).name.startswith(("faulty.py:", "test_diagnosis.py:"))


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("middle", "remedy"),
    [
        (lambda _, x: x / x[:1].std(0), "correction=0"),
        (lambda _, x: x / x[:1].var(0), "correction=0"),
        (lambda _, x: x % x.detach().abs(), "keep the divisor away from zero"),
        (lambda _, x: x.fmod(x.detach().abs()), "keep the divisor away from zero"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_an_op_outside_its_domain_gets_a_remedy_of_its_own(middle, remedy):
    [finding] = findings_of(network(middle))
    assert remedy in finding.advice


def test_samples_are_found_when_batches_differ_in_size_and_lie_along_another_dim():
    def data(step):
        return batch(step)[None, : 12 + step].expand(3, -1, -1)

    model = nn.Sequential(nn.Linear(4, 4, bias=False), Code(unit_length))
    assert findings_of(model, data, batch_dim=1)[0].samples == [BAD_SAMPLE]


def test_micro_batch_and_dataset_ids_are_given():
    optimizer = adam(model := network())
    with watch(model, optimizer) as run:
        for step in (1, 2, BAD_STEP, 4):
            run.set_sample_ids(torch.arange(16) + 100 * step)
            model(batch(step)).sum().backward()
        optimizer.step()
    [finding] = vitals.load(run.path).findings
    assert (finding.micro_batch, finding.samples, finding.sample_ids) == (2, [5], [305])
    assert "sample 5 of micro-batch 2 (305)" in finding.message


def test_a_fault_in_the_weights_is_not_laid_on_the_data():
    optimizer = adam(
        model := network(lambda m, x: x * m.gain.exp(), gain=nn.Parameter(torch.ones(1)))
    )
    with watch(model, optimizer) as run:
        train(model, optimizer, range(2))
        model.middle.gain.data.fill_(1e4)
        train(model, optimizer, range(1))
    [finding] = run.findings
    assert (finding.op, finding.samples) == ("exp", None)
    assert "in the weights" in finding.message


def test_a_fault_that_does_not_recur_is_said_not_to():
    calls = iter(range(1000))
    [finding] = findings_of(network(lambda _, x: x * (math.nan if next(calls) == 2 else 1)))
    assert (finding.where, finding.step, finding.op) == ("middle", 2, None)
    assert "does not recur" in finding.message
    assert "hardware" not in finding.message


def test_hardware_is_suspected_only_if_the_replay_was_exact():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    optimizer = adam(model)
    with watch(model, optimizer) as run:
        train(model, optimizer, range(2))
        model(batch(1)).sum().backward()  # the step has begun, and its weights have been read
        bias = model[1].bias.detach().clone()
        model[1].bias.data.fill_(math.nan)  # as a flipped bit would, for one forward
        output = model(batch(2))
        model[1].bias.data.copy_(bias)
        output.sum().backward()
        optimizer.step()
    assert "hardware" in run.findings[0].message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: torch.Generator().manual_seed(0), lambda g: torch.rand((), generator=g)),
        (lambda: torch.Generator().manual_seed(0), lambda g: torch.poisson(torch.ones(()), g) / 2),
        (lambda: np.random.default_rng(0), lambda g: g.random()),
        (lambda: [np.random.RandomState(0)], lambda g: g[0].rand()),
        (lambda: Features(random.Random(0), 1), lambda g: g.values.random()),
    ],
    ids=["torch", "given by position", "numpy", "in a list", "in an object"],
)
def test_the_models_own_generators_are_restored(make, draw, either_sandbox):
    stream = make()
    draws = [float(draw(stream)) for _ in range(9)]
    step = draws.index(max(draws[:5]))
    assert draws[step + 1] != draws[step]

    def build():
        return network(lambda m, x: x / float(float(draw(m.source)) != draws[step]), source=make())

    [finding] = findings_of(build(), lambda step: batch(step, ()))
    assert (finding.step, finding.op) == (step, "div")
    assert vitals.replay(finding.incident, build()).op == "div"


def test_a_replay_that_does_not_match_keeps_the_module_level_finding():
    model = network()
    model.first.register_forward_hook(lambda _, args, output: output.sub(1.2).relu())
    finding = findings_of(model, lambda step: batch(step, ()))[0]
    assert (finding.where, finding.op) == ("middle", None)
    assert "does not match what was recorded, from first on" in finding.message


def test_randomness_of_python_is_replayed_too():
    random.seed(4)
    [finding] = findings_of(
        network(lambda _, x: x / (random.random() < 0.3)), lambda s: batch(s, ())
    )
    assert finding.op == "div"


@pytest.mark.parametrize(
    ("loss", "phase", "op"),
    [
        (lambda y, t: (y.abs() * t).log().mean(), "forward", "log"),
        (lambda y, t: (y / t).mean(), "forward", "div"),
        (lambda y, t: F.mse_loss(y, t / t), "forward", "mse_loss"),
        (lambda y, t: (y - t / t).abs().mean(), "forward", "sub"),
        (lambda y, t: y[: 16 * int(t.min())].mean(), "forward", "mean"),
        (lambda y, t: (y * t).square().sum(1).sqrt().mean(), "backward", "sqrt"),
    ],
)
def test_an_op_in_the_loss_is_named_from_the_graph(loss, phase, op):
    optimizer = adam(model := network())
    with watch(model, optimizer, incidents=vitals.Incidents(replay=False)) as run:
        for step in range(3):
            target = torch.ones(16, 2).index_fill(0, torch.tensor(3), float(step < 2))
            loss(model(batch(step)), target).backward()
            optimizer.step()
    assert [(f.step, f.where, f.phase, f.op) for f in run.findings] == [(2, "", phase, op)]


@pytest.mark.parametrize(
    ("after", "severities"),
    [(nn.ReLU(), ["warning"]), (Code(lambda _, x: x.nan_to_num(0, 0, 0)), [])],
    ids=["a ReLU swallows it", "cleaned on purpose"],
)
def test_an_inf_that_does_no_harm_is_an_alarm_only_if_nobody_expected_it(after, severities):
    model = nn.Sequential(Code(lambda _, x: x.abs().log()), after, nn.Linear(4, 2))
    findings = findings_of(model)
    assert [f.severity for f in findings] == severities
    assert all((f.where, f.op, f.step) == ("0", "log", BAD_STEP) for f in findings)


def scaled_findings(model, steps, data):
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu", init_scale=64.0)
    with watch(model, optimizer) as run:
        for step in range(steps):
            optimizer.zero_grad()
            scaler.scale(model(data(step)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    return run.findings


def test_a_nan_that_the_scaler_takes_for_an_overflow_is_found():
    [finding] = scaled_findings(network(lambda _, x: x.abs().sqrt()), 6, batch)
    assert (finding.severity, finding.step, finding.where) == ("warning", BAD_STEP, "middle")
    assert (finding.phase, finding.op) == ("backward", "sqrt")


def test_a_loss_scale_that_collapses_is_an_error():
    model = network(lambda _, x: (x - x.detach()).sqrt() + x)
    findings = scaled_findings(model, 20, batch)
    assert [(f.where, f.step) for f in findings if f.severity == "error"] == [("middle", 8)]
    assert "loss scale collapsed" in findings[0].message


def test_a_step_that_is_not_recorded_is_still_diagnosed():
    [finding] = findings_of(network(), every=2)
    assert (finding.step, finding.where, finding.op) == (BAD_STEP, "middle", "div")


def test_a_nan_in_validation_is_diagnosed():
    optimizer = adam(model := network())
    with watch(model, optimizer) as run:
        train(model, optimizer, range(2))
        with torch.inference_mode():
            model.eval()(batch(BAD_STEP))
    [finding] = run.findings
    assert (finding.severity, finding.op, finding.samples) == ("warning", "div", [BAD_SAMPLE])


@dataclasses.dataclass
class Features:
    values: torch.Tensor
    scale: float


@pytest.mark.slow
def test_nested_inputs_and_a_loss_inside_the_model_are_replayed_in_a_new_model():
    def build():
        def forward(m, *, given):
            hidden = m.fc(given["features"].values) * given["features"].scale
            return {"loss": hidden.square().sum(1).sqrt().mean(), "hidden": hidden}

        return Code(forward, fc=nn.Linear(4, 4, bias=False))

    optimizer = adam(model := build())
    with watch(model, optimizer) as run:
        for step in range(5):
            model(given={"features": Features(batch(step), 2.0)})["loss"].backward()
            optimizer.step()
    for finding in (run.findings[0], vitals.replay(run.findings[0].incident, build())):
        assert (finding.phase, finding.op, finding.samples) == ("backward", "sqrt", [BAD_SAMPLE])


def test_a_fully_padded_row_in_torchs_attention_is_laid_on_softmax():
    def forward(m, x):
        x = x[:, :, None].expand(-1, -1, 8)
        return m.attn(x, x, x, key_padding_mask=x[..., 0] == 0)[0]

    [finding] = findings_of(Code(forward, attn=nn.MultiheadAttention(8, 2, batch_first=True)))
    assert (finding.where, finding.op, finding.samples) == ("attn", "softmax", [BAD_SAMPLE])


def test_a_penalty_on_the_weights_is_found_in_the_loss():
    optimizer = adam(model := network())
    with watch(model, optimizer) as run:
        penalty = model.norm.bias.square().sum().sqrt()
        (penalty + model(batch(0)).mean()).backward()
        optimizer.step()
    assert [(f.where, f.phase, f.op) for f in run.findings] == [("", "backward", "sqrt")]


def test_a_buffer_that_turns_from_minus_inf_to_nan_is_found():
    def middle(m, x):
        m.average += 0.1 * (x.detach().abs().min().log() - m.average)
        return x

    model = network(middle)
    model.middle.register_buffer("average", torch.zeros(()))
    assert [(f.where, f.step) for f in findings_of(model)] == [("middle", BAD_STEP + 1)]


def test_an_inf_in_the_input_that_a_relu_swallows_is_found():
    def data(step):
        return batch(step).masked_fill(batch(step) == 0, -math.inf)

    [finding] = findings_of(nn.Sequential(nn.ReLU(), nn.Linear(4, 2)), data)
    assert (finding.severity, finding.phase, finding.samples) == ("warning", "input", [BAD_SAMPLE])
