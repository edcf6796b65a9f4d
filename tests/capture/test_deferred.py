"""The path that a GPU's readings take, run on the CPU. Most other tests here run on it too."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from crossing import slow
from torch import nn
from torch.profiler import ProfilerActivity, profile
from training import (
    Training,
    assert_same_outcome,
    column,
    loss_of,
    nan_forward,
    scaled_step,
    series,
    with_culprit,
    zero_at,
)

import tensorvitals as vitals
from tensorvitals.capture import backends, watcher
from tensorvitals.stats import native
from tensorvitals.stats.device import DeviceReader, PendingTransfer
from tensorvitals.stats.device import reader as device_reader

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")

# On a device, each of these waits for it.
WAITING_OPS = {"aten::item", "aten::_local_scalar_dense", "aten::nonzero", "aten::bincount"}


@pytest.fixture
def copies(monkeypatch):
    """Lists each copy to the host as it is sent, and as it is waited for. None arrives sooner."""
    events, numbers = [], {}
    send, wait = DeviceReader.send, PendingTransfer.wait

    def counted_send(self):
        shipment = send(self)
        events.append(("send", numbers.setdefault(shipment, len(numbers))))
        return shipment

    def counted_wait(self):
        events.append(("wait", numbers[self]))
        wait(self)

    def has_arrived(self):
        return any(event == "wait" and number >= numbers[self] for event, number in events)

    monkeypatch.setattr(PendingTransfer, "has_arrived", has_arrived)
    monkeypatch.setattr(DeviceReader, "send", counted_send)
    monkeypatch.setattr(PendingTransfer, "wait", counted_wait)
    return events


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def busy_step(t):
    """Accumulates, keeps its gradient tensors, validates, and logs tensors."""
    t.optimizer.zero_grad(set_to_none=False)
    for _ in range(4):
        (loss := t.loss().sqrt()).backward()
    t.optimizer.step()
    with torch.no_grad():
        t.log(loss=loss, val_loss=t.loss(), epoch=1)
    return loss


def busy_training():
    return Training(lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)), busy_step, sgd)


def waits_in(action):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        action()
    return sum(event.name in WAITING_OPS for event in profiler.events())


@pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
@pytest.mark.parametrize("on_fault", ["warn", slow("skip")])
def test_a_step_waits_for_one_copy_and_reads_nothing_else(copies, monkeypatch, on_fault):
    bare = busy_training()
    bare.log = dict
    torchs_own = waits_in(lambda: bare.run(3))
    assert waits_in(lambda: torch.ones(()).item()) > 0

    t = busy_training()
    with t.watch(rules=None, on_fault=on_fault) as run:
        t.log = run.log
        with monkeypatch.context() as patch:
            patch.setattr(native, "kernel", lambda: None)  # a reading on the host now waits
            assert waits_in(lambda: t.run(3)) == torchs_own
        assert [copy for event, copy in copies if event == "wait"] == [0, 2, 4]
    assert series(vitals.load(run.path), "loss") == list(enumerate(map(float, t.losses)))


@pytest.mark.slow
def test_the_previous_step_is_judged_before_the_wait(monkeypatch):
    t, judged = Training(), []
    with t.watch() as run:
        monkeypatch.setattr(PendingTransfer, "wait", lambda _: judged.append(run.history("loss")))
        for step in range(3):
            t.run()
            run.log(loss=torch.tensor(float(step)))
        assert judged[-1] == [(0, 0.0), (1, 1.0)]


def test_offloaded_weights_are_read_natively_and_their_activations_on_the_device(monkeypatch):
    class OnDevice(torch.Tensor):
        is_cpu = False

    sizes, moments = set(), DeviceReader.moments

    def spy(self, tensors):
        sizes.update(tuple(tensor.shape) for tensor in tensors if tensor is not None)
        return moments(self, tensors)

    monkeypatch.setattr(DeviceReader, "moments", spy)
    monkeypatch.setattr(watcher, "is_remote", backends.is_remote)
    t = Training(lambda: nn.Linear(4, 3), data=lambda t: torch.ones(6, 4).as_subclass(OnDevice))
    recording = t.record(3)
    assert sizes == {(6, 4), (6, 3)}
    for name, signal in [("", "output"), ("weight", "weight_grad"), ("weight", "update")]:
        assert column(recording.stats(name, signal=signal), "step") == [0, 1, 2]


def test_with_torch_ops_a_nan_in_an_unread_step_is_found_by_the_norms(monkeypatch):
    monkeypatch.setattr(device_reader, "_WITHOUT_LAUNCHES", ())
    t = Training()
    with t.watch(every=8, on_fault="raise"):
        t.run(3)
        next(t.model.parameters()).register_hook(lambda gradient: gradient * math.nan)
        with pytest.raises(vitals.FaultError) as caught:
            t.run()
    assert caught.value.finding.step == 3
    assert all(weight.isfinite().all() for weight in t.model.parameters())


def test_with_defer_a_step_is_waited_for_when_the_next_one_ends(copies):
    t = Training()
    with t.watch(defer=True):
        t.run(3)
        assert copies == [("send", 0), ("send", 1), ("wait", 0), ("send", 2), ("wait", 1)]


@pytest.mark.parametrize("defer", [False, True])
def test_flush_brings_in_what_is_still_on_the_device(defer):
    t = Training()
    with t.watch(defer=defer) as run:
        t.run(2)
        run.log(loss=torch.tensor(0.5))
        run.flush()
        recording = vitals.load(run.path)
        assert series(recording, "loss") == [(1, 0.5)]
        assert column(recording.stats("0.weight", signal="update"), "step") == [0, 1]


def test_a_logged_tensor_has_the_value_that_it_had_at_the_call():
    t, total = Training(), torch.zeros((), dtype=torch.int64)
    with t.watch() as run:
        for _ in range(3):
            t.run()
            run.log(total=total.add_(2**40 + 1))
        with pytest.raises(vitals.Error, match="'nothing'"):
            run.log(total=total, nothing=None)
    assert column(vitals.load(run.path).metrics("total"), "value") == [
        n * (2**40 + 1) for n in (1, 2, 3)
    ]


def test_a_long_validation_pass_does_not_pile_up(copies, monkeypatch):
    monkeypatch.setattr(backends, "_MAX_WAITING", 50)
    t = Training()
    with t.watch() as run, torch.no_grad():
        for _ in range(100):
            t.loss()
        assert len(copies) >= 10
    rows = vitals.load(run.path).stats("", signal="output", mode="eval")
    assert column(rows, "calls") == [100]


def faulty(**arguments):
    return Training(lambda: with_culprit(nan_forward), data=zero_at(2), **arguments)


def test_the_step_is_read_before_the_update_and_so_can_be_replayed():
    [finding] = faulty().record(5).findings
    assert (finding.step, finding.where, finding.op) == (2, "culprit", "div")
    assert finding.incident is not None


def test_read_a_step_late_the_module_is_named_and_nothing_is_replayed():
    [finding] = faulty().record(5, defer=True).findings
    assert (finding.step, finding.where, finding.op) == (2, "culprit", None)
    assert finding.incident is None
    assert "after training had continued" in finding.message


def test_a_loop_that_stops_at_a_nan_loss_still_gets_its_replay():
    t = faulty()
    with t.watch() as run:
        t.run(2)
        run.log(loss=t.loss())
    [finding] = run.findings
    assert (finding.step, finding.where, finding.op) == (2, "culprit", "div")


def test_a_step_that_is_neither_recorded_nor_replayed_lays_nothing_on_the_loss():
    [finding] = faulty().record(5, defer=True, every=3).findings
    assert "somewhere in the model or its loss" in finding.message


def test_replicas_on_threads_of_their_own_make_one_step_and_one_blame():
    """As DataParallel runs them. The barrier has their layers take turns."""
    barrier = threading.Barrier(2)

    def take_turns(*_):
        barrier.wait(60)

    def loss():
        with ThreadPoolExecutor(2) as pool:
            return loss_of(list(pool.map(t.model, t.batch().chunk(2))))

    t = Training(lambda: with_culprit(nan_forward), data=lambda t: zero_at(30)(t).repeat(2, 1))
    t.loss = loss
    for module in t.model.modules():
        module.register_forward_pre_hook(take_turns)
    recording = t.record(31, incidents=False)
    assert column(recording.stats("first.bias", signal="weight"), "calls") == [1] * 31
    assert [(f.step, f.where) for f in recording.findings] == [(30, "culprit")]


def test_a_bad_step_can_be_skipped():
    t = faulty()
    recording = t.record(5, on_fault="skip")
    assert all(weight.isfinite().all() for weight in t.model.parameters())
    assert series(recording, "optimizer/skipped") == [(2, 1.0)]


def test_with_defer_a_fault_is_raised_a_step_late_and_cannot_be_skipped():
    t = faulty()
    with pytest.raises(vitals.Error, match="defer=True"):
        t.watch(defer=True, on_fault="skip")
    with pytest.raises(vitals.FaultError) as caught:
        t.record(5, defer=True, on_fault="raise")
    assert (caught.value.finding.step, t.index) == (2, 3)


def test_a_learning_rate_and_a_loss_scale_that_are_tensors_are_read_with_the_rest():
    def optimizer(model):
        return torch.optim.Adam(model.parameters(), lr=torch.tensor(0.25), fused=True)

    arguments = {"step": scaled_step, "optimizer": optimizer, "scale": 2.0**20}
    bare = Training(**arguments).run(8).outcome()
    t = Training(**arguments)
    recording = t.record(8)
    assert_same_outcome(t.outcome(), bare)
    scales = column(recording.metrics("optimizer/grad_scale"), "value")
    assert scales[:2] == [2.0**20, 2.0**19]
    assert column(recording.metrics("optimizer/lr/0"), "value") == [0.25] * 8
    assert math.isfinite(series(recording, "optimizer/grad_norm")[-1][1])


def test_logging_starts_no_copy_while_a_cuda_graph_is_captured(copies, monkeypatch):
    training = Training()
    with training.watch(audit=False) as run:
        training.run(1)
        monkeypatch.setattr("tensorvitals.capture.backends._MAX_SECONDS", -1.0)
        counts = [len(copies)]
        for is_capturing in (lambda: True, lambda: False):
            monkeypatch.setattr("tensorvitals.capture.backends.is_capturing", is_capturing)
            run.log(score=torch.ones(()))
            counts.append(len(copies))
    assert counts[0] == counts[1] < counts[2]
