import pytest
import torch
from recorded import start
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.core.records import WORKLOAD, MetricsRecord, pack_timing
from tensorvitals.core.utils.formatting import short_name
from tensorvitals.store import RunReader


def test_the_report_has_the_reward_the_validation_metric_the_rate_and_the_norm(tmp_path):
    writer = start(tmp_path)
    names = "lr", "grad_norm", "val/wer", "rollout/ep_rew_mean", "train/accuracy"
    rows = (0.1, float("inf"), 0.9, 10, 0), (0.3, 4, 0.2, 30, 0), (0.2, 2, 0.4, 20, 0)
    for step, values in enumerate(rows):
        writer.add_metrics(MetricsRecord(step, 0.0, names, values))
    writer.close(last_step=2)
    found = [
        (h.role, h.name, h.peak, h.peak_step, h.last) for h in build_report(tmp_path).headlines
    ]
    assert found == [
        ("reward", "rollout/ep_rew_mean", 30, 1, 20),
        ("validation", "val/wer", 0.2, 1, 0.4),
        ("learning_rate", "lr", 0.3, 1, 0.2),
        ("grad_norm", "grad_norm", 4, 1, 2),
    ]


@pytest.mark.parametrize(
    ("device", "flops", "mfu"),
    [
        ("NVIDIA A100-SXM4-80GB", 78e12, 0.5),
        ("NVIDIA A100-SXM4-80GB", None, None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 1e12, None),
        ("NVIDIA GB200", 625e12, 0.5),
        ("NVIDIA L40", 45.25e12, 0.5),
        (None, 1e12, None),
    ],
)
def test_mfu_is_given_only_if_the_peak_and_the_flops_are_known(tmp_path, device, flops, mfu):
    writer = start(tmp_path)
    for step in range(3):
        data = {"samples": 8, "tokens": 1024, "flops": flops, "device": device}
        writer.add_event("fact", {"kind": WORKLOAD, "step": step, "data": data})
        writer.add_timing(pack_timing(step, 0, [0, 0, 0, 0.5, 0, 0, 9], [0, 0]))
    writer.close(last_step=2)
    rates = build_report(tmp_path).throughput
    assert (rates.samples_per_second, rates.tokens_per_second, rates.mfu) == (16, 2048, mfu)
    assert bool(rates.no_mfu_reason) == (mfu is None)


def train(folder, model, inputs, loss=lambda output: output.square().mean(), steps=2, parts=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with vitals.watch(model, optimizer, dir=folder, audit=False) as run:
        for _ in range(steps):
            for _ in range(parts):
                loss(model(inputs())).backward()
            optimizer.step()
            optimizer.zero_grad()
    return run


def workload(run):
    return next(f["data"] for f in RunReader(run.path).events("fact") if f["kind"] == WORKLOAD)


def test_samples_tokens_and_flops_agree_with_torchs_own_count(tmp_path):
    layers = nn.Embedding(9, 6), nn.Conv1d(5, 7, 3), nn.Linear(4, 8), nn.Linear(8, 9)
    model = nn.Sequential(*layers)
    model[2].requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(9, (3, 5))).sum().backward()
    counts = workload(train(tmp_path, model, lambda: torch.randint(9, (3, 5)), parts=2))
    assert (counts["samples"], counts["tokens"]) == (6, 30)
    assert counts["flops"] == 2 * counter.get_total_flops()


def test_flops_are_absent_if_a_weight_is_used_in_an_unknown_way(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.GRUCell(4, 4))
    assert workload(train(tmp_path, model, lambda: torch.randn(3, 4)))["flops"] is None


class WithPooler(nn.Module):
    def __init__(self, is_returned):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.summary = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.is_returned = is_returned

    def forward(self, x):
        hidden = self.body(x)
        pooled = self.summary(hidden)
        return hidden, torch.zeros(8, dtype=torch.long), pooled if self.is_returned else None


@pytest.mark.parametrize("is_returned", [True, False])
def test_outputs_that_the_loss_does_not_use_are_not_pointed_to(tmp_path, is_returned):
    model = WithPooler(is_returned)
    run = train(tmp_path, model, lambda: torch.randn(8, 4), lambda out: out[0].square().mean(), 30)
    assert [f.where for f in run.findings] == ([] if is_returned else ["summary.0"])
    assert {layer.name for layer in build_report(run.path).layers} == {"body.weight"}


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("blocks.3.attn", "blocks.3.attn"),
        (
            "base_model.model.model.layers.17.self_attn.q_proj.lora_A.default.weight",
            "…layers.17…q_proj.lora_A…weight",
        ),
        (
            "model.layers.17.block_sparse_moe.experts.103.down_proj.weight",
            "…17…experts.103.down_proj.weight",
        ),
        ("a" * 30 + "b" * 30, "a" * 18 + "…" + "b" * 17),
    ],
)
def test_a_shortened_name_keeps_its_numbers(name, short):
    assert short_name(name, 36) == short


def test_an_unused_pooler_is_not_listed_as_uncovered(tmp_path):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Linear(4, 4)
            self.pooler = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
            self.idle = nn.Linear(4, 4)

        def forward(self, x):
            hidden = self.body(x)
            return hidden, self.pooler(hidden)

    model = Encoder()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with vitals.watch(model, optimizer, dir=tmp_path, audit=False, system=False):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4))[0].square().mean().backward()
            optimizer.step()
    listed = {name for gap in build_report(tmp_path).uncovered for name in gap.names}
    assert "idle" in listed
    assert not [name for name in listed if "pooler" in name]
