"""The clock is fed, so every part is known exactly, however busy the machine."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals.capture import clocks
from tensorvitals.capture.hooks import torch_patches
from tensorvitals.core.records import STEP_PHASES, TIMING

DATA, FORWARD, LOSS, BACKWARD, CLIP, UPDATE = 1, 10, 20, 100, 1000, 2000
USUAL = [DATA, FORWARD + LOSS, BACKWARD, CLIP + UPDATE, 0]


class Loop:
    def __init__(self):
        self.now = 0.0
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        self.model[1].register_forward_pre_hook(lambda *_: self.spend(FORWARD))
        self.model[0].weight.register_hook(lambda _: self.spend(BACKWARD))
        self.optimizer = self.optimizer_of(self.model)

    def optimizer_of(self, module):
        optimizer = torch.optim.SGD(module.parameters(), 0.01)
        optimizer.register_step_post_hook(lambda *_: self.spend(UPDATE))
        return optimizer

    def spend(self, seconds):
        self.now += seconds

    def loss(self):
        output = self.model(torch.randn(8, 4))
        self.spend(LOSS)
        return output.square().mean()

    def micro_batch(self):
        self.spend(DATA)
        self.loss().backward()

    def step(self, micro_batches=1):
        for _ in range(micro_batches):
            self.micro_batch()
        self.spend(CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def validate(self):
        with torch.no_grad():
            for _ in range(3):
                self.spend(500)
                self.model(torch.randn(8, 4))


@pytest.fixture
def loop(monkeypatch, tmp_path):
    loop = Loop()
    monkeypatch.setattr(clocks, "perf_counter", lambda: loop.now)
    monkeypatch.setattr(torch_patches, "perf_counter", lambda: loop.now)
    monkeypatch.chdir(tmp_path)
    return loop


def parts_of(run):
    rows = vitals.load(run.path).timings().to_pylist()
    assert [row["step"] for row in rows] == list(range(run.step + 1))
    assert all(row["total"] == sum(row[part] for part in STEP_PHASES) for row in rows)
    assert not any(row["data"] or row["rollout"] for row in rows)
    return [[row[part] for part in ("between", *STEP_PHASES[3:], "pause")] for row in rows]


@pytest.mark.parametrize("options", [{}, {"every": 3}, {"defer": True}, {"layers": "1"}])
def test_every_step_is_split_and_no_time_is_lost(loop, options):
    with vitals.watch(loop.model, loop.optimizer, **options) as run:
        for _ in range(5):
            loop.step()
    parts = parts_of(run)
    assert parts == [[0, *USUAL[1:]], *[USUAL] * 4]
    assert np.sum(parts) == loop.now - DATA


def test_the_wait_between_micro_batches_is_for_data(loop):
    with vitals.watch(loop.model, loop.optimizer) as run:
        loop.step(3)
        loop.step(3)
    assert parts_of(run)[1] == [3 * DATA, 3 * (FORWARD + LOSS), 3 * BACKWARD, CLIP + UPDATE, 0]


@pytest.mark.parametrize("every", [1, 2])
def test_validation_and_saving_are_not_blamed_on_the_loader(loop, every):
    with vitals.watch(loop.model, loop.optimizer, every=every) as run:
        for step in range(6):
            loop.step()
            if step == 1:
                loop.validate()
            if step == 3:
                loop.model.state_dict()
                loop.spend(7000)
    data, *_, pause = zip(*parts_of(run), strict=True)
    assert data == (0, DATA, 0, DATA, 0, DATA)
    assert pause == (0, 3 * (500 + FORWARD) + DATA, 0, 7000 + DATA, 0, 0)


def test_an_average_of_the_weights_at_every_step_does_not_hide_the_loader(loop):
    with vitals.watch(loop.model, loop.optimizer) as run:
        for _ in range(5):
            loop.step()
            loop.model.state_dict()
    assert parts_of(run)[2:] == [USUAL] * 3


def test_a_closure_that_runs_several_times_has_its_forwards_and_backwards_counted(loop):
    optimizer = torch.optim.LBFGS(loop.model.parameters(), lr=0.01, max_iter=3)
    calls = []

    def closure():
        optimizer.zero_grad()
        (loss := loop.loss()).backward()
        loop.spend(CLIP)
        calls[-1] += 1
        return loss

    with vitals.watch(loop.model, optimizer) as run:
        for _ in range(3):
            loop.spend(DATA)
            calls.append(0)
            optimizer.step(closure)
    assert min(calls) > 1
    expected = [[DATA, n * (FORWARD + LOSS), n * BACKWARD, n * CLIP, 0] for n in calls]
    assert parts_of(run)[1:] == expected[1:]


def test_several_optimizers_share_the_tail(loop):
    optimizers = [loop.optimizer_of(layer) for layer in loop.model]
    with vitals.watch(loop.model, optimizers) as run:
        for _ in range(3):
            loop.micro_batch()
            for optimizer in optimizers:
                optimizer.step()
    assert parts_of(run)[1:] == [[DATA, FORWARD + LOSS, BACKWARD, 2 * UPDATE, 0]] * 2


def test_an_optimizer_that_is_not_watched_is_part_of_the_wait(loop):
    with vitals.watch(loop.model) as run:
        for _ in range(3):
            loop.step()
    assert parts_of(run)[1:] == [[CLIP + UPDATE + DATA, FORWARD + LOSS, BACKWARD, 0, 0]] * 2


def test_a_step_that_the_scaler_skips_has_no_update(loop):
    scaler = torch.amp.GradScaler("cpu")
    with vitals.watch(loop.model, loop.optimizer, rules=[]) as run:
        for step in range(3):
            loop.spend(DATA)
            scaler.scale(loop.loss()).backward()
            loop.spend(CLIP)
            if step == 1:
                loop.model[0].bias.grad.fill_(math.inf)
            scaler.step(loop.optimizer)
            scaler.update()
            loop.optimizer.zero_grad()
    assert parts_of(run)[1:] == [[*USUAL[:3], CLIP, 0], USUAL]


def test_a_compiled_model_is_timed_from_outside(loop):
    def backend(graph, inputs):
        return lambda *args: (loop.spend(FORWARD), graph(*args))[1]

    model = nn.Sequential(loop.model[0], nn.Linear(4, 1))
    loop.model, loop.optimizer = torch.compile(model, backend=backend), loop.optimizer_of(model)
    with vitals.watch(loop.model, loop.optimizer) as run:
        for _ in range(3):
            loop.step()
    assert parts_of(run)[1:] == [USUAL] * 2


def test_a_resumed_run_has_each_step_once_and_sql_sees_the_same(loop):
    for options in ({}, {"resume": True, "step": 2}):
        with vitals.watch(loop.model, loop.optimizer, name="run", **options) as run:
            for _ in range(4):
                loop.step()
    assert len(parts_of(run)) == 6
    recording = vitals.load(run.path)
    rows = recording.sql("select step, total from timings order by step")
    assert rows.to_pylist() == recording.timings().select(["step", "total"]).to_pylist()
    assert recording.timings(steps=0)["memory"][0].as_py() > 2**20


def test_ended_steps_can_be_read_while_the_run_is_open(loop):
    with vitals.watch(loop.model, loop.optimizer) as run:
        for _ in range(3):
            loop.step()
        run.flush()
        assert vitals.load(run.path).timings()["step"].to_pylist() == [0, 1]


def test_saving_a_part_of_the_model_its_wrapper_or_a_copy_is_a_pause():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    wrapper = nn.ModuleDict({"net": model})
    with vitals.watch(model, optimizer) as run:
        for saved in [None, model[0][0], None, wrapper, None, copy.deepcopy(model), None, None]:
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            if saved is not None:
                saved.state_dict()
    pauses = vitals.load(run.path).timings()["pause"].to_pylist()
    assert [step for step, pause in enumerate(pauses) if pause] == [1, 3, 5]


def phases_of(run):
    """Return data, between, rollout and pause of each step."""
    rows = vitals.load(run.path).timings().to_pylist()
    return [[row[part] for part in (*STEP_PHASES[:3], "pause")] for row in rows]


@pytest.mark.parametrize(
    ("in_loader", "in_loop", "severity", "advice"),
    [
        (9000, 0, "warning", "num_workers"),
        (0, 9000, "warning", "time the"),
        (5, 9000, "note", "time the"),
    ],
)
def test_only_a_loaders_time_is_data_and_gets_advice_about_workers(
    loop, in_loader, in_loop, severity, advice
):
    loader = torch.utils.data.DataLoader(range(26), collate_fn=lambda _: loop.spend(in_loader))
    with vitals.watch(loop.model, loop.optimizer, rules=[vitals.rules.DataBound(steps=25)]) as run:
        for _ in loader if in_loader else range(26):
            loop.spend(in_loop)
            loop.step()
    assert phases_of(run)[1:] == [[in_loader, in_loop + DATA, 0, 0]] * 25
    assert [(f.severity, advice in f.advice) for f in run.findings] == [(severity, True)]


@pytest.mark.parametrize(
    ("rows", "calls", "period", "is_training"),
    [
        pytest.param(8, 8, 1, True, id="sampling"),
        pytest.param(8, 8, 1, False, id="sampling in eval mode"),
        pytest.param(1, 1, 1, True, id="off-policy"),
        pytest.param(2, 30, 20, False, id="on-policy"),
    ],
)
def test_acting_is_a_rollout_and_no_wait_for_data(loop, rows, calls, period, is_training):
    options = {
        "rules": [vitals.rules.DataBound(steps=25)],
        "progress": "rl" if period > 1 else None,
    }
    with vitals.watch(loop.model, loop.optimizer, **options) as run:
        for step in range(26):
            loop.model.train(is_training)
            for _ in range(calls * (step % period == 0)):
                with torch.no_grad():
                    loop.model(torch.randn(rows, 4))
                loop.spend(9000)
            loop.model.train()
            loop.step()
    assert phases_of(run)[20] == [0, 0, calls * (9000 + FORWARD) + DATA, 0]
    assert not run.findings


@pytest.mark.parametrize("is_training", [True, False])
def test_validation_on_small_batches_is_no_rollout(loop, is_training):
    with vitals.watch(loop.model, loop.optimizer, rules=[], audit=False) as run:
        for step in range(9):
            loop.model.train(is_training)
            with torch.no_grad():
                for _ in range(6 * (step % 4 == 0)):
                    loop.model(torch.randn(1, 4))
            loop.model.train()
            loop.step()
    *_, rollout, pause = np.sum(phases_of(run), 0)
    assert (rollout, pause) == (0, 2 * (6 * FORWARD + DATA))


@pytest.mark.parametrize("is_training", [True, False])
def test_generation_is_a_rollout_unless_it_is_rare_and_in_eval_mode(loop, is_training):
    loop.model.insert(0, nn.Embedding(3, 4))
    with vitals.watch(loop.model, loop.optimizer, rules=[], audit=False) as run:
        for step in range(3):
            loop.model.train(is_training)
            for length in (5, 1, 1) * (step == 1):
                with torch.no_grad():
                    loop.model(torch.ones(8, length, dtype=torch.long))
            loop.model.train()
            loop.model(torch.ones(8, 7, dtype=torch.long)).sum().backward()
            loop.optimizer.step()
    *_, rollout, pause = np.sum(phases_of(run), 0)
    assert (rollout, pause) == ((3 * FORWARD, 0) if is_training else (0, 3 * FORWARD))


def test_validation_in_every_step_is_a_pause_and_does_not_hide_the_loops_code(loop):
    with vitals.watch(loop.model, loop.optimizer) as run:
        for _ in range(5):
            loop.step()
            with torch.no_grad():
                loop.model.eval()(torch.randn(8, 4))
            loop.model.train()
    assert phases_of(run)[2:] == [[0, DATA, 0, FORWARD]] * 3


def test_the_first_pass_of_a_cached_loss_is_forward_and_the_second_is_backward(loop):
    def again(gradient):
        with torch.enable_grad():
            loop.loss().backward()

    with vitals.watch(loop.model, loop.optimizer) as run:
        for _ in range(3):
            loop.spend(DATA)
            with torch.no_grad():
                embeddings = loop.model(torch.randn(8, 4))
            (loss := embeddings.requires_grad_().sum()).backward()
            (loss := loss.detach().requires_grad_()).register_hook(again)
            loss.backward()
            loop.optimizer.step()
    assert parts_of(run)[1:] == [[DATA, FORWARD, FORWARD + LOSS + BACKWARD, UPDATE, 0]] * 2


def test_a_backward_inside_the_forward_is_part_of_the_forward(loop):
    def inner_backward(*_):
        loop.spend(700)
        torch.ones(2, requires_grad=True).sum().backward()

    loop.model[0].register_forward_hook(inner_backward)
    with vitals.watch(loop.model, loop.optimizer, audit=False) as run:
        for _ in range(3):
            loop.step()
    assert parts_of(run)[1:] == [[DATA, 700 + FORWARD + LOSS, *USUAL[2:]]] * 2


class Gpu:
    """Work is queued up to `queued`, and has been done up to `reached`."""

    queued = reached = 0.0
    events = waits = 0

    def event(gpu):
        gpu.events += 1

        class Event:
            def record(self, stream):
                self.at = gpu.queued

            def query(self):
                return self.at <= gpu.reached

            def synchronize(self):
                gpu.waits += 1
                gpu.reached = max(gpu.reached, self.at)

            def elapsed_time(self, later):
                assert self.query()
                assert later.query()
                return 1000 * (later.at - self.at)

        return Event()


def test_a_gpu_that_is_steps_behind_is_read_late_and_never_waited_for(monkeypatch):
    gpu, rows = Gpu(), []
    monkeypatch.setattr(clocks, "_new_event", gpu.event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    clock = clocks.CudaEventClock(rows.append, None)
    for step in range(100):
        for part, seconds in [(clocks.FORWARD, 2), (clocks.BACKWARD, 3), (clocks.TAIL, 4)]:
            gpu.queued += seconds
            clock.charge(part)
        gpu.queued += 1
        gpu.reached = gpu.queued - 25
        if step < 99:
            phases = (clocks.PAUSE if step == 5 else clocks.BETWEEN,) * 3
            clock.end_wait(phases, (0, 0, 7), (step, 0.0, (1.0, 2.0)))
    assert (gpu.waits, len(rows)) == (0, 96)
    assert gpu.events < 25
    clock.finish((99, 0.0, (1.0, 2.0)))
    timings = np.frombuffer(b"".join(rows), TIMING)
    assert timings["step"].tolist() == list(range(100))
    assert set(timings[["forward", "backward", "tail"]].tolist()) == {(2, 3, 4)}
    assert timings["data"].tolist() == [step not in (0, 6) for step in range(100)]
    assert timings["pause"].tolist() == [step == 5 for step in range(100)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_work_counts_where_it_was_queued(tmp_path):
    model = nn.Linear(4, 4).cuda()
    model.register_forward_hook(lambda *_: torch.cuda._sleep(100_000_000))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        for _ in range(10):
            model(torch.randn(8, 4, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    timings = vitals.load(run.path).timings()
    assert timings.num_rows == 10
    assert np.median(timings["forward"]) > 0.5 * np.median(timings["total"])
    assert np.nanmax(timings["device_memory"]) > 0
