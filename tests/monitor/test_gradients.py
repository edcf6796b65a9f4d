import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tensorvitals.monitor import GradInputMonitor, GradOutputMonitor
from tensorvitals.torch_internals.monitoring import at_end_of_backward, split_history

both = pytest.mark.parametrize("kind", [GradInputMonitor, GradOutputMonitor])


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@both
@pytest.mark.parametrize("shape", [(5, 4), (3, 5, 4)])
@pytest.mark.parametrize("between", [nn.Identity, nn.Flatten, nn.Softsign])
def test_in_place_ops_give_the_gradients_of_their_plain_twins(kind, shape, between):
    def run(inplace):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 4), between(), nn.ReLU(inplace), nn.Softsign())
        monitor = kind(net, nn.Module)
        net(torch.randn(shape, requires_grad=True)).square().sum().backward()
        assert len(monitor.records) == 5
        return monitor.records, monitor.name_records_index

    assert_equal(run(True), run(False))


@both
def test_a_transformers_gradients_stay_bit_identical(kind):
    def run(monitored):
        torch.manual_seed(0)
        net = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        monitor = kind(net, nn.Module if monitored else ())
        x = torch.randn(3, 5, 8, requires_grad=True)
        net(net(x)).square().sum().backward()
        assert bool(monitor.records) == monitored
        return [x.grad, *(weight.grad for weight in net.parameters())]

    assert_equal(run(True), run(False))


def test_an_inputs_other_uses_are_left_out():
    net = nn.Tanh()
    monitor = GradInputMonitor(net)
    x = torch.zeros(3, requires_grad=True)
    (net(x) + 10 * x).sum().backward()
    assert_equal(monitor.records, [torch.ones(3)])


def test_calls_that_share_a_cached_autocast_cast_each_get_their_own_gradient():
    def run(cache_enabled, instance=nn.Linear):
        torch.manual_seed(0)
        net = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        monitor = GradInputMonitor(net, instance)
        x = torch.randn(3, 4, requires_grad=True)
        with torch.autocast("cpu", cache_enabled=cache_enabled):
            loss = net[0](x).sum() + 3 * net[1](x).sum()
        loss.backward()
        return monitor.records, x.grad

    records, gradient = run(True)
    uncached, total = run(False)
    assert_equal(records, uncached)
    assert_equal(records[0] + records[1], total)
    assert_equal(gradient, run(True, instance=())[1])


def test_a_module_that_returns_its_own_cast_under_autocast_has_an_input_gradient():
    class Cast(nn.Module):
        def forward(self, x):
            return x.bfloat16()

    net = Cast()
    monitor = GradInputMonitor(net)
    with torch.autocast("cpu"):
        loss = net(torch.zeros(3, requires_grad=True)).sum()
    loss.backward()
    assert_equal(monitor.records, [torch.ones(3)])


@both
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_no_record(kind, reentrant):
    def run(call):
        torch.manual_seed(0)
        net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        monitor = kind(net, nn.Linear)
        net[3](call(net[1:3], net[0](torch.randn(2, 4)))).sum().backward()
        return monitor.records, monitor.name_records_index

    assert_equal(
        run(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), run(lambda f, x: f(x))
    )


@both
def test_each_backward_records_if_enabled_at_that_time(kind):
    net = nn.Tanh()
    monitor = kind(net)
    monitor.disable()
    loss = net(torch.ones(2, requires_grad=True)).sum()
    for switch in (monitor.disable, monitor.enable, monitor.enable, monitor.close):
        switch()
        loss.backward(retain_graph=True)
    assert len(monitor.records) == 2


@both
def test_a_graph_that_is_dropped_or_a_forward_that_fails_holds_nothing(kind):
    net = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    monitor = kind(net, nn.Module)
    x = torch.ones(3, 1, 2, requires_grad=True)
    net(x)
    with pytest.raises(RuntimeError):
        net(x[..., :1])
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert (reference(), monitor.records) == (None, [])


@both
def test_a_stateful_net_is_freed(kind):
    net = nn.Tanh()
    with kind(net):
        net.state = net(torch.ones(2, requires_grad=True))
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None


def test_a_dict_of_outputs_gives_a_gradient_for_each_tensor():
    class Heads(nn.Module):
        def forward(self, x):
            return {"a": x * 2, "b": x * 3}

    net = Heads()
    monitor = GradOutputMonitor(net)
    net(torch.ones(1, requires_grad=True))["b"].sum().backward()
    assert_equal(monitor.records, [(None, torch.ones(1))])


def test_private_apis_split_a_history_and_call_back_after_backward():
    x = torch.ones(1, requires_grad=True)
    y = x * 1
    earlier, seen = y * y, []
    split_history(y)
    y.register_hook(lambda gradient: at_end_of_backward(lambda: seen.extend([gradient, x.grad])))
    (earlier + 5 * y).backward()
    assert [one.item() for one in seen] == [5, 7]
