"""A step's starting state is held exactly, however it changes, and with few ops."""

import pytest
import torch
from exact import same_bits
from faulty import Code, adam, watch
from torch import nn
from torch.profiler import profile

from tensorvitals.debugging.incidents.handler import IncidentHandler
from tensorvitals.debugging.tracing.user_code import FrameCache, calling_frame
from tensorvitals.torch_internals.pytree import tensor_leaves, tree_map

CHANGES = {
    "a number": lambda m: setattr(m, "count", m.count + 1),
    "a number's type": lambda m: setattr(m, "count", float(m.count)),
    "a list's length": lambda m: m.first.append(1),
    "an item that moves": lambda m: m.second.insert(0, m.first.pop()),
    "a dict's value": lambda m: m.table.update(scale=m.table["scale"] * 2),
    "a dict's key": lambda m: m.table.update(other=m.table.pop("last", 3)),
    "a tensor in a list": lambda m: m.first.__setitem__(0, torch.rand(3)),
    "a nested list": lambda m: m.nested[0].append(2),
    "a buffer in place": lambda m: m.mean.data.add_(1),
    "a buffer's object": lambda m: setattr(m, "mean", m.mean + 1),
    "a buffer's shape": lambda m: m.mean.resize_(len(m.mean) + 1).fill_(2),
    "a buffer's dtype": lambda m: setattr(m.mean, "data", m.mean.double()),
    "an empty attribute": lambda m: setattr(m, "cache", torch.rand(2)),
}


def held_calls(run):
    return run._watcher.listeners.find(IncidentHandler).step_buffer.snapshot()


@pytest.mark.parametrize("change", CHANGES)
def test_state_that_begins_to_change_late_is_held_as_it_was(change):
    def forward(m, x, changes):
        if changes:
            CHANGES[change](m)
        return m.layer(x)

    attributes = {"count": 0, "first": [1, 2, 3], "second": [], "nested": [[1]], "cache": None}
    model = Code(forward, layer=nn.Linear(2, 2), table={"scale": 1.0, "last": 3}, **attributes)
    for name, dtype in (("mean", torch.float32), ("a", torch.float16), ("b", torch.float16)):
        model.register_buffer(name, torch.rand(2).to(dtype))
    names = [*attributes, "table", "mean", "a", "b"]
    optimizer = adam(model)
    expected = []
    with watch(model, optimizer) as run:
        for step in range(7):
            expected.append({name: tree_map(getattr(model, name), torch.clone) for name in names})
            with torch.autocast("cpu"):
                model(torch.ones(1, 2), changes=step >= 4).sum().backward()
            snapshot = held_calls(run) if step >= 4 else None
            optimizer.step()
            calls = [*snapshot.previous, *snapshot.forwards] if snapshot else []
            for call, state in zip(calls, expected[-len(calls) :], strict=bool(calls)):
                held = {name: call.state[name] for name in names}
                assert repr(held) == repr(state)
                assert all(map(same_bits, tensor_leaves(held), tensor_leaves(state)))


@pytest.mark.parametrize("on_fault", ["warn", "skip"])
def test_the_ops_that_copy_buffers_do_not_grow_with_their_number(on_fault):
    def copies(layers):
        model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(layers)))
        optimizer = adam(model)
        with watch(model, optimizer, on_fault=on_fault, every=100) as run:
            for step in range(4):
                with profile() if step == 3 else torch.enable_grad() as profiler:
                    output = model(torch.rand(4, 2))
                output.sum().backward()
                optimizer.step()
            assert len(held_calls(run).forwards[0].state) == 3 * layers
        return sum(event.name in ("aten::clone", "aten::cat") for event in profiler.events())

    assert copies(2) == copies(9) > 0


def test_a_cached_frame_is_searched_again_for_another_caller():
    cache = FrameCache(calling_frame)

    def first():
        return cache.frames()[0].f_code.co_name

    def second():
        return cache.frames()[0].f_code.co_name

    assert [first(), first(), second(), first()] == ["first", "first", "second", "first"]


def test_a_healthy_step_records_no_frame_above_the_one_that_calls_backward():
    def step():
        optimizer.zero_grad()
        model(torch.ones(1, 2)).sum().backward()
        [micro_batch] = (
            run._watcher.listeners.find(IncidentHandler)._frames.micro_batches().values()
        )
        optimizer.step()
        return [record.code.co_name for record in micro_batch.calls[0][1].with_callers()]

    optimizer = adam(model := nn.Linear(2, 2))
    with watch(model, optimizer) as run:
        step()
        assert step() == ["step"]
