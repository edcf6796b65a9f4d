"""Less common designs that resemble a fault, and less common ways to make one."""

import functools

import torch
import torch.nn.functional as F
from audit import experiment_cases
from audit.experiment_cases import (
    LENGTH,
    ROWS,
    WIDTH,
    WORDS,
    Mix,
    Reader,
    attend,
    classifier,
    masked_mean,
    next_token,
    padded,
)
from torch import nn

CASES = []
case = functools.partial(experiment_cases.case, cases=CASES)


class Masked(Mix):
    def forward(self, x, mask):
        return self.function(self, x, mask)


def words(rng, *shape):
    return torch.randint(1, WORDS, shape or (ROWS, LENGTH), generator=rng)


def entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


def real_positions(rng):
    return torch.arange(LENGTH) < torch.randint(3, LENGTH - 1, (ROWS, 1), generator=rng)


def text_layers(**others):
    return {"embed": nn.Embedding(WORDS, WIDTH), "head": nn.Linear(WIDTH, WORDS), **others}


def gru(**options):
    return nn.GRU(WIDTH, WIDTH, batch_first=True, **options)


def language_model(model):
    def loss(rng):
        ids = words(rng)
        return entropy(model(ids)[:, :-1], ids[:, 1:])

    return model, loss


@case()
def sentence_autoencoder():
    def forward(m, ids):
        code = m.encoder(m.embed(ids))[1]
        return m.head(m.decoder(m.embed(ids), code)[0])

    return language_model(Mix(forward, **text_layers(encoder=gru(), decoder=gru())))


@case()
def sentence_vae():
    def forward(m, ids):
        x = m.embed(ids)
        mean = m.encoder(x)[1]
        return m.head(m.decoder(x, mean + 0.1 * torch.randn_like(mean))[0])

    return language_model(Mix(forward, **text_layers(encoder=gru(), decoder=gru())))


@case("future_leak", "", "scaled_dot")
def values_have_their_own_embedding_and_no_mask():
    def forward(m, ids):
        return m.head(attend(0.3 * (m.embed(ids) + m.values(ids))))

    return language_model(Mix(forward, **text_layers(values=nn.Embedding(WORDS, WIDTH))))


@case()
def both_directions_share_a_head():
    def forward(m, ids):
        forwards, backwards = m.rnn(m.embed(ids))[0].chunk(2, -1)
        return m.head(backwards), m.head(forwards)

    model = Mix(forward, **text_layers(rnn=gru(bidirectional=True)))

    def loss(rng):
        ids = words(rng)
        previous, following = model(ids)
        return entropy(following[:, :-1], ids[:, 1:]) + entropy(previous[:, 1:], ids[:, :-1])

    return model, loss


@case()
def second_head_reads_the_next_token():
    def forward(m, ids):
        x = m.embed(ids)
        hidden = m.rnn(x)[0]
        return m.head(hidden), m.head(m.second(hidden[:, :-1] + x[:, 1:])[0])

    model = Mix(forward, **text_layers(rnn=gru(), second=gru()))

    def loss(rng):
        ids = words(rng)
        first, second = model(ids)
        return entropy(first[:, :-1], ids[:, 1:]) + entropy(second[:, :-1], ids[:, 2:])

    return model, loss


@case()
def masked_diffusion_with_shifted_logits():
    model = Mix(lambda m, ids: m.head(attend(0.3 * m.embed(ids))), **text_layers())

    def loss(rng):
        ids = words(rng)
        hidden = torch.rand(ids.shape, generator=rng) < 0.08
        logits = model(ids * ~hidden)[:, :-1]
        losses = F.cross_entropy(logits.mT, ids[:, 1:], reduction="none")
        return (losses * hidden[:, 1:]).mean()

    return model, loss


@case()
def forecast_is_scored_at_its_last_step():
    model = nn.Sequential(nn.Linear(3, WIDTH), Mix(lambda m, x: attend(x)), nn.Linear(WIDTH, 3))

    def loss(rng):
        series = torch.randn(ROWS, LENGTH + 1, 3, generator=rng)
        return F.mse_loss(model(series[:, :-1]), series[:, 1:], reduction="none")[:, -1].mean()

    return model, loss


def square_sequence_first(is_causal):
    """The mask has the size of the batch too, so no rows can be left out."""
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32)
    model = Mix(
        lambda m, ids, mask: m.head(m.layer(m.embed(ids), mask)), **text_layers(layer=layer)
    )

    def loss(rng):
        ids = words(rng, ROWS + 1, ROWS)
        mask = torch.ones(ROWS, ROWS).triu(1 if is_causal else 2).bool()
        return entropy(model(ids[:-1], mask), ids[1:])

    return model, loss


@case()
def sequence_first_with_as_many_rows_as_positions():
    return square_sequence_first(True)


@case("future_leak", "layer.self_attn")
def square_batch_and_a_mask_that_is_off_by_one():
    return square_sequence_first(False)


@case()
def capacity_is_counted_after_a_maximum():
    def mix(m, x, _):
        gates = m.router(x).softmax(-1)
        chosen = (gates == gates.max(-1, keepdim=True)[0]).flatten(0, 1)
        fits = (chosen & (chosen.cumsum(0) <= 8)).view_as(gates)
        return x * (gates * fits).sum(-1, keepdim=True)

    return next_token(Mix(mix, router=nn.Linear(WIDTH, 4)))


@case()
def quantiser_scales_the_whole_tensor():
    def mix(m, x, _):
        x = x.cumsum(1)
        scale = x.detach().abs().max() / 7
        return x + ((x / scale).round() * scale - x).detach()

    return next_token(Mix(mix))


@case()
def largest_key_is_subtracted_in_bfloat16():
    def mix(m, x, _):
        x = x.bfloat16()
        keys = (x - x.amax(1, keepdim=True)).exp()
        return (keys * x).cumsum(1) / keys.cumsum(1)

    return next_token(Mix(mix), torch.bfloat16)


@case()
def latents_are_sampled_in_bfloat16():
    def mix(m, x, _):
        x = x.bfloat16()
        return x + torch.randn_like(x) + torch.empty_like(x).uniform_(-2, 2)

    return next_token(Mix(mix), torch.bfloat16)


def translator(is_causal, masks_memory=True):
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=0)
            self.core = nn.Transformer(WIDTH, 2, 1, 1, 32, batch_first=True)
            self.head = nn.Linear(WIDTH, WORDS)

        def forward(self, src, tgt, src_padding_mask):
            later = torch.ones(tgt.size(1), tgt.size(1)).triu(1).bool()
            hidden = self.core(
                self.embed(src),
                self.embed(tgt),
                tgt_mask=later if is_causal else None,
                src_key_padding_mask=src_padding_mask,
                memory_key_padding_mask=src_padding_mask if masks_memory else None,
            )
            return self.head(hidden)

    model = Translator()

    def loss(rng):
        source = words(rng) * real_positions(rng)
        target = words(rng, ROWS, LENGTH + 1)
        return entropy(model(source, target[:, :-1], source == 0), target[:, 1:])

    return model, loss


@case()
def encoder_decoder():
    return translator(True)


@case("future_leak", "core.decoder.layers.0.self_attn")
def encoder_decoder_without_a_target_mask():
    return translator(False)


@case("padding_leak", "core.decoder.layers.0.multihead_attn")
def cross_attention_reads_padding():
    return translator(True, masks_memory=False)


@case("future_leak", "mix")
def attention_within_chunks_is_not_causal():
    return next_token(Mix(lambda m, x, _: attend(x.reshape(-1, 4, WIDTH)).view_as(x)))


@case("future_leak", "mix.last", "scaled_dot")
def only_the_last_layer_leaks_in_bfloat16():
    def mix(m, x, _):
        for layer in m.layers:
            x = x + attend(layer(x), is_causal=True)
        return m.last(x)

    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
    return next_token(Mix(mix, layers=layers, last=Mix(lambda m, x: attend(x))), torch.bfloat16)


@case("eval_mismatch", "mix")
def mask_depends_on_the_mode_in_a_module_with_settings():
    return next_token(Mix(lambda m, x, _: attend(x, is_causal=m.training), heads=1))


@case()
def spikes_with_time_first():
    def forward(m, frames):
        potential = 0
        spikes = []
        for current in m.first(frames.flatten(2)):
            potential = 0.5 * potential + current
            spikes.append(potential.sigmoid())
        return m.head(torch.stack(spikes))

    model = Mix(forward, first=nn.Linear(18, WIDTH), head=nn.Linear(WIDTH, WORDS))
    return model, lambda rng: entropy(
        model(torch.rand(6, ROWS, 2, 3, 3, generator=rng)).mean(0), words(rng, ROWS)
    )


@case()
def sequence_first_tagger_with_sorted_lengths():
    def forward(m, ids, mask):
        inputs = nn.utils.rnn.pack_padded_sequence(m.embed(ids), mask.sum(0).clamp(min=1))
        return m.head(nn.utils.rnn.pad_packed_sequence(m.rnn(inputs)[0])[0])

    model = Masked(forward, **text_layers(rnn=nn.GRU(WIDTH, WIDTH)))

    def loss(rng):
        mask = torch.arange(LENGTH)[:, None] < LENGTH - torch.arange(ROWS)
        tags = words(rng, LENGTH, ROWS).masked_fill(~mask, -100)
        return entropy(model(words(rng, LENGTH, ROWS) * mask, mask), tags)

    return model, loss


@case()
def rows_are_the_sentences_of_a_document():
    def forward(m, ids):
        return m.head(m.rnn(m.embed(ids).mean(1)[None])[0][0])

    model = Mix(forward, **text_layers(rnn=gru()))
    return model, lambda rng: entropy(model(words(rng)), words(rng, ROWS))


@case()
def rows_are_the_frames_of_a_video():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.Flatten(),
        Mix(lambda m, x: m.layer(x[None])[0], layer=layer),
        nn.Linear(WIDTH, WORDS),
    )
    return model, lambda rng: entropy(
        model(torch.randn(ROWS, 3, 4, 4, generator=rng)), words(rng, ROWS)
    )


@case("sample_leak", "1", "softmax")
def attention_pooling_normalises_over_the_batch():
    pool = Mix(lambda m, x: x * m.score(x).softmax(0), score=nn.Linear(WIDTH, 1))
    return classifier(pool)


def with_second_ids(name, make):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(WORDS, WIDTH)
            self.head = nn.Linear(WIDTH, WORDS)

        def forward(self, input_ids, **others):
            return self.head(attend(0.3 * (self.embed(input_ids) + self.embed(others[name]))))

    model = Tagger()
    return model, lambda rng: entropy(model(words(rng), **{name: make(rng)}), words(rng))


@case()
def three_segments_of_one_sample():
    return with_second_ids("segment_ids", lambda rng: torch.arange(LENGTH).expand(ROWS, -1) // 4)


@case()
def tokens_of_a_retrieved_document():
    return with_second_ids("doc_tokens", words)


@case()
def mask_marks_the_answer():
    model = Masked(
        lambda m, ids, mask: m.head(attend(0.3 * m.embed(ids), is_causal=True)), **text_layers()
    )

    def loss(rng):
        ids = words(rng)
        is_answer = ~real_positions(rng)
        return entropy(model(ids, is_answer)[:, :-1], ids.masked_fill(~is_answer, -100)[:, 1:])

    return model, loss


@case()
def mask_marks_the_frames_that_are_given():
    model = Masked(
        lambda m, x, mask: m.head(attend(0.3 * x + mask[..., None])), head=nn.Linear(WIDTH, WIDTH)
    )

    def loss(rng):
        x, noise = torch.randn(2, ROWS, LENGTH, WIDTH, generator=rng)
        given = real_positions(rng)
        return F.mse_loss(model(x + noise * ~given[..., None], given), x)

    return model, loss


@case()
def masked_suffix_is_filled_in():
    model = Masked(lambda m, ids, mask: m.head(attend(0.3 * m.embed(ids))), **text_layers())

    def loss(rng):
        ids = words(rng)
        given = real_positions(rng)
        return entropy(model(ids * given, given), ids.masked_fill(given, -100))

    return model, loss


def encoder(makes_mask, inverts=False):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(WORDS, WIDTH)
            layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)
            self.core = nn.TransformerEncoder(layer, 2)
            self.head = nn.Linear(WIDTH, WORDS)

        def forward(self, ids, key_padding_mask=None):
            mask = ids == 0 if makes_mask else key_padding_mask
            return self.head(self.core(self.embed(ids), src_key_padding_mask=mask))

    model = Encoder()

    def loss(rng):
        real = real_positions(rng)
        mask = None if makes_mask else real if inverts else ~real
        return entropy(model(words(rng) * real, mask), words(rng).masked_fill(~real, -100))

    return model, loss


@case()
def fast_path_with_a_mask_made_inside():
    return encoder(makes_mask=True)


@case()
def fast_path_with_a_given_mask():
    return encoder(makes_mask=False)


@case("padding_leak", "core.layers.0.self_attn")
def key_padding_mask_is_inverted():
    return encoder(makes_mask=False, inverts=True)


@case("padding_leak", "attn", "scaled_dot")
def additive_mask_is_zeros_and_ones():
    model = Reader(pool=masked_mean)
    model.attn = Mix(lambda m, x, mask: attend(x, attn_mask=mask.float()))
    return padded(model)


def sets_state(value):
    def mix(m, x):
        output, hidden = m.rnn(x, m.hidden)
        m.hidden = hidden.detach()
        return output

    model, loss = classifier(Mix(mix, rnn=gru(), hidden=None))

    def set_first(rng):
        model[1].hidden = value(model, rng)
        return loss(rng)

    return model, set_first


@case()
def script_draws_the_first_state():
    return sets_state(lambda model, rng: torch.randn(1, ROWS, WIDTH, generator=rng))


@case()
def script_sets_a_learned_first_state():
    return sets_state(lambda model, rng: model[0].bias.repeat(1, ROWS, 1))


@case()
def memory_bank_is_as_long_as_the_batch():
    def mix(m, x):
        read = (x @ m.bank.T).softmax(-1) @ m.bank
        m.bank = x.detach().mean(1)
        return x + read

    return classifier(Mix(mix, bank=torch.zeros(ROWS, WIDTH)))


@case()
def stream_is_read_one_token_at_a_time():
    def forward(m, ids):
        hidden = m.cell(m.embed(ids), m.hidden)
        m.hidden = hidden.detach()
        return m.head(hidden)

    model = Mix(forward, **text_layers(cell=nn.GRUCell(WIDTH, WIDTH), hidden=None))
    stream = [torch.ones(ROWS).long()]

    def loss(rng):
        stream.append(words(rng, ROWS))
        return entropy(model(stream[-2]), stream[-1])

    return model, loss


def keeps_keys(make, read, write):
    def mix(m, x):
        keys = torch.cat([*read(m), x], 1)
        write(m, x.detach())
        return F.scaled_dot_product_attention(x, keys, keys)

    return classifier(make(Mix(mix)))


@case("stale_state", "1")
def list_of_keys_is_never_cleared():
    def make(module):
        module.keys = []
        return module

    return keeps_keys(make, lambda m: m.keys, lambda m, x: m.keys.append(x))


@case("stale_state", "1")
def state_is_a_saved_buffer():
    def make(module):
        module.register_buffer("keys", torch.zeros(ROWS, LENGTH, WIDTH))
        return module

    return keeps_keys(make, lambda m: [m.keys], lambda m, x: m.keys.copy_(x))


def caches(compute):
    def mix(m, x):
        if m.cached is None:
            m.cached = compute(m, x).detach().clone()
        return m.linear(x) @ m.cached

    return classifier(Mix(mix, linear=nn.Linear(WIDTH, WIDTH), cached=None))


@case("stale_state", "1")
def transposed_weight_is_cached_once():
    return caches(lambda m, x: m.linear.weight.T)


@case()
def whitening_is_taken_from_the_first_batch():
    return caches(lambda m, x: x.flatten(0, 1).T.cov())


@case()
def random_features_are_drawn_once():
    return caches(lambda m, x: torch.randn(WIDTH, WIDTH))


@case()
def pruning_mask_is_chosen_once():
    return caches(lambda m, x: (m.linear.weight > 0).float())


@case()
def quantiser_casts_to_integers():
    mix = Mix(lambda m, x, _: 10 * (m.linear(x) * 4).long(), linear=nn.Linear(WIDTH, WIDTH))
    return next_token(mix, torch.bfloat16)


@case()
def rounding_flips_a_route():
    def mix(m, x, _):
        flat = x.flatten(0, 1)
        order = m.router(flat + 50)[:, 0].sort()[1]
        return flat.index_add(0, order, m.expert(flat[order]).float()).view_as(x)

    layers = {"router": nn.Linear(WIDTH, 1), "expert": nn.Linear(WIDTH, WIDTH)}
    return next_token(Mix(mix, **layers), torch.bfloat16)


@case()
def batch_norm_over_similar_rows_in_bfloat16():
    model = nn.Sequential(nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WORDS))

    def loss(rng):
        with torch.autocast("cpu", torch.bfloat16):
            return entropy(model(1 + 0.02 * torch.rand(ROWS, 4, generator=rng)), words(rng, ROWS))

    return model, loss


@case("precision_loss", "mix")
def variance_from_raw_moments_in_bfloat16():
    def norm(m, x, _):
        x = (x + 8).bfloat16()
        mean = x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean * mean
        return (x - mean) * (variance.abs() + 1e-2).rsqrt()

    return next_token(Mix(norm), torch.bfloat16)


@case("precision_loss", "mix")
def running_sum_in_bfloat16():
    def differences(m, x, _):
        sums = (x.bfloat16() + 20).cumsum(1)
        return sums.diff(dim=1, prepend=torch.zeros_like(sums[:, :1])) - 20

    return next_token(Mix(differences), torch.bfloat16)


@case("precision_loss", "mix", "sin")
def positions_are_made_in_bfloat16():
    def mix(m, x, _):
        positions = torch.arange(1000, 1000 + LENGTH, dtype=torch.bfloat16).float()
        return x + 0.01 * (positions[:, None] * torch.logspace(0, -2, WIDTH)).sin()

    return next_token(Mix(mix), torch.bfloat16)


def mixes_rows(mix):
    """Return a causal model that mixes the rows of a batch in training, at each position."""

    def forward(m, x, _):
        return attend(mix(x) if m.training else x, is_causal=True)

    return next_token(Mix(forward))


@case()
def embeddings_get_mixup():
    return mixes_rows(lambda x: 0.7 * x + 0.3 * x[torch.randperm(len(x))])


@case()
def each_position_is_centred_over_the_batch():
    return mixes_rows(lambda x: x - x.mean(0))


@case("future_leak", "mix", "mean")
def centred_over_the_batch_and_the_positions():
    return mixes_rows(lambda x: x - x.mean((0, 1)))


@case("sample_leak", "mix", "softmax")
def gate_of_a_causal_model_is_normalised_over_the_batch():
    def mix(m, x, _):
        weights = m.gate(x).softmax(0)
        return 5 * x * weights

    return next_token(Mix(mix, gate=nn.Linear(WIDTH, 1)))


def tied_head(**options):
    def forward(m, ids):
        x = 0.3 * m.embed(ids)
        return F.linear(x + attend(m.project(x), **options), m.embed.weight)

    layers = {"embed": nn.Embedding(WORDS, WIDTH), "project": nn.Linear(WIDTH, WIDTH)}
    return language_model(Mix(forward, **layers))


@case("future_leak", "", "scaled_dot")
def no_mask_between_the_last_layer_and_a_tied_head():
    return tied_head()


@case()
def mask_between_the_last_layer_and_a_tied_head():
    return tied_head(is_causal=True)


def pointer(is_causal):
    def forward(m, ids):
        x = 0.3 * m.embed(ids)
        ones = F.one_hot(ids, WORDS).float()
        copied = F.scaled_dot_product_attention(m.query(x), x, ones, is_causal=is_causal)
        return m.head(x) + copied

    return language_model(Mix(forward, **text_layers(query=nn.Linear(WIDTH, WIDTH))))


@case("future_leak", "")
def pointer_copies_from_any_position():
    return pointer(is_causal=False)


@case()
def pointer_copies_from_earlier_positions():
    return pointer(is_causal=True)


def pools_scores(dim):
    def forward(m, ids):
        x = m.embed(ids)
        weights = m.weigh(x).softmax(dim)
        return (m.head(x) * weights).sum(1)

    model = Mix(forward, **text_layers(weigh=nn.Linear(WIDTH, 1)))
    return model, lambda rng: entropy(model(words(rng)), words(rng, ROWS))


@case("sample_leak", "", "softmax")
def scores_are_pooled_with_weights_over_the_batch():
    return pools_scores(0)


@case()
def scores_are_pooled_with_weights_over_the_positions():
    return pools_scores(1)


@case()
def model_returns_each_tokens_loss_under_a_tied_head():
    """The loss at a position depends on the next token, which is no leak."""

    def forward(m, ids):
        logits = F.linear(attend(m.project(0.3 * m.embed(ids)), is_causal=True), m.embed.weight)
        return F.cross_entropy(logits.mT, ids.roll(-1, 1), reduction="none")

    model = Mix(forward, embed=nn.Embedding(WORDS, WIDTH), project=nn.Linear(WIDTH, WIDTH))
    return model, lambda rng: model(words(rng))[:, :-1].mean()


@case()
def both_directions_share_a_tied_head():
    def forward(m, ids):
        forwards, backwards = m.rnn(m.embed(ids))[0].chunk(2, -1)
        return F.linear(forwards, m.embed.weight), F.linear(backwards, m.embed.weight)

    model = Mix(forward, embed=nn.Embedding(WORDS, WIDTH), rnn=gru(bidirectional=True))

    def loss(rng):
        ids = words(rng)
        following, previous = model(ids)
        return entropy(following[:, :-1], ids[:, 1:]) + entropy(previous[:, 1:], ids[:, :-1])

    return model, loss


def flat_logits(**options):
    """Return a model with a tied head on flat positions, and a tagger that reads both ways."""

    def forward(m, ids):
        x = 0.3 * m.embed(ids)
        return attend(x, **options).flatten(0, 1) @ m.embed.weight.T, m.tagger(x)[0]

    model = Mix(forward, embed=nn.Embedding(WORDS, WIDTH), tagger=gru(bidirectional=True))

    def loss(rng):
        ids = words(rng)
        logits, tags = model(ids[:, :-1])
        return entropy(logits, ids[:, 1:]) + tags.square().mean()

    return model, loss


@case()
def flat_logits_beside_a_tagger():
    return flat_logits(is_causal=True)


@case("future_leak", "", "scaled_dot")
def flat_logits_with_no_mask():
    return flat_logits()


@case()
def training_scores_only_the_words_of_the_batch():
    def forward(m, ids):
        logits = m.head(m.rnn(m.embed(ids))[0]) + m.prior
        counts = torch.bincount(ids.flatten(), minlength=WORDS)
        return logits - (counts + 1).log() if m.training else logits

    return language_model(
        Mix(forward, **text_layers(rnn=gru(), prior=nn.Parameter(torch.zeros(WORDS))))
    )
