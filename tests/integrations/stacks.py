"""Tiny models for the trainers, and a float64 witness that needs no hand in their loops."""

from collections import defaultdict

import torch
from exact import assert_stats_match, exact_stats, same_bits
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from training import rows_of
from transformers import LlamaConfig, LlamaForCausalLM

POISON = 31  # a token that no healthy batch has
CULPRIT = "model.layers.0.mlp.act_fn"


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=32, num_attention_heads=2, attention_dropout=0.1, **sizes)
    config.use_cache = False
    return LlamaForCausalLM(config)


def sentences(count=64, poisoned=None):
    """Each counts upwards from a random token, which even this model learns."""
    starts = torch.randint(30, (count, 1), generator=torch.Generator().manual_seed(0))
    tokens = (starts + torch.arange(8)) % 30
    if poisoned is not None:
        tokens[poisoned, 0] = POISON
    return [{"input_ids": row, "labels": row} for row in tokens]


def batches(count=64, poisoned=None):
    return torch.utils.data.DataLoader(sentences(count, poisoned), batch_size=4)


class Fragile(nn.Module):
    """An activation that gives NaN where its input is exactly zero."""

    def forward(self, x):
        return nn.functional.silu(x) * (x / x)


def fragile_llama():
    """The poison's embedding is zero, and so is all that the first position makes of it."""
    model = llama()
    model.model.layers[0].mlp.act_fn = Fragile()
    model.model.embed_tokens.weight.data[POISON] = 0
    return model


class Bystander:
    """Notes the outputs, weights and gradients of a training, whoever runs its loop."""

    def __init__(self, model, first_step=0):
        self.seen, self._step = defaultdict(list), first_step
        self._weights = dict(model.named_parameters())
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):
                module.register_forward_hook(self._on_output(name))
        for name, weight in self._weights.items():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self._on_gradient(name))

    def __enter__(self):
        self._hook = register_optimizer_step_post_hook(self._on_step)
        return self

    def __exit__(self, *error):
        self._hook.remove()

    def check(self, recording):
        rows = rows_of(recording)
        assert {key[2] for key in self.seen} == {"output", "output_grad", "weight", "weight_grad"}
        assert {key[0] for key in rows} == {key[0] for key in self.seen}
        for (step, name, signal), tensors in self.seen.items():
            row = rows[step, "train", name, signal, 0]
            assert row["calls"] == len(tensors)
            assert_stats_match(row, exact_stats(*tensors), (step, name, signal))

    def _on_step(self, *_):
        self._step += 1

    def _on_output(self, name):
        def keep(module, args, output):
            if torch.is_grad_enabled():
                self.seen[self._step, name, "output"].append(output.detach().clone())
            if output.requires_grad:
                output.register_hook(self.seen[self._step, name, "output_grad"].append)

        return keep

    def _on_gradient(self, name):
        def keep(weight):
            self.seen[self._step, name, "weight"] = [weight.detach().clone()]
            self.seen[self._step, name, "weight_grad"] = [weight.grad.clone()]

        return keep


def assert_same_weights(a, b):
    ours, theirs = a.state_dict(), b.state_dict()
    assert [name for name in theirs if not same_bits(ours[name], theirs[name])] == []


def steps_of(recording):
    return sorted(set(recording.stats(signal="update")["step"].to_pylist()))
