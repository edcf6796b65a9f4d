"""Each kind of finding is shown beside the series that its rule judged, and no other."""

import numpy as np
import pytest
from recorded import finding, rows_of, start

from tensorvitals.analysis.evidence import SOURCES, evidence_for
from tensorvitals.core.findings import KINDS
from tensorvitals.core.records import MetricsRecord, SeriesKey, pack_timing
from tensorvitals.store import RunReader

STEPS = range(6)
# Each tensor is constant, at its step plus this.
TENSORS = {
    ("", "input", 0): 10,
    ("", "output", 0): 20,
    ("attn", "attention_max_logit", 0): 30,
    ("attn", "attention_max_logit", 1): 40,
    ("gate", "expert_load", 0): 50,
    ("gate", "expert_load", 1): 60,
    ("a.weight", "update", 0): 70,
    ("a.bias", "update", 0): 0,
    ("b.weight", "update", 0): 80,
    ("c.weight", "update", 0): 900,
    ("b.weight", "weight_grad", 0): 90,
}
METRICS = {"loss": 100, "val_loss": 110, "optimizer/grad_norm": 120, "optimizer/lr": 130}
METRICS |= {"approx_kl": 140, "entropy": 150}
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
        ("exploding_gradient", {}, [120]),
        ("exploding_gradient", {"where": "b"}, [90]),
        ("bad_schedule", {}, [130]),
        ("overfitting", {}, [100, 110]),
        ("nonfinite", {"phase": "forward"}, [100, 110, 120]),  # no tensor has a NaN
        ("kl_runaway", {}, [140]),
        ("entropy_collapse", {}, [150]),
        ("attention_logits", {"where": "attn", "slot": 1}, [40]),
        ("expert_collapse", {"where": "gate"}, [60, 50]),
        ("input_scale", {}, [10]),
        ("dead_units", {"where": "b"}, []),  # its output was not recorded
        ("a_rule_of_the_user", {}, []),
        ("tensor_too_large", {"where": "b.weight", "signal": "update"}, [80]),
    ],
)
def test_a_finding_shows_its_own_series(reader, kind, fields, bases):
    evidence = evidence_for(reader, finding(kind=kind, **{"where": "", **fields}))
    shown = [dict(zip(one.steps, one.values, strict=True)) for one in evidence.series]
    assert shown == [{step: step + base for step in STEPS} for base in bases]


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
        "saturated",
        "activation_growth",
    }
