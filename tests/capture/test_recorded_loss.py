"""The recorded loss is compared with the one that the loop itself computes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.core.records import OBJECTIVE


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def watch(model, optimizer, **options):
    return vitals.watch(model, optimizer, audit=False, **options)


def by_step(run, name=OBJECTIVE):
    table = vitals.load(run.path).metrics(name)
    steps = table["step"].to_numpy()
    return (np.bincount(steps, table["value"].to_numpy()) / np.bincount(steps)).tolist()


def labelled(count):
    labels = torch.randint(5, (8,))
    labels[count:] = -100
    return labels


def summed(logits, labels):
    return F.cross_entropy(logits, labels, reduction="sum")


def masked(logits, labels):
    return (F.cross_entropy(logits, labels, reduction="none") * (labels >= 0)).sum()


# What backward is called on, given logits, labels, micro-batches and all their labels; and whether
# the user's loss is the mean over all labels, or else the mean of the micro-batches' means.
FORMS = {
    "divided": (lambda x, y, n, total: F.cross_entropy(x, y) / n, False),
    "multiplied": (lambda x, y, n, total: (1 / n) * F.cross_entropy(x, y), False),
    "undivided": (lambda x, y, n, total: F.cross_entropy(x, y), False),
    "own count": (lambda x, y, n, total: summed(x, y) / (y >= 0).sum(), False),
    "own mask": (lambda x, y, n, total: masked(x, y) / (y >= 0).sum(), False),
    "total": (lambda x, y, n, total: summed(x, y) / torch.tensor(total) / 1, True),
    "total of masks": (lambda x, y, n, total: masked(x, y) / total, True),
    "weighted": (lambda x, y, n, total: F.cross_entropy(x, y) * int((y >= 0).sum()) / total, True),
}


@pytest.mark.parametrize(
    ("form", "is_scaled", "options"),
    [
        *((form, False, {}) for form in FORMS),
        ("divided", True, {}),
        ("total", True, {"defer": True}),
    ],
)
def test_under_accumulation_the_loss_is_on_the_users_scale(form, is_scaled, options):
    objective, is_by_label = FORMS[form]
    model = nn.Linear(4, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
    expected = []
    with watch(model, optimizer, **options) as run:
        for counts in [[2, 5, 7]] * 6 + [[3, 8], [4], [1, 6, 2]]:
            losses = []
            for labels in map(labelled, counts):
                logits = model(torch.randn(8, 4))
                losses.append(F.cross_entropy(logits, labels).item())
                scaler.scale(objective(logits, labels, len(counts), sum(counts))).backward()
            expected.append(np.average(losses, weights=counts if is_by_label else None))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert by_step(run) == pytest.approx(expected, rel=1e-5)
    assert build_report(run.path).losses[0].last == pytest.approx(expected[-1], rel=1e-5)


@pytest.mark.parametrize(
    ("divisor", "counts", "factor"),
    [
        pytest.param(4, [1, 4, 4, 2, 1, 4], 4, id="short updates"),
        pytest.param(4, [1] * 7, 1, id="no accumulation"),
        pytest.param(3, [2] * 3, 1, id="another divisor"),
        pytest.param(2, [1, 1, 1, 2, 1], 1, id="one repeated batch"),
    ],
)
def test_a_fixed_divisor_is_undone_in_every_update_or_in_none(divisor, counts, factor):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    expected = []
    with watch(model, optimizer) as run:
        for count in counts:
            for _ in range(count):
                (loss := model(torch.randn(8, 4)).square().mean() / divisor).backward()
                expected.append(factor * loss.item())
            optimizer.step()
    assert vitals.load(run.path).metrics(OBJECTIVE)["value"].to_pylist() == pytest.approx(expected)


def per_sample(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


OWN_CONSTANTS = {
    "half a square": lambda x, y: 0.5 * F.mse_loss(x, torch.zeros_like(x)),
    "batch size": lambda x, y: per_sample(x, y).sum() / len(x),
    "batch size of squares": lambda x, y: F.mse_loss(x, torch.zeros_like(x), reduction="sum") / 2,
    "sequences": lambda x, y: per_sample(x.repeat(6, 1), y.repeat(6)).sum() / 6,
    "temperature": lambda x, y: per_sample(x, y).sum() / 0.07,
    "bits": lambda x, y: per_sample(x, y).sum() / np.log(2),
    "three ranks": lambda x, y: F.cross_entropy(x, y) / 3,
}


@pytest.mark.parametrize("divisor", [None, 4, "count"])
@pytest.mark.parametrize("form", OWN_CONSTANTS)
@pytest.mark.one_in(2)
def test_a_constant_of_the_loss_itself_is_kept(form, divisor):
    model = nn.Linear(4, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    expected = []
    with watch(model, optimizer, rules=[], system=False) as run:
        for count in [4, 4, 3, 4, 2, 4, 1, 4]:
            for _ in range(count):
                loss = OWN_CONSTANTS[form](model(torch.randn(2, 4)), torch.randint(5, (2,)))
                expected.append(loss.item())
                (loss / {"count": count}.get(divisor, divisor) if divisor else loss).backward()
            optimizer.step()
    recorded = vitals.load(run.path).metrics(OBJECTIVE)["value"].to_pylist()
    assert recorded == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("steps_at_once", [True, False])
def test_each_optimizer_has_its_own_loss(steps_at_once):
    model = nn.ModuleDict({"critic": nn.Linear(4, 1), "actor": nn.Linear(4, 1)})
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in model.values()]
    expected = [], []
    with watch(model, optimizers) as run:
        for _ in range(7):
            for at, part in enumerate(model.values()):
                (loss := (part(torch.randn(8, 4)) - 9 * at).square().mean()).backward()
                expected[at].append(loss.item())
                if steps_at_once:
                    optimizers[at].step()
            for optimizer in [] if steps_at_once else optimizers:
                optimizer.step()
            model.zero_grad()
    assert (by_step(run), by_step(run, f"{OBJECTIVE}/1")) == expected
    shown = [(loss.module, loss.last) for loss in build_report(run.path).losses]
    assert shown == [("critic", expected[0][-1]), ("actor", expected[1][-1])]


def test_optimizers_that_share_a_backward_share_its_loss():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    rare, usual = (torch.optim.SGD(layer.parameters(), 0.01) for layer in model)
    expected = []
    with watch(model, [rare, usual]) as run:
        for step in range(7):
            (loss := model(torch.randn(8, 4)).square().mean()).backward()
            expected.append(loss.item())
            if step % 2:
                rare.step()
            usual.step()
    assert by_step(run) == expected
    assert [loss.name for loss in build_report(run.path).losses] == [OBJECTIVE]


@pytest.mark.parametrize("form", ["hook", "dot", "gradient"])
def test_a_cached_loss_is_recorded_and_not_its_surrogate(form):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    expected = []

    def again(inputs, gradients):
        for chunk, gradient in zip(inputs.split(4), gradients.split(4), strict=True):
            with torch.enable_grad():
                if form == "gradient":
                    model(chunk).backward(gradient)
                else:
                    torch.dot(model(chunk).flatten(), gradient.flatten()).backward()

    with watch(model, optimizer) as run:
        for _ in range(7):
            inputs = torch.randn(8, 4)
            with torch.no_grad():
                embeddings = model(inputs)
            embeddings.requires_grad_()
            (loss := F.cross_entropy(embeddings @ embeddings.T, torch.arange(8))).backward()
            expected.append(loss.item())
            if form == "hook":
                loss = loss.detach().requires_grad_()
                loss.register_hook(lambda _, x=inputs, e=embeddings: again(x, e.grad))
                (loss / 1).backward()
            else:
                again(inputs, embeddings.grad)
            optimizer.step()
            optimizer.zero_grad()
    assert vitals.load(run.path).metrics(OBJECTIVE)["value"].to_pylist() == expected
    assert not run.findings
