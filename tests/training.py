"""Small seeded trainings, and what plain hooks on an unwatched twin say about them."""

import dataclasses
import random
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from exact import assert_stats_match, exact_stats, same_bits
from torch import nn

import tensorvitals as vitals
from tensorvitals.core.records import SIGNALS
from tensorvitals.rules import NonFinite

SAMPLED_PAST = 4096  # weights; the update of a larger tensor is taken from a sample


class Net(nn.Module):
    """A model made on the spot: `Net(lambda m, x: m.fc(x), fc=nn.Linear(4, 4))`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def leaves(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    return [t for part in value for t in leaves(part)] if isinstance(value, tuple | list) else []


def loss_of(output):
    return sum((t.float() - 1).square().mean() for t in leaves(output) if t.requires_grad)


def with_closure(t):
    def closure():
        t.optimizer.zero_grad()
        (loss := t.loss()).backward()
        return loss

    return t.optimizer.step(closure)


def plain_step(t):
    t.optimizer.zero_grad()
    loss = t.loss()
    loss.backward()
    t.optimizer.step()
    return loss


def by_hand(t):
    t.model.zero_grad()
    loss = t.loss()
    loss.backward()
    with torch.no_grad():
        for weight in t.model.parameters():
            weight -= 0.1 * weight.grad
    return loss


def scaled_step(t):
    t.optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = t.loss()
    t.scaler.scale(loss).backward()
    t.scaler.step(t.optimizer)
    t.scaler.update()
    return loss


class Training:
    """Two made with the same arguments do the same, if each is run before the next is made."""

    def __init__(self, model=mlp, step=plain_step, optimizer=adam, data=None, scale=None):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        self.model = model()
        self.optimizer = optimizer(self.model)
        self.scaler = torch.amp.GradScaler("cpu", scale or 1.0, enabled=scale is not None)
        self.index = 0
        self.losses = []
        self._step, self._data = step, data

    def batch(self):
        return self._data(self) if self._data else torch.randn(6, 4)

    def loss(self):
        return loss_of(self.model(self.batch()))

    def run(self, steps=1):
        for _ in range(steps):
            self.losses.append(self._step(self).detach())
            self.index += 1
        return self

    def watch(self, **options):
        return vitals.watch(self.model, self.optimizer, **{"rules": [NonFinite()]} | options)

    def record(self, steps=3, **options):
        with self.watch(**options) as run:
            self.run(steps)
        return vitals.load(run.path)

    def outcome(self):
        """Return all that watching must leave as it is. This draws from each random stream."""
        weights = dict(self.model.named_parameters())
        return {
            **weights,
            **dict(self.model.named_buffers()),
            **{f"{name}.grad": w.grad for name, w in weights.items() if w.grad is not None},
            "losses": torch.stack(self.losses),
            "torch's random stream": torch.get_rng_state(),
            "other random streams": torch.tensor([random.random(), np.random.random()]),
        }


class Witness:
    """Works out the rows of a training from plain hooks, in float64."""

    def __init__(self, training, steps=3, layer_inputs=False):
        self.rows, self.grad_norms = {}, []
        self._training, self._layer_inputs = training, layer_inputs
        self._depth, self._mode = 0, "train"
        for name, module in training.model.named_modules():
            module.register_forward_pre_hook(self._on_entry(name), with_kwargs=True)
            module.register_forward_hook(self._on_exit(name))
        for name, weight in training.model.named_parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self._on_accumulated(name))
        for step in range(steps):
            self._follow(step)

    def _follow(self, step):
        model, scaler = self._training.model, self._training.scaler
        self._seen, self._scale = defaultdict(list), scaler.get_scale()
        before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        self._training.run()
        skipped = scaler.get_scale() < self._scale
        for name, weight in model.named_parameters():
            self._seen["train", name, "weight", 0] = [before[name]]
            if weight.requires_grad and self._training.optimizer and not skipped:
                sampled = weight.numel() > SAMPLED_PAST
                change = None if sampled else [(weight.detach() - before[name]).float()]
                self._seen["train", name, "update", 0] = change
        for name, buffer in model.named_buffers():
            if buffer.is_floating_point():
                self._seen["train", name, "buffer", 0] = [buffer]
        squares = 0.0
        for key, tensors in self._seen.items():
            self.rows[(step, *key)] = tensors and exact_stats(*tensors) | {"calls": len(tensors)}
            if key[2] == "weight_grad":
                squares += tensors[0].double().square().sum().item()
        self.grad_norms.append(squares**0.5)

    def _unscaled(self, gradient):
        return gradient.detach().to_dense().double() / self._scale

    def _on_accumulated(self, name):
        def keep(weight):
            self._seen["train", name, "weight_grad", 0] = [self._unscaled(weight.grad)]

        return keep

    def _on_entry(self, name):
        def enter(module, args, kwargs):
            if not self._depth:
                self._mode = "train" if torch.is_grad_enabled() else "eval"
            if not self._depth or self._layer_inputs:
                self._keep(name, "input", (args, kwargs), self._layer_inputs)
            self._depth += 1

        return enter

    def _on_exit(self, name):
        def leave(module, args, output):
            self._depth -= 1
            self._keep(name, "output", output, True)

        return leave

    def _keep(self, name, signal, value, with_gradients):
        for slot, tensor in enumerate(leaves(value)):
            self._seen[self._mode, name, signal, slot].append(tensor.detach().clone())
            if with_gradients and tensor.requires_grad:
                tensor.register_hook(self._on_gradient(("train", name, f"{signal}_grad", slot)))

    def _on_gradient(self, key):
        def keep(gradient):
            if gradient is not None:
                self._seen[key].append(self._unscaled(gradient))

        return keep


def rows_of(recording):
    """Return the rows of the training's own tensors, without those of probes."""
    rows = [row for row in recording.stats(mode=None).to_pylist() if row["signal"] in SIGNALS]
    by_key = {(r["step"], r["mode"], r["name"], r["signal"], r["slot"]): r for r in rows}
    assert len(by_key) == len(rows)
    return by_key


def column(table, name):
    return table[name].to_pylist()


def series(recording, metric):
    table = recording.metrics(metric)
    return list(zip(column(table, "step"), column(table, "value"), strict=True))


def assert_rows_match(recording, expected):
    rows = rows_of(recording)
    assert sorted(expected.keys() - rows.keys()) == [], "rows are missing"
    assert sorted(rows.keys() - expected.keys()) == [], "rows were made up"
    for key, stats in expected.items():
        if stats is not None:
            assert rows[key]["calls"] == stats["calls"], f"calls of {key}"
            assert_stats_match(rows[key], stats, key)


def assert_last_norm_is_that_of(model, recording):
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm().item()
    np.testing.assert_allclose(series(recording, "optimizer/grad_norm")[-1][1], norm, rtol=1e-4)


def assert_same_outcome(watched, bare):
    assert watched.keys() == bare.keys()
    assert [name for name in bare if not same_bits(watched[name], bare[name])] == []


def assert_untouched(steps=3, options=None, **arguments):
    """Check that watching changes no bit of this training, and return what it recorded."""
    bare = Training(**arguments).run(steps).outcome()
    watched = Training(**arguments)
    recording = watched.record(steps, **options or {})
    assert_same_outcome(watched.outcome(), bare)
    return recording


def assert_faithful(steps=3, twin=None, **arguments):
    """Check every row too. `twin` overrides arguments where plain hooks would be misled."""
    recording = assert_untouched(steps, **arguments)
    witness = Witness(Training(**arguments | (twin or {})), steps)
    assert_rows_match(recording, witness.rows)
    norms = series(recording, "optimizer/grad_norm")
    assert [step for step, _ in norms] == list(range(steps))
    found, wanted = np.array([norm for _, norm in norms]), np.array(witness.grad_norms)
    np.testing.assert_allclose(found, wanted, rtol=1e-4)
    assert recording.findings == []
    return recording


def zero_at(step):
    """A zero as the first value sets off the faults below, so that a replay meets them again."""

    def data(t):
        x = torch.randn(6, 4)
        x[0, 0] *= t.index != step
        return x

    return data


def trigger(x):
    return x[0, 0].abs().sign()


def summary(findings):
    return [(f.kind, f.severity, f.step, f.phase, f.where) for f in findings]


def alarms(recording):
    return summary(finding for finding in recording.findings if finding.is_alarm)


def error(step, phase, where):
    return [("nonfinite", "error", step, phase, where)]


def nan_forward(hidden, x):
    return hidden * trigger(x) / trigger(x)


def inf_forward(hidden, x):
    return hidden / trigger(x)


def nan_backward(hidden, x):
    return (hidden.square() * trigger(x)).sqrt()


def harmless(hidden, x):
    return hidden * 2


def with_culprit(fault, call=lambda module, *args: module(*args)):
    def forward(m, x):
        return m.last(m.norm(call(m.culprit, m.first(x), x)))

    culprit = Net(lambda m, hidden, x: fault(hidden, x))
    return Net(forward, first=nn.Linear(4, 4), culprit=culprit, norm=nn.LayerNorm(4), last=mlp())


def step_with_loss(loss):
    def step(t):
        x = t.batch()
        t.loss = lambda: loss(t.model(x), x)
        return plain_step(t)

    return step
