"""Watching a model beside the user's own CUDA graphs."""

import contextlib
import math

import pytest
import torch
from torch import nn
from training import column

import tensorvitals as vitals

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WARM_UP = 2


class GraphedTraining:
    """Follows the recipe in torch's manual."""

    def __init__(self, lr=0.01):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr, capturable=True)
        self.x = torch.randn(6, 4).cuda()
        self.graph = torch.cuda.CUDAGraph()

    def step(self, updates=True):
        loss = self.model(self.x).square().mean()
        loss.backward()
        if updates:
            self.optimizer.step()
        return loss.detach()

    def capture(self, updates=True):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP):
                self.step()
                self.optimizer.zero_grad()
        torch.cuda.current_stream().wait_stream(stream)
        self.model.state_dict()  # begins a pause, which the step timer ends at the next call
        with torch.cuda.graph(self.graph):
            self.loss = self.step(updates)

    def replay(self, steps, run=None, updates=False):
        losses = []
        for _ in range(steps):
            self.graph.replay()
            if updates:
                self.optimizer.step()
            if run:
                run.log(loss=self.loss)
            losses.append(self.loss.item())
        return losses


@pytest.mark.parametrize(("watches_capture", "lr"), [(True, 0.01), (False, 0.01), (False, 0.0)])
def test_each_replay_of_a_whole_step_is_a_step_with_its_loss(tmp_path, capsys, watches_capture, lr):
    bare = GraphedTraining(lr)
    bare.capture()
    t = GraphedTraining(lr)
    if not watches_capture:
        t.capture()
    with vitals.watch(t.model, t.optimizer, dir=tmp_path) as run:
        if watches_capture:
            t.capture()
        losses = t.replay(5, run)
        held = torch.cuda.memory_allocated()
        losses += t.replay(15, run)
        assert torch.cuda.memory_allocated() <= held + 1024
        t.optimizer.zero_grad()
        run.log(loss=t.step())
    assert losses == bare.replay(20)
    recording = vitals.load(run.path)
    first = WARM_UP if watches_capture else 0
    assert column(recording.metrics("loss"), "step") == list(range(first, first + 21))
    assert column(recording.metrics("loss"), "value")[:20] == losses
    assert set(column(recording.stats(), "step")) == {*range(first), first + 20}
    assert not [finding for finding in recording.findings if finding.is_alarm]
    said = capsys.readouterr().err
    assert said.count("a CUDA graph runs whole steps") == 1
    assert "failed" not in said


def test_a_nan_loss_of_a_graphed_step_is_reported_in_its_step(tmp_path, capsys):
    t = GraphedTraining()
    t.capture()
    with vitals.watch(t.model, t.optimizer, dir=tmp_path) as run:
        t.replay(3, run)
        t.x.fill_(math.nan)
        t.replay(12, run)  # the rules run on blocks of ten steps
        assert "NaN at step 3" in capsys.readouterr().err
    assert [(finding.kind, finding.step) for finding in run.findings] == [("nonfinite", 3)]


def test_a_graph_without_the_update_is_no_step_of_its_own(tmp_path, capsys):
    t = GraphedTraining()
    with vitals.watch(t.model, t.optimizer, dir=tmp_path) as run:
        t.capture(updates=False)
        t.replay(4, run, updates=True)
    assert column(vitals.load(run.path).metrics("loss"), "step") == [2, 3, 4, 5]
    assert "whole steps" not in capsys.readouterr().err


def test_logging_inside_a_capture_warns_and_does_not_end_the_script(tmp_path):
    training = GraphedTraining()
    value = torch.ones((), device="cuda")
    with vitals.watch(training.model, dir=tmp_path) as run:
        with pytest.warns(match="replay"), torch.cuda.graph(training.graph):
            run.log(score=value * 2)
        run.log(score=value)
    assert vitals.load(run.path).metrics("score")["value"].to_pylist() == [1]


def test_numbers_logged_outside_any_step_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorvitals.capture.backends._MAX_WAITING", 10)
    model = nn.Linear(4, 4).cuda()
    one = torch.ones((), device="cuda")
    with vitals.watch(model, dir=tmp_path) as run:
        run.log(score=one)
        held = torch.cuda.memory_allocated()
        for _ in range(100):
            run.log(score=one)
        assert torch.cuda.memory_allocated() <= held + 30 * 512


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_a_watched_module_can_be_graphed_and_a_nan_does_not_replay_its_graph(tmp_path, capsys):
    def train(watch):
        t = GraphedTraining()
        with watch(t.model, t.optimizer) as run:
            torch.cuda.make_graphed_callables(t.model, (torch.zeros_like(t.x),))
            for step in range(4):
                t.x[0, 0] = math.inf if step == 3 else step
                t.optimizer.zero_grad()
                t.step()
        return run, [weight.grad.cpu() for weight in t.model.parameters()]

    _, expected = train(lambda *_: contextlib.nullcontext())
    run, gradients = train(lambda *arguments: vitals.watch(*arguments, dir=tmp_path))
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0, equal_nan=True)
    recording = vitals.load(run.path)
    assert column(recording.stats(signal="output"), "step") == [0, 1, 2, 3]
    assert {finding.step for finding in recording.findings if finding.is_alarm} == {3}
    assert "watching failed" not in capsys.readouterr().err
