"""Where the sandbox cannot fork, the user's code runs again only if that can do no new harm."""

import functools
import shlex
from collections import Counter

import pytest
import torch
import transformers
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

import tensorvitals as vitals
from tensorvitals.analysis.check import check
from tensorvitals.debugging.tracing import confinement
from tensorvitals.debugging.tracing.library_code import first_custom_module


def counting_model(calls, is_harmless=True):
    def forward(m, x):
        calls.append(1)
        return x.nan_to_num() if is_harmless else x

    torch.manual_seed(0)
    return nn.Sequential(Code(unit_length), Code(forward), nn.Linear(4, 2))


def test_a_harmless_nan_is_saved_for_later_and_is_no_alarm(without_fork, capsys):
    calls = []
    [finding] = findings_of(counting_model(calls))
    assert len(calls) == 5
    assert (finding.severity, finding.where, finding.step) == ("note", "0", BAD_STEP)
    assert [(f.severity, f.message) for f in check()] == [("note", finding.message)]
    command = capsys.readouterr().err.splitlines()[-1].partition("Next: ")[2]
    program, subcommand, path, option, _ = shlex.split(command)
    assert (program, subcommand, option) == ("tensorvitals", "replay", "--model")
    replayed = vitals.replay(path, counting_model([]))
    assert (replayed.severity, replayed.op) == ("note", "div")


def test_a_nan_that_the_scaler_skips_is_saved_for_later(without_fork):
    optimizer = adam(model := network(lambda _, x: x.abs().sqrt()))
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    with watch(model, optimizer) as run:
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(model(batch(step)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    [finding] = run.findings
    assert (finding.severity, finding.step) == ("note", BAD_STEP)
    assert vitals.replay(finding.incident, network(lambda _, x: x.abs().sqrt())).op == "sqrt"


def test_a_ruined_step_is_replayed(without_fork):
    [finding] = findings_of(counting_model([], is_harmless=False))
    assert (finding.op, finding.samples) == ("div", [BAD_SAMPLE])


def test_the_user_can_ask_for_the_replay(without_fork):
    [finding] = findings_of(counting_model([]), incidents=vitals.Incidents(replay=True))
    assert (finding.severity, finding.op, finding.incident) == ("note", "div", None)


def test_a_nan_in_validation_has_not_ruined_the_training(without_fork):
    calls = []
    optimizer = adam(model := counting_model(calls, is_harmless=False))
    with watch(model, optimizer) as run:
        train(model, optimizer, range(2))
        with torch.no_grad():
            model.eval()(batch(BAD_STEP))
    [finding] = run.findings
    assert (len(calls), finding.severity, finding.op) == (3, "warning", None)
    assert vitals.replay(finding.incident, model).op == "div"


def test_library_code_is_replayed(without_fork):
    model = nn.Sequential(nn.LayerNorm(4, eps=0), nn.Linear(4, 2))
    optimizer = adam(model)
    with watch(model, optimizer) as run:
        train(model, optimizer, range(2))
        with torch.no_grad():
            model.eval()(batch(BAD_STEP))
    assert (run.findings[0].op, run.findings[0].samples) == ("layer_norm", [BAD_SAMPLE])


class Counts(dict):
    writes = 0

    def __setitem__(self, key, value):
        Counts.writes += 1
        super().__setitem__(key, value)


SETTINGS = Counts(scale=0.0)


class Logarithm(torch.distributions.Transform):
    calls = 0
    domain = codomain = torch.distributions.constraints.real

    def _call(self, x):
        Logarithm.calls += 1
        return x.abs().log()

    def _inverse(self, y):
        return self._call(y)


@pytest.mark.parametrize("is_asked", [False, True])
def test_the_code_around_a_library_model_runs_only_if_asked_or_harmed(is_asked, without_fork):
    Counts.writes = Logarithm.calls = 0
    model = nn.Sequential(nn.Linear(4, 2))
    optimizer = adam(model)
    transform = torch.distributions.ComposeTransform([Logarithm()])

    def validate(x):
        return model(transform(x * SETTINGS["scale"]) * 0)

    incidents = vitals.Incidents(replay=is_asked or "auto")
    with watch(model, optimizer, incidents=incidents) as run:
        train(model, optimizer, range(2))
        with torch.no_grad():
            validate(batch(0))
    assert [finding.phase for finding in run.findings] == ["input"]
    assert (Counts.writes > 0, Logarithm.calls > 1) == (is_asked, is_asked)


def test_a_container_with_custom_methods_makes_a_model_custom():
    assert first_custom_module(with_attribute(nn.Linear(2, 2), "seen", Counts())) == "Linear"
    assert first_custom_module(with_attribute(nn.Linear(2, 2), "seen", Counter())) is None


def test_a_kernel_that_refuses_to_confine_the_child_counts_as_no_fork(monkeypatch):
    def refuse(fd):
        raise OSError("not permitted")

    monkeypatch.setattr(confinement, "confine", refuse)
    assert "cannot fork safely" in findings_of(counting_model([]))[0].message


def test_a_weight_that_the_forward_writes_to_is_copied(without_fork):
    def build():
        torch.manual_seed(0)
        table = nn.Embedding(9, 4, max_norm=0.5)
        return Code(lambda m, x: unit_length(m, x) * m.table(torch.tensor([1])), table=table)

    assert findings_of(build())[0].op == "div"


def test_a_profile_does_not_run_custom_code_again_unasked(without_fork):
    calls = []
    optimizer = adam(model := counting_model(calls))
    with watch(model, optimizer) as run:
        run.profile(1)
        train(model, optimizer, range(3))
    assert len(calls) == 3
    assert vitals.profiling.cost(model, batch(0)) is not None
    assert len(calls) == 4


class OnlyBuilds(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.LSTM(2, 2))


def with_attribute(module, name, value):
    setattr(module, name, value)
    return module


def tiny_llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))


def tiny_bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    return transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **sizes))


@pytest.mark.parametrize(
    "build",
    [
        OnlyBuilds,
        lambda: nn.TransformerEncoderLayer(4, 2, activation="gelu"),
        tiny_llama,
        tiny_bert,
    ],
)
def test_library_models_are_recognized(build):
    assert first_custom_module(build()) is None


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(2, 2), Code(torch.relu)),
        lambda: nn.TransformerEncoderLayer(4, 2, activation=lambda x: x),
        lambda: with_attribute(nn.ReLU(), "steps", [functools.partial(torch.vmap, unit_length)]),
        lambda: with_attribute(nn.Linear(2, 2), "forward", functools.partial(unit_length, None)),
        lambda: with_attribute(nn.ReLU(), "forward", functools.wraps(nn.ReLU.forward)(lambda x: x)),
    ],
    ids=["own class", "own activation", "in a list", "replaced forward", "wrapped forward"],
)
def test_custom_code_is_recognized(build):
    assert first_custom_module(build()) is not None


def test_a_patched_library_class_is_custom_code(monkeypatch):
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x)
    assert first_custom_module(nn.Sequential(nn.ReLU())) == "ReLU"
