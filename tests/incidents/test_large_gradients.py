"""A replay runs backward from the true gradient of the logits, although that was not held."""

import weakref

import pytest
import torch
from crossing import slow
from faulty import BAD_SAMPLE, BAD_STEP, Code, adam, watch
from torch import nn
from torch.nn import functional

import tensorvitals as vitals

VOCABULARY = 64
# The batch fits, and the logits' gradient does not.
SMALL = vitals.Incidents(hold_bytes=4096)


class NormalizedGradient(torch.autograd.Function):
    """Fails for a token without a gradient. A constant in its place passes."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm(dim=-1, keepdim=True)


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def language_model(middle=lambda _, x: NormalizedGradient.apply(x)):
    def forward(m, ids, labels=None):
        logits = m.head(m.middle(m.embedding(ids)))
        return logits if labels is None else (loss_of(logits, labels), logits)

    torch.manual_seed(0)
    layers = {"embedding": nn.Embedding(VOCABULARY, 8), "head": nn.Linear(8, VOCABULARY)}
    return Code(forward, middle=Code(middle), **layers)


def tokens(step):
    ids = torch.randint(VOCABULARY, (8, 6), generator=torch.Generator().manual_seed(step))
    labels = ids.roll(1)
    if step == BAD_STEP:
        labels[BAD_SAMPLE, 2] = -100
    return ids, labels


def loss_outside(model, step):
    ids, labels = tokens(step)
    (loss_of(model(ids), labels) / 4).backward()


def loss_in_place(model, step):
    ids, labels = tokens(step)
    logits = model(ids)
    logits /= 2
    loss_of(logits, labels).backward()


def loss_inside(model, step):
    model(*tokens(step))[0].backward()


def loss_inside_without_source(model, step):
    eval("model(*tokens(step))[0].backward()", {"tokens": tokens, "model": model, "step": step})


def loss_without_source(model, step):
    ids, labels = tokens(step)
    eval("loss_of(model(ids), labels).backward()", {"loss_of": loss_of, **locals()})


def finding_of(backward, **options):
    optimizer = adam(model := language_model())
    with watch(model, optimizer, **{"incidents": SMALL} | options) as run:
        for step in range(BAD_STEP + 1):
            optimizer.zero_grad()
            backward(model, step)
            optimizer.step()
    [finding] = run.findings
    return finding


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("backward", "every"),
    [
        (loss_outside, 16),
        slow(loss_in_place, 1),
        slow(loss_inside, 1),
        (loss_inside_without_source, 1),
    ],
)
@pytest.mark.parametrize("sandbox", ["process", slow("child")])
def test_a_nan_that_only_the_true_gradient_gives_is_traced(backward, every, sandbox, request):
    if sandbox == "process":
        request.getfixturevalue("without_fork")
    finding = finding_of(backward, every=every, on_fault="skip")
    assert (finding.where, finding.op) == ("middle", "normalized_gradient")
    assert "gradient / gradient.norm" in finding.message
    assert finding.samples == [BAD_SAMPLE]
    assert vitals.replay(finding.incident, language_model()).op == finding.op
    assert vitals.replay(finding.incident, language_model(lambda _, x: x * 1)) is None


@pytest.mark.slow
def test_an_incident_of_the_module_alone_has_its_true_gradient(without_fork):
    finding = finding_of(loss_outside, incidents=vitals.Incidents(hold_bytes=4096, max_bytes=12000))
    assert vitals.replay(finding.incident, language_model()).op == "normalized_gradient"


def test_a_gradient_that_cannot_be_computed_again_is_named_as_the_reason(without_fork):
    finding = finding_of(loss_without_source)
    assert (finding.where, finding.op) == ("middle", None)
    assert "could not be computed again" in finding.message


def test_the_gradient_is_freed_as_early_as_without_watching():
    optimizer = adam(model := language_model())
    gradients, alive = [], []
    model.embedding.weight.register_hook(lambda _: alive.append(gradients[-1]() is not None))
    with watch(model, optimizer, incidents=SMALL):
        ids, labels = tokens(0)
        logits = model(ids)
        logits.register_hook(lambda g: gradients.append(weakref.ref(g.untyped_storage())))
        loss_of(logits, labels).backward()
    assert alive == [False]
