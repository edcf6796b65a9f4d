"""Weights that are restored after every update, and methods that restore them on purpose."""

import copy

import pytest
import torch
import torch.nn.functional as F
from audit.gradient_runs import alarms, training
from crossing import slow
from faults.kit import mlp, vectors


def loads_a_checkpoint(model, saved, step):
    model.load_state_dict(saved.state_dict())


def move(target, source, weight=1.0, first=0):
    for own, other in list(zip(target.parameters(), source.parameters(), strict=True))[first:]:
        own.data.lerp_(other, weight)


def copies_back(model, saved, step):
    move(model, saved)


def stops_saving(model, saved, step):
    move(*((saved, model) if step < 10 else (model, saved)))


def lookahead(model, saved, step):
    if step % 5 == 4:
        move(saved, model, 0.5)
        move(model, saved)


def reptile(tasks):
    """Each task of a batch takes one step from the same weights."""

    def after(model, saved, step):
        if step % tasks == tasks - 1:
            move(saved, model, 0.5)
        move(model, saved)

    return after


def validates_an_average(model, saved, step):
    move(saved, model, 0.1)
    own = copy.deepcopy(model.state_dict())
    model.load_state_dict(saved.state_dict())
    model(vectors(step)[0])
    model.load_state_dict(own)


def freezes_the_head(model, saved, step):
    move(model, saved, first=2)


def adapts_to_each_sample(model, saved, step):
    model(vectors(step)[0])
    move(model, saved)


@pytest.mark.parametrize(
    ("after", "steps", "every", "expected"),
    [
        (loads_a_checkpoint, 25, 1, [("warning", 0)]),
        slow(copies_back, 130, 1, [("warning", 0)]),
        slow(copies_back, 100, 4, [("warning", 0)]),
        slow(stops_saving, 40, 1, [("warning", 10)]),
        slow(adapts_to_each_sample, 25, 1, [("note", 0)]),
        (reptile(25), 49, 1, []),
        slow(reptile(120), 220, 1, []),
        slow(lookahead, 110, 1, []),
        slow(validates_an_average, 30, 1, []),
        slow(freezes_the_head, 30, 1, []),
    ],
)
def test_some_update_must_be_kept(tmp_path, after, steps, every, expected):
    torch.manual_seed(0)
    model = mlp(widths=(16, 16, 4))
    saved = copy.deepcopy(model)

    def loss(step):
        x, y = vectors(step)
        return F.cross_entropy(model(x), y)

    options = {"after": lambda step: after(model, saved, step), "every": every, "audit": False}
    findings = training(tmp_path, model, loss, steps, **options)
    assert [(f.severity, f.step) for f in findings if f.kind == "not_updating"] == expected
    assert {kind for kind, _ in alarms(findings)} <= {"not_updating", "plateau"}
