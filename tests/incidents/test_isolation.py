"""A replay in the middle of training leaves no trace on it."""

import contextlib
import ctypes
import dataclasses
import multiprocessing
import os
import queue
import random
import signal
import socket
import sqlite3
import subprocess
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import uniform

import numpy as np
import psutil
import pytest
import snntorch
import torch
from crossing import slow
from exact import same_bits
from faulty import (
    BAD_SAMPLE,
    BAD_STEP,
    Code,
    adam,
    batch,
    findings_of,
    network,
    train,
    unit_length,
    watch,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorvitals as vitals
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.core.utils import console
from tensorvitals.debugging.tracing import limits
from tensorvitals.debugging.tracing.sandbox import neutral_modes

ASKED = vitals.Incidents(replay=True)


def spiking_net():
    """Its potentials last from step to step, and a ReLU hides its fault, so training goes on."""

    def forward(m, x):
        m.calls += 1
        spikes = m.lif(m.fc(m.log(x).relu()) + torch.rand(16, 8) + random.random())
        m.trace = 0.9 * m.trace + spikes.detach()
        return m.head(m.norm(spikes + m.trace))

    torch.manual_seed(0)
    random.seed(0)
    return Code(
        forward,
        log=Code(lambda _, x: (3 * x).abs().log()),
        fc=nn.Linear(4, 8),
        lif=snntorch.Leaky(beta=0.9, init_hidden=True),
        norm=nn.BatchNorm1d(8),
        head=nn.Linear(8, 2),
        trace=torch.zeros(16, 8),
        calls=0,
    )


def train_spiking(model, optimizer):
    for step in range(8):
        optimizer.zero_grad()
        model.lif.mem = model.lif.mem.detach()
        sum(model(batch(step)) for _ in range(4)).square().mean().backward()
        optimizer.step()
    extras = model.trace, model.lif.mem, torch.tensor([model.calls, random.random()])
    return [*model.state_dict().values(), *extras, torch.get_rng_state()]


@pytest.mark.slow
def test_a_spiking_net_goes_on_after_a_replay_as_its_unwatched_twin_does(either_sandbox):
    twin = spiking_net()
    expected = train_spiking(twin, adam(twin))
    optimizer = adam(model := spiking_net())
    with watch(model, optimizer, incidents=ASKED) as run:
        ours = train_spiking(model, optimizer)
    assert [(f.step, f.where, f.op) for f in run.findings] == [(BAD_STEP, "log", "log")]
    assert all(tensor.isfinite().all() for tensor in ours)
    assert all(map(same_bits, ours, expected))


def test_state_is_replayed_as_the_step_found_it(either_sandbox):
    def middle(m, x):
        m.charge = m.charge - 1
        return x / m.charge

    [finding] = findings_of(network(middle, charge=torch.tensor(3.0)), lambda s: batch(s, ()))
    assert (finding.step, finding.op) == (2, "div")
    assert vitals.replay(finding.incident, network(middle, charge=torch.tensor(9.0))).op == "div"


def test_the_users_hooks_do_not_fire_and_nothing_that_the_model_holds_changes(either_sandbox):
    def middle(m, x):
        m.history.append(1)
        m.meter.total += 1
        m.run.log(inner=1.0)
        m.noise = torch.rand(1, generator=m.generator).item() + m.numpy.random()
        return unit_length(m, x)

    def outcome(replay):
        fired = []
        parts = {"meter": types.new_class("Meter")(), "numpy": np.random.default_rng(0)}
        model = network(middle, history=[], generator=torch.Generator().manual_seed(0), **parts)
        model.middle.meter.total = 0
        model.first.register_forward_hook(lambda *_: fired.append("forward"))
        model.first.weight.register_hook(lambda _: fired.append("weight"))
        optimizer = adam(model)
        everywhere = nn.modules.module.register_module_forward_pre_hook(lambda *_: fired.append(0))
        with everywhere, watch(model, optimizer, incidents=vitals.Incidents(replay=replay)) as run:
            model.middle.run = run
            train(model, optimizer)
        assert run.findings[0].op == ("div" if replay else None)
        logged, m = len(vitals.load(run.path).metrics("inner")), model.middle
        return fired, m.history, m.meter.total, m.noise, logged

    assert outcome(replay=True) == outcome(replay=False)


@pytest.mark.parametrize("reach", ["tensor", "module", "weight"])
def test_a_model_that_reaches_outside_itself_is_not_run_again(reach, without_fork):
    counter = torch.zeros(1)
    escapes = {
        "tensor": lambda x: counter.add_(1),
        "module": lambda x: model.norm(x.detach()),
        "weight": lambda x: model.last.weight * 2,
    }
    model = network(lambda m, x: (escapes[reach](x), unit_length(m, x))[1])
    [finding] = findings_of(model)
    assert (finding.where, finding.op) == ("middle", None)
    assert "could not be replayed" in finding.message
    assert counter.item() == (5 if reach == "tensor" else 0)
    assert model.norm.num_batches_tracked == (10 if reach == "module" else 5)


def test_a_healthy_model_with_masks_is_never_run_again(without_fork):
    calls = []

    def masked(_, x):
        calls.append(1)
        return x.masked_fill(x > 1, -torch.inf)

    model = nn.Sequential(nn.Linear(4, 9), Code(masked), nn.Softmax(-1))
    assert findings_of(model, incidents=ASKED) == []
    assert len(calls) == 5


def test_an_iterator_that_the_model_holds_is_not_advanced(without_fork):
    model = network(lambda m, x: unit_length(m, x) + next(m.offsets), offsets=iter(range(99)))
    assert "could not be replayed" in findings_of(model)[0].message
    assert next(model.middle.offsets) == 5


def test_a_replay_hides_the_models_warnings_but_not_that_the_disk_is_full(recwarn):
    with neutral_modes([]):
        warnings.warn("the model's own", stacklevel=1)
        console.warn("the disk is full")
    assert [str(warning.message) for warning in recwarn] == ["tensorvitals: the disk is full"]


def with_harmless_nan(effect, **parts):
    """Return a model that removes its own NaN, and adds the result of `effect` to its features."""
    torch.manual_seed(0)
    return nn.Sequential(
        Code(unit_length),
        Code(lambda m, x: x.nan_to_num() + (effect(m) or 0), **parts),
        nn.Linear(4, 2),
    )


@dataclasses.dataclass(slots=True)
class Counter:
    count: int = 0


def stateful_model():
    """Return a model whose output depends on state of every kind that a forward can keep."""
    outside = {"rng": np.random.default_rng(0), "calls": 0, "tensor": torch.zeros(())}
    shared = multiprocessing.Value("i", 0)

    class Tally:
        count = 0

    def effect(m):
        outside["calls"] += 1
        outside["tensor"] += 1
        Tally.count += 1
        m.counter.count += 1
        m.bank[0] += 1
        m.queue.put(1)
        m.tick()
        with shared.get_lock():
            shared.value += 1
        counts = outside["calls"], Tally.count, m.counter.count, m.queue.qsize(), m.ticks
        noise = outside["rng"].random() + torch.poisson(torch.ones(()), m.generator)
        return (sum(counts) + outside["tensor"] + m.bank[0] + shared.value + noise) / 100

    parts = {"counter": Counter(), "queue": queue.Queue(), "bank": np.zeros(3_000_000), "ticks": 0}
    model = with_harmless_nan(effect, generator=torch.Generator().manual_seed(0), **parts)
    model[1].tick = lambda: setattr(model[1], "ticks", model[1].ticks + 1)
    return model


def test_a_harmless_nan_leaves_the_final_weights_as_they_are_unwatched(either_sandbox):
    twin = stateful_model()
    train(twin, adam(twin))
    model = stateful_model()
    [finding] = findings_of(model)
    assert (finding.severity, finding.op) == ("note", "div" if either_sandbox == "child" else None)
    assert all(map(same_bits, model.parameters(), twin.parameters()))


def test_a_replay_writes_to_no_file_socket_or_process_of_the_users(capfd):
    Path("lines.txt").write_text("".join(f"{number}\n" for number in range(99)))
    ours, theirs = socket.socketpair()
    read, signals = [], []

    def effect(_):
        log.write("held\n")
        log.flush()
        with Path("opened.txt").open("a") as file:
            file.write("opened\n")
        count = len(list(Path().glob("saved-*")))
        torch.save(torch.zeros(1), "draft.pt")
        Path("draft.pt").rename(f"saved-{count}.pt")
        read.append(lines.read(2))
        os.write(ours.fileno(), b".")
        os.kill(trainer, signal.SIGUSR1)
        print("printed")

    trainer = os.getpid()
    earlier = signal.signal(signal.SIGUSR1, lambda *_: signals.append(1))
    try:
        with Path("held.txt").open("w") as log, Path("lines.txt").open("rb", buffering=0) as lines:
            [finding] = findings_of(with_harmless_nan(effect))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    with ours, theirs:
        assert theirs.recv(99) == b"." * 5
    assert finding.op == "div"
    assert Path("held.txt").read_text() == "held\n" * 5
    assert Path("opened.txt").read_text() == "opened\n" * 5
    assert len(list(Path().glob("saved-*"))) == len(signals) == 5
    assert b"".join(read) == b"0\n1\n2\n3\n4\n"
    assert capfd.readouterr().out == "printed\n" * 5


def write_from_c(_):
    database = sqlite3.connect("made")
    database.execute("create table t (x)")


@pytest.mark.parametrize(
    "escape",
    [
        write_from_c,
        lambda _: os.open("made", os.O_CREAT | os.O_WRONLY),
        lambda _: socket.socket(socket.AF_UNIX).bind("made"),
        lambda _: subprocess.run(["touch", "made"]),
        lambda m: m.shared.add_(1).sum(),
        lambda _: os.abort(),
        lambda _: os._exit(3),
    ],
    ids=["C library", "os.open", "socket", "subprocess", "shared memory", "abort", "exit"],
)
def test_what_the_child_cannot_do_harmlessly_ends_only_the_replay(escape):
    holder = types.SimpleNamespace(shared=torch.zeros(1 << 19).share_memory_())
    [finding] = findings_of(with_harmless_nan(lambda _: escape(holder) if is_replaying() else 0))
    assert (finding.where, finding.op) == ("0", None)
    assert "could not be replayed" in finding.message
    assert not Path("made").exists()
    assert not holder.shared.any()


def spin():
    while True:
        pass


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("hang", "reason"), [(queue.Queue().get, "such as a queue"), (spin, "time limit")]
)
def test_a_replay_that_hangs_is_stopped(hang, reason, either_sandbox, monkeypatch):
    monkeypatch.setattr(limits, "_MIN_IDLE_SECONDS", 0.2 if hang is not spin else 99)
    monkeypatch.setattr(limits, "_MAX_SECONDS", 0.5 if hang is spin else 60)
    children = psutil.Process().children()
    model = network(lambda m, x: hang() if is_replaying() else unit_length(m, x))
    [finding] = findings_of(model)
    assert (finding.severity, finding.where, finding.op) == ("error", "middle", None)
    assert reason in finding.message
    assert psutil.Process().children() == children
    assert vitals.replay(finding.incident, network()).op == "div"


def test_a_queue_that_the_model_holds_keeps_its_items(without_fork):
    model = network(lambda m, x: unit_length(m, x) + m.items.get(), items=queue.Queue())
    for item in range(9):
        model.middle.items.put(item)
    assert "could not be replayed" in findings_of(model)[0].message
    assert model.middle.items.qsize() == 4


@pytest.mark.slow
@pytest.mark.parametrize("either_sandbox", ["child", slow("process")], indirect=True)
def test_one_deadline_covers_all_experiments_and_keeps_what_was_found(either_sandbox, monkeypatch):
    def middle(m, x):
        if is_replaying() and x[BAD_SAMPLE].any():  # the previous batch, or a part of this one
            spin()
        return unit_length(m, x)

    monkeypatch.setattr(limits, "_MAX_SECONDS", 4)
    [finding] = findings_of(network(middle))
    assert (finding.op, finding.samples) == ("div", None)
    assert "a run in float64: the time limit of 4 s" in finding.message


@pytest.mark.one_in(2)
def test_a_loader_thread_draws_no_random_number_twice(either_sandbox):
    def middle(m, x):
        time.sleep(0.02)
        return unit_length(m, x)

    def load():
        while not done.wait(0.001):
            drawn.append((random.random(), np.random.rand(), torch.rand((), dtype=float).item()))

    drawn, done, functions = [], threading.Event(), (random.random, np.random.rand)
    model = nn.Sequential(Code(middle), nn.Dropout(0.1), nn.Linear(4, 2))
    thread = threading.Thread(target=load)
    thread.start()
    try:
        [finding] = findings_of(model)
    finally:
        done.set()
        thread.join()
    assert finding.samples == [BAD_SAMPLE]
    assert all(len(set(stream)) == len(drawn) for stream in zip(*drawn, strict=True))
    assert (random.random, np.random.rand) == functions


def test_beside_other_threads_the_models_random_numbers_are_replayed_and_restored(without_fork):
    def middle(_, x):
        return x / float(uniform(0, 1) + np.random.rand() + torch.rand(()) < 1.5)

    def outcome(replay):
        random.seed(1)
        np.random.seed(1)
        findings = findings_of(network(middle), lambda s: batch(s, ()), incidents=replay)
        return findings[0].op, random.random(), np.random.rand(), torch.rand(()).item()

    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        assert outcome(True) == ("div", *outcome(False)[1:])
    finally:
        done.set()


@pytest.mark.slow
def test_checkpointing_repeats_the_same_dropout_in_a_replay(either_sandbox):
    def middle(m, x):
        return checkpoint(lambda h: m.drop(h).abs().sqrt(), x, use_reentrant=False)

    def data(step):
        return batch(step, ())

    model = network(middle, drop=nn.Dropout(0.01))
    torch.manual_seed(3)
    [finding] = findings_of(model, data)
    assert (finding.step, finding.op, finding.samples) == (0, "sqrt", None)
    assert "previous batch" not in finding.message


@pytest.mark.slow
def test_a_replay_sees_the_training_threads_local_values(either_sandbox):
    local = threading.local()
    local.eps = 0.0
    model = network(lambda m, x: x / (x.norm(dim=-1, keepdim=True) + getattr(local, "eps", 1)))
    assert findings_of(model)[0].op == "div"


def test_a_wait_is_stopped_also_where_training_is_not_the_main_thread(without_fork, monkeypatch):
    monkeypatch.setattr(limits, "_MIN_IDLE_SECONDS", 0.2)
    items = queue.Queue()
    model = network(lambda m, x: items.get() if is_replaying() else unit_length(m, x))
    with ThreadPoolExecutor(1) as pool:
        [finding] = pool.submit(findings_of, model).result()
    assert "such as a queue" in finding.message


class Preempted(Exception):
    pass


@pytest.mark.parametrize("raises", [True, False])
@pytest.mark.parametrize("is_blocked", [True, False])
@pytest.mark.one_in(3)
def test_a_handler_can_save_a_checkpoint_during_a_replay(either_sandbox, raises, is_blocked):
    def handler(*_):
        torch.save({**model.state_dict(), "random": torch.get_rng_state()}, "checkpoint.pt")
        if raises:
            raise Preempted

    def middle(m, x):
        if is_replaying() and not Path("checkpoint.pt").exists():
            replaying.set()
            while not Path("checkpoint.pt").exists():
                time.sleep(0.05) if is_blocked else x.clone()
        return unit_length(m, x)

    def send():
        while not replaying.wait(0.05) and psutil.Process().children() == children:
            pass
        os.kill(os.getpid(), signal.SIGUSR1)

    twin = network()
    train(twin, adam(twin), range(BAD_STEP))
    twin(batch(BAD_STEP))
    expected = {**twin.state_dict(), "random": torch.get_rng_state()}
    replaying, children = threading.Event(), psutil.Process().children()
    optimizer = adam(model := network(middle))
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        run = watch(model, optimizer, system=False)
        with run, pytest.raises(Preempted) if raises else contextlib.nullcontext():
            children = psutil.Process().children()
            threading.Thread(target=send).start()
            train(model, optimizer)
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert all(map(same_bits, torch.load("checkpoint.pt").values(), expected.values()))
    [finding] = vitals.load(run.path).findings
    assert (finding.where, finding.op) == ("middle", None if raises else "div")
    assert torch.is_grad_enabled()
    assert psutil.Process().children() == children


def test_what_an_extension_keeps_for_the_training_thread_is_not_destroyed_in_the_child():
    class ProcessGroup:
        """Like gloo's, which DTensor's cache holds there, it crashes a child that destroys it."""

        def __del__(self, pid=os.getpid()):  # noqa: B008
            if os.getpid() != pid:
                os._exit(1)

    get_dict = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))
    ctypes.cast(get_dict(), ctypes.py_object).value["group"] = ProcessGroup()
    try:
        assert findings_of(network())[0].op == "div"
    finally:
        del ctypes.cast(get_dict(), ctypes.py_object).value["group"]
