"""Record each expert's fraction of the tokens with a probe, and raise an alarm on it with a rule.

python examples/custom_probe.py
tensorvitals report
"""

import numpy as np
import torch
from torch import nn

import tensorvitals as vitals


class ExpertLoad(vitals.probes.Probe):
    """The fraction of tokens that each router sends to each of its experts."""

    signal = "expert_load"

    def wants(self, name, module):
        return name.endswith("router")

    def on_forward(self, step, name, module, inputs, output):
        experts = torch.arange(output.shape[-1], device=output.device)
        is_chosen = output.argmax(-1).reshape(-1, 1) == experts  # [token, expert]
        step.record(name, is_chosen.float().mean(0))


class OverloadedExpert(vitals.rules.Rule):
    """Reports an expert that gets more than `limit` of the tokens in every step of a block."""

    kind = "overloaded_expert"
    limit: float = 0.9

    def prepare(self):
        self.reported = set()

    def check(self, block):
        load = block.stats("expert_load")  # a row for each step, a column for each expert
        for column in np.flatnonzero((load.mean > self.limit).all(0) & load.present.any(0)):
            series = load.series[column]
            if series not in self.reported:
                self.reported.add(series)
                yield self.finding(
                    step=int(block.steps[0]),
                    where=series.name,
                    signal=series.signal,
                    slot=series.slot,
                    message=f"Expert {series.slot} of {series.name} gets "
                    f"{load.mean[:, column].mean():.0%} of the tokens",
                    advice="add a load-balancing loss.",
                )


class MixtureOfExperts(nn.Module):
    def __init__(self, width=16, experts=4):
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(experts))

    def forward(self, x):
        weight, chosen = self.router(x).softmax(-1).max(-1)
        outputs = torch.stack([expert(x) for expert in self.experts], 1)
        return x + weight[:, None] * outputs[torch.arange(len(x)), chosen]


torch.manual_seed(0)
model = nn.Sequential(MixtureOfExperts(), MixtureOfExperts(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

rules = [*vitals.rules.defaults(), OverloadedExpert()]
with vitals.watch(model, optimizer, probes=[ExpertLoad()], rules=rules) as run:
    for step in range(60):
        if step >= 20:  # the planted fault: the second router drifts towards expert 2
            with torch.no_grad():
                model[1].router.bias[2] += 0.1
        x = torch.randn(256, 16)
        loss = (model(x) - x[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)

last = vitals.load(run.path).stats("1.router", signal="expert_load", steps=59)
print("Load on each expert of 1.router:", last["mean"].to_pylist())
