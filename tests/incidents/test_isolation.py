"""A replay in the middle of training leaves no trace on it."""

import random
import types
import warnings

import numpy as np
import pytest
import snntorch
import torch
from exact import same_bits
from faulty import BAD_STEP, Code, adam, batch, findings_of, network, train, unit_length, watch
from torch import nn

import tensorvitals as vitals
from tensorvitals import console
from tensorvitals.incidents.rerun import apart_from_training


def spiking_net():
    """Its potentials last from step to step, and a ReLU hides its fault, so training goes on."""

    def forward(m, x):
        m.calls += 1
        spikes = m.lif(m.fc(m.log(x).relu()) + torch.rand(16, 8) + random.random())
        m.trace = 0.9 * m.trace + spikes.detach()
        return m.head(m.norm(spikes + m.trace))

    torch.manual_seed(0)
    random.seed(0)
    return Code(
        forward,
        log=Code(lambda _, x: (3 * x).abs().log()),
        fc=nn.Linear(4, 8),
        lif=snntorch.Leaky(beta=0.9, init_hidden=True),
        norm=nn.BatchNorm1d(8),
        head=nn.Linear(8, 2),
        trace=torch.zeros(16, 8),
        calls=0,
    )


def train_spiking(model, optimizer):
    for step in range(8):
        optimizer.zero_grad()
        model.lif.mem = model.lif.mem.detach()
        sum(model(batch(step)) for _ in range(4)).square().mean().backward()
        optimizer.step()
    extras = model.trace, model.lif.mem, torch.tensor([model.calls, random.random()])
    return [*model.state_dict().values(), *extras, torch.get_rng_state()]


def test_a_spiking_net_goes_on_after_a_replay_as_its_unwatched_twin_does():
    twin = spiking_net()
    expected = train_spiking(twin, adam(twin))
    optimizer = adam(model := spiking_net())
    with watch(model, optimizer) as run:
        ours = train_spiking(model, optimizer)
    assert [(f.step, f.where, f.op) for f in run.findings] == [(BAD_STEP, "log", "log")]
    assert all(tensor.isfinite().all() for tensor in ours)
    assert all(map(same_bits, ours, expected))


def test_state_is_replayed_as_the_step_found_it():
    def middle(m, x):
        m.charge = m.charge - 1
        return x / m.charge

    [finding] = findings_of(network(middle, charge=torch.tensor(3.0)), lambda s: batch(s, ()))
    assert (finding.step, finding.op) == (2, "div")
    assert vitals.replay(finding.incident, network(middle, charge=torch.tensor(9.0))).op == "div"


def test_the_users_hooks_do_not_fire_and_nothing_that_the_model_holds_changes():
    def middle(m, x):
        m.history.append(1)
        m.meter.total += 1
        m.run.log(inner=1.0)
        m.noise = torch.rand(1, generator=m.generator).item() + m.numpy.random()
        return unit_length(m, x)

    def outcome(replay):
        fired = []
        parts = {"meter": types.new_class("Meter")(), "numpy": np.random.default_rng(0)}
        model = network(middle, history=[], generator=torch.Generator().manual_seed(0), **parts)
        model.middle.meter.total = 0
        model.first.register_forward_hook(lambda *_: fired.append("forward"))
        model.first.weight.register_hook(lambda _: fired.append("weight"))
        optimizer = adam(model)
        everywhere = nn.modules.module.register_module_forward_pre_hook(lambda *_: fired.append(0))
        with everywhere, watch(model, optimizer, incidents=vitals.Incidents(replay=replay)) as run:
            model.middle.run = run
            train(model, optimizer)
        assert run.findings[0].op == ("div" if replay else None)
        logged, m = len(vitals.load(run.path).metrics("inner")), model.middle
        return fired, m.history, m.meter.total, m.noise, logged

    assert outcome(replay=True) == outcome(replay=False)


@pytest.mark.parametrize("reach", ["tensor", "module", "weight"])
def test_a_model_that_reaches_outside_itself_is_not_run_again(reach):
    counter = torch.zeros(1)
    escapes = {
        "tensor": lambda x: counter.add_(1),
        "module": lambda x: model.norm(x.detach()),
        "weight": lambda x: model.last.weight * 2,
    }
    model = network(lambda m, x: (escapes[reach](x), unit_length(m, x))[1])
    [finding] = findings_of(model)
    assert (finding.where, finding.op) == ("middle", None)
    assert "could not be replayed" in finding.message
    assert counter.item() == (5 if reach == "tensor" else 0)
    assert model.norm.num_batches_tracked == (10 if reach == "module" else 5)


def test_a_healthy_model_with_masks_is_never_run_again():
    calls = []

    def masked(_, x):
        calls.append(1)
        return x.masked_fill(x > 1, -torch.inf)

    model = nn.Sequential(nn.Linear(4, 9), Code(masked), nn.Softmax(-1))
    assert findings_of(model) == []
    assert len(calls) == 5


def test_an_iterator_that_the_model_holds_is_not_advanced():
    model = network(lambda m, x: unit_length(m, x) + next(m.offsets), offsets=iter(range(99)))
    assert "could not be replayed" in findings_of(model)[0].message
    assert next(model.middle.offsets) == 5


def test_a_replay_hides_the_models_warnings_but_not_that_the_disk_is_full(recwarn):
    with apart_from_training(nn.Identity()):
        warnings.warn("the model's own", stacklevel=1)
        console.warn("the disk is full")
    assert [str(warning.message) for warning in recwarn] == ["tensorvitals: the disk is full"]
