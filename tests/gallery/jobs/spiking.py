"""An snnTorch network that classifies digits from rate-coded spikes."""

import snntorch
import torch
from common import digits, parse_arguments
from snntorch import functional, spikegen
from torch import nn
from torch.utils.tensorboard import SummaryWriter

args = parse_arguments(epochs=4, lr=5e-3, time_steps=8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(64, 64)
        self.lif1 = snntorch.Leaky(beta=0.9)
        self.fc2 = nn.Linear(64, 10)
        self.lif2 = snntorch.Leaky(beta=0.9)

    def forward(self, spikes):
        hidden_potential = self.lif1.reset_mem()
        output_potential = self.lif2.reset_mem()
        outputs = []
        for x in spikes:
            x, hidden_potential = self.lif1(self.fc1(x), hidden_potential)
            x, output_potential = self.lif2(self.fc2(x), output_potential)
            outputs.append(x)
        return torch.stack(outputs)


net = Net()
optimizer = torch.optim.Adam(net.parameters(), args.lr)
loss_function = functional.ce_count_loss()
loader, (held_out, answers) = digits()

with SummaryWriter("out") as writer:
    for epoch in range(args.epochs):
        net.train()
        for step, (images, labels) in enumerate(loader, epoch * len(loader)):
            loss = loss_function(net(spikegen.rate(images, args.time_steps)), labels)
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.get_total_norm([weight.grad for weight in net.parameters()])
            optimizer.step()
            for tag, value in ("loss", loss), ("grad_norm", norm), ("lr", args.lr):
                writer.add_scalar(tag, value, step)
        net.eval()
        with torch.no_grad():
            spikes = net(spikegen.rate(held_out, args.time_steps))
        writer.add_scalar("val_accuracy", functional.accuracy_rate(spikes, answers), step)
