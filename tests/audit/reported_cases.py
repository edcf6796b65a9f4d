"""Mechanisms from public bug reports, and the healthy designs that are nearest to them."""

import functools

import torch
import torch.nn.functional as F
from audit import experiment_cases
from audit.experiment_cases import (
    LENGTH,
    ROWS,
    WIDTH,
    WORDS,
    Decoder,
    Mix,
    Reader,
    attend,
    classifier,
    masked_mean,
    next_token,
    padded,
)
from audit.further_cases import entropy, gru, text_layers, words
from torch import nn

CASES = []
case = functools.partial(experiment_cases.case, cases=CASES)


@case("future_leak", "mix", "mean")
def mean_of_a_block_reaches_its_start():
    def mix(m, x, _):
        summary = x.view(len(x), -1, 4, WIDTH).mean(2)
        return summary.repeat_interleave(4, 1)

    return next_token(Mix(mix))


@case()
def mean_of_a_block_reaches_the_next_block():
    def mix(m, x, _):
        summary = x.view(len(x), -1, 4, WIDTH).mean(2)
        return F.pad(summary, (0, 0, 1, -1)).repeat_interleave(4, 1)

    return next_token(Mix(mix))


@case("future_leak", "mix")
def learned_spectrum_is_not_causal():
    def mix(m, x, _):
        return torch.fft.irfft(torch.fft.rfft(x, 2 * LENGTH, 1) * m.response, dim=1)[:, :LENGTH]

    return next_token(Mix(mix, response=nn.Parameter(torch.rand(LENGTH + 1, 1))))


@case("future_leak", "mix")
def router_reads_the_mean_of_the_sequence():
    def mix(m, x, _):
        weights, chosen = m.router(x.mean(1)).softmax(-1).topk(2)
        return x @ (m.experts[chosen] * weights[..., None, None]).sum(1)

    experts = nn.Parameter(torch.randn(4, WIDTH, WIDTH))
    return next_token(Mix(mix, router=nn.Linear(WIDTH, 4), experts=experts))


@case("future_leak", "mix", "scaled_dot")
def no_causal_mask_after_a_router_in_one_module():
    def mix(m, x, _):
        x = x * m.router(x).softmax(-1).topk(2).values.sum(-1, keepdim=True)
        return attend(x)

    return next_token(Mix(mix, router=nn.Linear(WIDTH, 4)))


@case("future_leak", "mix")
def token_shift_wraps_around():
    return next_token(Mix(lambda m, x, _: x.roll(1, 1)))


@case("future_leak", "mix")
def mask_is_applied_after_the_softmax():
    return next_token(Mix(lambda m, x, _: (x @ x.mT).softmax(-1).tril() @ x))


def masks_for_heads(expand):
    def mix(m, x, mask):
        ignored = expand(~mask[:, 0].expand(-1, LENGTH, -1))
        return m.heads(x, x, x, attn_mask=ignored, need_weights=False)[0]

    model = Reader(pool=masked_mean)
    model.attn = Mix(mix, heads=nn.MultiheadAttention(WIDTH, 2, batch_first=True))
    return padded(model)


@case("sample_leak", "attn.heads")
def masks_are_tiled_over_the_heads():
    return masks_for_heads(lambda mask: mask.repeat(2, 1, 1))


@case()
def masks_are_interleaved_over_the_heads():
    return masks_for_heads(lambda mask: mask.repeat_interleave(2, 0))


@case("sample_leak", "1")
def heads_are_merged_in_the_wrong_order():
    def mix(m, x):
        heads = torch.cat(x.chunk(2, -1))
        return heads.view(len(x), 2, LENGTH, -1).transpose(1, 2).flatten(2)

    return classifier(Mix(mix))


@case("sample_leak")
def last_states_of_both_directions_are_viewed_as_rows():
    def forward(m, ids):
        return m.head(m.rnn(m.embed(ids))[1].view(len(ids), -1))

    rnn = nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
    model = Mix(forward, **text_layers(rnn=rnn))
    return model, lambda rng: entropy(model(words(rng)), words(rng, ROWS))


@case("padding_leak", "attn", "flip")
def backward_direction_starts_in_the_padding():
    model = Reader(pool=masked_mean)
    model.attn = Mix(lambda m, x, mask: m.rnn(x.flip(1))[0].flip(1), rnn=gru())
    return padded(model)


@case("padding_leak", "attn")
def queries_are_masked_in_place_of_keys():
    model = Reader(pool=masked_mean)
    model.attn = Mix(
        lambda m, x, mask: (x @ x.mT).masked_fill(~mask[:, 0].mT, -1e9).softmax(-1) @ x
    )
    return padded(model)


@case("padding_leak", "", "amax")
def maximum_includes_padding():
    return padded(Reader(attends_to_padding=None, pool=lambda x, mask, ids: x.amax(1)))


def padded_to_the_longest(pool):
    model = Reader(pool=pool)
    lengths = iter(range(LENGTH, 99))

    def loss(rng):
        length = next(lengths)
        mask = (torch.arange(length) < torch.randint(3, length, (ROWS, 1), generator=rng)).long()
        return entropy(model(words(rng, ROWS, length) * mask, mask), words(rng, ROWS) % 4)

    return model, loss


@case("padding_leak", "", "mean")
def masked_sum_is_divided_by_the_padded_length():
    return padded_to_the_longest(lambda x, mask, ids: (x * mask[..., None]).mean(1))


@case()
def masked_sum_is_divided_by_a_constant_length():
    return padded(Reader(pool=lambda x, mask, ids: (x * mask[..., None]).mean(1)))


@case()
def masked_mean_is_a_ratio_of_means():
    def pool(x, mask, ids):
        return (x * mask[..., None]).mean(1) / mask.float().mean(1, keepdim=True)

    return padded_to_the_longest(pool)


@case("padding_leak", "attn")
def masked_scores_are_zero():
    model = Reader(pool=masked_mean)
    model.attn = Mix(lambda m, x, mask: (x @ x.mT * mask[:, 0]).softmax(-1) @ x)
    return padded(model)


def packed(masks, has_global_positions=False, period=None):
    """The model restarts its positions after each id 0, or after each `period` tokens."""

    def forward(m, ids):
        places = torch.arange(LENGTH).expand_as(ids)
        is_start = places % period == 0 if period else F.pad(ids == 0, (1, -1))
        first = (places * is_start).cummax(1).values
        x = m.embed(ids) + m.positions(places - first)
        if has_global_positions:
            x = x + m.places(places)
        mask = (first[:, :, None] == first[:, None]) | (not masks)
        return m.head(attend(0.3 * x, attn_mask=mask.tril()[:, None]))

    tables = {name: nn.Embedding(LENGTH, WIDTH) for name in ("positions", "places")}
    model = Mix(forward, **text_layers(**tables))

    def loss(rng):
        ids = words(rng).scatter(1, torch.randint(2, 8, (ROWS, 1), generator=rng), 0)
        return entropy(model(ids)[:, :-1], ids[:, 1:])

    return model, loss


@case("sample_leak", "", "scaled_dot")
def positions_restart_in_the_model_and_attention_does_not():
    return packed(masks=False)


@case()
def positions_and_attention_restart_in_the_model():
    return packed(masks=True)


@case()
def positions_also_count_within_a_line():
    return packed(masks=False, has_global_positions=True)


@case()
def positions_repeat_with_a_period():
    return packed(masks=False, period=4)


@case()
def tokens_count_like_positions():
    model = Decoder(Mix(lambda m, x, _: attend(x, is_causal=True)))
    model.embed = Mix(lambda m, ids: m.table(ids.clamp(min=0)), table=model.embed)

    def loss(rng):
        ids = (torch.arange(LENGTH) + torch.randint(3, (ROWS, 1), generator=rng)) % 7
        return entropy(model(ids)[:, :-1], ids[:, 1:])

    return model, loss


def after_experts(last):
    def mix(m, x, _):
        flat = x.flatten(0, 1)
        weights, chosen = m.router(flat + 5).softmax(-1).topk(2)
        output = torch.zeros_like(flat)
        for index, expert in enumerate(m.experts):
            rows, slots = torch.where(chosen == index)
            output = output.index_add(
                0, rows, weights[rows, slots, None] * expert(flat[rows]).float()
            )
        return m.last(output.view_as(x))

    experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))
    parts = {"router": nn.Linear(WIDTH, 8), "experts": experts, "last": Mix(last)}
    return next_token(Mix(mix, **parts), torch.bfloat16)


@case("precision_loss", "mix.last")
def signal_is_lost_after_a_router():
    return after_experts(lambda m, x: (x.bfloat16() + 100) - 100)


@case()
def experts_in_bfloat16():
    return after_experts(lambda m, x: x.bfloat16())


@case()
def experts_are_chosen_by_a_threshold_in_bfloat16():
    def mix(m, x, _):
        scores = m.router(x + 20)[..., 0]
        return x.index_put(
            (is_chosen := scores >= scores.median(-1).values[:, None],),
            m.expert(x[is_chosen]).float(),
        )

    return next_token(
        Mix(mix, router=nn.Linear(WIDTH, 1), expert=nn.Linear(WIDTH, WIDTH)), torch.bfloat16
    )


def denoiser(dtype):
    def forward(m, x, timestep):
        angles = timestep.to(dtype).float()[:, None] * torch.logspace(0, -4, WIDTH // 2)
        return m.head(x + m.time(torch.cat([angles.sin(), angles.cos()], 1)))

    model = Mix(forward, time=nn.Linear(WIDTH, WIDTH), head=nn.Linear(WIDTH, WIDTH))

    def loss(rng):
        x = torch.randn(ROWS, WIDTH, generator=rng)
        with torch.autocast("cpu", torch.bfloat16):
            return F.mse_loss(model(x, torch.randint(1000, (ROWS,), generator=rng)).float(), x)

    return model, loss


@case("precision_loss", "", "angles.sin")
def timesteps_are_cast_to_bfloat16():
    return denoiser(torch.bfloat16)


@case()
def timesteps_stay_in_float32():
    return denoiser(torch.float32)


@case("precision_loss", "mix")
def squares_overflow_in_float16():
    def norm(m, x, _):
        x = (1000 * x).half()
        return x * x.pow(2).mean(-1, keepdim=True).rsqrt()

    return next_token(Mix(norm), torch.bfloat16)


@case("precision_loss", "mix")
def decay_rounds_to_one():
    def mix(m, x, _):
        decay = torch.full((WIDTH,), 0.999).bfloat16()
        return (1 - decay) * x.cumsum(1)

    return next_token(Mix(mix), torch.bfloat16)


@case("stale_state", "1")
def mask_of_the_first_batch_is_cached():
    def mix(m, x):
        if m.cached_mask is None:
            m.cached_mask = x[..., :1] > 0
        return x * m.cached_mask

    return classifier(Mix(mix, cached_mask=None))


@case()
def table_of_positions_is_cached_for_each_row():
    def mix(m, x):
        if m.cached is None:
            m.cached = torch.arange(LENGTH)[:, None].sin().expand_as(x)
        return x + m.cached

    return classifier(Mix(mix, cached=None))


def state_in_a_helper_object():
    class Cache:
        hidden = None

    def mix(m, x):
        output, hidden = m.rnn(x, m.cache.hidden)
        m.cache.hidden = hidden.detach()
        return output

    return classifier(Mix(mix, rnn=gru(), cache=Cache()), shape=(2, WIDTH))


@case()
def dropout_by_hand_is_rescaled_in_eval_mode():
    return classifier(Mix(lambda m, x: x * (torch.rand_like(x) > 0.3) if m.training else x * 0.7))


@case()
def dropout_by_hand_in_training_only():
    return classifier(Mix(lambda m, x: x * (torch.rand_like(x) > 0.3) / 0.7 if m.training else x))


def counting(function, dtype=None, continues=False, advance=LENGTH, **members):
    """A language model whose `function(module, x)` reads a counter that each call advances."""

    def mix(m, x, _):
        y = function(m, x)
        m.offset += advance
        return y

    members = {"offset": 0, "table": nn.Embedding(99, WIDTH)} | members
    model = Decoder(Mix(mix, **members))
    last = [torch.zeros(ROWS).long()]

    def loss(rng):
        ids = torch.randint(WORDS, (ROWS, LENGTH + 1), generator=rng)
        ids[:, 0] = last[0] if continues else ids[:, 0]
        last[0] = ids[:, -1]
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            logits = model(ids[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())

    return model, loss


def from_the_offset(m, x):
    return m.table(m.offset + torch.arange(LENGTH))


@case("stale_state", "mix.table")
def position_offset_is_never_reset():
    return counting(from_the_offset)


@case("stale_state", "mix", "m.table.weight")
def offset_in_a_tensor_slices_a_table_in_bfloat16():
    def positions(m, x):
        return m.table.weight[m.offset : m.offset + LENGTH]

    return counting(positions, torch.bfloat16, offset=torch.tensor(0))


@case("stale_state", "mix")
def sinusoids_count_on():
    def mix(m, x, _):
        positions = torch.arange(m.seen, m.seen + LENGTH).float()
        m.seen += LENGTH
        return (positions[:, None] * torch.logspace(0, -2, WIDTH)).sin()

    return next_token(Mix(mix, seen=0))


@case()
def position_offset_follows_a_stream():
    return counting(from_the_offset, continues=True)


@case()
def position_offset_is_reset():
    model, loss = counting(from_the_offset)

    def reset_first(rng):
        model.mix.offset = 0
        return loss(rng)

    return model, reset_first


@case()
def branch_fades_in_by_the_call():
    return counting(lambda m, x: x * min(1, m.offset / 10), advance=1)


@case()
def branch_fades_in_by_the_token():
    return counting(lambda m, x: m.table.weight[:LENGTH] * min(1, m.offset / 100))


@case()
def noise_is_read_from_a_table_in_training_only():
    return counting(lambda m, x: from_the_offset(m, x) if m.training else x)


@case()
def branch_fades_in_at_each_position():
    def ramp(m, x):
        return x * ((m.offset + torch.arange(LENGTH)) / 100).clamp(max=1)[:, None]

    return counting(ramp)


@case()
def calls_are_only_counted():
    return counting(lambda m, x: x)


def cast_whole(angles, is_saved=False, **buffers):
    """A model after `.bfloat16()`, whose `angles(module)` are computed in float32."""
    mix = Mix(lambda m, x, _: (x * angles(m)[-LENGTH:].cos()).to(x.dtype))
    for name, value in buffers.items():
        mix.register_buffer(name, value, persistent=is_saved)
    model, loss = next_token(mix)
    return model.bfloat16(), loss


def frequencies():
    return 1000 ** -(torch.arange(WIDTH) / WIDTH)


def up_to(length):
    return lambda m: torch.arange(length).float()[:, None] * m.inv_freq.float()


@case("precision_loss", "mix", "cos")
def frequencies_are_cast_with_the_model():
    return cast_whole(up_to(4000), inv_freq=frequencies())


@case("precision_loss", "mix", "cos")
def rescaled_frequencies_are_cast_and_cast_back():
    scaled = frequencies() / torch.where(torch.arange(WIDTH) < 9, 1, 8)
    model, loss = cast_whole(up_to(4000), inv_freq=scaled)
    model.mix.float()
    return model, loss


@case("precision_loss", "mix", "cos")
def positions_are_cast_with_the_model():
    at = torch.arange(1500.0)
    return cast_whole(lambda m: m.at.float()[:, None] * frequencies(), is_saved=True, at=at)


@case("precision_loss", "mix", "cos")
def table_of_angles_is_cast_with_the_model():
    return cast_whole(lambda m: m.table.float(), table=torch.arange(900)[:, None] * frequencies())


@case()
def rounded_frequencies_in_a_short_context():
    return cast_whole(up_to(64), inv_freq=frequencies())


@case()
def rounded_frequencies_are_saved_with_the_model():
    return cast_whole(up_to(4000), is_saved=True, inv_freq=frequencies())


@case()
def frequencies_are_powers_of_two():
    return cast_whole(up_to(4000), inv_freq=0.5 ** torch.arange(WIDTH))


@case()
def random_frequencies_are_as_good_when_rounded():
    return cast_whole(up_to(4000), inv_freq=16 * torch.randn(WIDTH))


@case()
def positions_that_bfloat16_holds_exactly():
    return cast_whole(lambda m: m.at.float()[:, None] * frequencies(), at=torch.arange(256.0))


@case()
def table_of_sines_is_cast_with_the_model():
    sines = (torch.arange(4000)[:, None] * frequencies()).sin()
    return cast_whole(lambda m: m.table.float(), table=sines)
