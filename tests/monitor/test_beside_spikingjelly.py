"""The same calls to both packages give the same records."""

import inspect

import pytest
import torch
from spikingjelly.activation_based import functional, layer, neuron
from spikingjelly.activation_based import monitor as theirs
from torch import nn

from tensorvitals import monitor as ours

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.lif = layer.Linear(8, 8), neuron.IFNode()

    def forward(self, x):
        return self.lif(self.fc(x) * 4) + x


def train(make_monitor, step_mode="s", input_grad=False):
    torch.manual_seed(0)
    net = nn.Sequential(
        layer.Linear(6, 8), neuron.LIFNode(), Residual(), layer.Linear(8, 3), neuron.LIFNode()
    )
    functional.set_step_mode(net, step_mode)
    monitor = make_monitor(net)
    for _ in range(2):
        x = (torch.rand(4, 5, 6) * 8).requires_grad_(input_grad)
        y = net(x) if step_mode == "m" else torch.stack([net(frame) for frame in x])
        (y.mean(0) - 0.3).square().sum().backward()
        functional.reset_net(net)
    return monitor, [weight.grad for weight in net.parameters()]


def assert_alike(mine, reference):
    assert reference.records
    assert mine.monitored_layers == reference.monitored_layers
    assert mine.name_records_index == reference.name_records_index
    torch.testing.assert_close(mine.records, reference.records, rtol=0, atol=0)
    for key in (0, -1, *reference.monitored_layers):
        torch.testing.assert_close(mine[key], reference[key], rtol=0, atol=0)


@pytest.mark.parametrize("input_grad", [False, True])
@pytest.mark.parametrize("step_mode", ["s", "m"])
@pytest.mark.parametrize("instance", [None, neuron.BaseNode, (nn.Linear, Residual), nn.Module])
@pytest.mark.parametrize("kind", ["Output", "Input", "GradOutput", "GradInput"])
@pytest.mark.one_in(5)
def test_records_are_the_same_and_training_is_untouched(kind, instance, step_mode, input_grad):
    def run(package):
        make = getattr(package, f"{kind}Monitor")
        return train(lambda net: make(net, instance), step_mode, input_grad)

    mine, gradients = run(ours)
    assert_alike(mine, run(theirs)[0])
    assert all(map(torch.equal, gradients, train(lambda net: None, step_mode, input_grad)[1]))


@pytest.mark.parametrize("step_mode", ["s", "m"])
@pytest.mark.parametrize("pre_forward", [True, False])
def test_potentials_are_the_same(pre_forward, step_mode):
    def run(package):
        make = package.AttributeMonitor
        return train(lambda n: make("v", pre_forward, n, neuron.BaseNode, abs), step_mode)[0]

    assert_alike(run(ours), run(theirs))


@pytest.mark.parametrize("kind", ["GradInputMonitor", "GradOutputMonitor"])
def test_a_convolutional_nets_gradients_are_the_same(kind):
    def run(package):
        torch.manual_seed(0)
        net = nn.Sequential(
            *(layer.Conv2d(1, 2, 3), layer.BatchNorm2d(2), neuron.IFNode(detach_reset=True)),
            *(layer.MaxPool2d(2), layer.Flatten(), layer.Dropout(), layer.Linear(8, 4)),
            *(neuron.ParametricLIFNode(), layer.VotingLayer(2)),
        )
        functional.set_step_mode(net, "m")
        monitor = getattr(package, kind)(net, nn.Module)
        net(torch.rand(4, 3, 1, 6, 6)).sum().backward()
        return monitor

    assert_alike(run(ours), run(theirs))


def test_subclasses_written_for_spikingjelly_work():
    def run(package):
        class Rates(package.BaseMonitor):
            def __init__(self, net):
                super().__init__()
                for name, module in net.named_children():
                    self.monitored_layers.append(name)
                    self.name_records_index[name] = []
                    self.hooks.append(module.register_forward_hook(self.create_hook(name)))

            def create_hook(self, name):
                def hook(module, x, y):
                    self.name_records_index[name].append(len(self.records))
                    self.records.append(y.mean())

                return hook

        class Both(package.GradOutputMonitor):
            def create_hook(self, name):
                return lambda module, *gradients: self._record(name, gradients)

        return train(Rates)[0], train(lambda net: Both(net, neuron.LIFNode))[0]

    for mine, reference in zip(run(ours), run(theirs), strict=True):
        assert_alike(mine, reference)


@pytest.mark.parametrize("kind", ["GradInputMonitor", "GradOutputMonitor"])
def test_several_arguments_and_results_give_the_same_tuples(kind):
    class Pair(nn.Module):
        def forward(self, a, factor, b, unused, constant):
            return a * b * factor + constant, "label", a.exp()

    def run(package):
        net = Pair()
        monitor = getattr(package, kind)(net, None, repr)
        a, b, unused = (torch.full((2,), n, requires_grad=True) for n in (1.0, 2.0, 3.0))
        (net(a, 3, b, unused, torch.ones(2))[0] + a).sum().backward()
        return monitor.records

    assert run(ours) == run(theirs)


@pytest.mark.parametrize("name", ours.__all__)
def test_arguments_have_the_same_names_and_order(name):
    def positional(package):
        parameters = inspect.signature(getattr(package, name)).parameters.values()
        return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]

    assert positional(ours) == positional(theirs)
