"""Checkpointing and torch.func, which run a model in ways of their own."""

import functools
import warnings

import pytest
import torch
from exact import same_bits
from torch import nn
from torch.utils import checkpoint
from training import (
    Net,
    Training,
    assert_faithful,
    assert_untouched,
    column,
    loss_of,
    plain_step,
)


def selective(function, x):
    save = [
        torch.ops.aten.addmm.default,
        torch.ops.aten.sum.dim_IntList,
        torch.ops.aten.abs.default,
    ]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, save)
    return checkpoint.checkpoint(function, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.usefixtures("either_engine")
@pytest.mark.parametrize(
    "call",
    [
        functools.partial(checkpoint.checkpoint, use_reentrant=True),
        functools.partial(checkpoint.checkpoint, use_reentrant=False),
        selective,
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_checkpointing_records_what_the_plain_model_would(call):
    def model(call):
        gate = Net(lambda m, x: x * x.abs().sum(1, keepdim=True))
        block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), gate, nn.Linear(4, 4), nn.Tanh())
        return Net(lambda m, x: call(m.block, m.stem(x)) * 2, stem=nn.Linear(4, 4), block=block)

    assert_faithful(model=lambda: model(call), twin={"model": lambda: model(lambda f, x: f(x))})


@pytest.mark.parametrize("reentrant", [True, False])
def test_layers_checkpointed_from_outside_the_model_are_recorded_as_training(reentrant):
    def step(t):
        x = t.batch().requires_grad_()
        t.loss = lambda: loss_of(
            checkpoint.checkpoint_sequential(t.model, 2, x, use_reentrant=reentrant)
        )
        return plain_step(t)

    recording = assert_untouched(step=step)
    for signal in ("output", "output_grad"):
        assert column(recording.stats("0", signal=signal), "step") == [0, 1, 2]


def test_per_sample_gradients_from_torch_func_are_bit_identical():
    def step(t):
        def loss(weights, x):
            return torch.func.functional_call(t.model, weights, x).square().sum()

        weights = {name: weight.detach() for name, weight in t.model.named_parameters()}
        per_sample = torch.func.vmap(torch.func.grad_and_value(loss), (None, 0))
        gradients, losses = per_sample(weights, t.batch())
        for name, weight in t.model.named_parameters():
            weight.grad = gradients[name].mean(0)
        t.optimizer.step()
        return losses.mean()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recording = assert_untouched(step=step)
    assert [str(w.message) for w in caught if "cannot read" not in str(w.message)] == []
    assert len(caught) <= 1
    assert column(recording.stats("0.weight", signal="weight_grad"), "step") == [0, 1, 2]


@pytest.mark.parametrize("transform", ["jacrev", "jacfwd", "hessian", "vmap"])
@pytest.mark.filterwarnings("ignore:tensorvitals. cannot read", "ignore:.*torch.jit.script")
def test_function_transforms_give_the_same_bits(transform):
    training = Training()
    function, x = getattr(torch.func, transform)(training.model), torch.randn(2, 4)
    bare = function(x)
    with training.watch():
        assert same_bits(function(x), bare)


def test_meta_learning_through_a_functional_call_is_recorded():
    def step(t):
        weights = dict(t.model.named_parameters())
        inner = torch.autograd.grad(t.loss(), list(weights.values()), create_graph=True)
        adapted = {name: w - g / 10 for (name, w), g in zip(weights.items(), inner, strict=True)}
        t.optimizer.zero_grad()
        (loss := loss_of(torch.func.functional_call(t.model, adapted, t.batch()))).backward()
        t.optimizer.step()
        return loss

    assert_faithful(step=step)
