"""Other ways to get labels wrong, and healthy trainings that resemble them."""

import pytest
import torch
import torch.nn.functional as F
from audit.test_labels import (
    BOS,
    DECLARED,
    EOS,
    FIRST,
    KINDS,
    LENGTH,
    NEWLINE,
    PAD,
    PLACE,
    ROWS,
    WIDTH,
    WORDS,
    Model,
    found,
    loss_at,
    padded,
    train,
    words,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorvitals as vitals
from tensorvitals.analysis.checklist import checklist
from tensorvitals.capture.supervision.targets import IGNORED

SHIFT = [("label_shift", "warning")]
SHIFT_NOTE = [("label_shift", "note")]
END = [("unlearnable_token", "warning")]
END_NOTE = [("unlearnable_token", "note")]
PADDING = [("padding_leak", "warning")]
PADDING_NOTE = [("padding_leak", "note")]
CASES = []


def case(expected, *arguments, is_slow=True):
    """Register a function that returns a model and its loss, with the findings that it must get."""

    def register(build):
        name = "-".join([build.__name__, *map(str, arguments)])
        marks = [pytest.mark.slow] * is_slow
        CASES.append(pytest.param(lambda: build(*arguments), expected, id=name, marks=marks))
        return build

    return register


def attend(x, is_causal=True):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=is_causal)[:, 0]


class Custom(Model):
    """A model whose hidden states are `body(model, embeddings)`."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.extra = nn.Linear(WIDTH, WIDTH)

    def forward(self, input_ids):
        return self.head(self.body(self, self.embed(input_ids)))


def on_words(model, offset):
    return model, lambda: loss_at(offset, model(ids := words()), ids)


def on_texts(model, texts):
    """`texts` returns the ids, the attention mask or None, and which tokens are labels."""

    def loss_of():
        ids, real, is_label = texts()
        return loss_at(1, model(ids, real), ids.masked_fill(~is_label, IGNORED))

    return model, loss_of


def one_hot(logits, targets):
    return F.cross_entropy(logits, F.one_hot(targets, WORDS).float(), label_smoothing=0.1)


def kl(logits, targets):
    return F.kl_div(logits.log_softmax(1), F.one_hot(targets, WORDS).float(), reduction="sum")


def indexed(logits, targets):
    return -logits.log_softmax(1)[torch.arange(len(targets)), targets].mean()


def indexed_probabilities(logits, targets):
    return -logits.softmax(1)[torch.arange(len(targets)), targets].log().mean()


@case(SHIFT, "one_hot", 2, is_slow=False)
@case(SHIFT, "kl", 0)
@case(SHIFT, "indexed", 2)
@case(SHIFT, "indexed_probabilities", 0)
@case([], "one_hot", 1)
@case([], "indexed", 1)
def other_loss(name, offset):
    model = Model()

    def loss_of():
        logits = model(ids := words())[:, : LENGTH - offset]
        return globals()[name](logits.flatten(0, 1), ids[:, offset:].flatten())

    return model, loss_of


@case(SHIFT, "aligned", is_slow=False)
@case(SHIFT, "requires grad")
@case(SHIFT_NOTE, "shifted")
def adapter_on_frozen_embeddings(form):
    def body(model, x):
        x = F.pad(x[:, :-1], (0, 0, 1, 0)) if form == "shifted" else x
        x = x.requires_grad_() if form == "requires grad" else x
        return x + attend(model.mix(F.layer_norm(x, [WIDTH])))

    model = Custom(body).requires_grad_(False)
    model.mix.requires_grad_()
    return on_words(model, 0)


@case(SHIFT, False)
@case(SHIFT_NOTE, True)
def checkpointed_attention(is_reentrant):
    def block(x):
        mask = PLACE[:, None] >= PLACE
        return x + F.scaled_dot_product_attention(x, x, x, mask)

    model = Custom(lambda _, x: checkpoint(block, x, use_reentrant=is_reentrant))
    model.is_causal = True
    return on_words(model, 0)


@case(SHIFT)
def identical_rows():
    model = Model()
    return model, lambda: loss_at(0, model(ids := words()[:1].repeat(ROWS, 1)), ids)


@case(SHIFT)
def rnn_on_frozen_embeddings():
    model = Model("rnn")
    model.embed.requires_grad_(False)
    return on_words(model, 0)


@case(SHIFT_NOTE, "state")
@case(SHIFT_NOTE, "input")
def autoencoder_on_frozen_embeddings(latent_as):
    def body(model, x):
        latent = model.encoder(x)[1]
        if latent_as == "state":
            return model.decoder(torch.zeros(ROWS, LENGTH, 1), latent)[0]
        return model.decoder(latent[0, :, None].expand_as(x) + PLACE[:, None])[0]

    model = Custom(body)
    model.embed.requires_grad_(False)
    model.encoder = nn.GRU(WIDTH, WIDTH, batch_first=True)
    model.decoder = nn.GRU(1 if latent_as == "state" else WIDTH, WIDTH, batch_first=True)
    return on_words(model, 0)


@case(SHIFT, 0)
@case([], 1)
@case(SHIFT, 2)
def captioner(offset):
    def body(model, x):
        x = torch.cat([model.extra(torch.randn(ROWS, 3, WIDTH)), x], 1)
        return (x + attend(model.mix(x)))[:, 3:]

    return on_words(Custom(body), offset)


@case([])
def start_vector_before_the_embeddings():
    def body(model, x):
        x = torch.cat([model.extra.bias.expand(ROWS, 1, -1), x], 1)[:, :-1]
        return x + attend(x)

    return on_words(Custom(body), 0)


@case([], True)
@case([], False)
def masks_its_own_embeddings(is_causal):
    def body(model, x):
        x = x * (torch.rand(ROWS, LENGTH, 1) > 0.3)
        return x + attend(x, is_causal)

    return on_words(Custom(body), 0)


@case([], is_slow=False)
def trigram_model():
    model = Custom(lambda model, x: (model.extra(x[:, :-2]) + model.mix(x[:, 1:-1])).tanh())
    return model, lambda: F.cross_entropy(model(ids := words()).mT, ids[:, 2:])


@case(SHIFT_NOTE)
def medusa_head_that_shares_the_frozen_head():
    model = Custom(lambda model, x: (h := attend(x)) + F.silu(model.extra(h)))
    model.requires_grad_(False).extra.requires_grad_()
    return on_words(model, 2)


@case(SHIFT_NOTE, "checkpointed")
@case(SHIFT_NOTE, "distilled")
def later_token_beside_a_loss_that_is_not_read(form):
    model = Model()
    model.later = nn.Linear(WORDS, WORDS)

    def loss_of():
        logits = model(ids := words())
        if form == "distilled":
            main = F.cross_entropy(logits.mT, torch.randn_like(logits).softmax(-1).mT)
        else:
            main = checkpoint(loss_at, 1, logits, ids, use_reentrant=False)
        return main + loss_at(2, model.later(logits), ids)

    return model, loss_of


@case(END_NOTE, is_slow=False)
def separator_after_the_end_of_a_turn():
    def texts():
        ids, real = padded(PAD, NEWLINE, EOS)
        return ids, real, real & (ids != EOS)

    return on_texts(Model(**DECLARED), texts)


@case([])
def second_end_token_after_a_newline():
    def texts():
        ids, real = padded(PAD, BOS, NEWLINE, EOS)
        return ids, real, real & (ids != EOS)

    return on_texts(Model(eos_token_id=[BOS, EOS]), texts)


@case(END_NOTE, True)
@case(END, False)
def packed_documents_with_a_masked_end_token(is_bos):
    def texts():
        ids = words()
        ids[:, 0 if is_bos else 2 :: 4] = EOS
        return ids, None, ids != EOS

    return on_texts(Model(eos_token_id=EOS), texts)


@case([])
def one_padding_token_and_no_mask():
    def texts():
        ids = words().masked_fill(PLACE == LENGTH - 1, PAD)
        return ids, None, ids != PAD

    return on_texts(Model(pad_token_id=PAD), texts)


@case(END_NOTE, False, is_slow=False)
@case(END, True)
def masked_token_in_the_last_place(is_declared_end):
    def texts():
        ids = words().masked_fill(PLACE == LENGTH - 1, EOS)
        return ids, None, ids != EOS

    return on_texts(Model(**DECLARED) if is_declared_end else Model(), texts)


@case(END)
def end_token_masked_by_id_under_left_padding():
    def texts():
        real = torch.randint(5, (ROWS, 1)) <= PLACE
        ids = words().masked_fill(~real | (PLACE == LENGTH - 1), EOS)
        return ids, real, ids != EOS

    return on_texts(Model(), texts)


@case(PADDING_NOTE, "padding_idx")
@case(PADDING_NOTE, "end token")
def tutorial_that_trains_on_padding(known_as):
    model = Model(pad_token_id=EOS, eos_token_id=EOS) if known_as == "end token" else Model()
    model.embed.padding_idx = EOS

    def texts():
        ids = padded(EOS)[0]
        return ids, None, ids >= 0

    return on_texts(model, texts)


@case([], 2)
@case([], 3)
def small_vocabulary_with_a_default_config(size):
    def texts():
        ids = torch.randint(size, (64, 6))
        return ids, None, ids >= 0

    return on_texts(Model(**DECLARED), texts)


@case([], is_slow=False)
def padding_with_a_class_weight_of_zero():
    model = Model()

    def loss_of():
        ids, real = padded(PAD, EOS)
        weight = (torch.arange(WORDS) != PAD).float()
        return F.cross_entropy(model(ids, real)[:, :-1].mT, ids[:, 1:], weight)

    return model, loss_of


@case([])
def tagger_whose_mask_is_true_at_padding():
    model = Model()

    def loss_of():
        ids, real = padded(PAD, EOS)
        tags = (torch.rand(ROWS, LENGTH) < 0.02).long()
        return loss_at(0, model(ids, ~real), tags.masked_fill(~real, IGNORED))

    return model, loss_of


@case([], True)
@case(PADDING, False)
def policy_gradient(is_masked):
    model = Model()

    def loss_of():
        ids, real = padded(PAD, EOS)
        picked = model(ids, real)[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        mask = (real | (not is_masked))[:, 1:] & (PLACE[1:] > 2)
        return -(picked * torch.randn(ROWS, 1) * mask).sum() / mask.sum()

    return model, loss_of


@pytest.mark.parametrize(("build", "expected"), CASES)
def test_faults_are_told_from_what_resembles_them(build, expected, tmp_path):
    torch.manual_seed(0)
    assert found(train(*build(), tmp_path, 3)) == expected


def statuses(run):
    checks = checklist(vitals.load(run.path)._reader, run.findings)
    return [check.status for check in checks if check.kind in KINDS]


def test_a_check_passes_only_if_it_could_have_failed(tmp_path):
    def texts():
        ids, real = padded(PAD, EOS)
        return ids, real, real

    complete = train(*on_texts(Model(), texts), tmp_path, 3)
    no_ends = train(*on_words(Model(), 1), tmp_path, 3)
    too_short = train(*on_words(Model(), 0), tmp_path, 1)

    assert statuses(complete) == ["passed"] * 3
    assert statuses(no_ends) == ["passed", "not applicable", "not applicable"]
    assert statuses(too_short) == ["not applicable"] * 3


@pytest.mark.slow
def test_deferred_labels_are_read_with_the_loss_and_not_after_it(tmp_path):
    model = Model()
    steps = iter(range(8))
    labels = words()

    def loss_of():
        labels.copy_(words())  # by now a direct read would see the next batch
        labels[:, : LENGTH if next(steps) == 6 else 3] = IGNORED
        return F.cross_entropy(model(words()).mT, labels)

    (finding,) = [f for f in train(model, loss_of, tmp_path, 8, defer=True).findings if f.is_alarm]

    assert "All labels of this batch are ignored" in finding.message


@pytest.mark.slow
def test_a_denoiser_of_long_runs_is_not_taken_for_a_language_model(tmp_path):
    model = Model("bidirectional")

    def loss_of():
        clean = words().repeat_interleave(40, 1)
        noisy = clean.masked_fill(torch.rand(clean.shape) < 0.03, PAD)
        return loss_at(0, model(noisy), clean)

    assert statuses(train(model, loss_of, tmp_path, 2))[0] == "not applicable"


@pytest.mark.slow
def test_losses_on_different_positions_are_counted_together(tmp_path):
    model = Model()

    def loss_of():
        logits = model(ids := words())
        parts = (ids.masked_fill(mask, IGNORED) for mask in (PLACE < 5, PLACE >= 5))
        return sum(loss_at(1, logits, labels) for labels in parts)

    counts = vitals.load(train(model, loss_of, tmp_path, 2).path).metrics(
        "optimizer/supervised_tokens"
    )
    assert counts["value"].to_pylist() == [ROWS * (LENGTH - 1)] * 2


@pytest.mark.slow
def test_interchangeable_tokens_of_a_frozen_head_are_not_reported(tmp_path):
    torch.manual_seed(0)
    model = Model()
    weight = model.head.weight.requires_grad_(False)
    weight[FIRST : FIRST + 4] = weight[FIRST] + 0.02 * torch.randn(4, WIDTH)

    def loss_of():
        ids = (12 + PLACE).repeat(32, 1)
        ids[:, 3::4] = torch.randint(FIRST, FIRST + 4, (32, 3))
        return loss_at(1, model(ids).mul(0.3), ids)

    assert found(train(model, loss_of, tmp_path, 70, rate=0.02)) == []
