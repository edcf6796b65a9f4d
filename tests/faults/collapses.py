"""Routers and embeddings that collapse, and healthy runs that look like them."""

import torch
import torch.nn.functional as F
from faults import kit
from faults.kit import Net, adam, loop, mlp
from mixtures import WIDTH, Mixture, topics
from torch import nn

CASES = []
case = kit.collect_into(CASES)


def routed(moe, balance=0.0, data=None, steps=200, lr=0.02, loss=F.mse_loss):
    def balanced(output, target):
        moe.seen.clear()
        return loss(output, target) + balance * moe.balance

    model = Net(lambda m, x: m.moe(x), moe=moe)
    return model, adam(model, lr), loop(data or topics(), balanced, steps)


def reversal(tokens):
    def data(step):
        x = torch.randn(tokens, WIDTH)
        return x, x.flip(1)

    return data


def skewed(moe, *favoured, by=4.0):
    with torch.no_grad():
        moe.w.bias[list(favoured)] += by
    return moe


@case("expert_collapse", "moe")
def router_without_a_balancing_loss():
    return routed(Mixture())


@case("expert_collapse", "moe")
def masked_experts_get_zero_gradients():
    return routed(Mixture(k=2, layout="dense"))


@case("expert_collapse", "moe")
def stacked_experts_collapse():
    return routed(Mixture(16, 2, "gather", "stacked"), steps=400)


@case()
def router_with_a_balancing_loss():
    return routed(Mixture(), balance=8)


@case()
def early_imbalance_is_corrected():
    return routed(skewed(Mixture(), 0, by=6), 0.5, reversal(96), steps=600, lr=4e-3)


@case()
def few_tokens_and_many_experts():
    return routed(Mixture(32), 0.1, reversal(4), lr=1e-3)


@case()
def shared_experts():
    return routed(Mixture(shared=2), balance=0.5)


@case()
def every_expert_is_chosen():
    return routed(Mixture(4, k=4))


@case()
def soft_mixture():
    return routed(Mixture(pick="soft", layout="dense"))


@case()
def frozen_skewed_router():
    moe = skewed(Mixture(), 0, by=8)
    moe.w.requires_grad_(False)
    return routed(moe)


@case()
def pretrained_skewed_router():
    return routed(skewed(Mixture(16), 0, 1, 2, 3), data=reversal(96), lr=1e-3)


@case()
def nearly_all_tokens_are_padding():
    def data(step):
        x = torch.zeros(1024, WIDTH)
        x[:48] = torch.randn(48, WIDTH)
        return x, x.flip(1)

    return routed(Mixture(), data=data, lr=1e-3, loss=lambda y, t: F.mse_loss(y[:48], t[:48]))


def siamese(loss, steps=300, views=0.5):
    def projector(width):
        return nn.Sequential(nn.Linear(width, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 16))

    def forward(m, x):
        a, b = (m.encoder(x + views * torch.randn_like(x)) for _ in range(2))
        return a, b, m.predictor(a), m.predictor(b)

    model = Net(forward, encoder=projector(16), predictor=projector(16))
    return model, adam(model), loop(kit.vectors, lambda out, y: loss(*out, y), steps)


def simsiam(target):
    def loss(a, b, from_a, from_b, y):
        return -(
            F.cosine_similarity(from_a, target(b)) + F.cosine_similarity(from_b, target(a))
        ).mean()

    return siamese(loss)


@case("embedding_collapse", ["encoder", "predictor"])
def simsiam_without_stop_gradient():
    return simsiam(lambda z: z)


@case()
def simsiam_with_stop_gradient():
    return simsiam(torch.Tensor.detach)


def same_class_pairs(z, y):
    sign = 2.0 * (y % 2) - 1
    unit = F.normalize(z)
    return F.mse_loss(unit @ unit.T, sign[:, None] * sign)


@case()
def two_classes_lie_on_one_line():
    def data(step):
        y = torch.randint(2, (32,))
        return torch.randn(32, 16) + y[:, None] * 3 - 1.5, y

    model = mlp(widths=(16, 32, 8))
    return model, adam(model), loop(data, same_class_pairs, 300)


@case()
def a_contrastive_loss_of_two_classes_has_a_high_floor():
    def data(step):
        y = torch.randint(2, (128,))
        return torch.randn(128, 16) + y[:, None] - 0.5, y

    def loss(z, y):
        unit = F.normalize(z)
        is_positive = y[:, None] == y
        return -(unit @ unit.T).log_softmax(1)[is_positive].mean()

    model = mlp(widths=(16, 32, 8))
    return model, adam(model), loop(data, loss, 300)


@case()
def one_class_fills_the_batches_for_a_time():
    def data(step):
        y = torch.randint(2, (32,)) * (not 16 < step < 420)
        return 0.1 * torch.randn(32, 16) + y[:, None] * 3 - 1.5, y

    model = mlp(widths=(16, 32, 8))
    return model, adam(model), loop(data, same_class_pairs, 530)
