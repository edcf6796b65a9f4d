"""Each kind of finding is shown beside the series that its rule judged, and no other."""

import re

import numpy as np
import pytest
import torch
from recorded import finding, rows_of, start
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.evidence import SOURCES, evidence_for
from tensorvitals.core.findings import KINDS
from tensorvitals.core.records import MetricsRecord, SeriesKey, pack_timing
from tensorvitals.store import RunReader

STEPS = range(6)
# Each tensor is constant, at its step plus this.
TENSORS = {
    ("", "input", 0): 10,
    ("", "input", 2): 15,
    ("", "output", 0): 20,
    ("head", "embedding_similarity", 0): 23,
    ("head", "embedding_rank", 0): 26,
    ("attn", "attention_max_logit", 0): 30,
    ("attn", "attention_max_logit", 1): 40,
    ("gate", "expert_load", 0): 50,
    ("gate", "expert_load", 2): -4,
    ("gate", "expert_load", 1): 60,
    ("a.weight", "update", 0): 70,
    ("a.bias", "update", 0): 0,
    ("b.weight", "update", 0): 80,
    ("c.weight", "update", 0): 900,
    ("b.weight", "weight_grad", 0): 90,
}
METRICS = {"loss": 100, "val_loss": 110, "optimizer/grad_norm": 120, "optimizer/lr": 130}
METRICS |= {"approx_kl": 140, "entropy": 150, "clip_fraction": 160}
DATA = 1000


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    series = [SeriesKey(*key, "train") for key in TENSORS]
    writer = start(tmp_path_factory.mktemp("runs"), series=series, world_size=1)
    for step in STEPS:
        writer.add_rows(rows_of(step, [[step + base] for base in TENSORS.values()]))
        values = tuple(step + base for base in METRICS.values())
        writer.add_metrics(MetricsRecord(step, 1.0 + step, tuple(METRICS), values))
        spent = [step + DATA, 0, 0, 1, 1, 1, 0]
        writer.add_timing(pack_timing(step, 1.0 + step, spent, [step + 2000, np.nan]))
    writer.close(last_step=STEPS[-1])
    return RunReader(writer.path)


def test_every_kind_has_its_evidence_decided():
    assert SOURCES.keys() == {*KINDS, "recovery"}


@pytest.mark.parametrize(
    ("kind", "fields", "bases"),
    [
        ("update_size", {"phase": "optimizer"}, [80]),  # the median, without the bias
        ("update_size", {"where": "c.weight"}, [900]),
        ("data_bound", {"phase": "input"}, [DATA, DATA + 3]),
        ("straggler", {"phase": "input"}, [DATA]),
        ("memory_growth", {}, [2000]),
        ("slowdown", {"phase": "input"}, [DATA + 3, DATA]),
        ("exploding_gradient", {"where": "b"}, [90, 90]),  # of all weights, and its own
        ("underflow", {"where": "b.weight"}, [90]),
        ("embedding_collapse", {"where": "head"}, [23, 26]),
        ("bad_schedule", {}, [130]),
        ("overfitting", {}, [100, 110]),
        ("nonfinite", {"phase": "forward"}, [100, 110, 120]),  # no tensor has a NaN
        ("kl_runaway", {}, [140, 160]),
        ("kl_runaway", {"message": "It is clip_fraction."}, [160, 140]),
        ("entropy_collapse", {}, [150]),
        ("attention_logits", {"where": "attn", "slot": 1}, [40]),
        ("input_scale", {"slot": 2}, [15, 15, 15]),
        ("dead_units", {"where": "b"}, []),  # its output was not recorded
        ("a_rule_of_the_user", {}, []),
        ("tensor_too_large", {"where": "b.weight", "signal": "update"}, [80]),
    ],
)
def test_a_finding_shows_its_own_series(reader, kind, fields, bases):
    evidence = evidence_for(reader, finding(kind=kind, **{"where": "", **fields}))
    shown = [dict(zip(one.steps, one.values, strict=True)) for one in evidence.series]
    assert shown == [{step: step + base for step in STEPS} for base in bases]


def test_a_collapse_shows_the_idle_experts_of_a_router_at_the_top_of_the_model(reader):
    series = evidence_for(reader, finding(kind="expert_collapse", where="")).series
    assert [one.values[0] for one in series] == [1, 60, -4]


def test_time_between_steps_is_shown(tmp_path):
    writer = start(tmp_path, world_size=1)
    writer.add_timing(pack_timing(0, 1.0, [0, 5, 0, 1, 1, 1, 0], [1, np.nan]))
    writer.close(last_step=0)
    series = evidence_for(RunReader(writer.path), finding(kind="data_bound", step=0)).series
    assert [one.values[0] for one in series] == [5, 8]


class Damped(nn.Module):
    def forward(self, x):
        return x.detach() + 1e-6 * x


@pytest.mark.parametrize(
    ("kind", "activation", "scale", "rate", "number"),
    [
        ("update_size", nn.Identity, 1, 1.0, r"by (\S+) times"),
        ("saturated", nn.Tanh, 100, 1e-7, r"slope is (\S+) of"),
        ("vanishing_gradient", Damped, 1, 1e-7, r"norm is (\S+) of"),
        ("exploding_gradient", nn.Identity, 1e5, 1e-7, r"reached (\S+):"),
        ("dead_units", nn.ReLU, 0, 1e-7, r"row, (\S+)% of"),
    ],
)
def test_the_chart_has_the_number_in_the_message(tmp_path, kind, activation, scale, rate, number):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, False), activation(), nn.Linear(8, 4))
    model[1].weight.data *= scale
    optimizer = torch.optim.Adam(model.parameters(), rate)
    x = torch.randn(16, 8)
    with vitals.watch(model, optimizer, dir=tmp_path, audit=False, system=False) as run:
        for _ in range(22):
            output = model(x).mean()
            (output - output.detach() + 1).backward()  # a loss of 1, at any scale
            optimizer.step()
            optimizer.zero_grad()
    found = next(one for one in run.findings if one.kind == kind)
    said = float(re.search(number, found.message)[1]) / (100 if "%" in number else 1)
    series = evidence_for(RunReader(run.path), found).series[0]
    assert series.values[0] == pytest.approx(said, rel=0.05)


def test_only_findings_on_the_models_own_input_or_output_show_that(reader):
    found = {
        kind
        for kind in SOURCES
        for phase in ("input", "forward")
        for one in evidence_for(reader, finding(kind=kind, where="", phase=phase)).series
        if one.signal in ("input", "output")
    }
    # Their rules give "" only for a tensor of the model itself.
    assert found == {
        "input_scale",
        "repeated_batch",
        "dead_units",
        "activation_growth",
    }
