"""The events that a listener receives, and what the step machine says about its steps."""

import pytest
import torch
from training import Net, Training, column, nan_backward, nan_forward, with_culprit, zero_at

import tensorvitals as vitals
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.step_machine import StepMachine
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


def test_a_listener_that_only_inspects_is_left_out_of_routine_steps_alone(monkeypatch):
    begun, updated = [], []

    class Inspector(StepListener):
        only_inspects = True

        def before_step(self, step):
            begun.append(step.number)
            step.inspects_loss |= step.number == 10

        def on_update_end(self, step, optimizer):
            updated.append(step.number)

    add_listener(monkeypatch, Inspector())
    training = Training()
    with training.watch(audit=False) as run:
        training.run(12)
        run.dump_next()
        training.run(2)
    assert begun == list(range(14))
    assert updated == [0, 1, 2, 3, 4, 8, 10, 12]  # the first, with histograms, asked for, dumped


@pytest.mark.parametrize("fault", [nan_forward, nan_backward])
def test_the_shortcuts_of_routine_steps_change_no_row_and_no_finding(fault, monkeypatch):
    def record():
        training = Training(lambda: with_culprit(fault), data=zero_at(10))
        recording = training.record(12, audit=False, incidents=False)
        findings = [(f.kind, f.step, f.where, f.phase) for f in recording.findings]
        return repr(recording.stats().to_pylist()), findings

    rows, findings = record()
    assert [finding[:3] for finding in findings] == [("nonfinite", 10, "culprit")]
    monkeypatch.setattr(StepMachine, "_set_routine", lambda self, is_routine: None)
    assert record() == (rows, findings)


@pytest.mark.parametrize("clips", [False, True])
def test_a_large_gradient_that_two_modules_share_is_right_for_each(clips):
    def forward(model, x):
        output = model.head(x)
        if clips:
            output.register_hook(lambda gradient: gradient.data.clamp_(-1, 1))
        return output

    torch.manual_seed(0)
    model = Net(forward, head=torch.nn.Linear(4, 1024))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    given = [torch.randn(64, 1024) for _ in range(8)]
    with vitals.watch(model, optimizer) as run:
        for gradient in given:
            optimizer.zero_grad()
            (model(torch.randn(64, 4)) * gradient).sum().backward()
            optimizer.step()
    rows = vitals.load(run.path).stats(signal="output_grad").to_pylist()
    largest = [gradient.max().item() for gradient in given]
    assert [row["max"] for row in rows if row["name"] == "head"] == largest
    assert [row["max"] for row in rows if not row["name"]] == ([1.0] * 8 if clips else largest)
