import gc
import json
import sys
import threading
import time

import forked
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import Net, mlp

import tensorvitals as vitals
from tensorvitals.analysis.performance import profiles
from tensorvitals.cli.job_requests import request_profile
from tensorvitals.cli.render.profile.deep import render
from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.core.utils import strict_json
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.profiling import session
from tensorvitals.store import RunReader

NAP = 0.03


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    monkeypatch.setattr(session, "SECTIONS", [])
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    assert not torch.autograd._profiler_enabled()


def watch(model=None, **options):
    torch.manual_seed(0)
    model = mlp() if model is None else model
    optimizer = torch.optim.Adam(model.parameters())

    def train(steps, micro_batches=1, shape=(16, 4), call=model):
        for _ in range(steps):
            for _ in range(micro_batches):
                call(torch.randn(shape)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    train.model, train.optimizer = model, optimizer
    return vitals.watch(model, optimizer, rules=[], **options), train


def profile(model=None, steps=3, micro_batches=1, shape=(16, 4), **options):
    run, train = watch(model, **options)
    with run:
        train(1, micro_batches, shape)
        run.profile(steps)
        train(steps + 1, micro_batches, shape)
    return profiles.summarize(RunReader(run.path))


def by_name(rows):
    return {row.name: row for row in rows}


def spans(run):
    return [(one.first_step, one.last_step) for one in vitals.load(run.path).profiles]


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(NAP)
        return gradient


def test_the_parts_sum_to_the_step_and_counts_agree_with_a_hand_count():
    (one,) = profile(micro_batches=2, every=10).ranks
    modules, ops = by_name(one.modules), by_name(one.ops)
    assert (one.first_step, one.last_step, one.streams) == (1, 3, 1)
    assert sum(one.phases.values()) == pytest.approx(one.step_seconds, rel=1e-3)
    assert [module.calls for module in one.modules] == [2, 2, 2, 2]
    assert (ops["aten::addmm"].calls, ops["aten::mm"].calls) == (4, 6)
    assert ops["aten::addmm"].backward_seconds == ops["aten::mm"].forward_seconds == 0
    assert ops["aten::sqrt"].optimizer_seconds > ops["aten::sqrt"].other_seconds == 0
    assert modules["1"].forward_bytes == modules["1"].backward_bytes == 2 * 16 * 8 * 4
    own = sum(module.own_backward_seconds for module in one.modules)
    assert modules[""].backward_seconds == pytest.approx(own)
    assert (one.distinct_ops, one.executions) == (
        len(ops),
        round(3 * sum(o.calls for o in one.ops)),
    )


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_is_charged_to_the_module_that_made_the_node(reentrant):
    def forward(m, x):
        if reentrant is None:
            return m.c(m.b(m.a(x)))
        return m.c(checkpoint(m.b, m.a(x), use_reentrant=reentrant))

    inner = nn.Sequential(Net(lambda m, x: SlowBackward.apply(x)), nn.Linear(4, 4), nn.Tanh())
    model = Net(forward, a=nn.Linear(4, 4), b=inner, c=nn.Linear(4, 4))
    modules = by_name(profile(model).ranks[0].modules)
    assert modules["b"].backward_seconds >= modules["b.0"].own_backward_seconds >= NAP
    assert modules["b.2"].calls == 1
    # It passes its gradient on as it is, but under checkpointing it makes its output again.
    assert modules["b.0"].backward_bytes == (0 if reentrant is None else 16 * 4 * 4)


def test_our_hooks_and_validation_are_charged_to_no_module():
    run, train = watch()
    with run:
        recorder = run._watcher.recorder
        add = recorder.add
        recorder.add = lambda *args: (time.sleep(NAP), add(*args))[1]
        run.profile(1)
        train(1)
        with torch.no_grad():
            train.model(torch.ones(1000, 4))
    (one,) = vitals.load(run.path).profiles
    assert one.phases["tensorvitals"] >= 8 * NAP > one.phases["forward"] + one.phases["backward"]
    assert one.phases["evaluation"] > 0
    assert by_name(one.modules)["1"].forward_bytes == 16 * 8 * 4


def test_validation_without_no_grad_is_charged_to_no_module():
    run, train = watch()
    with run:
        run.profile(1)
        train(1)
        train.model.eval()(torch.ones(1000, 4))
    (one,) = vitals.load(run.path).profiles
    assert one.phases["evaluation"] > 0
    assert by_name(one.modules)["1"].forward_bytes == 16 * 8 * 4


def test_an_optimizer_with_a_closure_is_kept_apart_from_what_the_closure_runs():
    run, train = watch()
    with run:
        run.profile(2)
        for _ in range(3):
            train.optimizer.step(lambda: train.model(torch.ones(2, 4)).sin().sum().backward())
    ops = by_name(vitals.load(run.path).profiles[0].ops)
    assert ops["aten::sqrt"].optimizer_seconds > ops["aten::sqrt"].other_seconds == 0
    assert ops["aten::sin"].other_seconds > ops["aten::sin"].optimizer_seconds == 0


class Planted(nn.Linear):
    extra = None

    def forward(self, x):
        if self.extra is not None:
            self.extra()
        return super().forward(x)


def blocks():
    return nn.Sequential(*(nn.Sequential(Planted(4, 4), nn.Tanh()) for _ in range(4)))


@pytest.mark.parametrize(
    ("extra", "op"),
    [
        (lambda: time.sleep(3 * NAP), None),
        (lambda: torch.ones(1400, 1400) @ torch.ones(1400, 1400), "aten::mm"),
    ],
)
def test_one_slow_layer_among_like_ones_is_named(extra, op):
    model = blocks()
    model[2][0].extra = extra
    summary = profile(model)
    assert (summary.slow_layer.name, summary.slow_layer.op) == ("2.0", op)
    (advice,) = profiles.advice(summary)
    assert advice.message.startswith("Layer 2.0 takes")
    assert json.loads(strict_json.dumps(summary))["slow_layer"]["rank"] == 0
    lines = [line.plain for line in render(summary)]
    assert max(map(len, lines)) <= 100
    assert any(line.startswith("2.0 ") for line in lines)


def test_a_layer_with_no_peer_is_named_if_its_time_is_in_no_op():
    model = nn.Sequential(nn.Linear(4, 4), Net(lambda m, x: (time.sleep(3 * NAP), x)[1]))
    assert profile(model).slow_layer.name == "1"


def test_a_big_layer_a_big_input_and_one_hiccup_are_not_slow():
    convolutions = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))
    model = nn.Sequential(next(convolutions), nn.MaxPool2d(8), *convolutions)
    assert profiles.advice(profile(model, shape=(8, 32, 64, 64))) == []
    model, naps = blocks(), iter([0, 0, 5 * NAP, 0, 0])
    model[2][0].extra = lambda: time.sleep(next(naps))
    assert profiles.advice(profile(model)) == []


def test_profiling_changes_no_bit_and_leaves_nothing_behind():
    def outcome(steps):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
        run, train = watch(model)
        with run:
            before = dict(vars(run._watcher.recorder)).keys(), dict(vars(torch.autograd.profiler))
            if steps:
                run.profile(steps)
            train(5)
            assert before == (vars(run._watcher.recorder).keys(), vars(torch.autograd.profiler))
        return [tensor.tolist() for tensor in (*model.state_dict().values(), torch.get_rng_state())]

    assert outcome(3) == outcome(0)


def test_putting_a_profile_together_is_a_pause_in_the_step_trace(monkeypatch):
    result = session.ProfileSession.result
    monkeypatch.setattr(
        session.ProfileSession, "result", lambda *args: time.sleep(0.3) or result(*args)
    )
    profile(steps=2)
    timings = vitals.load().timings()
    assert timings["pause"][3].as_py() >= 0.3 > timings["total"][3].as_py()


def test_a_compiled_model_is_not_compiled_again():
    graphs = []
    run, train = watch()
    whole = torch.compile(train.model, backend=lambda graph, _: graphs.append(1) or graph)
    inside = torch.compile(lambda x: train.model(x), backend=lambda g, _: graphs.append(1) or g)
    with run:
        for call in (whole, inside):
            train(2, call=call)
            count = len(graphs)
            run.profile(2)
            train(4, call=call)
            assert len(graphs) == count > 0
    torch.compiler.reset()
    assert spans(run) == [(2, 3), (8, 9)]
    assert by_name(vitals.load(run.path).profiles[0].modules)[""].backward_seconds > 0


def test_given_steps_and_a_second_request_each_get_their_profile():
    run, train = watch()
    with run:
        run.profile("8-9")
        run.profile(range(11, 12))
        run.profile(2)
        train(1)
        run.profile()
        train(13)
    assert spans(run) == [(0, 1), (3, 5), (8, 9), (11, 11)]
    facts = [fact for fact in RunReader(run.path).events("fact") if fact["kind"] == "profiled"]
    assert [(fact["step"], fact["data"]["last_step"]) for fact in facts] == spans(run)


@pytest.mark.parametrize("steps", [0, -1, 101, True, 2.5, None, "5-", "5,7", "x", "0-1", range(0)])
def test_wrong_steps_raise_at_the_call(steps):
    run, train = watch()
    with run:
        train(3)
        with pytest.raises(UsageError, match="steps"):
            run.profile(steps)


def test_an_error_in_the_middle_goes_on_and_the_whole_steps_are_kept():
    run, train = watch()
    run.profile(5)
    train(2)
    with pytest.raises(RuntimeError, match="shapes"), run:
        train(1, shape=(2, 5))
    assert spans(run) == [(0, 1)]
    assert by_name(vitals.load(run.path).profiles[0].ops)["aten::addmm"].calls == 2


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("warmup", [0, 2])
def test_the_scripts_own_profiler_is_left_alone(warmup):
    run, train = watch()
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=9) if warmup else None
    with run, torch.profiler.profile(schedule=schedule) as theirs:
        run.profile()
        with pytest.warns(VitalsWarning, match="own torch.profiler") as caught:  # noqa: PT031
            for _ in range(4):
                train(1)
                theirs.step()
    assert (len(caught), spans(run)) == (1, [])
    assert sum(event.name == "aten::addmm" for event in theirs.events()) == 2 * (4 - warmup)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_profile_gives_way_to_one_that_the_script_starts():
    run, train = watch()
    with run:
        run.profile(9)
        train(3)
        with pytest.warns(VitalsWarning, match="ends early"), torch.profiler.profile() as theirs:
            train(2)
    assert spans(run) == [(0, 1)]
    assert sum(event.name == "aten::addmm" for event in theirs.events()) == 4


def test_a_probe_that_fails_costs_its_own_section(monkeypatch):
    told = []

    class Good:
        section = "good"

        def __init__(self, model, optimizers): ...
        def __getattr__(self, event):
            return lambda *args: told.append((self.section, event)) or {"a": 1}

    class Bad(Good):
        section = "bad"
        step_ends = None

    monkeypatch.setattr(session, "SECTIONS", [Bad, Good])
    run, train = watch()
    run.profile(1)
    with pytest.warns(VitalsWarning, match="'bad'"), run:
        train(2)
    (stored,) = RunReader(run.path).profiles()
    assert (stored.section("good"), stored.section("bad")) == ({"a": 1}, None)
    order = ["step_begins", "model_called", "step_ends", "result", "close"]
    assert [event for who, event in told if who == "good"] == order
    assert ("bad", "close") in told


def test_one_from_before_a_resume_says_so_and_a_damaged_one_is_reported():
    profile(name="a")
    run, train = watch(name="a", resume=True)
    with run:
        train(2)
    reader = RunReader(run.path)
    assert "before the run was resumed" in render(profiles.summarize(reader))[1].plain
    timeline, document = (next(run.path.rglob(f"profiles/*.{end}")) for end in ("gz", "json"))
    timeline.write_bytes(timeline.read_bytes()[:-1])
    with pytest.raises(ReadError, match="damaged"):
        reader.profiles()[0].timeline()
    document.write_bytes(document.read_bytes().replace(b"forward", b"Forward"))
    with pytest.warns(VitalsWarning, match="damaged"):
        assert profiles.summarize(reader) is None


def test_a_running_job_is_asked_from_outside_and_an_ended_one_is_not():
    run, train = watch()
    answers = []
    asker = threading.Thread(target=lambda: answers.append(request_profile(run.path, 2)))
    with run:
        run.flush()
        asker.start()
        while asker.is_alive():
            train(1)
            time.sleep(0.02)
    ((first, last),) = spans(run)
    assert (answers, last - first) == ([True], 1)
    with pytest.raises(UsageError, match=r"is finished\. Only a run that is training"):
        request_profile(run.path, 2)


def test_a_run_that_is_dropped_in_the_middle_stops_the_profiler():
    run, train = watch()
    life = run._lifecycle
    run.profile()
    train(1)
    del run, train
    gc.collect()
    life.end(None)
    assert len(vitals.load().profiles) == 1


@pytest.mark.slow
def test_nothing_is_printed():
    script = """
import torch, tensorvitals
model = torch.nn.Linear(4, 4)
with tensorvitals.watch(model, rules=[]) as run:
    old = model(torch.ones(4))
    run.profile(1)
    for _ in range(2):
        old = model(torch.ones(4))
assert len(tensorvitals.load().profiles) == 1
"""
    done = forked.run([sys.executable, "-c", script])
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_kernels_are_charged_to_their_modules():
    model = mlp().cuda()
    (one,) = profile(Net(lambda m, x: m.net(x.cuda()), net=model)).ranks
    layer = by_name(one.modules)["net.0"]
    assert one.clock == "device"
    assert min(layer.forward_seconds, layer.backward_seconds, layer.forward_bytes) > 0
