"""Healthy runs, each of which shows what could be taken for the sign of a fault."""

import copy

import torch
import torch.nn.functional as F
from faults import kit
from faults.kit import Net, adam, at, loop, mlp, sgd
from torch import nn

CASES = []
case = kit.collect_into(CASES)


@case()
def unused_heads():
    def forward(m, x):
        x = m.body(x)
        spare = m.spare(x)
        return m.head(x), spare

    parts = {name: nn.Linear(32, 4) for name in ("spare", "head", "idle")}
    model = Net(forward, body=mlp()[:4], token=nn.Parameter(torch.ones(4)), **parts)
    return model, adam(model), loop(loss=lambda out, y: F.cross_entropy(out[0], y))


@case()
def ema_teacher_in_the_optimizer():
    def forward(m, x):
        with torch.no_grad():
            target = m.teacher(x)
        return m.student(x), target

    student = mlp()
    model = Net(forward, teacher=copy.deepcopy(student), student=student)

    def follow(step, log):
        for own, other in zip(model.teacher.parameters(), student.parameters(), strict=True):
            own.data.lerp_(other.data, 0.05)

    def loss(out, y):
        return F.cross_entropy(out[0], y) + 0.1 * F.mse_loss(*out)

    return model, adam(model), loop(loss=loss, before=follow)


@case()
def second_optimizer_not_watched():
    model = mlp()
    other = sgd(model[0])
    return model, adam(model[1:]), loop(between=lambda step: other.step())


@case()
def linear_probe_in_eval_mode():
    model = kit.cnn().eval()
    model[:8].requires_grad_(False)
    return model, adam(model[8]), loop(kit.images)


@case()
def batch_norm_frozen_midway():
    model = kit.cnn()
    return model, adam(model), loop(kit.images, before=at(20, model[1].eval))


@case()
def gradients_set_by_hand():
    def train(model, optimizer, log):
        for step in range(40):
            x, y = kit.vectors(step)
            twin = copy.deepcopy(model)
            twin.zero_grad()
            F.cross_entropy(twin(x), y).backward()
            for own, other in zip(model.parameters(), twin.parameters(), strict=True):
                own.grad = other.grad
            optimizer.step()

    model = mlp()
    return model, adam(model), train


@case()
def adversarial_training():
    def data(step):
        x, y = kit.images(step)
        F.cross_entropy(model.eval()(x.requires_grad_()), y).backward()
        model.train()
        return (x + 0.01 * x.grad.sign()).detach(), y

    model = kit.cnn()
    return model, adam(model), loop(data)


@case()
def full_batch_lbfgs():
    def train(model, optimizer, log):
        x, y = kit.regression(0)

        def closure():
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            return loss

        for _ in range(40):
            log(loss=optimizer.step(closure))

    model = mlp(nn.Tanh)
    options = {"max_iter": 4, "history_size": 5, "line_search_fn": "strong_wolfe"}
    return model, torch.optim.LBFGS(model.parameters(), **options), train


@case()
def easy_task_with_an_output_sigmoid():
    def data(step):
        y = torch.randint(2, (32, 1)).float()
        return torch.randn(32, 16) + 3 * y - 1.5, y

    model = nn.Sequential(mlp(widths=(16, 32, 32, 1)), nn.Sigmoid())
    return model, adam(model, 3e-2), loop(data, F.binary_cross_entropy, steps=250)


@case()
def closed_gate():
    def forward(m, x):
        return m.head(x + m.sigmoid(m.gate(x)) * m.branch(x))

    parts = {"gate": nn.Linear(16, 16), "branch": nn.Linear(16, 16), "head": nn.Linear(16, 4)}
    model = Net(forward, sigmoid=nn.Sigmoid(), **parts)
    model.gate.bias.data.fill_(-5)
    return model, adam(model, 3e-3), loop()


@case()
def confident_sigmoid_router():
    def forward(m, x):
        weights, chosen = m.router(x).sigmoid().topk(1)
        outputs = m.experts(x).view(len(x), 4, 4)
        return weights * outputs[torch.arange(len(x)), chosen[:, 0]]

    model = Net(forward, router=nn.Linear(16, 4), experts=nn.Linear(16, 16))
    model.router.weight.data *= 40
    return model, adam(model, 1e-2), loop()


@case()
def layer_scale_and_zero_head_with_warm_up():
    def forward(m, x):
        x = m.stem(x)
        return m.head(x + m.gamma * m.branch(x))

    parts = {"stem": nn.Linear(16, 16), "branch": mlp(widths=(16, 32, 16))}
    model = Net(
        forward, gamma=nn.Parameter(torch.full((16,), 1e-6)), head=nn.Linear(16, 4), **parts
    )
    nn.init.zeros_(model.head.weight)
    optimizer = sgd(model)
    return model, optimizer, loop(before=lambda step, log: kit.set_rate(optimizer, 1e-4 * step))


@case()
def transformer_on_token_ids():
    model = kit.transformer(dropout=0.1)
    return model, adam(model), loop(kit.tokens, steps=120)


@case()
def attention_that_sharpens():
    model = kit.attention()
    return model, adam(model), loop(kit.tokens, steps=250)


@case()
def pixels_scaled_inside_with_a_time_step_and_a_mask():
    def forward(m, pixels, time, mask):
        return m.body(pixels / 255 * mask) + m.time((time / 1000).sin())

    def data(step):
        x, y = kit.images(step)
        return x * 255, torch.randint(1000, (16, 1)), torch.ones_like(x), y

    model = Net(forward, body=kit.cnn(), time=nn.Linear(1, 4))
    return model, adam(model), loop(data)


@case()
def batches_of_two():
    model = mlp()
    return model, adam(model), loop(lambda step: kit.vectors(step, 2), steps=600)


@case()
def tasks_of_different_scale_in_turn():
    scales = iter([1, 1, 1, 1, 1, 1, 1, 30] * 20)
    model = mlp()

    def loss(out, y):
        return next(scales) * F.mse_loss(out, y)

    return model, adam(model, 3e-3), loop(kit.regression, loss, steps=120)


@case()
def pairwise_and_contrastive_losses():
    def loss(out, y):
        scores = out[:, :1]
        ranking = (scores - scores.T - (y[:, None] - y).sign()).square().mean()
        weighted = (out.log_softmax(1) * F.one_hot(y, 32)).sum(1).mean()
        return ranking + F.cross_entropy(out @ out.T, torch.arange(32)) - weighted

    model = mlp(widths=(16, 32, 32))
    return model, adam(model), loop(loss=loss, steps=30)


@case()
def policy_gradient_on_reused_batches():
    def train(model, optimizer, log):
        for step in range(30):
            x, best = kit.vectors(step)
            with torch.no_grad():
                actions = torch.multinomial(model(x).softmax(1), 1)[:, 0]
            reward = (actions == best).float()
            for _ in range(8):
                policy = torch.distributions.Categorical(model(x).softmax(1))
                loss = -(policy.log_prob(actions) * (reward - reward.mean())).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    model = mlp(nn.Tanh)
    return model, adam(model, 1e-3), train


@case()
def gan_with_five_critic_steps():
    def train(model, optimizers, log):
        for step in range(300):
            fake = model.generator(torch.randn(32, 16))
            optimizers[0].zero_grad()
            F.softplus(-model.critic(1 + 0.3 * torch.randn(32, 4))).mean().backward()
            F.softplus(model.critic(fake.detach())).mean().backward()
            optimizers[0].step()
            if step % 5 == 4:
                optimizers[1].zero_grad()
                F.softplus(-model.critic(fake)).mean().backward()
                optimizers[1].step()

    model = nn.ModuleDict({"generator": mlp(), "critic": mlp(nn.LeakyReLU, (4, 32, 1))})
    return model, [adam(model.critic, 2e-3), adam(model.generator, 2e-3)], train


@case()
def sparse_top_k_code():
    def top_one(m, x):
        return x * (x == x.amax(1, keepdim=True))

    model = nn.Sequential(nn.Linear(16, 256), Net(top_one), nn.Linear(256, 4))
    return model, adam(model), loop()


@case()
def bfloat16_embedding_with_a_high_rate():
    model = nn.Sequential(nn.Embedding(4000, 8), nn.Flatten(), nn.Linear(48, 4)).bfloat16()
    return model, adam(model, 2e-2), loop(kit.tokens, lambda o, y: F.cross_entropy(o.float(), y))


@case()
def large_targets_summed():
    def data(step):
        x, y = kit.regression(step)
        return x, 100 * y + 300

    model = mlp()
    return model, adam(model), loop(data, lambda o, y: F.mse_loss(o, y, reduction="sum"), 250)


@case()
def gru_with_noisy_validation():
    @torch.no_grad()
    def validate(step, log):
        if step % 5 == 0:
            x, y = kit.sequences(step)
            log(val_loss=F.cross_entropy(model(x), y))

    model = kit.recurrent(nn.GRU)
    return model, adam(model), loop(kit.sequences, steps=300, before=validate)


@case()
def residual_stream_grows_while_the_loss_falls():
    def forward(m, x):
        return m.head(m.norm(x + m.branch(x)))

    parts = {"norm": nn.LayerNorm(16), "head": nn.Linear(16, 4)}
    model = Net(forward, branch=mlp(nn.GELU, (16, 64, 64, 16)), **parts)
    return model, adam(model, 0.08), loop()
