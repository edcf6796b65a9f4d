import copy
import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals import monitor
from tensorvitals.monitor import AttributeMonitor, InputMonitor, OutputMonitor
from tensorvitals.torch_internals import hook_tables

KINDS = [OutputMonitor, InputMonitor, monitor.GradOutputMonitor, monitor.GradInputMonitor]
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))


def has_hooks(net):
    return any(table for module in net.modules() for table in hook_tables(module))


def step(net):
    net(torch.randn(8, 4)).sum().backward()


@pytest.mark.parametrize(
    ("instance", "names", "layers"),
    [(None, "[01]", "01"), (nn.Linear, "*", "02"), (None, ["2", re.compile("^0")], "02")],
)
def test_layers_are_chosen_by_name(net, instance, names, layers):
    assert OutputMonitor(net, instance, names=names).monitored_layers == list(layers)


@every_kind
def test_hooks_go_with_the_block_or_the_monitor(net, kind):
    with kind(net, nn.Module) as kept:
        step(net)
    assert (has_hooks(net), len(kept.records)) == (False, 4)
    dropped = kind(net, nn.Module)
    loss = net(torch.ones(4)).sum()
    del dropped
    assert not has_hooks(net)
    loss.backward()


@every_kind
def test_copies_carry_no_hooks(net, kind):
    kept, file = kind(net, nn.Module, detach=True), io.BytesIO()
    torch.save(net, file)
    file.seek(0)
    assert not has_hooks(torch.load(file, weights_only=False))
    assert not has_hooks(copy.deepcopy(net))
    step(net)
    assert copy.deepcopy(kept).name_records_index == kept.name_records_index
    step(net)
    assert len(kept.records) == 8


def test_records_can_be_saved_and_loaded(net):
    outputs, file = OutputMonitor(net, detach=True), io.BytesIO()
    step(net)
    torch.save(outputs[:], file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file), outputs.records)
    assert type(copy.deepcopy(outputs.records)) is list


def test_assigning_records_leaves_the_old_list_whole(net):
    outputs = OutputMonitor(net, nn.Linear)
    step(net)
    old, outputs.records = outputs.records, outputs.records[1:]
    assert (len(old), outputs.name_records_index) == (2, {"0": [], "2": [0]})


@pytest.mark.parametrize(
    "edit",
    [
        lambda records: records.pop(),
        lambda records: records.pop(0),
        lambda records: records.remove(records[2]),
        lambda records: records.__delitem__(slice(1, 4)),
        lambda records: records.__setitem__(slice(None), records[-2:]),
        lambda records: records.insert(1, ["other"]),
        lambda records: records.sort(),
        lambda records: records.reverse(),
        lambda records: records.clear(),
    ],
)
@pytest.mark.parametrize("limit", [None, 5])
def test_names_find_their_own_records_after_edits(net, edit, limit):
    for name, module in net.named_children():
        module.label = name
    labels = AttributeMonitor("label", True, net, None, list, names="?", max_records=limit)
    for _ in range(5):
        step(net)
    assert len(labels.records) == (limit or 15)
    edit(labels.records)
    step(net)
    for name in "012":
        assert labels[name] == [[name]] * labels.records.count([name])


@pytest.mark.parametrize("option", ["detach", "cpu"])
def test_copies_have_no_graph_and_outlast_in_place_ops(net, option):
    inputs = InputMonitor(net, nn.ReLU, **{option: True})
    lowest = InputMonitor(net, nn.ReLU, torch.min)
    step(net)
    assert not inputs[0].requires_grad
    assert inputs[0].min() == lowest[0] < 0


@pytest.mark.parametrize(
    "call",
    [
        lambda net: OutputMonitor("net"),
        lambda net: OutputMonitor(net, "0"),
        lambda net: OutputMonitor(net, None, 3),
        lambda net: OutputMonitor(net, names="fc"),
        lambda net: OutputMonitor(net, names=[nn.Linear]),
        lambda net: OutputMonitor(net, max_records=0),
        lambda net: OutputMonitor(net, cpu="cuda"),
        lambda net: OutputMonitor(net)["fc"],
        lambda net: OutputMonitor(net)[1.5],
        lambda net: AttributeMonitor("v", net, nn.ReLU),
        lambda net: (AttributeMonitor("v", True, net), step(net)),
    ],
)
def test_wrong_arguments_raise_our_error(net, call):
    with pytest.raises(vitals.Error):
        call(net)


def test_monitors_work_beside_a_run_whose_replays_they_do_not_see(net, tmp_path):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    monitors = [kind(net, nn.Module) for kind in KINDS[::2]]
    with vitals.watch(net, optimizer, dir=tmp_path) as run:
        monitors += [kind(net, nn.Module) for kind in KINDS[1::2]]
        for value in (1.0, 2.0, torch.nan):
            net(torch.randn(8, 4) * value).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert vitals.replay(run.findings[0].incident, net) is not None
    assert [len(one.records) for one in monitors] == [12] * 4
    assert not has_hooks(copy.deepcopy(net))


@pytest.mark.slow
@every_kind
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")
def test_a_compiled_net_gives_the_same_records(kind):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    kept = kind(net, names="?")
    torch.compiler.reset()
    for call in (net, torch.compile(net, backend="eager")):
        call(torch.ones(3, 4)).sum().backward()
    torch.testing.assert_close(kept[3:], kept[:3])


@pytest.mark.slow
def test_example_draws_its_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "spikes.png")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/spiking_monitors.py"))
    assert (tmp_path / "spikes.png").read_bytes().startswith(b"\x89PNG")


def test_a_monitor_inside_a_watched_encoder_layer_is_not_passed_over_by_its_fast_path(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    outputs = monitor.OutputMonitor(layer, nn.LayerNorm)
    with vitals.watch(layer, dir=tmp_path), torch.no_grad():
        layer(torch.randn(2, 3, 8))
    assert len(outputs.records) == 2
