"""The leak maps and the example that the audit records, against the models' own arithmetic."""

import json
import stat

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from audit import experiment_cases as cases
from audit.test_experiments import checks, train  # noqa: F401 (a fixture)
from torch import nn

from tensorvitals.debugging.audit import experiments, leak_map
from tensorvitals.session import current
from tensorvitals.store import RunReader

pytestmark = pytest.mark.usefixtures("without_fork")


@pytest.fixture(autouse=True)
def no_time_limit(monkeypatch):
    monkeypatch.setattr(leak_map, "_MAX_SECONDS", 3600)


def facts(run, kind):
    return [fact for fact in RunReader(run.path).events("fact") if fact["kind"] == kind]


def map_of(build):
    """Return the edges, and `moved` and `forbidden` as (outputs, inputs)."""
    (fact,) = facts(train(build, audit=True)[0], "leak_map")
    data = fact["data"]
    outputs = max(map(len, data["forbidden"]))
    moved = np.array([column or [None] * outputs for column in data["moved"]], float)
    forbidden = np.array([list(column or "0" * outputs) for column in data["forbidden"]])
    return data["edges"], moved.T, forbidden.T == "1"


def peek(length):
    """Return a model whose logits at each position are 7 times the next token's one-hot vector."""
    model = nn.Sequential(
        nn.Embedding.from_pretrained(torch.eye(cases.WORDS)),
        cases.Mix(lambda m, x: x.roll(-1, 1)),
        nn.Linear(cases.WORDS, cases.WORDS, bias=False),
    )
    model[2].weight.data = 7 * torch.eye(cases.WORDS)

    def loss(rng):
        ids = torch.randint(cases.WORDS, (2, length), generator=rng)
        return F.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:])

    return model, loss


def test_the_map_of_a_future_leak_is_what_the_model_does():
    edges, moved, forbidden = map_of(lambda: peek(11))
    assert edges == list(range(12))
    assert np.isnan(moved[:, 0]).all()  # no position predicts the first token
    assert moved[:, 1:] == pytest.approx(7 * np.eye(11, k=1)[:, 1:], abs=0.02)
    assert (forbidden == np.triu(np.ones((11, 11), bool), 1)).all()


def test_a_long_row_is_grouped_and_still_shows_a_leak_of_one_position():
    edges, moved, forbidden = map_of(lambda: peek(500))
    groups = len(edges) - 1
    assert (edges[-1], 40 < groups <= 48) == (500, True)
    assert ((moved > 0) & forbidden == np.eye(groups, k=1, dtype=bool)).all()


def test_the_map_of_packed_documents_shows_later_ones_reading_earlier_ones():
    _, moved, forbidden = map_of(cases.attention_across_packed_documents)
    size = int(forbidden[:, 0].argmax())
    document = np.arange(cases.LENGTH) // size
    assert 1 < size < cases.LENGTH
    assert (forbidden == (document[:, None] != document)).all()
    assert ((moved > 0) == np.tri(cases.LENGTH, dtype=bool)).all()


def test_the_map_of_samples_shows_a_recurrence_along_the_batch():
    _, moved, forbidden = map_of(cases.rnn_runs_along_the_batch)
    assert (forbidden == ~np.eye(5, dtype=bool)).all()
    assert ((moved > 0) == np.tri(5, dtype=bool)).all()


def scores_for_the_classes_in_the_batch():
    """Return a model that mixes rows, and has one output for each class in the batch."""
    labels = torch.tensor([0, 0, 1, 2, 1])

    def forward(m, x, labels):
        scores = m.head(x.cumsum(0).mean(1))
        return m.last(scores[:, labels.unique()])

    model = cases.Mix(forward, head=nn.Linear(cases.WIDTH, 3), last=nn.PReLU())

    def loss(rng):
        x = torch.randn(len(labels), cases.LENGTH, cases.WIDTH, generator=rng)
        return model(x, labels).square().mean()

    return model, loss


def test_a_sample_whose_change_reshapes_the_output_is_left_out_of_the_map():
    _, moved, forbidden = map_of(scores_for_the_classes_in_the_batch)
    assert np.isnan(moved[:, 3]).all()  # the only sample of its class
    assert not forbidden[:, 3].any()
    assert np.delete((moved > 0) == np.tri(5, dtype=bool), 3, axis=1).all()


@pytest.mark.parametrize("build", [cases.attention_ignores_the_mask, cases.mean_includes_padding])
def test_the_map_of_padding_forbids_the_padded_inputs_alone(build):
    _, moved, forbidden = map_of(build)
    is_padding = forbidden.any(0)
    assert is_padding.tolist() == sorted(is_padding)
    assert 0 < is_padding.sum() < len(is_padding)
    assert (moved[forbidden] > 0).all()


def test_a_healthy_model_gets_no_map_and_a_map_that_fails_costs_no_alarm(monkeypatch):
    assert not facts(train(cases.causal_attention, audit=True)[0], "leak_map")
    monkeypatch.setattr(leak_map.LeakMap, "_column", lambda *_: 1 / 0)
    run, _ = train(cases.no_causal_mask, audit=True)
    assert [finding.kind for finding in run.findings if finding.is_alarm] == ["future_leak"]
    assert experiments.FAILED in facts(run, "leak_map")[0]["data"]["reason"]


TEXT = "ab token=q8Zr41xk7 cd"
ALPHABET = ["_", *sorted(set(TEXT))]


def train_on_text(steps=1, prompt=2):
    """Return the run, and each step's losses in float64. The prompt is masked."""
    ids = torch.tensor([[*map(ALPHABET.index, TEXT), 0, 0]] * 2)
    labels = ids.masked_fill((ids == 0) | (torch.arange(ids.size(1)) < prompt), -100)
    losses = []

    class Model(cases.Decoder):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids)

    def build():
        model = Model(cases.causal())

        def loss(rng):
            logits = model(ids, ids > 0)[:, :-1].mT
            losses.append(F.cross_entropy(logits.double(), labels[:, 1:], reduction="none")[0])
            return F.cross_entropy(logits, labels[:, 1:], label_smoothing=0.1)

        return model, loss

    return train(build, steps, audit=False)[0], [loss.tolist() for loss in losses]


def test_the_example_has_each_tokens_mask_and_loss_and_no_token():
    run, losses = train_on_text(5)
    examples = facts(run, "example")
    assert [fact["step"] for fact in examples] == [0, 4]
    count = len(TEXT) - 2
    data = examples[-1]["data"]
    expected = [np.nan, *losses[4][1 : count + 1], np.nan, np.nan, np.nan]
    assert np.array(data.pop("losses"), float) == pytest.approx(expected, rel=1e-3, nan_ok=True)
    assert data == {
        "first": 0,
        "length": len(TEXT) + 2,
        "offset": 1,
        "states": f"mm{'s' * count}pp",
        "labelled": f"0{'1' * count}000",
    }
    assert not RunReader(run.path).media()


def test_a_secret_is_masked_in_the_labels_when_its_name_is_in_the_prompt(monkeypatch):
    monkeypatch.setattr(current, "decode_example", lambda ids: [ALPHABET[one] for one in ids])
    run, _ = train_on_text(prompt=len("ab token="))
    (media,) = RunReader(run.path).media()
    assert "".join(media.data["labels"]) == "***" * 9 + " cd"


def test_tokens_that_are_asked_for_are_private_and_hold_no_secret(monkeypatch):
    monkeypatch.setattr(current, "decode_example", lambda ids: [ALPHABET[one] for one in ids])
    run, _ = train_on_text()
    (media,) = RunReader(run.path).media()
    assert media.data["pieces"] == [*"ab token=", *["***"] * 9, *" cd__"]
    assert media.data["labels"] == ["", *media.data["pieces"][2:-2], "", "", ""]
    start = json.dumps([*"token"])[1:-1].encode()
    holders = [f for f in run.path.rglob("*") if f.is_file() and start in f.read_bytes()]
    assert [(f.name, stat.S_IMODE(f.stat().st_mode)) for f in holders] == [("media.jsonl", 0o600)]
