"""Explaining leaves the model and its run as they were, and is saved in the run."""

import copy
import io
import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import tensorvitals as vitals

IMAGES = torch.ones(2, 1, 8, 8)
OPTIONS = {"labels": 0, "mask": 0}


class Restless(nn.Module):
    """Writes to its buffers and draws from every random stream, in any mode."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.head = nn.BatchNorm2d(1), nn.Dropout(), nn.Linear(64, 2)
        self.head.weight.data = torch.tensor([[0.1], [0]]).repeat(1, 64)
        self.head.bias.data = torch.tensor([0.0, 2])
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", None)
        self.calls_left = np.inf

    def forward(self, x):
        self.calls += 1
        self.last = x.detach().sum()
        random.random(), np.random.rand(), torch.rand(1)
        self.calls_left -= 1
        if self.calls_left < 0:
            raise KeyboardInterrupt
        return self.head(self.drop(self.norm(x)).flatten(1))


def seed():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_modes_gradients_buffers_and_random_streams_are_left_as_found(is_interrupted):
    model = Restless()
    model.norm.eval()
    model(IMAGES).sum().backward()
    pending = model(IMAGES).sum()
    state, gradient = copy.deepcopy(model.state_dict()), model.head.weight.grad.clone()
    seed()
    expected = draws()
    seed()
    if is_interrupted:
        model.calls_left = 2
        with pytest.raises(KeyboardInterrupt):
            vitals.explain(model, IMAGES, **OPTIONS)
    else:
        first, second = vitals.explain(model, IMAGES.clone().requires_grad_(), **OPTIONS)
        assert first.layers == second.layers != []  # so dropout was off
    assert draws() == expected
    assert [module.training for module in model.modules()] == [True, False, True, True]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(model.head.weight.grad, gradient)
    assert torch.is_grad_enabled()
    pending.backward()  # which fails if a buffer that it saved has been written to


class Remembering(Restless):
    """Keeps state in plain attributes, and a cache that is half attribute and half buffer."""

    def __init__(self):
        super().__init__()
        self.warmed, self.trace, self.rows = 0, torch.zeros(()), None

    def forward(self, x):
        self.warmed += 1
        self.trace += x.detach().mean()
        if self.rows != len(x):
            self.rows = len(x)
            self.register_buffer("ones", torch.ones(len(x), 1))
        return super().forward(x) * self.ones + self.warmed + self.trace


@pytest.mark.parametrize("calls_before", [0, 1])
def test_state_in_plain_attributes_is_left_as_found(calls_before):
    model = Remembering().eval()
    for _ in range(calls_before):
        model(IMAGES)
    twin = copy.deepcopy(model)
    assert vitals.explain(model, IMAGES[0], **OPTIONS)[0].boxes
    assert model.state_dict().keys() == twin.state_dict().keys()
    assert torch.equal(model(IMAGES), twin(IMAGES))


def test_lazy_layers_are_not_given_their_weights():
    with pytest.raises(vitals.Error, match="Call it once"):
        vitals.explain(nn.Sequential(nn.Flatten(), nn.LazyLinear(2)), IMAGES)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_images_take_the_models_dtype(dtype):
    (found,) = vitals.explain(Restless().to(dtype), IMAGES[0], **OPTIONS)
    assert found.layers[-1].probability >= 0.5


def train(folder, between):
    seed()
    model = Restless()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with vitals.watch(model, optimizer, dir=folder) as run:
        for step in range(4):
            model(torch.rand(4, 1, 8, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                between(model, run)
    return model.state_dict(), vitals.load(run.path)


def test_a_watched_run_records_nothing_of_the_search(tmp_path):
    def explain(model, run):
        assert vitals.explain(model, IMAGES[0], **OPTIONS)[0].boxes

    state, recording = train(tmp_path / "with", explain)
    expected_state, expected = train(tmp_path / "without", lambda model, run: None)
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0)
    query = "select * from stats order by all"
    np.testing.assert_equal(recording.sql(query).to_pylist(), expected.sql(query).to_pylist())
    assert [step for step, x in enumerate(recording.timings()["pause"].to_pylist()) if x] == [1]
    assert not recording.findings


def test_explanations_are_saved_with_their_images_and_fields(tmp_path):
    images, found = torch.stack([IMAGES[0], IMAGES[0] * 0]), []

    def explain(model, run):
        fields = {
            "file": pd.Series(["a.png", "b.png"], index=[1, 0]),
            "target": torch.tensor([7, 8]),
        }
        found.extend(vitals.explain(model, images, run=run, fields=fields, **OPTIONS))

    rows = list(train(tmp_path, explain)[1].samples("explanations"))
    assert [(r["sample"], r["file"], r["target"]) for r in rows] == [
        (0, "a.png", 7),
        (1, "b.png", 8),
    ]
    for row, one, grey in zip(rows, found, (255, 0), strict=True):
        assert (row["label"], row["probability"]) == (0, pytest.approx(one.probability))
        assert np.array_equal(np.array(row["image"].convert("L")), np.full((8, 8), grey))
    answer, no_answer = (json.loads(row["explanation"]) for row in rows)
    assert answer["layers"][-1]["boxes"] == [list(box) for box in found[0].boxes]
    assert (answer["mode"], answer["mask"], answer["reason"]) == ("keep", "colour:0", None)
    assert no_answer["reason"] == found[1].reason is not None


def test_fields_take_their_types_from_all_images_and_not_the_first(tmp_path):
    fields = {"note": [None, "odd"], "weight": [1, 0.5], "tokens": [[1], [2, 3]]}
    with vitals.start(dir=tmp_path) as run:
        for _ in range(2):
            vitals.explain(Restless(), IMAGES, run=run, name="why", fields=fields, **OPTIONS)
    rows = list(vitals.load(run.path).samples("why"))
    expected = [(None, 1, [1]), ("odd", 0.5, [2, 3])] * 2
    assert [(row["note"], row["weight"], row["tokens"].tolist()) for row in rows] == expected


@pytest.mark.parametrize(
    ("wrong", "told"),
    [
        ({"fields": {"file": ["a", object()]}}, "Row 1, field 'file'"),
        ({"fields": {"file": ["a"]}}, "each of the 2"),
        ({"fields": {"label": [0, 1]}}, "Rename"),
        ({"fields": ["a", "b"]}, "dict"),
        ({"name": ""}, "need a name"),
    ],
)
def test_what_cannot_be_saved_raises_before_the_search(tmp_path, wrong, told):
    model = Restless()
    model.register_forward_pre_hook(lambda *_: pytest.fail("the search began"))
    with vitals.start(dir=tmp_path) as run, pytest.raises(vitals.Error, match=told):
        vitals.explain(model, IMAGES, run=run, **wrong, **OPTIONS)


@pytest.mark.parametrize(("is_terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_progress_is_shown_only_on_a_terminal(is_terminal, progress, monkeypatch):
    monkeypatch.setattr("sys.stderr", stderr := io.StringIO())
    monkeypatch.setenv("TERM", "xterm")
    stderr.isatty = lambda: is_terminal
    vitals.explain(Restless(), IMAGES, progress=progress, **OPTIONS)
    if is_terminal and progress:
        assert "2/2 images" in stderr.getvalue()
    else:
        assert not stderr.getvalue()
