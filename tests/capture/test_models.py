"""Whatever the model, every row is right and no bit of the training changes."""

import dataclasses

import pytest
import torch
from exact import same_bits
from torch import nn
from torch.nn.utils import parametrizations, rnn
from training import (
    Net,
    Training,
    Witness,
    assert_faithful,
    assert_last_norm_is_that_of,
    assert_rows_match,
    assert_untouched,
    column,
    loss_of,
    mlp,
    plain_step,
    rows_of,
)

import tensorvitals as vitals


@dataclasses.dataclass
class Result:
    label: str
    hidden: torch.Tensor
    extras: dict


def around_linear(function):
    return lambda: Net(lambda m, x: function(m.fc(x)), fc=nn.Linear(4, 4))


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Identity()
    )


def shared():
    return Net(lambda m, x: m.fc(m.act(m.fc(m.act(x)))), fc=nn.Linear(4, 4), act=nn.Tanh())


def tied():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    return model


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def packed():
    def forward(m, x):
        return m.lstm(rnn.pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False))

    return Net(forward, lstm=nn.LSTM(4, 5, num_layers=2))


def experts():
    def forward(m, x):
        return torch.cat([m.busy(x), m.idle(x[:0])])

    return Net(forward, busy=nn.Linear(4, 2), idle=nn.Linear(4, 2))


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def sequences(t):
    return torch.randn(5, 3, 4)


def tokens(t):
    return torch.randint(9, (6, 2))


def images(t):
    return torch.randn(3, 2, 5, 5)


MODELS = {
    "mlp": {},
    "batch norm and dropout": {"model": convolutional, "data": images},
    "channels last": {
        "model": lambda: convolutional().to(memory_format=torch.channels_last),
        "data": lambda t: images(t).contiguous(memory_format=torch.channels_last),
    },
    "float64": {"model": lambda: mlp().double(), "data": lambda t: torch.randn(6, 4).double()},
    "nested output": {"model": around_linear(lambda y: (y.sin(), [None, (y.cos(), 3)], "text"))},
    "dict output": {"model": around_linear(lambda y: {"z": y.sin(), "a": {"b": y.cos()}})},
    "dataclass output": {"model": around_linear(lambda y: Result("x", y.sin(), {"k": y.cos()}))},
    "integer and boolean output": {"model": around_linear(lambda y: (y.argmax(1), y > 0, y * 2))},
    "strided and expanded output": {
        "model": around_linear(lambda y: (y[:, ::2], y.expand(2, 6, 4)))
    },
    "scalar output": {"model": around_linear(torch.sum)},
    "dict input": {
        "model": lambda: Net(lambda m, batch: m.fc(batch["x"]), fc=nn.Linear(4, 2)),
        "data": lambda t: {"ids": torch.arange(6), "x": torch.randn(6, 4)},
    },
    "leaf passed through": {
        "model": lambda: nn.Sequential(nn.Identity(), nn.Linear(4, 2)),
        "data": lambda t: torch.randn(6, 4, requires_grad=True),
    },
    "shared modules": {"model": shared},
    "tied weights": {"model": tied, "data": tokens},
    "frozen layer": {"model": frozen},
    "empty batch in one layer": {"model": experts},
    "sparse gradients": {
        "model": lambda: nn.Embedding(9, 4, sparse=True),
        "optimizer": lambda model: torch.optim.SparseAdam(model.parameters()),
        "data": tokens,
    },
    "weight norm": {"model": lambda: parametrizations.weight_norm(nn.Linear(4, 3))},
    "spectral norm": {"model": lambda: parametrizations.spectral_norm(nn.Linear(4, 3))},
    "spectral norm by hook": {"model": lambda: nn.utils.spectral_norm(nn.Linear(4, 3))},
    "packed sequence": {"model": packed, "data": sequences},
    "transformer": {"model": encoder, "data": sequences},
}


@pytest.mark.usefixtures("either_engine")
@pytest.mark.parametrize("case", MODELS)
def test_every_row_matches_float64_and_training_is_bit_identical(case):
    assert_faithful(**MODELS[case])


@pytest.mark.parametrize("shape", [(6, 4), (2, 3, 4)])
def test_an_in_place_activation_hides_neither_the_output_before_it_nor_its_gradient(shape):
    def model(inplace):
        return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace), nn.Linear(8, 3))

    assert_faithful(
        model=lambda: model(True),
        twin={"model": lambda: model(False)},
        data=lambda t: torch.randn(shape),
    )


def test_a_view_that_nobody_uses_is_not_given_the_gradient_of_its_base():
    def forward(m, x):
        hidden = m.fc(x)
        m.flatten(hidden)
        return hidden * 2

    assert_faithful(model=lambda: Net(forward, fc=nn.Linear(4, 4), flatten=nn.Flatten(0)))


def test_an_output_edited_through_data_is_read_again():
    def forward(m, x):
        y = m.fc(x)
        y.data.clamp_(-0.1, 0.1)  # which leaves the version counter alone
        return y

    assert_faithful(
        model=lambda: Net(forward, fc=nn.Linear(4, 1000)), data=lambda t: torch.randn(300, 4)
    )


def test_one_value_edited_through_data_is_not_missed(any_reader):
    def forward(m, x):
        y = m.fc(x)
        y.data[1, 37] = 99
        return y

    assert_faithful(model=lambda: Net(forward, fc=nn.Linear(4, 1000)))


def test_weights_tied_after_watch_count_once_in_the_gradient_norm():
    training = Training(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    with training.watch() as run:
        training.model[1].weight = training.model[0].weight
        training.run()
    assert_last_norm_is_that_of(training.model, vitals.load(run.path))


def test_lazy_modules_are_recorded_once_they_exist_with_no_warning():
    def model():
        return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d())

    recording = assert_untouched(model=model)
    for signal in ("weight_grad", "update"):
        assert column(recording.stats("0.weight", signal=signal), "count") == [20] * 3
    assert column(recording.stats("0.weight", signal="weight", steps="1-2"), "count") == [20] * 2
    assert recording.coverage == recording.findings == []


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mask", ["none", "causal", "padding"])
def test_a_transformer_keeps_its_fast_path_in_validation(mask):
    training = Training(encoder)
    model, x = training.model.eval(), torch.randn(5, 3, 4)
    options = {
        "none": {},
        "causal": {"mask": nn.Transformer.generate_square_subsequent_mask(3)},
        "padding": {"src_key_padding_mask": torch.arange(3) > torch.tensor([[0, 1, 2, 2, 1]]).T},
    }[mask]
    with torch.no_grad():
        bare = model(x, **options)
        with training.watch() as run:
            assert same_bits(model(x, **options), bare)
    assert run.findings == []


def test_listing_inputs_and_their_gradients_takes_them_for_every_layer():
    signals = ["input", "input_grad", "output", "output_grad", "weight", "weight_grad", "update"]
    recording = assert_untouched(options={"signals": signals})
    assert_rows_match(recording, Witness(Training(), layer_inputs=True).rows)


def test_keyword_inputs_take_the_slots_after_the_positional_ones():
    def step(t):
        t.loss = lambda: loss_of(t.model(torch.randn(6, 4), gain=torch.rand(6, 1)))
        return plain_step(t)

    recording = assert_faithful(
        model=lambda: Net(lambda m, x, gain: m.fc(x) * gain, fc=nn.Linear(4, 2)), step=step
    )
    assert column(recording.stats("", signal="input", steps=0), "count") == [24, 6]


def test_complex_weights_count_towards_the_gradient_norm():
    training = Training(
        lambda: Net(lambda m, x: m.fc(x.cfloat()).abs(), fc=nn.Linear(4, 2, dtype=torch.cfloat))
    )
    assert_last_norm_is_that_of(training.model, training.record(1))


def test_the_reference_gives_the_fingerprints_of_the_kernel(request):
    def fingerprints():
        rows = rows_of(Training(convolutional, data=images).record())
        return {key: row["fingerprint"] for key, row in rows.items()}

    from_kernel = fingerprints()
    request.getfixturevalue("without_kernel")
    assert fingerprints() == from_kernel


@pytest.mark.usefixtures("either_engine")
def test_the_update_of_a_large_weight_is_a_fair_sample():
    training = Training(
        lambda: nn.Linear(4, 5000), optimizer=lambda m: torch.optim.Adam([m.weight])
    )
    before = training.model.weight.detach().clone()
    (row,) = training.record(1).stats("weight", signal="update").to_pylist()
    change = (training.model.weight - before).square().mean().sqrt().item()
    assert 1000 < row["count"] < before.numel()
    assert row["rms"] == pytest.approx(change, rel=0.1)
