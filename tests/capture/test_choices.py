"""What the arguments of `watch` narrow or widen, and how the gaps are owned up to."""

import pytest
import torch
from exact import assert_stats_match, exact_stats
from torch import nn
from training import (
    Net,
    Training,
    Witness,
    assert_rows_match,
    assert_untouched,
    column,
    mlp,
    rows_of,
    series,
)

import tensorvitals as vitals


def nested():
    return Net(lambda m, x: m.body2(m.body(x)), body=mlp(), body2=nn.Linear(3, 2))


def names(recording, signal):
    return set(column(recording.stats(signal=signal), "name"))


def gaps(recording):
    return {(gap["name"], gap["signal"]) for gap in recording.coverage}


EVERY_LAYER = {"", "body", "body.0", "body.1", "body.2", "body2"}


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"layers": "body"}, {"body", "body.0", "body.1", "body.2"}),
        ({"layers": "*.[01]"}, {"body.0", "body.1"}),
        ({"layers": nn.Sequential}, {"body"}),
        ({"layers": [nn.Tanh, "body2"]}, {"body.1", "body2"}),
        ({"exclude": "body"}, {"", "body2"}),
        ({"exclude": [nn.Sequential, nn.Conv2d]}, EVERY_LAYER - {"body"}),
        ({"layers": nn.Linear, "exclude": "body.2"}, {"body.0", "body2"}),
    ],
)
def test_only_chosen_layers_are_recorded_and_the_rest_are_listed(options, layers):
    recording = assert_untouched(model=nested, options=options)
    witness = Witness(Training(nested))

    def is_chosen(name, signal):
        owner = name if signal.startswith("output") else name.rpartition(".")[0]
        return signal == "input" or owner in layers

    assert_rows_match(recording, {k: v for k, v in witness.rows.items() if is_chosen(*k[2:4])})
    assert gaps(recording) == {(name, None) for name in EVERY_LAYER - layers}
    norms = [norm for _, norm in series(recording, "optimizer/grad_norm")]
    assert norms == pytest.approx(witness.grad_norms, rel=1e-4)


@pytest.mark.parametrize(
    "signal", ["output", "output_grad", "weight", "weight_grad", "update", "buffer"]
)
def test_a_signal_can_be_recorded_on_its_own(signal):
    def model():
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))

    recording = Training(model).record(signals=signal)
    rows = Witness(Training(model)).rows
    assert_rows_match(recording, {key: row for key, row in rows.items() if key[3] == signal})
    assert ("", "input") in gaps(recording)
    assert ("", signal) not in gaps(recording)


def test_every_thins_the_statistics_but_not_the_metrics():
    recording = assert_untouched(7, {"every": 3})
    rows = Witness(Training(), 7).rows
    assert_rows_match(recording, {key: row for key, row in rows.items() if key[0] % 3 == 0})
    assert series(recording, "optimizer/lr/0") == [(step, 0.01) for step in range(7)]
    assert gaps(recording) == {("", None)}


@pytest.mark.parametrize(
    ("attributes", "recorded"), [("v", {"lif1.v", "lif2.v"}), (["*2.v", "typo"], {"lif2.v"})]
)
def test_an_attribute_is_read_after_each_call_and_named_like_a_buffer(attributes, recorded):
    potentials = []

    def fire(neuron, x):
        neuron.v = neuron.v.detach() * 0.5 + x
        potentials.append(neuron.v)
        return neuron.v.sigmoid()

    def model():
        neurons = {name: Net(fire, v=torch.zeros(())) for name in ("lif1", "lif2")}
        return Net(
            lambda m, x: [m.lif2(m.lif1(m.fc(x))) for _ in range(4)], fc=nn.Linear(4, 3), **neurons
        )

    recording = Training(model).record(1, attributes=attributes)
    assert names(recording, "attribute") == recorded
    (row,) = recording.stats("lif2.v").to_pylist()
    assert row["calls"] == 4
    assert_stats_match(row, exact_stats(*potentials[1::2]))
    assert gaps(recording) == ({("typo", "attribute")} if "typo" in attributes else set())


def test_a_model_that_is_seen_whole_has_no_gaps():
    def model():
        return Net(lambda m, x: m.parts[0](x), parts=nn.ModuleList([mlp()]))

    assert Training(model).record().coverage == []


def test_layers_that_give_nothing_to_record_are_listed():
    def forward(m, x):
        m.silent(x)
        m.dead_end(x)
        return m.attention(x, x, x)[0]

    def model():
        parts = {"silent": Net(lambda m, x: None), "dead_end": nn.Linear(4, 1), "unused": nn.ReLU()}
        return Net(forward, attention=nn.MultiheadAttention(4, 1), **parts)

    assert gaps(Training(model).record()) == {
        ("silent", "output"),
        ("unused", "output"),
        ("attention.out_proj", "output"),
        ("dead_end", "output_grad"),
    }


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_has_its_weights_recorded_and_its_output_listed():
    recording = assert_untouched(model=lambda: nn.Sequential(torch.jit.script(nn.Linear(4, 2))))
    assert names(recording, "weight_grad") == names(recording, "update") == {"0.weight", "0.bias"}
    assert gaps(recording) == {("0", "output")}


@pytest.mark.parametrize(
    ("optimizer", "gap"),
    [
        (lambda model: None, ("", "update")),
        (lambda m: torch.optim.SGD([*m.parameters(), nn.Parameter(torch.ones(1))]), ("", "weight")),
    ],
)
def test_what_the_optimizer_hides_is_listed(optimizer, gap):
    def step(t):
        (loss := t.loss()).backward()
        if t.optimizer:
            t.optimizer.step()
        return loss

    assert gaps(Training(optimizer=optimizer, step=step).record()) == {gap}


def test_a_weight_that_is_replaced_is_followed():
    training = Training()
    with training.watch() as run:
        training.run().model[2].bias = nn.Parameter(torch.full((3,), 7.0))
        training.run()
    assert rows_of(vitals.load(run.path))[1, "train", "2.bias", "weight", 0]["mean"] == 7


def test_names_leave_out_wrappers():
    recording = Training(lambda: nn.DataParallel(mlp())).record()
    assert_rows_match(recording, Witness(Training()).rows)


def test_a_layer_in_a_plain_list_is_owned_up_to():
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 3)
            self.steps = [nn.Linear(4, 4), nn.Tanh(), self.head]

        def forward(self, x):
            return nn.Sequential(*self.steps)(x)

    assert gaps(Training(Listed).record()) == {("steps[0]", None)}
