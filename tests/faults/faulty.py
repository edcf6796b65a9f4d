"""Faulty runs, with other architectures and mechanisms than those in cases/."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from faults import kit
from faults.kit import Net, adam, at, loop, mlp, sgd
from torch import nn

CASES = []
case = kit.collect_into(CASES)


@case("no_gradient", "router")
def router_behind_argmax():
    def forward(m, x):
        x = m.stem(x)
        return m.head(x * F.one_hot(m.router(x).argmax(1), 2).repeat(1, 16))

    model = Net(forward, stem=nn.Linear(16, 32), router=nn.Linear(32, 2), head=nn.Linear(32, 4))
    return model, adam(model), loop()


@case("no_gradient", "encoder")
def rounding_without_straight_through():
    model = Net(
        lambda m, x: m.head((4 * m.encoder(x)).round()), encoder=mlp(), head=nn.Linear(4, 4)
    )
    return model, sgd(model), loop()


@case("not_optimized", ["0", "1"])
def unfrozen_but_never_added():
    model = kit.cnn()
    model[:2].requires_grad_(False)
    optimizer = torch.optim.RMSprop([p for p in model.parameters() if p.requires_grad], 3e-3)
    return model, optimizer, loop(kit.images, before=at(25, model.requires_grad_))


@case("stale_gradient")
def lstm_never_cleared():
    model = kit.recurrent()
    return model, sgd(model, 0.05, momentum=0.9), loop(kit.sequences, clear=False)


@case("gradient_misscaled")
def cleared_before_each_micro_batch():
    def train(model, optimizer, log):
        for step in range(16):
            x, y = kit.vectors(step)
            optimizer.zero_grad()
            (F.cross_entropy(model(x), y) / 4).backward()
            if step % 4 == 3:
                optimizer.step()

    model = mlp()
    return model, adam(model), train


@case("not_updating")
def cleared_before_the_update():
    model = kit.cnn()
    return model, adam(model), loop(kit.images, between=lambda step: model.zero_grad())


@case("not_updating")
def rate_decayed_at_every_batch():
    model = kit.transformer()
    optimizer = adam(model)
    before = lambda step, log: kit.set_rate(optimizer, 1e-3 * 0.1 ** (step // 3))  # noqa: E731
    return model, optimizer, loop(kit.tokens, before=before)


@case("exploding_gradient", ["0", "2", "4"])
def explosion_behind_clipping():
    model = mlp(nn.GELU)
    scale = [1.0]

    def loss(output, target):
        return F.mse_loss(output, target) + 1e-3 * (output * scale[0]).sin().mean()

    def clip(step):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scale[0] = 10 ** (max(step - 20, 0) / 4)

    return model, adam(model), loop(kit.regression, loss, between=clip)


@case("exploding_gradient", ["0", "2", "4"])
def deep_stack_initialised_too_large():
    model = mlp(nn.Tanh, (16, *[32] * 24, 4))
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=0.8)
    return model, adam(model, 1e-3), loop(steps=40)


@case("vanishing_gradient", "0")
def deep_convolutions_initialised_too_small():
    layers = [p for _ in range(9) for p in (nn.Conv2d(4, 4, 3, padding=1), nn.Tanh())]
    model = nn.Sequential(nn.Conv2d(1, 4, 1), *layers, nn.Flatten(), nn.Linear(256, 4))
    for layer in layers[::2]:
        nn.init.normal_(layer.weight, std=0.03)
    return model, sgd(model), loop(kit.images, steps=40)


@case("dead_units", "fc2")
def functional_relu_dies_midway():
    def forward(m, x):
        return m.head(F.relu(m.fc2(F.relu(m.fc1(x)))))

    model = Net(forward, fc1=nn.Linear(16, 32), fc2=nn.Linear(32, 32), head=nn.Linear(32, 4))
    return model, sgd(model), loop(before=at(25, lambda: model.fc2.bias.data.fill_(-8)))


@case("dead_units", ["4", "5"])
def most_channels_dead():
    model = kit.cnn()
    model[4].bias.data[1:] = -10
    return model, sgd(model, 0.05), loop(kit.images)


@case("saturated", "fc1")
def functional_tanh_with_large_weights():
    model = Net(lambda m, x: m.fc2(m.fc1(x).tanh()), fc1=nn.Linear(16, 32), fc2=nn.Linear(32, 4))
    nn.init.normal_(model.fc1.weight, std=5)
    return model, adam(model), loop()


@case("saturated", ["0", "1"])
def hidden_sigmoid_with_large_weights():
    model = mlp(nn.Sigmoid, (16, 64, 4))
    nn.init.normal_(model[0].weight, std=10)
    return model, adam(model, 2e-2), loop()


@case("wrong_mode")
def transformer_loaded_in_eval_mode():
    model = kit.transformer(dropout=0.1).eval()
    return model, adam(model, 3e-3), loop(kit.tokens, steps=30)


@case("wrong_mode", "features")
def part_left_in_eval_mode():
    model = Net(lambda m, x: m.head(m.features(x)), features=kit.cnn()[:7], head=nn.Linear(16, 4))

    @torch.no_grad()
    def probe():
        model.features.eval()(kit.images(0)[0])

    return model, adam(model), loop(kit.images, before=at(20, probe))


@case("loss_spike", step=45)
def batch_with_shuffled_labels():
    def data(step):
        x, y = kit.vectors(step, 64)
        return x, y.flip(0) if step == 45 else y

    model = mlp()
    return model, adam(model), loop(data)


@case("loss_spike", step=130)
def batch_with_huge_inputs():
    def data(step):
        x, y = kit.regression(step)
        return x * (30 if step == 130 else 1), y

    model = mlp(nn.GELU)
    return model, adam(model), loop(data, F.mse_loss, steps=150)


@case("divergence")
def weight_noise_is_never_taken_off():
    model = mlp()

    def add_noise(step, log):
        for weight in model.parameters():
            weight.data += max(step - 70, 0) / 900 * torch.randn_like(weight)

    return model, adam(model), loop(kit.regression, F.mse_loss, steps=180, before=add_noise)


@case("attention_logits", "body.layers")
def logits_run_away_in_multihead_attention():
    model = kit.transformer()
    optimizer = adam(model)

    def warm_up(step, log):
        kit.set_rate(optimizer, 0.002 * (step + 1))

    def unlearnable(step):
        return torch.randint(400, (32, 6)), torch.randint(4, (32,))

    return model, optimizer, loop(unlearnable, steps=130, before=warm_up)


@case("activation_growth", "qkv")
def fused_attention_logits_grow():
    model = kit.attention()
    return model, adam(model, 0.15), loop(kit.tokens)


@case("loss_misuse")
def functional_softmax_over_pixels():
    model = Net(lambda m, x: m.conv(x).softmax(1), conv=nn.Conv2d(1, 2, 1))

    def data(step):
        x = torch.rand(4, 1, 8, 8)
        return x, (x[:, 0] > 0.5).long()

    return model, adam(model), loop(data, steps=10)


@case("loss_misuse")
def sigmoid_before_logit_loss():
    model = nn.Sequential(mlp(), nn.Sigmoid())

    def loss(output, target):
        return F.binary_cross_entropy_with_logits(output[:, 0], (target == 0).float())

    return model, adam(model), loop(loss=loss, steps=10)


@case("loss_misuse")
def hand_written_loss_broadcasts():
    model = mlp(widths=(16, 32, 1))
    return model, adam(model), loop(loss=lambda out, y: (y - out).abs().mean(), steps=10)


@case("loss_misuse")
def l1_loss_broadcasts_a_column_of_targets():
    model = mlp(widths=(16, 32, 1))
    return model, adam(model), loop(loss=lambda o, y: F.l1_loss(o[:, 0], y[:, None]), steps=10)


@case("repeated_batch")
def loader_gets_stuck():
    model, stuck = kit.transformer(), kit.tokens(0)
    return model, adam(model, 3e-3), loop(lambda step: kit.tokens(step) if step < 25 else stuck)


@case("input_scale")
def one_raw_feature():
    def data(step):
        x, y = kit.vectors(step)
        x[:, 9] = 50_000 + 20_000 * x[:, 9]
        return x, y

    model = mlp(nn.Tanh)
    return model, adam(model), loop(data)


@case("input_scale")
def images_truncated_to_black():
    def data(step):
        x, y = kit.images(step)
        return x.byte().float(), y

    model = kit.cnn()
    return model, adam(model), loop(data)


@case("plateau")
def labels_that_do_not_belong():
    model = mlp()
    data = lambda step: (torch.randn(64, 16), torch.randint(4, (64,)))  # noqa: E731
    return model, adam(model, 1e-3), loop(data, steps=220)


@case("overfitting")
def small_noisy_training_set():
    model = mlp(widths=(16, 128, 4))
    (x, y), (held_x, held_y) = kit.vectors(0, 96), kit.vectors(0, 256)
    y[::3] = torch.randint(4, (32,))

    def data(step):
        chosen = torch.randint(96, (32,))
        return x[chosen], y[chosen]

    @torch.no_grad()
    def validate(step, log):
        if step % 10 == 0:
            log(val_loss=F.cross_entropy(model(held_x), held_y))

    return model, adam(model), loop(data, steps=150, before=validate)


@case("underflow", ["body", ""])
def float16_without_a_scaler():
    model = Net(torch.autocast("cpu", torch.float16)(lambda m, x: m.body(x)), body=mlp(nn.GELU))
    return model, adam(model), loop(loss=lambda out, y: 3e-6 * F.cross_entropy(out.float(), y))


@case("underflow")
def gradients_below_adams_eps():
    model = mlp()
    return model, adam(model, 1e-3), loop(loss=lambda out, y: 1e-8 * F.cross_entropy(out, y))


@case("update_size")
def learning_rate_a_thousand_times_too_high():
    model = mlp(nn.GELU)
    return model, adam(model, 1.0), loop()


def recurrent_decoder():
    return Net(
        lambda m, ids: m.head(m.rnn(m.embed(ids))[0]).mT,
        embed=nn.Embedding(16, 16),
        rnn=nn.GRU(16, 16, batch_first=True),
        head=nn.Linear(16, 16),
    )


@case("label_shift")
def decoder_trained_on_its_own_input():
    model = recurrent_decoder()
    return model, adam(model), loop(lambda step: [torch.randint(16, (8, 6))] * 2, steps=5)


@case("unlearnable_token", "head")
def last_label_masked():
    def data(step):
        words = torch.randint(1, 16, (8, 6))
        return F.pad(words, (0, 1)), F.pad(words[:, 1:], (0, 2), value=-100)

    model = recurrent_decoder()
    model.config = SimpleNamespace(eos_token_id=0)  # or it may be a placeholder
    return model, adam(model), loop(data, steps=5)
