"""Gradients that are all zero, and weights that the main loss cannot train."""

import copy

import pytest
import torch
import torch.nn.functional as F
from audit.gradient_runs import alarms, findings_of, training
from audit.state_kit import slow_after
from faults.kit import Net, mlp, vectors
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorvitals as vitals


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("rewarded", "steps", "since"),
    [
        (lambda step: 0, 45, 0),
        pytest.param(lambda step: 32 * (step < 15), 60, 15, marks=pytest.mark.slow),
        (lambda step: 32 * (step % 25 == 24), 50, None),
        pytest.param(lambda step: 32 * (step == 45), 95, None, marks=pytest.mark.slow),
        pytest.param(lambda step: max(32 - 2 * step, 0), 60, None, marks=pytest.mark.slow),
    ],
    ids=["never", "until the reward breaks", "rarely", "late", "until the task is solved"],
)
def test_a_policy_without_advantages_is_an_alarm_unless_they_are_rare_or_fade(
    tmp_path, rewarded, steps, since
):
    model = mlp(nn.Tanh, (16, 8, 4))

    def loss(step):
        x, actions = vectors(step)
        advantages = torch.randn(32) * (torch.arange(32) < rewarded(step))
        return (F.cross_entropy(model(x), actions, reduction="none") * advantages).mean()

    found = [(f.kind, f.step) for f in training(tmp_path, model, loss, steps) if f.is_alarm]
    assert found == ([] if since is None else [("no_gradient", since)])


@pytest.mark.slow
def test_a_long_wait_for_a_reward_is_an_alarm_only_until_it_comes(tmp_path):
    model = nn.Linear(16, 4)
    optimizer = torch.optim.Adam(model.parameters())
    seen = []
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        for step in range(320):
            optimizer.zero_grad()
            (model(vectors(step)[0]).square().mean() * (step == 310)).backward()
            optimizer.step()
            if step in (150, 305):
                seen.append(alarms(run.findings))
    assert seen == [[], [("no_gradient", "")]]
    assert [f.severity for f in run.findings if f.kind == "no_gradient"] == ["note"]


@pytest.mark.slow
@pytest.mark.parametrize(("begins", "severity"), [(25, "note"), (45, "note"), (99, "warning")])
def test_a_part_whose_loss_has_no_weight_yet_is_a_note_once_it_has(tmp_path, begins, severity):
    model = Net(lambda m, x: (m.actor(x), m.critic(x)), actor=mlp(), critic=mlp())

    def loss(step):
        actor, critic = model(torch.randn(32, 16))
        return (critic - torch.randn(32, 4)).square().mean() + (step >= begins) * actor.std()

    found = training(tmp_path, model, loss, 60)
    assert [f.severity for f in found if f.kind == "no_gradient"] == [severity]


def mined_triplets(anchor, positive, negative):
    gap = (anchor - positive).norm(dim=1) - (anchor - negative).norm(dim=1) + 1
    return gap[gap > 0].sum()


@pytest.mark.parametrize("hinge", slow_after(1, [F.triplet_margin_loss, mined_triplets]))
def test_a_hinge_that_is_satisfied_from_the_start_is_a_note(tmp_path, hinge):
    model = nn.Linear(16, 4)

    def loss(step):
        anchor = model(vectors(step)[0])
        return hinge(anchor, anchor + 0.01, anchor + 5)

    findings = training(tmp_path, model, loss, 42)
    assert [(f.kind, f.severity) for f in findings] == [("no_gradient", "note")]


class AttachLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.tensor(0.01)


class Round(torch.autograd.Function):
    """A straight-through estimator, with the name of a built-in op."""

    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_custom_function_is_not_taken_for_the_op_of_its_name(tmp_path):
    assert route(tmp_path, lambda logits: Round.apply(4 * logits[:, :1])) == []


def normalised(weights):
    return weights / (weights.sum(-1, keepdim=True) + 1e-9)


def kept(logits, k):
    values, chosen = logits.topk(k)
    return torch.full_like(logits, -torch.inf).scatter(1, chosen, values)


ROUTINGS = {
    "normalised": lambda logits, k: normalised(logits.softmax(1).topk(k)[0])[:, :1],
    "F.normalize": lambda logits, k: F.normalize(logits.sigmoid().topk(k)[0], p=1)[:, :1],
    "softmax last": lambda logits, k: logits.topk(k)[0].softmax(1)[:, :1],
    "masked softmax": lambda logits, k: kept(logits, k).softmax(1).amax(1, keepdim=True),
    "masked sum": lambda logits, k: normalised(kept(logits, k).exp()).amax(1, keepdim=True),
}


def route(folder, weigh, balance="added", **options):
    def forward(m, x):
        x = m.stem(x)
        logits = m.gate(x)
        even = logits.softmax(1).mean(0).square().sum()
        y = weigh(logits) * m.expert(x)
        return m.head(AttachLoss.apply(y, even) if balance == "attached" else y), even

    parts = {"stem": nn.Linear(16, 16), "gate": nn.Linear(16, 4), "expert": nn.Linear(16, 16)}
    model = Net(forward, **parts, head=nn.Linear(16, 4))

    def loss(step):
        x, y = vectors(step)
        logits, even = model(x)
        return F.cross_entropy(logits, y) + (0.01 * even if balance == "added" else 0)

    return training(folder, model, loss, 4, **options)


@pytest.mark.parametrize(
    "routing",
    ["normalised", *(pytest.param(name, marks=pytest.mark.slow) for name in list(ROUTINGS)[1:])],
)
def test_a_router_whose_one_weight_is_always_1_is_named(tmp_path, routing):
    findings = route(tmp_path, lambda logits: ROUTINGS[routing](logits, 1))
    assert alarms(findings) == [("no_gradient", "gate")]
    assert findings[0].message.startswith("Only an auxiliary loss trains gate")
    assert route(tmp_path, lambda logits: ROUTINGS[routing](logits, 2)) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("balance", "headline"), [("attached", "Only an auxiliary"), ("none", "No gradient")]
)
def test_the_balancing_loss_may_be_attached_or_absent(tmp_path, balance, headline):
    def weigh(logits):
        return checkpoint(ROUTINGS["normalised"], logits, 1, use_reentrant=False)

    findings = route(tmp_path, weigh, balance, defer=True)
    assert alarms(findings) == [("no_gradient", "gate")]
    assert findings[0].message.startswith(headline)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weigh", "severities"),
    [
        (lambda logits: (w := logits[:, :1]) + (w.detach().sign() - w), ["warning"]),
        (lambda logits: (w := logits[:, :1]) + (w.sign() - w).detach(), []),
        (lambda logits: (w := logits.softmax(1).topk(1)[0]) / w.sum(1, True).detach(), []),
        (lambda logits: (w := logits.softmax(1).topk(1)[0]) / (1 + w.sum(1, True)), []),
        (lambda logits: logits[:, :1].sigmoid().round(), ["note"]),
    ],
    ids=["cancelled", "straight-through", "detached sum", "1 + sum", "thresholded"],
)
def test_a_straight_through_estimator_is_told_from_what_blocks_a_gradient(
    tmp_path, weigh, severities
):
    assert [f.severity for f in route(tmp_path, weigh) if f.kind == "no_gradient"] == severities


def test_a_router_behind_an_argmax_is_named(tmp_path):
    findings = route(tmp_path, lambda logits: 1.0 + logits.argmax(1, keepdim=True))
    assert alarms(findings) == [("no_gradient", "gate")]
    assert "no path" in findings[0].message


def dice(p, y):
    wanted = F.one_hot(y, 4)
    return 1 - (2 * (p * wanted).sum(0) / (p.sum(0) + wanted.sum(0))).mean()


SIDE_LOSSES = {
    "labels": lambda p, y: F.nll_loss(p.log(), y) + p.mean(0).square().sum(),
    "clusters": lambda p, y: (p.mean(0) * p.mean(0).log()).sum() - (p * p.log()).sum(1).mean(),
    "bags": lambda p, y: F.nll_loss(p.view(8, 4, 4).mean(1).log(), y[:8]),
    "dice": dice,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SIDE_LOSSES)
def test_a_side_head_with_a_task_of_its_own_is_not_taken_for_a_router(tmp_path, name):
    def forward(m, x):
        x = m.stem(x)
        return m.side(x).softmax(1), m.head(x)

    model = Net(forward, stem=nn.Linear(16, 16), side=nn.Linear(16, 4), head=mlp())

    def loss(step):
        x, y = vectors(step)
        side, logits = model(x)
        return F.cross_entropy(logits, y) + SIDE_LOSSES[name](side, y)

    assert alarms(training(tmp_path, model, loss, 4)) == []


@pytest.mark.slow
@pytest.mark.parametrize(("begins", "severity"), [(25, "note"), (57, "note"), (99, "warning")])
def test_an_encoder_under_no_grad_is_a_note_once_it_trains(tmp_path, begins, severity):
    def forward(m, x, trains):
        with torch.set_grad_enabled(trains):
            x = m.encoder(x)
        return m.head(x)

    encoder = nn.Linear(16, 16)
    encoder.spare = nn.Parameter(torch.randn(16))
    model = Net(forward, encoder=encoder, head=nn.Linear(16, 4))

    def loss(step):
        x, y = vectors(step)
        return F.cross_entropy(model(x, step >= begins), y)

    found = training(tmp_path, model, loss, 60)
    assert [(f.where, f.severity) for f in found if f.kind == "no_gradient"] == [
        ("encoder", severity)
    ]


@pytest.mark.slow
def test_a_model_that_is_cut_off_only_at_first_is_a_note(tmp_path):
    model = mlp()

    def loss(step):
        x, y = vectors(step)
        value = F.cross_entropy(model(x), y)
        return value if step >= 45 else value.detach().requires_grad_()

    found = training(tmp_path, model, loss, 60)
    assert [f.severity for f in found if f.kind == "no_gradient"] == ["note"]


PENALTIES = {
    "squares": lambda model: 1e-3 * sum(p.square().sum() for p in model.parameters()),
    "products": lambda model: sum((p * p).sum() for p in model.parameters()) / 2,
    "l1": lambda model: torch.cat([p.flatten() for p in model.parameters()]).abs().mean(),
    "matrices": lambda model: sum(p.norm() for p in model.parameters() if p.dim() > 1),
}


@pytest.mark.parametrize("name", slow_after(1, list(PENALTIES)))
def test_a_detached_loss_is_named_although_a_penalty_trains_the_weights(tmp_path, name):
    model = mlp()

    def loss(step):
        x, y = vectors(step)
        return F.cross_entropy(model(x), y).detach() + PENALTIES[name](model)

    found = [f for f in training(tmp_path, model, loss, 22) if f.is_alarm]
    assert [(f.kind, f.where, f.step) for f in found] == [("no_gradient", "", 0)]
    assert found[0].message.startswith("Only a penalty on the weights")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"defer": True}, {"signals": ["output", "weight"]}])
@pytest.mark.parametrize("form", ["apart", "alternating", "warm-up", "no forward", "functional"])
def test_a_backward_of_a_penalty_alone_may_be_healthy(tmp_path, form, options):
    model = nn.Linear(16, 4)
    optimizer = torch.optim.Adam(model.parameters())

    def step(number):
        x, y = vectors(number)
        optimizer.zero_grad()
        losses = [PENALTIES["squares"](model)]
        if form != "no forward":
            task = F.cross_entropy(model(x), y)
        if form == "functional":
            losses = [F.cross_entropy(F.linear(x, model.weight, model.bias), y)]
        elif {"apart": True, "alternating": number % 2, "warm-up": number >= 45}.get(form):
            losses.append(task)
        for loss in losses:
            loss.backward()
        optimizer.step()

    found = findings_of(tmp_path, model, optimizer, step, 130, **options)
    assert ("no_gradient", "") not in alarms(found)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["held", "frozen", "probed", "teacher", "validated"])
def test_a_part_that_the_script_calls_under_no_grad_is_a_note_if_it_could_train(tmp_path, form):
    head = nn.Linear(16, 4)
    backbone = copy.deepcopy(head) if form == "teacher" else nn.Linear(16, 16)
    model = nn.ModuleDict({"backbone": backbone.requires_grad_(form != "frozen"), "head": head})
    optimizer = torch.optim.Adam((head if form == "probed" else model).parameters())

    def loss(step):
        x, y = vectors(step)
        if form != "validated" or step % 2:
            with torch.no_grad():
                features = backbone(x)
        return F.cross_entropy(head(x if form in ("teacher", "validated") else features), y)

    found = training(tmp_path, model, loss, 50, optimizer)
    expected = [("backbone", "note")] if form == "held" else []
    assert [(f.where, f.severity) for f in found if f.kind == "no_gradient"] == expected
