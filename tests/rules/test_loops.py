"""The kind of training is seen in loops that log nothing, and they get the right findings."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report


def mlp(inputs=4, outputs=2, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(inputs, 32), activation(), nn.Linear(32, outputs))


def adam(*models, lr=1e-3):
    return torch.optim.Adam([p for model in models for p in model.parameters()], lr)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def single(loss_of, **options):
    model = mlp()
    optimizer = adam(model, **options)
    return model, optimizer, lambda step: update(optimizer, loss_of(model, torch.randn(32, 4)))


def actions(count=32):
    return torch.randint(2, (count,))


def log_prob(model, x):
    return torch.distributions.Categorical(logits=model(x)).log_prob(actions(len(x)))


def ppo_loss(model, x):
    ratio = (log_prob(model, x) + 0.7).exp()
    advantage = torch.rand(32)
    return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


def episode_loss(model, x):
    return -torch.cat([log_prob(model, x[at, None]) * (at + 1.0) for at in range(10)]).sum()


def q_loss(model, x):
    return F.smooth_l1_loss(model(x).gather(1, actions()[:, None]), torch.randn(32, 1))


def with_no_grad_calls(rows, calls, period):
    model, optimizer, train = single(lambda model, x: F.mse_loss(model(x), x[:, :2]))

    def step(number):
        with torch.no_grad():
            for _ in range(calls * (number % period == 0)):
                model(torch.randn(rows, 4))
        train(number)

    return model, optimizer, step


def with_copy(bootstraps):
    model = mlp(outputs=1)
    other = copy.deepcopy(model)
    optimizer = adam(model, lr=1e-2)

    def step(number):
        if number % 60 == 0:
            other.load_state_dict(model.state_dict())
        x = 0.1 * torch.randn(64, 4)
        with torch.no_grad():
            target = 1 + 0.9 * other(x) * bootstraps
        update(optimizer, F.mse_loss(model(x), target))

    return model, optimizer, step


def in_turns(first_loss, shares_head=True):
    nets = nn.ModuleDict({"a": mlp(4, 4), "b": mlp(4, 1), "c": mlp(4, 1)})
    first = adam(nets.b)
    second = adam(nets.a, nets.c)

    def step(number):
        x = torch.randn(32, 4)
        update(first, first_loss(nets.b(nets.a(x).detach()), x))
        update(second, F.softplus((nets.b if shares_head else nets.c)(nets.a(x))).mean())

    return nets, [first, second], step


def split_optimizers():
    model = mlp()
    optimizers = [adam(model[0]), adam(model[2])]

    def step(number):
        for _ in range(2):
            F.cross_entropy(model(torch.randn(32, 4)), actions()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return model, optimizers, step


def dpo_loss(model, x):
    return -F.logsigmoid(0.1 * (log_prob(model, x) - log_prob(model, x) - torch.randn(32))).mean()


def alternating(outputs):
    """An encoder and its head take turns to fit the same labels."""
    nets = nn.ModuleDict({"encoder": mlp(4, 4), "head": mlp(4, outputs)})
    optimizers = [adam(part) for part in nets.values()]

    def step(number):
        x = torch.randn(32, 4)
        for optimizer in optimizers:
            update(optimizer, F.mse_loss(nets.head(nets.encoder(x)), x[:, :outputs]))

    return nets, optimizers, step


def focal_loss(model, x):
    loss = F.cross_entropy(model(x), actions(), reduction="none")
    return (0.25 * x[:, 0].abs() * (1 - (-loss).exp()) ** 2 * loss).mean()


def distillation_loss(model, x):
    with torch.no_grad():
        teacher = model(x).log_softmax(1)
    student = model(x + 0.1).log_softmax(1)
    pseudo = F.nll_loss(student, teacher.argmax(1), reduction="none") * (teacher.amax(1) > -0.7)
    return (teacher.exp() * (teacher - student)).sum(1).mean() + pseudo.mean()


def cosine_loss(model, x):
    y = model(x)
    return -(y * (y.square().sum(1, keepdim=True) + 1e-6) ** -0.5 * x[:, :2]).mean()


def many_terms(model, x):
    y = model(x)
    return sum((-0.5) ** at * (y - at).pow(2).mean() for at in range(10))


LOOPS = {
    "advantages": ("rl", 2, lambda: single(lambda m, x: (log_prob(m, x) * x[:, 0]).mean())),
    "clipped ratio": ("rl", 2, lambda: single(ppo_loss)),
    "returns of an episode": ("rl", 2, lambda: single(episode_loss)),
    "chosen actions": ("rl", 2, lambda: single(q_loss)),
    "acting": ("rl", 24, lambda: with_no_grad_calls(1, 2, 1)),
    "target network": ("rl", 130, lambda: with_copy(True)),
    "critic": ("rl", 3, lambda: in_turns(lambda q, x: F.mse_loss(q, x[:, :1]))),
    "gan": ("adversarial", 3, lambda: in_turns(lambda d, x: F.softplus(-d).mean())),
    "lsgan": ("adversarial", 3, lambda: in_turns(lambda d, x: F.mse_loss(d, torch.ones(32, 1)))),
    "two heads": ("supervised", 3, lambda: in_turns(lambda y, x: F.mse_loss(y, x[:, :1]), False)),
    "split optimizers": ("supervised", 3, split_optimizers),
    "weights": (
        "supervised",
        2,
        lambda: single(lambda m, x: -(log_prob(m, x) * x[:, 0].abs()).sum()),
    ),
    "signed labels": ("supervised", 2, lambda: single(lambda m, x: (m(x) * x[:, :2]).mean())),
    "alternating autoencoder": ("supervised", 3, lambda: alternating(4)),
    "alternating regression": ("supervised", 3, lambda: alternating(1)),
    "focal": ("supervised", 2, lambda: single(focal_loss)),
    "distillation": ("supervised", 2, lambda: single(distillation_loss)),
    "cosine": ("supervised", 2, lambda: single(cosine_loss)),
    "many terms": ("supervised", 2, lambda: single(many_terms)),
    "gaussian policy": ("rl", 2, lambda: single(lambda m, x: ((m(x) - 1) ** 2 * x[:, :2]).mean())),
    "dpo": ("supervised", 2, lambda: single(dpo_loss)),
    "validation in every step": ("supervised", 24, lambda: with_no_grad_calls(8, 1, 1)),
    "validation by the sample": ("supervised", 40, lambda: with_no_grad_calls(1, 20, 2)),
    "copy of the best": ("supervised", 130, lambda: with_copy(False)),
}


def train(folder, model, optimizer, step, steps, **options):
    with vitals.watch(model, optimizer, dir=folder, system=False, audit=False, **options) as run:
        for number in range(steps):
            step(number)
    assert vitals.check(run.path) == run.findings
    return run


def alarms(run):
    return [finding.kind for finding in run.findings if finding.is_alarm]


@pytest.mark.parametrize("defer", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LOOPS)
def test_the_kind_of_training_is_seen_in_the_loop(tmp_path, name, defer):
    torch.manual_seed(0)
    kind, steps, build = LOOPS[name]
    run = train(tmp_path, *build(), steps, defer=defer)
    assert build_report(run.path).progress.kind == kind
    assert alarms(run) == []


@pytest.mark.slow
def test_ever_longer_episodes_are_no_leak_of_graphs(tmp_path):
    model = mlp()
    optimizer = adam(model)
    kept = []

    def step(number):
        terms = [log_prob(model, torch.randn(1, 4)) for _ in range(10 + 8 * number)]
        kept[:] = [(torch.cat(terms) * torch.randn(len(terms))).sum()]
        update(optimizer, kept[0])

    assert train(tmp_path, model, optimizer, step, 30).findings == []


@pytest.mark.parametrize(
    ("scale", "lr", "expected"),
    [(30, 1e-3, []), (3000, 1e-3, ["input_scale"]), (1, 3.0, ["update_size"])],
)
@pytest.mark.one_in(3)
def test_real_faults_are_still_found_in_rl(tmp_path, scale, lr, expected):
    torch.manual_seed(0)
    loop = single(lambda model, x: q_loss(model, scale * x), lr=lr)
    assert alarms(train(tmp_path, *loop, 40))[:1] == expected


def in_eval_mode():
    model = nn.Sequential(mlp(4, 8), nn.Dropout(), nn.Linear(8, 2)).eval()
    optimizer = adam(model)
    return (
        model,
        optimizer,
        lambda step: update(optimizer, model(torch.randn(32, 4)).square().mean()),
    )


def changing(loss_of):
    """`loss_of` also gets whether the step is past the 30th."""
    model = mlp()
    optimizer = adam(model)
    return model, optimizer, lambda step: update(optimizer, loss_of(model, step > 30))


USUAL_IN_RL = {
    "wrong_mode": in_eval_mode,
    "repeated_batch": lambda: changing(
        lambda m, is_late: m(torch.eye(4) if is_late else torch.randn(4, 4)).square().mean()
    ),
    "exploding_gradient": lambda: changing(
        lambda m, is_late: (1 + 999 * is_late) * (m(torch.randn(32, 4)) - 3).square().mean()
    ),
}


@pytest.mark.parametrize("kind", USUAL_IN_RL)
@pytest.mark.one_in(3)
def test_what_is_usual_in_rl_is_an_alarm_only_elsewhere(tmp_path, kind):
    torch.manual_seed(0)
    rules = [rule for rule in vitals.rules.defaults() if rule.kind == kind]
    run = train(tmp_path, *USUAL_IN_RL[kind](), 70, progress="rl", rules=rules)
    assert alarms(run) == []
    elsewhere = vitals.check(run.path, rules=rules, progress="supervised")
    assert [finding.kind for finding in elsewhere if finding.is_alarm] == [kind]


@pytest.mark.slow
@pytest.mark.parametrize(("initial", "expected"), [(1, []), (300, ["saturated"])])
def test_a_critic_may_saturate_as_it_learns_but_not_from_the_start(tmp_path, initial, expected):
    torch.manual_seed(0)
    model = mlp(activation=nn.Tanh)
    model[0].weight.data *= initial
    optimizer = adam(model, lr=2e-2)

    def step(number):
        chosen = model(0.1 * torch.randn(32, 4)).gather(1, actions()[:, None])
        update(optimizer, F.mse_loss(chosen, torch.full((32, 1), 100.0 + number)))

    run = train(tmp_path, model, optimizer, step, 300)
    assert "saturated" in [finding.kind for finding in run.findings]
    assert alarms(run) == expected
