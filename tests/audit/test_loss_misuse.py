"""Each of torch's losses, given the wrong kind of input and given the right one."""

import pytest
import torch
import torch.nn.functional as F
from audit.gradient_runs import alarms, training
from torch import nn

from tensorvitals.capture.autograd import loss_misuse, loss_targets
from tensorvitals.capture.autograd.walk import walk
from tensorvitals.torch_internals import unobserved

ROWS, LENGTH, CLASSES = 6, 7, 5
LABELS = torch.arange(ROWS) % CLASSES
TOKENS = torch.arange(ROWS * LENGTH).view(ROWS, LENGTH) % CLASSES
BINARY = (torch.arange(ROWS) % 2).float()
SIGNS = 2 * BINARY - 1
SCORES = torch.randn(ROWS, CLASSES, generator=torch.Generator().manual_seed(0))
SOFT = SCORES.softmax(1)
SOFT_TOKENS = F.one_hot(TOKENS, CLASSES) * 0.9 + 0.1 / CLASSES


def rows(width=CLASSES):
    return nn.Linear(3, width)(torch.randn(ROWS, 3))


def sequences(width=CLASSES):
    return nn.Linear(3, width)(torch.randn(ROWS, LENGTH, 3))


def maps():
    return nn.Conv2d(1, CLASSES, 1)(torch.randn(1, 1, ROWS, LENGTH))


def ctc(scores):
    return F.ctc_loss(scores.transpose(0, 1), TOKENS[:, :2] % 4 + 1, [LENGTH] * ROWS, [2] * ROWS)


def kl(scores, target=SOFT, **options):
    return F.kl_div(scores, target, reduction="batchmean", **options)


def flat(scores):
    return F.cross_entropy(scores.reshape(-1, CLASSES), TOKENS.flatten())


def both_ways(scores):
    return F.nll_loss(scores.log_softmax(0), LABELS) + F.nll_loss(scores.log_softmax(1), LABELS)


def by_hand(scores):
    return scores.logsumexp(1).mean() + F.nll_loss(scores, LABELS)


bce = F.binary_cross_entropy
with_logits = F.binary_cross_entropy_with_logits

# Each problem, with a loss that has it and the same loss mended.
PAIRS = [
    ("kl_without_log", lambda: kl(rows().softmax(1)), lambda: kl(rows().log_softmax(1))),
    ("kl_without_log", lambda: kl(rows()), lambda: kl(rows().softmax(1).log())),
    (
        "kl_without_log",
        lambda: kl(rows().softmax(1), SOFT.log(), log_target=True),
        lambda: kl(rows().log_softmax(1), SOFT.log(), log_target=True),
    ),
    (
        "kl_without_log",
        lambda: kl(rows().softmax(1), rows().softmax(1)),
        lambda: (SOFT - SCORES * rows().softmax(1)).sum(),
    ),
    (
        "softmax_twice",
        lambda: rows().softmax(1).logsumexp(-1).mean(),
        lambda: rows().logsumexp(-1).mean(),
    ),
    (
        "kl_log_target",
        lambda: kl(rows().log_softmax(1), log_target=True),
        lambda: kl(rows().log_softmax(1), SOFT * BINARY[:, None]),
    ),
    (
        "kl_targets_sum",
        lambda: kl(rows().log_softmax(1), SCORES.abs()),
        lambda: kl(rows().log_softmax(1), F.one_hot(LABELS) * SCORES.abs()),
    ),
    (
        "softmax_twice",
        lambda: F.cross_entropy(F.dropout(sequences().softmax(2)).mT, TOKENS),
        lambda: F.cross_entropy(rows().softmax(1) * SOFT * 2, LABELS),
    ),
    (
        "softmax_twice",
        lambda: F.cross_entropy(torch.native_dropout(rows().softmax(1), 0.1, True)[0], LABELS),
        lambda: F.cross_entropy(F.dropout(rows()), LABELS),
    ),
    (
        "sigmoid_twice",
        lambda: with_logits(F.dropout(rows().sigmoid()), SOFT),
        lambda: F.cross_entropy(rows().sigmoid() * 30, LABELS),
    ),
    (
        "kl_dim",
        lambda: kl(rows().log_softmax(0)),
        lambda: kl(maps().log_softmax(1), maps().detach().softmax(1)),
    ),
    (
        "softmax_twice",
        lambda: F.cross_entropy((rows().softmax(1) + rows().softmax(1)) / 2, LABELS),
        lambda: F.cross_entropy(rows() + rows().softmax(1), LABELS),
    ),
    (
        "softmax_twice",
        lambda: F.cross_entropy(rows().softmax(1) + 1e-8, LABELS),
        lambda: F.cross_entropy((rows().softmax(1) + 1e-8).log(), LABELS),
    ),
    (
        "sigmoid_twice",
        lambda: with_logits(rows().sigmoid().clamp(1e-6, 1 - 1e-6), SOFT),
        lambda: with_logits(rows().clamp(-9, 9), SOFT),
    ),
    ("ctc_without_log", lambda: ctc(sequences()), lambda: ctc(sequences().log_softmax(2))),
    (
        "ctc_without_log",
        lambda: ctc(sequences().softmax(2)),
        lambda: ctc(sequences().softmax(2).log()),
    ),
    (
        "softmax_dim",
        lambda: ctc(sequences().log_softmax(1)),
        lambda: ctc(sequences().transpose(1, 2).log_softmax(1).permute(0, 2, 1)),
    ),
    ("softmax_dim", lambda: F.nll_loss(rows().log_softmax(0), LABELS), lambda: both_ways(rows())),
    (
        "softmax_dim",
        lambda: F.nll_loss(sequences().log_softmax(1).flatten(0, 1), TOKENS.flatten()),
        lambda: F.nll_loss(sequences().log_softmax(-1).transpose(1, 2), TOKENS),
    ),
    (
        "softmax_dim",
        lambda: F.nll_loss(rows().log_softmax(0)[BINARY > 0], LABELS[:3]),
        lambda: F.nll_loss(rows(9).log_softmax(1)[:, :CLASSES], LABELS),
    ),
    ("nll_without_log", lambda: F.nll_loss(rows().sigmoid(), LABELS), lambda: by_hand(rows())),
    ("scrambled", lambda: flat(maps()), lambda: flat(maps().permute(0, 2, 3, 1))),
    (
        "scrambled",
        lambda: F.cross_entropy(sequences().view(ROWS, CLASSES, LENGTH), TOKENS),
        lambda: F.cross_entropy(rows(CLASSES * LENGTH).view(ROWS, CLASSES, LENGTH), TOKENS),
    ),
    (
        "scrambled",
        lambda: flat(sequences().transpose(1, 2)),
        lambda: F.cross_entropy(sequences()[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten()),
    ),
    (
        "scrambled",
        lambda: F.nll_loss(maps().log_softmax(1).view(-1, CLASSES), TOKENS.flatten()),
        lambda: F.cross_entropy(maps().view(CLASSES, -1), LABELS[:CLASSES]),
    ),
    (
        "one_class",
        lambda: F.cross_entropy(rows(1), BINARY[:, None]),
        lambda: F.cross_entropy(rows(1)[:1], LABELS[:1]),
    ),
    (
        "one_class",
        lambda: bce(rows(1).softmax(1)[:, 0], BINARY),
        lambda: bce(rows(2).softmax(1)[:, 0], BINARY),
    ),
    (
        "bce_without_sigmoid",
        lambda: bce(rows().clamp(0, 1), SOFT),
        lambda: bce(rows().sigmoid().clamp(1e-6, 1 - 1e-6), SOFT),
    ),
    (
        "never_negative",
        lambda: bce(rows().relu().sigmoid(), SOFT),
        lambda: bce(rows().softmax(1) @ torch.rand(CLASSES, CLASSES), SOFT),
    ),
    ("never_negative", lambda: with_logits(rows().relu(), SOFT), lambda: with_logits(rows(), SOFT)),
    (
        "sigmoid_twice",
        lambda: F.multilabel_soft_margin_loss(rows().sigmoid(), SOFT),
        lambda: F.multilabel_soft_margin_loss(rows(), SOFT),
    ),
    (
        "poisson_rate",
        lambda: F.poisson_nll_loss(F.softplus(rows()), SOFT),
        lambda: F.poisson_nll_loss(F.softplus(rows()), SOFT, log_input=False),
    ),
    (
        "broadcast",
        lambda: F.gaussian_nll_loss(rows(1), BINARY, rows(1).exp()),
        lambda: F.gaussian_nll_loss(rows(1), BINARY[:, None], rows(1).exp()),
    ),
    (
        "soft_targets_dim",
        lambda: F.cross_entropy(sequences(), SOFT_TOKENS),
        lambda: F.cross_entropy(sequences().mT, SOFT_TOKENS.mT),
    ),
    (
        "soft_targets_negative",
        lambda: F.cross_entropy(rows(), SCORES),
        lambda: -(rows().log_softmax(1) * (F.one_hot(LABELS) * SCORES)).sum(),
    ),
    (
        "soft_targets_sum",
        lambda: F.cross_entropy(rows(), (SCORES > 0).float()),
        lambda: F.cross_entropy(rows(), SOFT * BINARY[:, None], label_smoothing=0.0),
    ),
    (
        "binary_targets",
        lambda: with_logits(rows(1)[:, 0], SIGNS),
        lambda: (with_logits(rows(1)[:, 0], SIGNS, reduction="none") * BINARY).mean(),
    ),
    (
        "binary_targets",
        lambda: with_logits(rows(1)[:, 0], 255 * BINARY),
        lambda: with_logits(rows(1)[:, 0], SIGNS, weight=BINARY),
    ),
    *(
        ("zero_for_minus_one", lambda loss=loss: loss(BINARY), lambda loss=loss: loss(SIGNS))
        for loss in (
            lambda target: F.soft_margin_loss(rows(1)[:, 0], target),
            lambda target: F.hinge_embedding_loss(rows().norm(dim=1), target),
            lambda target: F.cosine_embedding_loss(rows(), rows(), target),
            lambda target: (1 - target * rows(1)[:, 0]).clamp(min=0).mean(),
        )
    ),
]


def problems(loss):
    with unobserved():
        suspects = list(loss_targets.suspects(list(walk([loss.grad_fn], 96))))
    found = [*loss_misuse.misuses([loss.grad_fn]), *(d for d, v in suspects if not v.isnan())]
    return {misuse["problem"] for misuse in found}


@pytest.mark.parametrize(("problem", "wrong", "right"), PAIRS, ids=[pair[0] for pair in PAIRS])
def test_the_graph_tells_a_misused_loss_from_its_look_alike(problem, wrong, right):
    assert problems(wrong()) == {problem}
    assert problems(right()) == set()


def partial_likelihood():
    risk = rows(1)[:, 0]
    at_risk = torch.ones(ROWS, ROWS).triu()
    return -((risk - (risk.exp() * at_risk).sum(1).log()) * BINARY).mean()


def false_negatives():
    return (F.one_hot(LABELS) * (torch.ones(ROWS, CLASSES) - rows().softmax(1))).sum()


def pooled_probabilities():
    return maps().softmax(1).logsumexp((2, 3)).mean()


def gradient_over_all_actions():
    advantages = SCORES - (SOFT * SCORES).sum(1, keepdim=True)
    return -(rows().log_softmax(1) * (SOFT * advantages)).sum()


@pytest.mark.parametrize(
    "loss", [partial_likelihood, false_negatives, pooled_probabilities, gradient_over_all_actions]
)
def test_a_loss_that_only_resembles_a_misuse_is_healthy(loss):
    assert problems(loss()) == set()


@pytest.mark.parametrize(
    ("spread", "expected"),
    [
        pytest.param(lambda p: (p - p.T).abs(), set(), id="transposed"),
        pytest.param(lambda p: (p - p.flatten()).triu().abs(), set(), id="each pair once"),
        pytest.param(lambda p: (p - rows(1).T).abs(), set(), id="a second draw"),
        pytest.param(lambda p: (p * p.T + 1) ** 2, set(), id="polynomial kernel"),
        pytest.param(lambda p: torch.cdist(p, p), set(), id="cdist"),
        pytest.param(F.pdist, set(), id="pdist"),
        pytest.param(lambda p: (p - p.mean()).abs(), {"broadcast"}, id="around the mean"),
        pytest.param(lambda p: (p - rows(1)).abs(), {"broadcast"}, id="consistency"),
        pytest.param(lambda p: p * rows(1)[:, 0], {"broadcast"}, id="a second accident"),
        pytest.param(lambda p: ((q := rows(1)) - q.T).abs(), {"broadcast"}, id="another output"),
    ],
)
def test_a_loss_that_also_pairs_the_predictions_broadcasts_on_purpose(spread, expected):
    p = rows(1)
    assert problems((p - BINARY).abs().mean() - 0.5 * spread(p).mean()) == expected


@pytest.mark.parametrize("defer", [False, True])
def test_wrong_targets_are_quoted_once_they_recur(tmp_path, defer):
    model = nn.Linear(3, 1)
    loss = lambda _: F.soft_margin_loss(model(torch.randn(ROWS, 3))[:, 0], BINARY)  # noqa: E731
    findings = training(tmp_path, model, loss, 4, defer=defer)
    assert alarms(findings) == [("loss_misuse", "")]
    assert "50% of the targets of soft_margin_loss are 0" in findings[0].message


def test_one_batch_without_negatives_is_not_a_misuse(tmp_path):
    model = nn.Linear(3, 1)

    def loss(step):
        return F.soft_margin_loss(model(torch.randn(ROWS, 3))[:, 0], SIGNS if step % 2 else BINARY)

    assert training(tmp_path, model, loss, 5) == []


@pytest.mark.parametrize(("last", "severity"), [(nn.Softmax(1), "note"), (nn.ReLU(), "warning")])
def test_nll_loss_on_probabilities_may_be_an_expected_accuracy(tmp_path, last, severity):
    model = nn.Sequential(nn.Linear(3, CLASSES), last)
    loss = lambda _: 1 + F.nll_loss(model(torch.randn(ROWS, 3)), LABELS)  # noqa: E731
    assert [f.severity for f in training(tmp_path, model, loss, 2)] == [severity]


def test_targets_that_may_be_weights_give_a_note(tmp_path):
    model = nn.Linear(3, CLASSES)
    loss = lambda _: F.cross_entropy(model(torch.randn(ROWS, 3)), 2 * SOFT)  # noqa: E731
    assert [(f.kind, f.severity) for f in training(tmp_path, model, loss, 4)] == [
        ("loss_misuse", "note")
    ]
