"""An update that a sample would miss is measured in full, or left out with a reason."""

import math

import pytest
import torch
from exact import assert_stats_match, exact_stats
from torch import nn
from training import Net, Training, column, plain_step

import tensorvitals as vitals
from tensorvitals.capture import weight_updates
from tensorvitals.rules import NotUpdating

ROWS = 20_000


def embedding(**options):
    return lambda: Net(lambda m, x: m.table(x), table=nn.Embedding(ROWS, 8, **options))


def bare_table():
    return Net(lambda m, x: m.table.weight[x], table=nn.Linear(8, ROWS, bias=False))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def adamw(model):
    return torch.optim.AdamW(model.parameters())


class LastValueOnly(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["params"][0].data[-1, -1] += 1


def tokens(t):
    return torch.randint(ROWS, (4,))


def record(model, optimizer, data=tokens, steps=5, step=plain_step):
    """Return the update rows by step, the true statistics by step, and the gaps in updates."""
    training = Training(model, step, optimizer, data)
    weight, truth = training.model.table.weight, []
    with training.watch() as run:
        for _ in range(steps):
            before = weight.detach().float().clone()
            training.run()
            truth.append(exact_stats(weight.detach().float() - before))
    recording = vitals.load(run.path)
    rows = {r["step"]: r for r in recording.stats("table.weight", signal="update").to_pylist()}
    return rows, truth, [gap["name"] for gap in recording.coverage if gap["signal"] == "update"]


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        (embedding(), sgd),
        (embedding(), adamw),
        (embedding(dtype=torch.bfloat16), sgd),
        (embedding(sparse=True), lambda m: torch.optim.SparseAdam(m.parameters())),
    ],
)
def test_the_update_of_an_embedding_is_exact(model, optimizer, any_reader):
    rows, truth, gaps = record(model, optimizer)
    for step, stats in enumerate(truth):
        assert_stats_match(rows[step], stats)
    assert gaps == []


@pytest.mark.parametrize(
    ("model", "optimizer", "data"),
    [
        (bare_table, sgd, tokens),
        (bare_table, adamw, tokens),
        (bare_table, lambda m: LastValueOnly(m.parameters()), lambda t: torch.arange(ROWS)),
    ],
)
def test_any_other_sparse_update_is_exact_once_it_is_noticed(model, optimizer, data, any_reader):
    rows, truth, gaps = record(model, optimizer, data)
    assert 0 not in rows
    assert {3, 4} <= rows.keys()
    for step, row in rows.items():
        assert_stats_match(row, truth[step])
    assert gaps == ["table.weight"]


@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_one_too_large_to_copy_is_left_out_with_a_reason(optimizer, any_reader, monkeypatch):
    monkeypatch.setattr(weight_updates, "MAX_COPIED_VALUES", 0)
    rows, _, gaps = record(embedding(), optimizer)
    assert (rows, gaps) == ({}, ["table.weight"])


def test_a_dense_update_is_still_sampled(any_reader):
    rows, truth, gaps = record(bare_table, adamw, lambda t: torch.arange(ROWS))
    assert [(row["count"], row["rms"]) for row in rows.values()] == [
        (4096, pytest.approx(stats["rms"], rel=0.05)) for stats in truth
    ]
    assert gaps == []


def test_the_extremes_of_a_sample_are_left_out_with_a_reason(any_reader):
    class Keeper(vitals.writers.Writer):
        def write_metrics(self, step, metrics, *_):
            written.update(metrics)

    written = {}
    training = Training(bare_table, plain_step, adamw, lambda t: torch.arange(ROWS))
    recording = training.record(2, writers=[Keeper(layer_stats=True)])
    rows = recording.stats(signal="update")
    assert list(map(math.isnan, column(rows, "min") + column(rows, "max"))) == [True] * 4
    assert any("min and max" in gap["name"] for gap in recording.coverage)
    statistics = {name.rpartition("/")[2] for name in written if "/update/" in name}
    assert statistics & {"rms", "min", "max", "zeros"} == {"rms"}


def test_values_that_only_weight_decay_moves_are_not_counted_as_zeros(monkeypatch):
    monkeypatch.setattr(weight_updates, "MAX_COPIED_VALUES", 0)

    def step(t):
        t.optimizer.zero_grad()
        (loss := (t.model(torch.arange(ROWS)) * torch.tensor([1, 0, -1, 0] * 2)).sum()).backward()
        t.optimizer.step()
        return loss

    rows, truth, _ = record(
        bare_table, lambda m: torch.optim.SGD(m.parameters(), 0.1, weight_decay=1e-3), step=step
    )
    assert (rows[0]["count"], rows[0]["zeros"]) == (8 * ROWS, truth[0]["zeros"])


def few_large_rows(t):
    """Give every row of the table a gradient, and five rows most of its norm."""
    t.optimizer.zero_grad()
    scales = torch.ones(ROWS, 1).index_fill(0, torch.randint(ROWS, (5,)), 200)
    loss = (t.model(torch.arange(ROWS)) * scales * torch.randn(ROWS, 8)).sum() / 1000
    loss.backward()
    torch.nn.utils.clip_grad_norm_(t.model.parameters(), 0.5)
    t.optimizer.step()
    return loss


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "weight_decay": 1e-5}])
def test_a_concentrated_update_by_sgd_is_right_without_a_copy(options, any_reader, monkeypatch):
    monkeypatch.setattr(weight_updates, "MAX_COPIED_VALUES", 0)
    rows, truth, gaps = record(
        bare_table, lambda m: torch.optim.SGD(m.parameters(), 0.1, **options), step=few_large_rows
    )
    for step, stats in enumerate(truth):
        for name in ("count", "min", "max", "rms", "abs_mean"):
            assert rows[step][name] == pytest.approx(stats[name], rel=0.02)
    assert gaps == []


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda m: torch.optim.SGD(m.parameters(), 0.1, momentum=0.9, nesterov=True),
        lambda m: torch.optim.RMSprop(m.parameters()),
        adamw,
    ],
)
def test_any_other_concentrated_update_is_within_a_tenth_or_left_out(optimizer):
    rows, truth, gaps = record(bare_table, optimizer, step=few_large_rows)
    assert 5 - len(rows) == len(gaps) <= 1  # the step in which it is noticed
    for step, row in rows.items():
        assert row["rms"] == pytest.approx(truth[step]["rms"], rel=0.1)


def test_a_weight_that_does_not_move_reads_zero_and_is_reported(any_reader, monkeypatch):
    monkeypatch.setattr(weight_updates, "MAX_COPIED_VALUES", 0)
    training = Training(
        embedding(), optimizer=lambda m: torch.optim.SGD(m.parameters(), 0), data=tokens
    )
    recording = training.record(25, rules=[NotUpdating()])
    assert column(recording.stats(signal="update"), "rms") == [0] * 25
    assert [(f.kind, f.step) for f in recording.findings] == [("not_updating", 0)]


def test_a_model_whose_only_moving_weight_is_left_out_has_not_stopped(monkeypatch):
    def model():
        parts = {"table": nn.Embedding(ROWS, 8), "head": nn.Linear(8, 1)}
        return Net(lambda m, x: m.head(m.table(x)), **parts)

    def optimizer(m):
        groups = [{"params": m.table.parameters()}, {"params": m.head.parameters(), "lr": 1e-30}]
        return torch.optim.SGD(groups, 0.1)

    monkeypatch.setattr(weight_updates, "MAX_COPIED_VALUES", 0)
    training = Training(model, plain_step, optimizer, tokens)
    assert training.record(40, rules=[NotUpdating()]).findings == []
