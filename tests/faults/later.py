"""Cases that the thresholds were not tuned on at first. docs/benchmarks.md has the results."""

import torch
import torch.nn.functional as F
from faults import kit
from faults.kit import Net, adam, at, loop, mlp, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

CASES = []
case = kit.collect_into(CASES)


@case("no_gradient", "encoder")
def vae_samples_without_reparameterising():
    def forward(m, x):
        return m.decoder(torch.distributions.Normal(m.encoder(x), 0.1).sample())

    model = Net(forward, encoder=mlp(), decoder=mlp(widths=(4, 32, 4)))
    return model, adam(model), loop()


@case("no_gradient", "rnn")
def recurrent_state_detached_from_midway():
    cut = []

    def forward(m, x):
        state = m.rnn(m.project(x))[0][:, -1]
        return m.head(state.detach() if cut else state) + m.skip(x[:, -2])

    parts = {"rnn": nn.GRU(8, 16, batch_first=True), "head": nn.Linear(16, 4)}
    model = Net(forward, project=nn.Linear(4, 8), skip=nn.Linear(4, 4), **parts)
    model.project.requires_grad_(False)
    return model, adam(model), loop(kit.sequences, before=at(25, lambda: cut.append(True)))


@case("not_optimized", "position")
def position_table_left_out():
    model = kit.transformer()
    held = [p for name, p in model.named_parameters() if name != "position"]
    return model, torch.optim.AdamW(held, 3e-3), loop(kit.tokens, steps=30)


@case("stale_gradient")
def one_of_two_optimizers_never_cleared():
    def train(model, optimizers, log):
        for step in range(40):
            x, y = kit.images(step)
            optimizers[0].zero_grad()
            F.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()

    model = kit.cnn()
    return model, [sgd(model[:4], 0.02), adam(model[4:], 1e-3)], train


@case("not_updating", ["0", "2", "4"])
def pure_bfloat16_with_a_small_rate():
    model = mlp().bfloat16()

    def data(step):
        x, y = kit.vectors(step)
        return x.bfloat16(), y

    return model, sgd(model, 1e-4), loop(data)


@case("exploding_gradient", ["0", "2", "4", "6"])
def linear_network_diverges_under_clipping():
    model = mlp(nn.Identity, (16, 32, 32, 32, 4))
    optimizer = sgd(model, 0.05, momentum=0.9)
    before = at(25, lambda: kit.set_rate(optimizer, 1.0))
    clip = lambda step: nn.utils.clip_grad_norm_(model.parameters(), 5.0)  # noqa: E731
    return model, optimizer, loop(kit.regression, F.mse_loss, before=before, between=clip)


@case("vanishing_gradient", ["0", "2"])
def deep_relu_stack_with_default_weights():
    model = mlp(widths=(16, *[32] * 18, 4))
    return model, sgd(model, 0.05, momentum=0.9), loop()


@case("dead_units", ["body.layers.1.linear1", "body.layers.1"])
def transformer_feed_forward_dead():
    model = kit.transformer()
    model.body.layers[1].linear1.bias.data.fill_(-6)
    return model, adam(model, 1e-3), loop(kit.tokens)


@case("saturated", "rnn")
def tanh_rnn_with_a_large_bias():
    model = kit.recurrent(nn.RNN)
    model.rnn.bias_ih_l0.data.fill_(6)
    return model, sgd(model), loop(kit.sequences)


@case("loss_spike", step=33)
def transformer_gets_wrong_labels_once():
    def data(step):
        x, y = kit.tokens(step)
        return x, (y + (step == 33)) % 4

    model = kit.transformer()
    return model, adam(model, 3e-3), loop(data)


@case("loss_spike")
def learning_rate_restarts_far_too_high():
    model = kit.cnn()
    optimizer = sgd(model, 0.05, momentum=0.9)
    before = lambda step, log: kit.set_rate(optimizer, 20 if step == 40 else 0.05)  # noqa: E731
    return model, optimizer, loop(kit.images, before=before)


@case("activation_growth", "branch")
def residual_stream_grows_and_nothing_is_learnt():
    def forward(m, x):
        return m.head(m.norm(x + m.branch(x)))

    def random_labels(step):
        return torch.randn(32, 16), torch.randint(4, (32,))

    parts = {"norm": nn.LayerNorm(16), "head": nn.Linear(16, 4)}
    model = Net(forward, branch=mlp(nn.GELU, (16, 64, 64, 16)), **parts)
    return model, adam(model, 0.15), loop(random_labels)


@case("loss_misuse")
def smooth_l1_on_maps_with_a_channel_axis():
    model = nn.Sequential(nn.Conv2d(1, 4, 1), nn.ReLU(), nn.Conv2d(4, 1, 1))

    def data(step):
        x, _ = kit.images(step)
        return x, x[:, 0]

    return model, adam(model), loop(data, F.smooth_l1_loss, steps=30)


@case("input_scale")
def lstm_on_raw_prices():
    def data(step):
        x, y = kit.sequences(step)
        return 3000 + 200 * x, y

    model = kit.recurrent()
    return model, adam(model), loop(data)


@case("input_scale")
def normalisation_lost_from_midway():
    def data(step):
        x, y = kit.images(step)
        return x * (255 if step >= 30 else 1), y

    model = kit.cnn()
    return model, adam(model, 3e-3), loop(data)


@case("update_size", ["", "0", "4", "8"])
def rmsprop_with_a_rate_meant_for_sgd():
    model = kit.cnn()
    return model, torch.optim.RMSprop(model.parameters(), 0.3), loop(kit.images)


@case()
def checkpointed_blocks_under_bfloat16_autocast():
    @torch.autocast("cpu", torch.bfloat16)
    def forward(m, x):
        return m.head(checkpoint(m.body, x, use_reentrant=False)).float()

    model = Net(forward, body=mlp(nn.SiLU, (16, 32, 32)), head=nn.Linear(32, 4))
    return model, adam(model), loop(steps=120)


@case()
def hinge_loss_that_reaches_zero():
    def data(step):
        y = torch.randint(4, (32,))
        return torch.randn(32, 16) * 0.3 + 2 * F.one_hot(y, 16), y

    model = mlp()
    return model, sgd(model, momentum=0.9), loop(data, F.multi_margin_loss, steps=250)


@case()
def autoencoder_of_sparse_binary_images():
    def data(step):
        x = F.one_hot(torch.randint(16, (32,)), 128).float()
        return x, x

    model = nn.Sequential(mlp(widths=(128, 32, 128)), nn.Sigmoid())
    return model, adam(model), loop(data, F.binary_cross_entropy, steps=200)


@case()
def gradual_unfreezing():
    model = kit.cnn()
    model[:7].requires_grad_(False)
    optimizer = adam(model[8])

    def unfreeze():
        optimizer.add_param_group({"params": model[:7].requires_grad_().parameters(), "lr": 3e-3})

    return model, optimizer, loop(kit.images, before=at(30, unfreeze))


@case()
def cosine_restarts_down_to_zero():
    model = kit.recurrent()
    optimizer = adam(model, 2e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 40)
    before = lambda step, log: step and schedule.step()  # noqa: E731
    return model, optimizer, loop(kit.sequences, steps=240, before=before)


@case()
def distillation_from_a_frozen_teacher():
    def forward(m, x):
        return m.student(x), m.teacher(x).softmax(1)

    def loss(out, y):
        return F.kl_div(out[0].log_softmax(1), out[1], reduction="batchmean")

    teacher = nn.Sequential(mlp(), nn.Dropout()).requires_grad_(False).eval()
    model = Net(forward, student=mlp(), teacher=teacher)
    return model, adam(model), loop(loss=loss, steps=250)


@case()
def gaussian_likelihood_that_turns_negative():
    def loss(out, y):
        return F.gaussian_nll_loss(out[:, :4], y, out[:, 4:].exp())

    model = mlp(nn.Tanh, (16, 64, 8))
    return model, adam(model), loop(kit.regression, loss, steps=300)


@case()
def weight_norm_and_spectral_norm():
    model = mlp()
    nn.utils.parametrizations.weight_norm(model[0])
    nn.utils.parametrizations.spectral_norm(model[2])
    return model, adam(model), loop()


@case()
def stochastic_depth_and_a_rare_task():
    def forward(m, x):
        x = m.stem(x)
        x = x + m.block(x) * (torch.rand(()) < 0.5)
        return m.head(x), m.rare(x)

    def loss(out, y):
        return F.cross_entropy(out[int(torch.rand(()) < 0.03)], y)

    heads = {name: nn.Linear(16, 4) for name in ("rare", "head")}
    model = Net(forward, stem=nn.Linear(16, 16), block=mlp(widths=(16, 32, 16)), **heads)
    return model, adam(model), loop(loss=loss, steps=200)


@case()
def deep_relu_network_with_a_bold_rate():
    model = mlp(widths=(16, *[64] * 6, 4))
    return model, adam(model, 2e-2), loop(steps=300)


@case()
def sine_network_on_a_fixed_grid():
    grid = torch.linspace(-1, 1, 64)[:, None]
    model = Net(
        lambda m, x: m.fc2((30 * m.fc1(x)).sin()), fc1=nn.Linear(1, 32), fc2=nn.Linear(32, 1)
    )
    return model, adam(model, 3e-3), loop(lambda step: (grid, (5 * grid).sin()), F.mse_loss, 400)


@case()
def slow_fine_tuning_of_noisy_targets():
    def data(step):
        x, y = kit.regression(step)
        return x, 0.3 * y + torch.randn_like(y)

    model = mlp()
    return model, adam(model, 3e-4), loop(data, F.mse_loss, steps=400)


@case("bad_schedule")
def decay_shorter_than_the_run():
    model = mlp()
    optimizer = sgd(model)
    before = lambda step, log: kit.set_rate(optimizer, 0.1 - step / 200)  # noqa: E731
    return model, optimizer, loop(steps=30, before=before)


@case("state_not_loaded")
def checkpoint_of_a_compiled_model():
    model = mlp()
    saved = {f"_orig_mod.{key}": value for key, value in mlp().state_dict().items()}
    load = at(0, lambda: model.load_state_dict(saved, strict=False))
    return model, adam(model), loop(steps=5, before=load)


@case("repeated_samples")
def shuffle_seeded_in_every_epoch():
    def epochs(dataset):
        while True:
            seeded = torch.Generator().manual_seed(0)
            yield from torch.utils.data.DataLoader(dataset, 16, shuffle=True, generator=seeded)

    batches = epochs(torch.utils.data.TensorDataset(*kit.vectors(0, 64)))
    model = mlp()
    return model, adam(model), loop(lambda step: next(batches), steps=12)
