"""Faults in a language model's labels, and healthy practices that resemble them."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from audit.experiment_cases import causal, fused
from audit.state_kit import findings_of, slow_after
from crossing import slow
from faults.kit import Net
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.checklist import checklist
from tensorvitals.capture.supervision.example import example_of
from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.store import RunReader

PAD, BOS, EOS, NEWLINE, FIRST, WORDS = 0, 1, 2, 3, 4, 24
ROWS, LENGTH, WIDTH = 8, 12, 16
PLACE = torch.arange(LENGTH)
KINDS = ("label_shift", "unlearnable_token", "padding_leak")


class Model(nn.Module):
    """A language model that mixes positions in one of several ways."""

    def __init__(self, mixer="causal", **special_ids):
        super().__init__()
        self.mixer = mixer
        self.config = SimpleNamespace(**special_ids)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=True) if "rnn" in mixer else None
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3) if mixer == "conv" else None
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.mix(self.mixed(input_ids)))

    def mixed(self, ids):
        if self.mixer == "shifts ids":
            ids = F.pad(ids[:, :-1], (1, 0), value=BOS)
        if self.mixer == "masks ids":
            ids = ids.masked_fill(PLACE % 3 == 0, PAD)
        x = self.embed(ids)
        if self.mixer == "shifts embeddings":
            x = F.pad(x[:, :-1], (0, 0, 1, 0))
        if self.mixer == "rnn after pooling":
            x = x.mean(1, keepdim=True).expand_as(x)
        if self.rnn is not None:
            return self.rnn(x)[0]
        if self.conv is not None:
            return self.conv(F.pad(x.transpose(1, 2), (2, 0))).transpose(1, 2)
        if self.mixer == "softmax":
            scores = (x @ x.mT).masked_fill(PLACE[:, None] < PLACE, -torch.inf)
            return x + scores.softmax(-1) @ x
        q = x[:, None]
        is_causal = self.mixer not in ("bidirectional", "masks ids")
        return x + F.scaled_dot_product_attention(q, q, q, is_causal=is_causal)[:, 0]


def words():
    return torch.randint(FIRST, WORDS, (ROWS, LENGTH))


def padded(pad, *ending):
    """Return texts of varied length with `ending`, and which tokens are not padding."""
    ids = words()
    ids[:, 0] = BOS
    lengths = torch.randint(4, LENGTH - 3, (ROWS, 1))
    for after, token in enumerate(ending):
        ids = ids.masked_fill(lengths + after == PLACE, token)
    real = lengths + len(ending) > PLACE
    return ids.masked_fill(~real, pad), real


def loss_at(offset, logits, labels):
    targets = F.pad(labels, (-offset, offset), value=IGNORED)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(model, loss_of, tmp_path, steps=5, rate=1e-3, audit=False, **options):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    with vitals.watch(model, optimizer, dir=tmp_path, audit=audit, **options) as run:
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of().backward()
            optimizer.step()
    return run


def found(run, kinds=KINDS):
    return [(f.kind, f.severity) for f in run.findings if f.kind in kinds]


@pytest.mark.parametrize(
    ("mixer", "offset", "severity"),
    [
        ("causal", 1, None),
        ("causal", 2, "warning"),
        ("causal", 0, "warning"),
        ("softmax", 0, "warning"),
        ("rnn", 0, "warning"),
        ("conv", 0, "warning"),
        ("causal", -1, "warning"),
        ("bidirectional", -1, "note"),
        ("bidirectional", 0, "note"),
        ("shifts ids", 0, None),
        ("shifts ids", 1, "warning"),
        ("shifts embeddings", 0, None),
        ("masks ids", 0, None),
        ("rnn after pooling", 0, None),
    ],
)
def test_labels_must_be_shifted_once(mixer, offset, severity, tmp_path):
    model = Model(mixer)
    run = train(model, lambda: loss_at(offset, model(ids := words()), ids), tmp_path, 3)

    assert found(run, ["label_shift"]) == ([("label_shift", severity)] if severity else [])


@pytest.mark.parametrize("mixer", slow_after(1, ["causal", "softmax", "rnn"]))
@pytest.mark.parametrize("is_sequence_first", [False, True])
def test_labels_must_be_shifted_along_the_sequence(mixer, is_sequence_first, tmp_path):
    model = Model(mixer)
    if is_sequence_first:
        model = Net(lambda m, ids: m.inner(ids.T).transpose(0, 1), inner=model)

    def loss_of():
        ids = words().T if is_sequence_first else words()
        return F.cross_entropy(model(ids)[:-1].flatten(0, 1), ids[1:].flatten())

    run = train(model, loss_of, tmp_path, 3)
    checks = {check.kind: check.status for check in checklist(RunReader(run.path), run.findings)}

    assert checks["label_shift"] == ("passed" if is_sequence_first else "failed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mixer", "severity"),
    [
        ("causal", "warning"),
        ("bidirectional", "note"),
        ("shifts embeddings", "note"),
    ],
)
def test_an_experiment_shows_whether_a_compiled_model_can_copy(mixer, severity, tmp_path):
    model = torch.compile(Model(mixer), backend="aot_eager")
    run = train(model, lambda: loss_at(0, model(ids := words()), ids), tmp_path, audit=True)

    assert found(run, ["label_shift"]) == [("label_shift", severity)]


def test_a_head_for_later_tokens_beside_one_for_the_next_is_not_reported(tmp_path):
    model = Model()
    model.later = nn.Linear(WORDS, WORDS)

    def loss_of():
        logits = model(ids := words())
        return loss_at(1, logits, ids) + loss_at(2, model.later(logits), ids)

    assert found(train(model, loss_of, tmp_path, 3)) == []


@pytest.mark.parametrize("period", slow_after(1, [4, 16, 100]))
def test_steps_may_alternate_between_offsets(period, tmp_path):
    model = Model()
    offsets = iter(1 if step % period == 0 else 2 for step in range(1, 99))
    optimizer = torch.optim.Adam(model.parameters())
    with vitals.watch(model, optimizer, dir=tmp_path, audit=False) as run:
        for _ in range(min(period + 2, 18)):
            optimizer.zero_grad()
            loss_at(next(offsets), model(ids := words()), ids).backward()
            optimizer.step()
        early = [(f.severity, f.step) for f in run.findings]

    assert early == [("warning", 1)] * (period == 100)
    assert len(run.findings) == len(early)


@pytest.mark.parametrize(
    ("first_stage", "later", "severities"),
    [
        (20, 1, []),
        slow(20, 3, []),
        slow(90, 1, []),
        slow(170, 1, []),
        slow(20, 2, ["warning"]),
    ],
)
def test_a_later_stage_clears_labels_that_skipped_a_token(first_stage, later, severities, tmp_path):
    model = Model()
    offsets = iter([2] * first_stage + [later] * 14)
    run = train(
        model,
        lambda: loss_at(next(offsets), model(ids := words()), ids),
        tmp_path,
        first_stage + 14,
    )

    assert [finding.severity for finding in findings_of(run, "label_shift")] == severities


def test_a_head_for_later_tokens_beside_an_idle_one_is_a_note(tmp_path):
    model = Net(
        lambda m, ids: m.later(m.inner.mixed(ids)), inner=Model(), later=nn.Linear(WIDTH, WORDS)
    )
    run = train(model, lambda: loss_at(2, model(ids := words()), ids), tmp_path, 3)

    assert found(run) == [("label_shift", "note")]


@pytest.mark.slow
@pytest.mark.parametrize("alternates", [False, True])
def test_steps_may_alternate_between_offsets_under_a_fused_loss(alternates, tmp_path):
    model, _ = fused(causal())
    shifts = iter([1, 1, 1, 1 - alternates, 1])

    def loss_of():
        shift = next(shifts)
        ids = words() % 20
        return model(ids, F.pad(ids, (-shift, shift), value=IGNORED))

    run = train(model, loss_of, tmp_path, audit=True)

    assert found(run, ["label_shift"]) == [("label_shift", "warning")] * (not alternates)


def test_a_head_for_later_tokens_on_a_frozen_model_is_a_note(tmp_path):
    model = Model().requires_grad_(False)
    model.later = nn.Linear(WORDS, WORDS)
    run = train(model, lambda: loss_at(2, model.later(model(ids := words())), ids), tmp_path, 3)

    assert found(run) == [("label_shift", "note")]


def test_data_in_which_several_offsets_fit_is_not_reported(tmp_path):
    model = Model()

    def loss_of():
        ids = words()[:, :2].repeat(1, LENGTH // 2)
        return loss_at(3, model(ids), ids)

    assert found(train(model, loss_of, tmp_path, 3)) == []


def by_id(ids, real):
    return ids != EOS


def by_mask(ids, real):
    return real


def all_but_last(ids, real):
    return F.pad(real[:, 1:], (0, 1))


def everything(ids, real):
    return torch.ones_like(real)


END = [("unlearnable_token", "warning")]
PADDING = [("padding_leak", "warning")]
DECLARED = {"eos_token_id": EOS, "pad_token_id": PAD}
# The padding id, the ending, what is a label, whether there is a mask, and the declared ids.
COLLATORS = {
    "pad is eos, masked by id": (EOS, [EOS], by_id, True, {}, END),
    "mask off by one": (PAD, [EOS], all_but_last, True, {}, END),
    "mask off by one, no mask passed": (PAD, [EOS], all_but_last, False, DECLARED, END),
    "eos only as padding": (EOS, [], by_id, True, DECLARED, [("unlearnable_token", "note")]),
    "pad is eos, masked by position": (EOS, [EOS], by_mask, True, DECLARED, []),
    "newline after eos": (PAD, [EOS, NEWLINE], all_but_last, True, {}, []),
    "no end token, no mask passed": (PAD, [], by_mask, False, {}, []),
    "prompt masked": (PAD, [EOS], lambda ids, real: real & (PLACE > 3), True, DECLARED, []),
    "first pad as the end": (EOS, [], lambda ids, real: real.roll(1, 1), True, DECLARED, []),
    "padding trained on": (PAD, [EOS], everything, True, {}, PADDING),
    "declared padding trained on": (PAD, [EOS], everything, False, DECLARED, PADDING),
    "repeated id trained on": (PAD, [EOS], everything, False, {}, [("padding_leak", "note")]),
}


@pytest.mark.parametrize("name", COLLATORS)
def test_the_end_token_is_a_label_and_padding_is_not(name, tmp_path):
    pad, ending, is_label, has_mask, declared, expected = COLLATORS[name]
    model = Model(**declared)

    def loss_of():
        ids, real = padded(pad, *ending)
        logits = model(ids, real.long() if has_mask else None)
        return loss_at(1, logits, ids.masked_fill(~is_label(ids, real), IGNORED))

    run = train(model, loss_of, tmp_path, 3, defer=name.startswith("pad"))

    assert found(run) == expected
    offline = [(f.kind, f.severity) for f in vitals.check(run.path) if f.kind in KINDS]
    assert offline == expected


@pytest.mark.slow
@pytest.mark.parametrize("pad", [PAD, EOS])
@pytest.mark.parametrize(("length", "severity"), [(1, "note"), (2, "warning")])
def test_answers_of_one_token_need_no_end_token(pad, length, severity, tmp_path):
    model = Model(eos_token_id=EOS)

    def loss_of():
        ids, real = padded(pad, EOS)
        end = real.sum(1, keepdim=True) - 1
        is_answer = (end - length <= PLACE) & (end > PLACE)
        return loss_at(1, model(ids, real.long()), ids.masked_fill(~is_answer, IGNORED))

    assert found(train(model, loss_of, tmp_path, 3)) == [("unlearnable_token", severity)]


@pytest.mark.parametrize(
    ("row", "is_frozen", "severity"),
    [
        ("mean", True, "warning"),
        ("copy", True, "warning"),
        ("small", True, "note"),
        ("own", True, None),
        ("mean", False, None),
    ],
)
def test_a_new_token_needs_a_trained_row_in_the_head(row, is_frozen, severity, tmp_path):
    model = Model()
    weight = model.head.weight.requires_grad_(not is_frozen).data
    rows = {"mean": weight[FIRST:].mean(0), "copy": weight[PAD], "small": weight[EOS] / 10}
    weight[:FIRST] = weight[:FIRST] if row != "mean" else rows["mean"]
    weight[EOS] = rows.get(row, weight[EOS]).clone()

    def loss_of():
        ids, real = padded(PAD, EOS)
        return loss_at(1, model(ids, real), ids.masked_fill(~real, IGNORED))

    run = train(model, loss_of, tmp_path, 3)

    assert found(run) == ([("unlearnable_token", severity)] if severity else [])


@pytest.mark.slow
@pytest.mark.parametrize("bias", [0.0, -200.0])
def test_a_label_that_stays_improbable_under_a_frozen_head_is_reported(bias, tmp_path):
    torch.manual_seed(0)
    model = Model()
    model.head = nn.Linear(WIDTH, WORDS).requires_grad_(False)
    model.head.bias[7] = bias

    def loss_of():
        ids = FIRST + (words()[:, :1] + PLACE) % 8
        return loss_at(1, model(ids).clamp(min=-20), ids)

    run = train(model, loss_of, tmp_path, 70, rate=0.03)

    assert found(run) == (END if bias else [])


@pytest.mark.parametrize("defer", [False, True])
def test_the_supervised_tokens_of_a_step_are_counted(defer, tmp_path):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    expected = [0] * 8
    with vitals.watch(model, optimizer, dir=tmp_path, audit=False, defer=defer) as run:
        for step in range(8):
            optimizer.zero_grad()
            for _ in range(2):
                ids, real = padded(PAD, EOS)
                expected[step] += int(real[:, 1:].sum())
                loss_at(1, model(ids, real), ids.masked_fill(~real, IGNORED)).backward()
            optimizer.step()

    counts = vitals.load(run.path).metrics("optimizer/supervised_tokens")
    assert counts["value"].to_pylist() == (expected[:5] if defer else expected)


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("is_empty", [True, False])
@pytest.mark.one_in(3)
def test_a_nan_from_a_batch_without_labels_is_called_that(is_empty, defer, tmp_path):
    model = Model()
    steps = iter(range(7))

    def loss_of():
        ids = words()
        is_faulty = next(steps) == 6
        labels = ids.masked_fill(torch.tensor(is_faulty and is_empty), IGNORED)
        total = F.cross_entropy(model(ids).mT[..., :-1], labels[:, 1:], reduction="sum")
        return total * (not is_faulty) / torch.tensor(0 if is_faulty else ids.numel())

    (finding,) = [f for f in train(model, loss_of, tmp_path, 7, defer=defer).findings if f.is_alarm]

    assert ("All labels of this batch are ignored" in finding.message) == is_empty
    assert ("drop the samples" in finding.advice) == is_empty


@pytest.mark.parametrize(
    ("period", "defer", "expected"),
    [(1, False, ["warning"]), (2, True, ["warning"]), (9, False, [])],
)
def test_frequent_batches_without_labels_are_reported(period, defer, expected, tmp_path):
    model = Model()
    steps = iter(range(18))

    def loss_of():
        ids = words()
        labels = ids.masked_fill(torch.tensor(next(steps) % period == 0), IGNORED)
        return F.cross_entropy(model(ids).mT[..., :-1], labels[:, 1:], reduction="sum") / 88

    findings = train(model, loss_of, tmp_path, 18, defer=defer).findings

    assert [f.severity for f in findings if "Batches have no labels" in f.message] == expected


def test_a_nan_from_an_empty_mask_is_called_that(tmp_path):
    model = Model()

    def loss_of():
        ids = words()
        losses = F.cross_entropy(model(ids).mT[..., :-1], ids[:, 1:], reduction="none")
        mask = torch.zeros_like(losses)
        return (losses * mask).sum() / mask.sum()

    (finding,) = train(model, loss_of, tmp_path, 1).findings

    assert "All labels of this batch are ignored" in finding.message


def test_an_example_shows_each_token_as_the_loss_sees_it():
    supervision = Supervision(
        call=0,
        head="head",
        targets=torch.tensor([[IGNORED, IGNORED, 8, EOS, IGNORED, IGNORED]]),
        tokens=torch.tensor([[BOS, 7, 8, EOS, PAD]]),
        real=torch.tensor([[True, True, True, True, False]]),
        start=1,
        offset=1,
    )

    assert [(t["id"], t["state"], t["target"]) for t in example_of(supervision)] == [
        (BOS, "masked", None),
        (7, "masked", 8),
        (8, "supervised", EOS),
        (EOS, "supervised", None),
        (PAD, "padded", None),
    ]
