"""Plot spike rasters, firing rates and membrane potentials. Needs spikingjelly and matplotlib.

python examples/spiking_monitors.py [spikes.png]
"""

import sys

import torch
from matplotlib.figure import Figure
from spikingjelly.activation_based import neuron
from torch import nn

from tensorvitals import monitor

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(16, 32), neuron.LIFNode(tau=8.0), nn.Linear(32, 12), neuron.IFNode())
nn.init.normal_(net[0].weight, mean=0.3, std=0.3)
nn.init.normal_(net[2].weight, mean=0.06, std=0.1)
# The input swells and fades twice.
drive = 0.5 - 0.4 * torch.linspace(0, 4 * torch.pi, 120).cos()

with (
    monitor.OutputMonitor(net, neuron.BaseNode, cpu=True) as spikes,
    monitor.AttributeMonitor("v", False, net, neuron.BaseNode, cpu=True) as potentials,
    torch.no_grad(),
):
    for level in drive:
        net(torch.bernoulli(level.expand(16)))

figure = Figure(figsize=(13, 6), layout="constrained")
rows = figure.subplots(len(spikes.monitored_layers), 3, width_ratios=[3, 1.5, 3])
for name, (raster, rates, traces) in zip(spikes.monitored_layers, rows, strict=True):
    fired = torch.stack(spikes[name])  # [time, neuron]
    raster.scatter(*fired.nonzero().T.numpy(), marker="|", color="black")
    raster.set(title=f"Layer {name}: spikes", xlabel="time step", ylabel="neuron")
    rates.sharey(raster)
    rates.barh(range(fired.shape[1]), fired.mean(0).numpy())
    rates.set(title="Firing rate", xlabel="spikes per step")
    traces.plot(torch.stack(potentials[name])[:, :2].numpy(), label=["neuron 0", "neuron 1"])
    traces.axhline(net.get_submodule(name).v_threshold, color="gray", ls="--", label="threshold")
    traces.set(title="Membrane potential, after reset", xlabel="time step")
figure.legend(*traces.get_legend_handles_labels(), loc="outside lower right", ncols=3)

path = sys.argv[1] if len(sys.argv) > 1 else "spikes.png"
figure.savefig(path)
print(f"Wrote {path}")
