"""Small trainings with one silent fault each, and healthy ones that resemble them.

A case returns a model, and a function that computes the loss of one step from a generator.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16
WORDS = 20
ROWS = 8
LENGTH = 12


class Case(NamedTuple):
    name: str
    build: object
    kind: str | None  # of the one alarm
    where: str
    code: str  # a part of the line that the alarm quotes


CASES = []


def case(kind=None, where="", code="", cases=CASES):
    def register(build):
        cases.append(Case(build.__name__, build, kind, where, code))
        return build

    return register


class Mix(nn.Module):
    """Applies `function(module, x, *others)`, and holds the modules that it uses."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x, *others):
        return self.function(self, x, *others)


def attend(x, **options):
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], **options)[:, 0]


def causal():
    return Mix(lambda m, x, *_: attend(x, is_causal=True))


class Decoder(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.drop = nn.Dropout(0.1)
        self.mix = mix
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, input_ids, position_ids=None):
        x = self.drop(self.embed(input_ids)) * 0.3
        return self.head(x + self.mix(x, position_ids))


def next_token(mix, dtype=None, documents=0):
    model = Decoder(mix)
    positions = torch.arange(LENGTH).expand(ROWS, -1) % (LENGTH // documents) if documents else None

    def loss(rng):
        ids = torch.randint(WORDS, (ROWS, LENGTH), generator=rng)
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            logits = model(ids, positions)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())

    return model, loss


@case()
def causal_attention():
    return next_token(causal())


@case()
def causal_attention_in_bfloat16():
    return next_token(causal(), torch.bfloat16)


@case("future_leak", "mix", "scaled_dot")
def no_causal_mask():
    return next_token(Mix(lambda m, x, _: attend(x)))


@case("future_leak", "mix", "scaled_dot")
def mask_is_off_by_one_in_bfloat16():
    mask = torch.ones(LENGTH, LENGTH).tril(1).bool()
    return next_token(Mix(lambda m, x, _: attend(x, attn_mask=mask)), torch.bfloat16)


@case("future_leak", "mix", "softmax")
def softmax_over_the_queries():
    def mix(m, x, _):
        scores = (x @ x.mT).masked_fill(torch.ones(LENGTH, LENGTH).triu(1).bool(), -1e9)
        weights = scores.softmax(1)
        return weights @ x

    return next_token(Mix(mix))


@case("future_leak", "mix.conv")
def convolution_padded_on_both_sides():
    conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
    return next_token(Mix(lambda m, x, _: m.conv(x.mT).mT, conv=conv))


@case()
def convolution_padded_on_the_left():
    conv = nn.Conv1d(WIDTH, WIDTH, 3)
    return next_token(Mix(lambda m, x, _: m.conv(F.pad(x.mT, (2, 0))).mT, conv=conv))


@case()
def causal_convolution_by_fft():
    """Later tokens move earlier outputs, but only by rounding."""

    def mix(m, x, _):
        kernel = torch.fft.rfft(0.5 ** torch.arange(LENGTH), 2 * LENGTH)[:, None]
        return torch.fft.irfft(torch.fft.rfft(x.float(), 2 * LENGTH, 1) * kernel, dim=1)[:, :LENGTH]

    return next_token(Mix(mix), torch.bfloat16)


@case()
def a_hook_supplies_the_mask():
    mix = Mix(lambda m, x, mask: attend(x, attn_mask=mask))
    mask = torch.ones(LENGTH, LENGTH).tril().bool()
    mix.register_forward_pre_hook(lambda module, args: (args[0], mask))
    return next_token(mix)


@case("future_leak", "mix.rnn")
def bidirectional_rnn():
    rnn = nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
    return next_token(Mix(lambda m, x, _: m.rnn(x)[0], rnn=rnn))


@case("future_leak", "mix.norm")
def group_norm_over_time():
    return next_token(Mix(lambda m, x, _: m.norm(x.mT).mT, norm=nn.GroupNorm(1, WIDTH)))


@case("future_leak", "mix", "view")
def view_in_place_of_transpose():
    return next_token(Mix(lambda m, x, _: x.mT.contiguous().view(x.shape)))


@case()
def experts_choose_their_tokens():
    def mix(m, x, _):
        flat = x.flatten(0, 1)
        weight, chosen = m.router(flat)[:, 0].sigmoid().topk(len(flat) // 2)
        return flat.index_add(0, chosen, weight[:, None] * m.expert(flat[chosen])).view_as(x)

    return next_token(Mix(mix, router=nn.Linear(WIDTH, 1), expert=nn.Linear(WIDTH, WIDTH)))


class FusedLoss(torch.autograd.Function):
    """Hides the logits and the pairing from the graph, as a fused kernel does."""

    @staticmethod
    def forward(ctx, hidden, weight, labels):
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in (hidden, weight)]
            logits = (leaves[0] @ leaves[1].T)[:, :-1]
            loss = F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())
            ctx.gradients = torch.autograd.grad(loss, leaves)
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return *(gradient * saved for saved in ctx.gradients), None


def fused(mix, shift=0):
    class Fused(Decoder):
        def forward(self, input_ids, labels):
            x = self.embed(input_ids) * 0.3
            return FusedLoss.apply(self.norm(x + self.mix(x, None)), self.head.weight, labels)

    model = Fused(mix)
    model.norm = nn.LayerNorm(WIDTH)

    def loss(rng):
        ids = torch.randint(WORDS, (ROWS, LENGTH), generator=rng)
        return model(ids, F.pad(ids, (-shift, shift), value=-100))

    return model, loss


@case()
def fused_loss():
    return fused(causal())


@case("future_leak", "mix", "scaled_dot")
def fused_loss_and_no_causal_mask():
    return fused(Mix(lambda m, x, _: attend(x)))


@case("label_shift")
def fused_loss_gets_shifted_labels():
    return fused(causal(), shift=1)


def sequence_first(is_causal):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.1)
    mask = nn.Transformer.generate_square_subsequent_mask(LENGTH) if is_causal else None
    model = Decoder(Mix(lambda m, x, _: m.layer(x, mask), layer=layer))

    def loss(rng):
        ids = torch.randint(WORDS, (LENGTH + 1, ROWS), generator=rng)
        return F.cross_entropy(model(ids[:-1]).flatten(0, 1), ids[1:].flatten())

    return model, loss


@case()
def sequence_first_with_a_causal_mask():
    return sequence_first(True)


@case("future_leak", "mix.layer.self_attn")
def sequence_first_without_a_mask():
    return sequence_first(False)


def forecaster(mix):
    model = nn.Sequential(nn.Linear(3, WIDTH), mix, nn.Linear(WIDTH, 3))

    def loss(rng):
        series = torch.randn(ROWS, LENGTH + 1, 3, generator=rng).cumsum(1) / 3
        return F.mse_loss(model(series[:, :-1]), series[:, 1:])

    return model, loss


@case("future_leak", "1")
def forecast_without_a_mask():
    return forecaster(Mix(lambda m, x: attend(x)))


@case()
def causal_forecast():
    return forecaster(causal())


@case("sample_leak", "mix", "scaled_dot")
def attention_across_packed_documents():
    return next_token(causal(), documents=3)


@case()
def attention_within_packed_documents():
    def mix(m, x, positions):
        document = (positions == 0).cumsum(1)
        return attend(x, attn_mask=(document[:, :, None] == document[:, None]).tril()[:, None])

    return next_token(Mix(mix), documents=3)


def classifier(mix, shape=(LENGTH, WIDTH)):
    pool = Mix(lambda m, x: x.reshape(len(x), -1, WIDTH).mean(1))
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), mix, pool, nn.Linear(WIDTH, 4))

    def loss(rng):
        x = torch.randn(ROWS, *shape, generator=rng)
        return F.cross_entropy(model(x), torch.randint(4, (ROWS,), generator=rng))

    return model, loss


@case("sample_leak", "1.self_attn")
def batch_first_is_forgotten():
    return classifier(nn.TransformerEncoderLayer(WIDTH, 2, 32))


@case()
def batch_first_is_given():
    return classifier(nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True))


@case("sample_leak", "1.rnn")
def rnn_runs_along_the_batch():
    return classifier(Mix(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(WIDTH, WIDTH)))


@case()
def batch_norm_with_no_running_statistics():
    return classifier(nn.BatchNorm1d(LENGTH, track_running_stats=False))


@case()
def minibatch_standard_deviation():
    return classifier(Mix(lambda m, x: x + x.std(0).mean()))


@case()
def graph_with_fixed_edges():
    edges = torch.eye(ROWS).roll(1, 0) + torch.eye(ROWS)
    return classifier(Mix(lambda m, x: edges @ x), shape=(WIDTH,))


class Reader(nn.Module):
    def __init__(self, attends_to_padding=False, pool=None, padding_idx=None):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx)
        self.attn = Mix(lambda m, x, mask: attend(x, attn_mask=mask))
        self.attends_to_padding = attends_to_padding
        self.pool = pool
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, input_ids, attention_mask=None):
        x = self.embed(input_ids) * 0.3
        if self.attends_to_padding is not None:
            ignores = self.attends_to_padding or attention_mask is None
            x = self.attn(x, None if ignores else attention_mask.bool()[:, None, None])
        return self.head(self.pool(x, attention_mask, input_ids) if self.pool else x)


def masked_mean(x, mask, ids=None):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def padded(model, pool=lambda output, mask: output, passes_mask=True):
    def loss(rng):
        mask = (torch.arange(LENGTH) < torch.randint(3, LENGTH, (ROWS, 1), generator=rng)).long()
        ids = torch.randint(1, WORDS, mask.shape, generator=rng) * mask
        logits = pool(model(ids, mask if passes_mask else None), mask)
        return F.cross_entropy(logits, torch.randint(4, (ROWS,), generator=rng))

    return model, loss


@case()
def padding_is_masked():
    return padded(Reader(pool=masked_mean))


@case("padding_leak", "attn", "scaled_dot")
def attention_ignores_the_mask():
    return padded(Reader(attends_to_padding=True, pool=masked_mean))


@case("padding_leak", "", "mean")
def mean_includes_padding():
    return padded(Reader(pool=lambda x, mask, ids: x.mean(1)))


@case("padding_leak")
def loss_code_averages_over_padding():
    return padded(Reader(), lambda output, mask: output.mean(1))


@case("padding_leak")
def loss_code_takes_the_last_position():
    return padded(Reader(), lambda output, mask: output[:, -1])


@case("padding_leak", "", "[:, -1]")
def last_position_of_token_logits_is_padding():
    class Last(Reader):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask)[:, -1].clone()

    return padded(Last())


@case()
def loss_code_masks_its_mean():
    return padded(Reader(), masked_mean)


@case("padding_leak", "attn")
def mask_is_not_passed():
    return padded(Reader(pool=lambda x, mask, ids: x[:, 0], padding_idx=0), passes_mask=False)


@case()
def last_token_is_found_from_the_ids():
    return padded(Reader(pool=lambda x, mask, ids: x[torch.arange(len(x)), (ids != 0).sum(1) - 1]))


@case()
def sum_relies_on_a_zero_padding_vector():
    pool = lambda x, mask, ids: x.sum(1) / mask.sum(1, keepdim=True)  # noqa: E731
    return padded(Reader(attends_to_padding=None, pool=pool, padding_idx=0))


@case("eval_mismatch", "mix")
def mask_depends_on_the_mode():
    return next_token(Mix(lambda m, x, _: attend(x, is_causal=m.training)))


@case("eval_mismatch", "1")
def another_path_without_gradients():
    return classifier(Mix(lambda m, x: F.gelu(x) if torch.is_grad_enabled() else F.relu(x)))


@case()
def noise_in_training_only():
    return classifier(Mix(lambda m, x: x + 0.1 * torch.randn_like(x) * m.training))


@case()
def samples_a_latent_in_both_modes():
    return classifier(Mix(lambda m, x: x + torch.randn_like(x)))


@case()
def spectral_norm():
    return classifier(nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)))


class Membrane(nn.Module):
    def __init__(self):
        super().__init__()
        self.v = 0.0

    def forward(self, x):
        v = 0.8 * self.v + x
        self.v = v.detach()
        return v.tanh()


@case("stale_state", "1", "self.v")
def membrane_is_not_reset():
    return classifier(Membrane())


@case()
def membrane_is_reset():
    model, loss = classifier(Membrane())

    def reset_first(rng):
        model[1].v = 0.0
        return loss(rng)

    return model, reset_first


def recurrent(continues):
    def mix(m, x):
        output, hidden = m.rnn(x, m.hidden)
        m.hidden = hidden.detach()
        return output

    rnn = Mix(mix, rnn=nn.GRU(WIDTH, WIDTH, batch_first=True), hidden=None)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), rnn, nn.Linear(WIDTH, WORDS))
    last = [torch.zeros(ROWS).long()]

    def loss(rng):
        ids = torch.randint(WORDS, (ROWS, LENGTH + 1), generator=rng)
        ids[:, 0] = last[0] if continues else ids[:, 0]
        last[0] = ids[:, -1]
        return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    return model, loss


@case()
def truncated_backpropagation():
    return recurrent(continues=True)


@case("stale_state", "1.rnn")
def hidden_state_is_kept_over_shuffled_chunks():
    return recurrent(continues=False)


def sinusoids(dtype):
    def mix(m, x, _):
        positions = (3000 + torch.arange(LENGTH)).to(dtype)
        angles = positions[:, None] * torch.logspace(0, -2, WIDTH).to(dtype)
        return attend(x + 0.01 * angles.sin(), is_causal=True)

    return next_token(Mix(mix), torch.bfloat16)


@case("precision_loss", "mix", "angles.sin")
def angles_in_bfloat16():
    return sinusoids(torch.bfloat16)


@case()
def angles_in_float32():
    return sinusoids(torch.float32)


@case("precision_loss", "mix")
def offset_swallows_the_signal():
    return next_token(Mix(lambda m, x, _: (x.bfloat16() + 100) - 100), torch.bfloat16)


@case()
def rounding_quantiser_in_bfloat16():
    mix = Mix(
        lambda m, x, _: (y := m.linear(x)) + (y.round() - y).detach(), linear=nn.Linear(16, 16)
    )
    return next_token(mix, torch.bfloat16)
