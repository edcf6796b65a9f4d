"""What `Step.supervision` says, against the gradient that reaches the logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorvitals as vitals
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.supervision.targets import IGNORED

ROWS, LENGTH, WORDS = 3, 9, 20
pytestmark = pytest.mark.usefixtures("steps")


@pytest.fixture
def steps(monkeypatch):
    """The steps of the runs that the test starts."""
    from tensorvitals.capture.watcher import Watcher

    seen = []

    class Collector(StepListener):
        def before_step(self, step):
            step.inspects_loss |= step.number == 6
            seen.append(step)

    attach = Watcher.attach
    monkeypatch.setattr(Watcher, "attach", lambda self, more: attach(self, [*more, Collector()]))
    return seen


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 8)
        self.mix = nn.Linear(8, 8)
        self.head = nn.Linear(8, WORDS)

    def hidden(self, input_ids):
        return self.mix(self.embed(input_ids)).tanh()

    def forward(self, input_ids):
        return self.head(self.hidden(input_ids))


def batch():
    ids = torch.randint(WORDS, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[0, :4] = IGNORED
    labels[2, 7:] = IGNORED
    return ids, labels


def next_labels(labels):
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def train(model, loss_of, tmp_path, count=1, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with vitals.watch(model, optimizer, dir=tmp_path, audit=False, **options):
        for _ in range(count):
            optimizer.zero_grad()
            loss_of().backward()
            optimizer.step()


def sliced(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def per_sequence(logits, labels):
    losses = F.cross_entropy(logits.transpose(1, 2), next_labels(labels), reduction="none")
    return (losses.sum(1) / (next_labels(labels) >= 0).sum(1)).mean()


def gathered(logits, labels):
    picked = logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))
    return -(picked[..., 0] * (labels[:, 1:] >= 0)).sum() / 7


def negated_and_smoothed(logits, labels):
    """As the label smoother of transformers does it."""
    losses = -logits[:, :-1].log_softmax(-1)
    picked = losses.gather(-1, labels[:, 1:, None].clamp(min=0))
    both = 0.8 * picked + 0.2 * losses.sum(-1, keepdim=True) / WORDS
    return both.masked_fill(labels[:, 1:, None] < 0, 0).sum()


def minus_logsumexp(logits, labels):
    picked = logits.gather(2, next_labels(labels)[..., None].clamp(min=0)).squeeze(2)
    return (logits.logsumexp(-1) - picked)[next_labels(labels) >= 0].mean()


def selected(logits, labels):
    keep = next_labels(labels) >= 0
    return F.cross_entropy(logits[keep], next_labels(labels)[keep])


def chunked(logits, labels):
    pairs = zip(logits.split(4, 1), next_labels(labels).split(4, 1), strict=True)
    return sum(F.cross_entropy(x.flatten(0, 1), y.flatten(), reduction="sum") for x, y in pairs)


def by_row(logits, labels):
    pairs = zip(logits, next_labels(labels), strict=True)
    return sum(F.nll_loss(x.log_softmax(-1), y) for x, y in pairs)


def one_hot_smoothed(logits, labels):
    targets = next_labels(labels)
    wanted = 0.8 * F.one_hot(targets.clamp(min=0), WORDS) + 0.2 / WORDS
    return -(wanted * logits.log_softmax(-1)).sum(-1)[targets >= 0].mean()


def indexed(logits, labels):
    rows, positions = (next_labels(labels) >= 0).nonzero().T
    picked = logits.log_softmax(-1)[rows, positions, next_labels(labels)[rows, positions]]
    return (picked * (rows - 0.5)).sum()


LOSSES = {
    "mean": sliced,
    "sum": lambda x, y: sliced(x, y, reduction="sum") / 5,
    "smoothed": lambda x, y: sliced(x, y, label_smoothing=0.2),
    "class weights": lambda x, y: sliced(x, y, weight=torch.linspace(1, 3, WORDS)),
    "own ignore_index": lambda x, y: sliced(x, y.masked_fill(y < 0, 77), ignore_index=77),
    "classes second": lambda x, y: F.cross_entropy(x.permute(0, 2, 1)[..., :-1], y[:, 1:]),
    "per sequence": per_sequence,
    "gathered": gathered,
    "minus logsumexp": minus_logsumexp,
    "negated and smoothed": negated_and_smoothed,
    "selected": selected,
    "chunked": chunked,
    "by row": by_row,
    "one-hot and smoothed": one_hot_smoothed,
    "indexed": indexed,
}


@pytest.mark.parametrize("name", LOSSES)
def test_targets_and_weights_give_the_gradient_of_the_logits(name, steps, tmp_path):
    model = Decoder()
    ids, labels = batch()
    defer = name in ("selected", "smoothed")
    train(model, lambda: LOSSES[name](model(ids), labels), tmp_path, defer=defer)

    (seen,) = steps[0].supervision
    assert (seen.call, seen.head, seen.start, seen.offset) == (0, "head", 0, 1)
    assert torch.equal(seen.targets, next_labels(labels))
    assert torch.equal(seen.tokens, ids)
    logits = model(ids)
    (gradient,) = torch.autograd.grad(LOSSES[name](logits, labels), logits)
    wanted = F.one_hot(seen.targets.clamp(min=0), WORDS).float()
    wanted = 0.8 * wanted + 0.2 / WORDS if "smoothed" in name else wanted
    torch.testing.assert_close(seen.weights[..., None] * (logits.softmax(-1) - wanted), gradient)


def test_every_micro_batch_of_an_inspected_step_is_read(steps, tmp_path):
    model = Decoder()
    ids, labels = batch()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    with vitals.watch(model, optimizer, dir=tmp_path, audit=False):
        for _ in range(9):
            optimizer.zero_grad()
            for rows in (slice(0, 1), slice(1, 3)):
                scaler.scale(sliced(model(ids[rows]), labels[rows]) / 2).backward()
            scaler.step(optimizer)
            scaler.update()

    assert [step.number for step in steps if step.supervision] == [0, 1, 2, 3, 4, 6, 8]
    assert [(s.call, len(s.targets)) for s in steps[6].supervision] == [(0, 1), (1, 2)]
    assert [float(s.weights.sum()) for s in steps[6].supervision] == pytest.approx([0.5, 0.5])


def test_sequence_first_tensors_are_given_as_rows(steps, tmp_path):
    model = Decoder()
    ids, labels = batch()
    targets = next_labels(labels)
    train(model, lambda: F.cross_entropy(model(ids.T).flatten(0, 1), targets.T.flatten()), tmp_path)

    (seen,) = steps[0].supervision
    assert seen.is_sequence_first
    assert seen.offset == 1
    assert torch.equal(seen.targets, targets)
    assert torch.equal(seen.tokens, ids)


@pytest.mark.parametrize(("prefix", "first", "start"), [(3, 0, 3), (0, 2, -2)])
def test_start_is_the_position_of_the_first_token(prefix, first, start, steps, tmp_path):
    class Model(Decoder):
        def forward(self, input_ids):
            hidden = torch.cat([torch.ones(ROWS, prefix, 8), self.hidden(input_ids)], 1)
            return self.head(hidden[:, first:])

    model = Model()
    ids, labels = batch()
    train(model, lambda: sliced(model(ids)[:, prefix:], labels[:, first:]), tmp_path)

    (seen,) = steps[0].supervision
    assert (seen.start, seen.offset) == (start, 1)
    assert torch.equal(seen.targets[:, prefix:], next_labels(labels)[:, first:])


def test_a_classifier_has_one_target_for_each_row(steps, tmp_path):
    class Classifier(Decoder):
        def forward(self, input_ids):
            return self.head(self.hidden(input_ids)[:, 0])

    model = Classifier()
    classes = torch.tensor([4, 0, 7])
    train(model, lambda: F.cross_entropy(model(batch()[0]), classes), tmp_path)

    (seen,) = steps[0].supervision
    assert (seen.head, seen.tokens, seen.offset) == ("head", None, None)
    assert torch.equal(seen.targets, classes)


def test_a_gradient_with_respect_to_probabilities_is_not_taken_for_a_weight(steps, tmp_path):
    model = nn.Linear(4, 3)
    classes = torch.tensor([[0], [2]])
    x = torch.ones(2, 4)
    train(model, lambda: -model(x).softmax(1).gather(1, classes).log().mean(), tmp_path)

    (seen,) = steps[0].supervision
    assert seen.targets.tolist() == [0, 2]
    assert seen.weights is None


def test_picking_a_q_value_is_not_supervision(steps, tmp_path):
    model = nn.Linear(4, 3)
    actions = torch.tensor([[0], [2]])
    train(model, lambda: model(torch.ones(2, 4)).gather(1, actions).square().mean(), tmp_path)

    assert steps[0].supervision == []


@pytest.mark.parametrize("returns_logits", [True, False])
@pytest.mark.parametrize("shifts", [True, False])
def test_a_hidden_loss_falls_back_on_the_labels(shifts, returns_logits, steps, tmp_path):
    runs = []

    def loss_of(logits, labels):
        runs.append(1)
        targets = next_labels(labels) if shifts else labels
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    class Model(Decoder):
        def forward(self, input_ids, labels):
            logits = super().forward(input_ids)
            loss = checkpoint(loss_of, logits, labels, use_reentrant=False)
            return loss, logits if returns_logits else None

    torch.manual_seed(0)
    model = Model()
    ids, labels = batch()
    train(model, lambda: model(ids, next_labels(labels))[0], tmp_path)

    (seen,) = steps[0].supervision
    assert len(runs) == 2
    assert seen.is_paired == returns_logits
    assert seen.offset == (2 if shifts and returns_logits else 1)
