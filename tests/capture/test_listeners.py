"""The events that a listener receives, and what the step machine says about its steps."""

import pytest
import torch
from training import Training, column

import tensorvitals as vitals
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.watcher import Watcher

EVENTS_OF_A_STEP = [
    *("before_step", "on_step_begin", "on_forward_begin", "on_forward_end"),
    *("before_backward", "on_backward_begin", "on_backward_end", "after_backward"),
    *("before_update", "on_gradients_ready", "on_gradients_checked"),
    *("after_update", "on_update_end", "on_update_checked", "on_step_end", "after_step"),
]


def add_listener(monkeypatch, listener):
    attach = Watcher.attach
    monkeypatch.setattr(Watcher, "attach", lambda self, given: attach(self, [*given, listener]))


def test_a_listener_gets_the_events_of_each_step_in_the_documented_order(monkeypatch):
    seen = []

    def noting(event):
        return lambda self, step, *args: seen.append((step.number, event))

    methods = {event: noting(event) for event in EVENTS_OF_A_STEP}
    add_listener(monkeypatch, type("Noting", (StepListener,), methods)())
    Training().record(2)
    assert seen == [(step, event) for step in (0, 1) for event in EVENTS_OF_A_STEP]


def test_a_listener_sees_only_its_modules_and_only_in_recorded_steps(monkeypatch):
    seen = []

    class FirstLayer(StepListener):
        def wants_module(self, layer):
            return layer.name == "0"

        def on_module_call(self, step, layer, inputs, output):
            (x,), _ = inputs
            assert torch.equal(layer.module.forward(x), output)
            seen.append((step.number, layer.name, output.requires_grad))

    add_listener(monkeypatch, FirstLayer())
    training = Training()
    with training.watch(every=2):
        for _ in range(10):
            training.run()
            with torch.no_grad():
                training.loss()
    assert seen == [(step, "0", trains) for step in range(0, 10, 2) for trains in (True, False)]


def test_the_step_that_merges_iterations_of_an_unseen_optimizer_is_named():
    def step(t):
        t.model.zero_grad()
        (loss := t.loss()).backward()
        with torch.no_grad():
            for weight in t.model.parameters():
                weight -= 0.1 * weight.grad
        return loss

    training = Training()
    with training.watch() as run:
        training.run(3)
        with pytest.warns(UserWarning, match="step 3 merges the 10 iterations"):  # noqa: PT031
            for _ in range(12):
                step(training)
    recording = vitals.load(run.path)
    assert any("step 3 merges the 10 iterations" in gap["reason"] for gap in recording.coverage)
    assert column(recording.stats("0", signal="output"), "calls") == [1, 1, 1, 10, 1, 1]
