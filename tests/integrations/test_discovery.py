"""What `tensorvitals run` takes for the model, in the shapes that scripts have."""

import contextlib
import copy
import gc
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from training import (
    Net,
    Training,
    Witness,
    adam,
    alarms,
    assert_rows_match,
    assert_same_outcome,
    column,
    error,
    loss_of,
    mlp,
    nan_forward,
    series,
    with_culprit,
    zero_at,
)

import tensorvitals as vitals
from tensorvitals.integrations import discovery
from tensorvitals.integrations.discovery import Discovery

MLP = {"", "0", "1", "2"}


@pytest.fixture(autouse=True)
def quick_collections():
    """Each attachment goes through the heap, which holds every library that any test imports."""
    torch.manual_seed(0)
    gc.freeze()
    yield
    gc.unfreeze()


@contextlib.contextmanager
def discovering(**options):
    found = Discovery(options)
    try:
        yield found
    finally:
        found.close(None)


def runs():
    found = [vitals.load(path) for path in Path("vitals").iterdir() if path.is_dir()]
    return sorted(found, key=lambda recording: recording.manifest["created"])


def only_run():
    (recording,) = runs()
    return recording


def steps(recording, signal="output", name=None):
    return sorted(set(column(recording.stats(name, signal=signal), "step")))


def layers(recording):
    return {module["name"] for module in recording.manifest["modules"]}


def train(forward, *optimizers, count=3):
    for _ in range(count):
        loss_of(forward(torch.randn(6, 4))).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_every_row_from_step_0_matches_float64_and_no_bit_changes():
    bare = Training().run(3).outcome()
    with discovering():
        watched = Training().run(3).outcome()
    assert_same_outcome(watched, bare)
    assert_rows_match(only_run(), Witness(Training()).rows)
    assert [step for step, _ in series(only_run(), "optimizer/objective")] == [0, 1, 2]


@pytest.mark.parametrize("step", [0, 2])
def test_planted_nan_is_blamed_on_its_module(step):
    with discovering():
        Training(lambda: with_culprit(nan_forward), data=zero_at(step)).run(4)
    assert alarms(only_run()) == error(step, "forward", "culprit")


def test_calls_are_unpatched_once_attached_and_nothing_is_left_at_the_end():
    call, init = nn.Module.__call__, torch.optim.Optimizer.__init__
    with discovering():
        training = Training()
        training.loss()
        assert nn.Module.__call__ is call
    assert torch.optim.Optimizer.__init__ is init


def test_losses_teachers_and_averaged_copies_are_not_the_model():
    with discovering():
        teacher = nn.Linear(4, 3).requires_grad_(False)
        model, criterion = mlp(), nn.MSELoss()
        averaged = nn.ModuleDict({"online": model, "copy": copy.deepcopy(model)})
        optimizer = adam(model)

        def forward(x):
            target = teacher(x) + averaged["copy"](x).detach()
            return criterion(model(x), target)

        train(forward, optimizer)
    assert layers(only_run()) == MLP
    assert steps(only_run()) == [0, 1, 2]


def test_loss_with_weights_of_its_own_is_watched_too():
    with discovering():
        model, margin = mlp(), nn.Linear(3, 2)
        optimizer = torch.optim.SGD([*model.parameters(), *margin.parameters()], lr=0.1)
        train(lambda x: margin(model(x)), optimizer)
    assert {"model.0", "margin"} <= layers(only_run())


def test_validation_and_trial_forwards_before_training_take_no_step():
    with discovering():
        nn.Linear(4, 2)(torch.randn(1, 4))
        model = mlp()
        model(torch.randn(1, 4))
        optimizer = adam(model)
        with torch.no_grad():
            model(torch.randn(1, 4))
        train(model, optimizer)
    recording = only_run()
    assert layers(recording) == MLP
    assert column(recording.stats("", signal="output"), "count") == [18, 18, 18]
    assert steps(recording, "update") == [0, 1, 2]


@pytest.mark.parametrize(
    "call", [lambda m, x: m.forward(x), lambda m, x: m.head(m.body(x))], ids=["forward", "parts"]
)
def test_model_that_is_never_called_itself_keeps_its_names_and_its_frozen_part(call):
    with discovering():
        body = {"body": nn.Linear(4, 4).requires_grad_(False), "head": mlp()}
        model = Net(lambda m, x: m.head(m.body(x)), **body)
        train(lambda x: call(model, x), adam(model.head))
    assert {"body", "head.0"} <= layers(only_run())
    assert steps(only_run(), name="head.0") == [0, 1, 2]


@pytest.mark.parametrize("shared", [True, False], ids=["one optimizer", "two"])
def test_encoder_and_decoder_go_by_the_names_of_their_variables(shared):
    with discovering():
        encoder, decoder = mlp(), nn.Linear(3, 4)
        both = [*encoder.parameters(), *decoder.parameters()]
        optimizers = [torch.optim.Adam(both)] if shared else [adam(decoder), adam(encoder)]
        train(lambda x: decoder(encoder(x)), *reversed(optimizers))
    for name in ("encoder.0.weight", "decoder.weight"):
        assert steps(only_run(), "update", name) == [0, 1, 2]


@pytest.mark.parametrize("order", [1, -1], ids=["critic's first", "generator's first"])
def test_gan_takes_one_step_an_iteration_whichever_optimizer_was_made_first(order):
    with discovering():
        generator, critic = nn.Linear(4, 4), mlp()
        of_critic, of_generator = [adam(part) for part in (critic, generator)[::order]][::order]

        def fake(x):
            with torch.no_grad():
                return generator(x)

        for _ in range(4):
            train(lambda x: critic(x) - critic(fake(x)), of_critic, count=1)
            train(lambda x: critic(generator(x)), of_generator, count=1)
            critic.zero_grad()
    for name in ("generator.weight", "critic.0.weight"):
        assert steps(only_run(), "update", name) == [0, 1, 2, 3]


def test_optimizers_made_ahead_for_later_phases_do_not_hold_up_the_steps():
    with discovering():
        first, second = mlp(), mlp()
        optimizers = adam(first), torch.optim.SGD(first.parameters(), lr=0.1), adam(second)
        for model, optimizer in zip((first, first, second), optimizers, strict=True):
            train(model, optimizer, count=20)
    assert steps(only_run(), "update", "first.0.weight") == list(range(40))
    assert steps(only_run(), "update", "second.0.weight") == list(range(40, 60))


def test_script_with_no_optimizer_is_watched_from_step_0():
    with discovering() as found:
        model = mlp()
        train(model)
    assert steps(only_run(), "weight_grad") == [0, 1, 2]
    assert found.saw_training


def test_inference_is_not_training():
    with discovering() as found:
        mlp().eval()(torch.randn(2, 4))
    assert not Path("vitals").exists()
    assert not found.saw_training


def test_each_fold_gets_a_run_and_its_model_is_let_go():
    models = []
    with discovering(name="fold"):
        for _ in range(3):
            model = mlp()
            models.append(weakref.ref(model))
            train(model, adam(model))
        assert [ref() is None for ref in models] == [True, True, False]
    assert [recording.name for recording in runs()] == ["fold", "fold-2", "fold-3"]
    assert [steps(recording) for recording in runs()] == [[0, 1, 2]] * 3


def test_new_optimizer_for_the_same_model_goes_on_in_its_run():
    with discovering():
        model = mlp()
        train(model, adam(model[2]))
        train(model, adam(model))
    assert steps(only_run()) == list(range(6))
    assert steps(only_run(), "update", "0.weight") == [3, 4, 5]


def test_training_goes_on_in_its_run_after_a_probe_was_trained():
    with discovering():
        model = mlp()
        optimizer = adam(model)
        for _ in range(3):
            train(model, optimizer)
            probe = nn.Linear(4, 2)
            train(probe, adam(probe))
    main, *probes = runs()
    assert steps(main, "update") == list(range(9))
    assert [steps(probe) for probe in probes] == [[0, 1, 2]] * 3


def test_unpickled_optimizer_is_found_at_its_first_step():
    model = mlp().eval()
    saved = pickle.dumps((model, adam(model)))
    with discovering():
        model, optimizer = pickle.loads(saved)
        train(model, optimizer)
    assert steps(only_run(), "update") == [0, 1, 2]


def test_script_that_watches_for_itself_is_left_alone(capsys):
    with discovering():
        training = Training()
        with training.watch(name="own"):
            training.run(3)
    assert only_run().name == "own"
    assert capsys.readouterr().err.count("watches its model itself") == 1


def test_pattern_that_matches_nothing_does_not_end_the_script(capsys):
    with discovering(layers=["blocks.*"]):
        Training().run(3)
    assert "matches none" in capsys.readouterr().err
    assert steps(only_run()) == [0, 1, 2]


def test_optimizer_of_plain_tensors_is_mentioned_once(capsys):
    with discovering():
        picture = torch.zeros(4, requires_grad=True)
        train(lambda x: x * picture, torch.optim.SGD([picture], lr=0.1))
    assert capsys.readouterr().err.count("trains no module's weights") == 1


def test_endless_new_optimizers_end_the_search(capsys, monkeypatch):
    monkeypatch.setattr(discovery, "MAX_ATTACHMENTS", 2)
    with discovering():
        for _ in range(5):
            Training().run(1)
    assert len(runs()) == 2
    assert capsys.readouterr().err.count("Later ones are not watched") == 1


def test_failure_of_the_search_costs_one_message(capsys, monkeypatch):
    monkeypatch.setattr(discovery, "find_models", lambda *_: 1 / 0)
    with discovering():
        Training().run(3)
    assert capsys.readouterr().err.count("Training continues") == 1


@pytest.mark.parametrize("whole", [True, False], ids=["model", "function"])
def test_compiled_model_is_found(whole):
    torch._dynamo.utils.counters.clear()
    with discovering():
        model = mlp()
        optimizer = adam(model)
        target = model if whole else lambda x: model(x) * 2
        train(torch.compile(target, backend="eager", fullgraph=True), optimizer)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == (1 if whole else 2)
    torch.compiler.reset()
    assert steps(only_run(), "output") == ([0, 1, 2] if whole else [])
    assert layers(only_run()) == MLP
    assert steps(only_run(), "update") == steps(only_run(), "weight_grad") == [0, 1, 2]
