import pytest
import torch
from crossing import cross
from exact import same_bits
from faulty import BAD_STEP, adam, batch, network, state_of, train, watch
from torch import nn

import tensorvitals as vitals

FAULTS = {"forward": {}, "backward": {"middle": lambda _, x: x.abs().sqrt()}}


def plainly(model, optimizer, x):
    optimizer.zero_grad(set_to_none=False)
    model(x).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def by_closure(model, optimizer, x):
    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    optimizer.step(closure)


@pytest.mark.one_in(2)
@cross(fault=FAULTS, step_with=[plainly, by_closure], every=[1, 2], action=["skip", "raise"])
def test_weights_buffers_and_optimizer_state_stay_as_they_were(fault, step_with, every, action):
    optimizer = adam(model := network(**FAULTS[fault]))
    with watch(model, optimizer, on_fault=action, every=every) as run:
        for step in range(BAD_STEP):
            step_with(model, optimizer, batch(step))
        before = state_of(model, optimizer)
        if action == "raise":
            with pytest.raises(vitals.FaultError, match="born in middle") as raised:
                step_with(model, optimizer, batch(BAD_STEP))
            assert raised.value.finding.incident
        else:
            step_with(model, optimizer, batch(BAD_STEP))
        assert all(map(same_bits, state_of(model, optimizer), before))
    assert [(f.step, f.phase) for f in run.findings] == [(BAD_STEP, fault)]


def test_skipping_gives_the_run_that_never_met_the_bad_batches():
    def build():
        model = network()
        model.drop.p = 0  # a skipped forward has still drawn its random numbers
        return model, adam(model)

    twin, (model, optimizer) = build(), build()
    train(*twin, [0, 1, 4, 6])
    with watch(model, optimizer, on_fault="skip") as run:
        train(model, optimizer, range(7), lambda step: batch(step, (2, 3, 5)))
    assert all(map(same_bits, state_of(model, optimizer), state_of(*twin)))
    recording = vitals.load(run.path)
    assert recording.metrics("optimizer/skipped")["step"].to_pylist() == [2, 3, 5]
    assert len(recording.findings) == 1


def test_skipping_restores_buffers_when_a_scaler_skips_the_optimizer_itself():
    optimizer, scaler = adam(model := network()), torch.amp.GradScaler("cpu")
    with watch(model, optimizer, on_fault="skip"):
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(model(batch(step)).mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert all(tensor.isfinite().all() for tensor in state_of(model, optimizer))
    assert model.norm.num_batches_tracked == 5


def test_skipping_stops_after_ten_in_a_row():
    optimizer = adam(model := network())
    with (
        pytest.raises(vitals.FaultError, match="10 steps in a row"),
        watch(model, optimizer, on_fault="skip") as run,
    ):
        train(model, optimizer, range(50), lambda step: batch(step, range(2, 50)))
    assert run.step == 12
    assert all(tensor.isfinite().all() for tensor in state_of(model, optimizer))


@pytest.mark.parametrize(("answer", "survives"), [(None, False), ("skip", True)])
def test_a_callback_gets_the_finding_and_chooses(answer, survives):
    got = []
    optimizer = adam(model := network())
    with watch(model, optimizer, on_fault=lambda finding: got.append(finding) or answer) as run:
        train(model, optimizer, range(7), lambda step: batch(step, (3, 5)))
    assert got == run.findings
    assert got[0].op == "div"
    assert bool(model.last.weight.isfinite().all()) == survives


def test_a_nan_that_the_optimizer_makes_is_raised_afterwards_and_says_why():
    model = nn.Embedding(9, 4).half()
    optimizer = adam(model)
    with watch(model, optimizer, on_fault="raise") as run:
        model(torch.tensor([1])).float().sum().backward()
        with pytest.raises(vitals.FaultError, match="cannot prevent"):
            optimizer.step()
    with pytest.raises(vitals.ReplayError, match="in an update"):
        vitals.replay(run.findings[0].incident, model)


def spike(on_fault):
    torch.manual_seed(0)
    optimizer = adam(model := nn.Linear(4, 4))
    with vitals.watch(model, optimizer, on_fault=on_fault) as run:
        for step in range(60):
            x = batch(step, ())
            x[7] *= 300 if step == 50 else 1
            optimizer.zero_grad()
            (model(x) - 3).square().mean().backward()
            optimizer.step()
    return run


def test_other_kinds_are_acted_on_only_if_listed():
    assert spike("raise").step == 59
    with pytest.raises(vitals.FaultError) as raised:
        spike({"loss_spike": "raise"})
    assert (raised.value.finding.kind, raised.value.finding.step) == ("loss_spike", 50)


def test_a_spike_is_saved_and_replayed_on_request():
    [finding] = [f for f in vitals.load(spike("warn").path).findings if f.kind == "loss_spike"]
    replayed = vitals.replay(finding.incident, nn.Linear(4, 4))
    assert (replayed.kind, replayed.step, replayed.samples) == ("loss_spike", 50, [7])


@pytest.mark.parametrize(
    "options",
    [
        {"on_fault": "stop"},
        {"on_fault": {"nan": "raise"}},
        {"incidents": "no"},
        {"on_fault": "skip"},
    ],
)
def test_a_wrong_choice_raises_at_once_and_leaves_no_run(options, tmp_path):
    with pytest.raises(vitals.Error, match=next(iter(options))):
        vitals.watch(network(), **options)
    assert not list(tmp_path.iterdir())


def test_a_later_forward_of_a_skipped_step_leaves_no_nan_in_buffers():
    model = nn.ModuleDict({"first": network(), "second": nn.Linear(4, 4, bias=False)})
    optimizers = [adam(model.first), adam(model.second)]
    with watch(model, optimizers, on_fault="skip"):
        for step in range(5):
            for optimizer in optimizers:
                model.zero_grad()
                model.first(model.second(batch(step))).square().mean().backward()
                optimizer.step()
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.one_in(2)
@pytest.mark.parametrize("guard", ["loss", "gradients"])
def test_a_loop_with_its_own_guard_loses_no_sound_batch(guard):
    optimizer = adam(model := network())
    with watch(model, optimizer, on_fault="skip"):
        for step in range(6):
            optimizer.zero_grad()
            loss = model(batch(step)).square().mean()
            if guard == "loss" and not loss.isfinite():
                continue
            loss.backward()
            if model.last.weight.grad.isfinite().all():
                optimizer.step()
    assert optimizer.state[model.last.weight]["step"] == 5
    assert all(tensor.isfinite().all() for tensor in state_of(model, optimizer))


def test_skipping_puts_back_state_that_went_infinite():
    def middle(m, x):
        m.level = m.level + x.detach().abs().sum(1).reciprocal().mean()
        return x * m.level

    optimizer = adam(model := network(middle, level=torch.zeros(())))
    with watch(model, optimizer, on_fault="skip"):
        train(model, optimizer, range(7))
    assert optimizer.state[model.last.weight]["step"] == 6
