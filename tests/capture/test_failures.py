"""A failure of ours costs one warning, and never the training."""

import ast
import inspect
import itertools
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from training import (
    Net,
    Training,
    assert_same_outcome,
    assert_untouched,
    column,
    nan_forward,
    scaled_step,
    series,
    with_culprit,
    zero_at,
)

import tensorvitals as vitals
from tensorvitals.capture.autograd.forward_nodes import ForwardNodeRanges
from tensorvitals.capture.eval_mode_calls import EvalModeCalls, TrainingModes
from tensorvitals.capture.hooks.model_tracker import ModelTracker
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import Listeners, StepListener
from tensorvitals.capture.loss_scale import LossTracker
from tensorvitals.capture.memory.tracker import MemoryTracker
from tensorvitals.capture.model_facts import ModelFactCollector
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.parameters import ParameterRecorder
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step_timer import StepTimer
from tensorvitals.capture.weight_gradients import WeightGradients
from tensorvitals.debugging.dumps.dumper import Dumper
from tensorvitals.debugging.incidents.fault_policy import FaultPolicy
from tensorvitals.debugging.incidents.handler import IncidentHandler
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer
from tensorvitals.profiling.profiler import Profiler
from tensorvitals.rules import Rule
from tensorvitals.rules.engine.runner import RuleRunner


def fail(*args, **kwargs):
    raise RuntimeError("made to fail")


@pytest.mark.parametrize("filter", ["always", "error"])
@pytest.mark.parametrize(
    ("owner", "method", "survivor"),
    [
        (Recorder, "add", "weight"),
        (ParameterRecorder, "read_weights", "update"),
        (ParameterRecorder, "before_update", "output"),
        (ParameterRecorder, "after_update", "output"),
        (ParameterRecorder, "read_buffers", "output"),
        (WeightGradients, "read", "output"),
        (WeightGradients, "record", "output"),
    ],
)
def test_a_failure_costs_one_warning_and_the_rest_is_recorded(
    owner, method, survivor, filter, monkeypatch, capsys
):
    monkeypatch.setattr(owner, method, fail)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(filter)
        recording = assert_untouched()
    told = "".join(str(warning.message) for warning in caught) + capsys.readouterr().err
    assert told.count("made to fail") == 1
    assert any("made to fail" in gap["reason"] for gap in recording.coverage)
    assert set(column(recording.stats(signal=survivor), "step")) == {0, 1, 2}


LISTENERS = [
    *(
        StepTimer,
        MemoryTracker,
        Dumper,
        Profiler,
        ModelFactCollector,
        IncidentHandler,
        StepSnapshotBuffer,
        FaultPolicy,
        RuleRunner,
    ),
    *(
        ParameterRecorder,
        WeightGradients,
        NonFiniteDetector,
        ForwardNodeRanges,
        LossTracker,
        TrainingModes,
        EvalModeCalls,
        OptimizerHook,
    ),
    ModelTracker,
]


def methods_of(owner):
    names = {name for name, value in vars(owner).items() if inspect.isfunction(value)}
    names -= {"attach", "remove"}
    return sorted(name for name in names if not name.startswith("_"))


def train_with_failing(monkeypatch, owner, methods, on_fault="skip"):
    def step(t):
        loss = scaled_step(t)
        with torch.no_grad():
            t.loss()
        t.model.state_dict()
        return loss

    bare = Training(step=step, scale=4.0).run(3).outcome()
    training = Training(step=step, scale=4.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with training.watch(dump=True, on_fault=on_fault) as run:
            if owner is Profiler:
                run.profile(1)
            for method in methods:
                monkeypatch.setattr(owner, method, fail)
            for index in range(3):
                training.run()
                assert run.step == index
                run.log(index=index)
    assert_same_outcome(training.outcome(), bare)
    assert sum("watching failed" in str(warning.message) for warning in caught) <= 1
    recording = vitals.load(run.path)
    assert recording.state == "finished"
    assert series(recording, "index") == [(0, 0), (1, 1), (2, 2)]
    expected = {"output", "output_grad", "weight", "weight_grad", "update"} - {
        ParameterRecorder: {"weight", "update"},
        WeightGradients: {"weight_grad"},
        OptimizerHook: {"weight_grad", "update"},
    }.get(owner, set())
    for signal in expected:
        assert set(column(recording.stats(signal=signal), "step")) == {0, 1, 2}, signal
    assert len(recording.timings()) == 3 or owner is StepTimer
    assert len(recording.tensors()) > 0 or owner is Dumper
    assert not any(module._forward_hooks for module in training.model.modules())
    return caught


@pytest.mark.parametrize("owner", LISTENERS)
@pytest.mark.one_in(3)
def test_a_listener_that_fails_stops_neither_the_others_nor_the_step_count(owner, monkeypatch):
    caught = train_with_failing(monkeypatch, owner, methods_of(owner))
    assert "made to fail" in str(caught[0].message)


def test_every_other_listener_may_fail_too(monkeypatch):
    training = Training()
    with training.watch() as run:
        attached = {type(listener) for listener, _ in run._watcher.listeners.methods()}
    others = attached - {*LISTENERS, Listeners}
    assert len(others) > 8
    for owner in others:
        with monkeypatch.context() as patch:
            train_with_failing(patch, owner, set(methods_of(owner)) & set(methods_of(StepListener)))


def test_only_signal_handlers_take_a_number_and_then_a_frame():
    """An error in any other such function would be taken for the user's, and end the training."""
    alike = {
        node.name
        for path in Path(vitals.__file__).parent.rglob("*.py")
        if "FrameType" in (source := path.read_text(encoding="utf-8"))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef)
        for pair in itertools.pairwise(argument.annotation for argument in node.args.args)
        if all(pair)
        and ast.unparse(pair[0]) in ("int", "bool")
        and "FrameType" in ast.unparse(pair[1])
    }
    assert alike == {"__call__", "_defer", "_stop_if_blocked"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method"), [(owner, method) for owner in LISTENERS for method in methods_of(owner)]
)
def test_each_method_of_each_listener_may_fail(owner, method, monkeypatch, any_reader):
    # With defer=True a step cannot be skipped.
    on_fault = "raise" if any_reader == "a step late" else "skip"
    train_with_failing(monkeypatch, owner, [method], on_fault)


@pytest.mark.parametrize("error", [RuntimeError, OSError])
def test_an_error_from_the_users_on_fault_function_passes_through(error):
    def on_fault(finding):
        raise error("the user's")

    training = Training(lambda: with_culprit(nan_forward), data=zero_at(1))
    with pytest.raises(error, match="the user's"):
        training.record(on_fault=on_fault, incidents=False)


def test_a_tensor_that_cannot_be_read_costs_one_warning_and_is_listed():
    def model():
        odd = Net(lambda m, x: (x * 2, torch.empty(3, device="meta")))
        return nn.Sequential(nn.Linear(4, 2), odd)

    with pytest.warns(UserWarning, match="cannot read") as caught:
        recording = assert_untouched(model=model)
    assert len(caught) == 1
    assert {(gap["name"], gap["signal"]) for gap in recording.coverage} == {
        ("1", "output"),
        ("", "output"),
    }
    assert column(recording.stats("1", signal="output"), "slot") == [0, 0, 0]


def test_a_rule_that_raises_costs_one_warning():
    class Broken(Rule):
        kind = "broken"
        notice = check = fail

    with pytest.warns(UserWarning, match="broken") as caught:
        recording = assert_untouched(options={"rules": [Broken()]})
    assert len(caught) == 1
    assert len(recording.stats("0", signal="output")) == 3
