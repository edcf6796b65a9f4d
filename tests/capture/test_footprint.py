"""Watching leaves no trace in copies, in memory, or after the run is closed."""

import copy
import gc
import io
import itertools
import pickle
import statistics
import sys
import threading
import tracemalloc
import weakref

import psutil
import pytest
import torch
from exact import same_bits
from torch import nn
from training import (
    Net,
    Training,
    assert_same_outcome,
    assert_untouched,
    column,
    loss_of,
    mlp,
    plain_step,
)

import tensorvitals as vitals
from tensorvitals.session import lifecycle
from tensorvitals.store.read.reader import RunReader

AUDITS = True


def hooks_of(model):
    tables = (value for m in model.modules() for name, value in vars(m).items() if "hooks" in name)
    return [hook for table in tables for _, hook in table.items()]


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def doubling_hook(module, args, output):
    return output * 2


COPIERS = [copy.deepcopy, through_pickle, through_torch_save]


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_carries_the_users_hooks_and_none_of_ours(copier):
    training = Training()
    training.model[0].register_forward_hook(doubling_hook)
    with training.watch() as run:
        model, optimizer = copier((training.run().model, training.optimizer))
        assert hooks_of(model) == [doubling_hook]
        model(torch.ones(1, 4))
        optimizer.step()
        assert run.step == 0
        training.run()
    assert column(vitals.load(run.path).stats("0", signal="output"), "calls") == [1, 1]


@pytest.mark.parametrize("copier", COPIERS)
def test_a_model_that_holds_its_own_run_can_be_copied(copier):
    training = Training()
    with training.watch() as training.model.run:
        assert hooks_of(copier(training.run().model)) == []


def test_a_watched_model_pickles_to_the_same_bytes():
    training = Training(lambda: nn.Sequential(nn.ReLU()), optimizer=lambda model: None)
    bare = pickle.dumps(training.model)
    with training.watch():
        assert pickle.dumps(training.model) == bare


@pytest.mark.parametrize("copier", [through_pickle, through_torch_save])
@pytest.mark.parametrize("model", [mlp, lambda: nn.Sequential(nn.Identity(), nn.PReLU())])
def test_inputs_and_outputs_can_be_saved_with_no_warning(copier, model):
    training, x = Training(model), torch.ones(2, 4, requires_grad=True)
    with training.watch():
        output = training.model(x)
        assert all(map(same_bits, copier((x, output)), (x, output)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.(script|trace)")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x, check_trace=False),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["script", "trace", "export"],
)
def test_a_watched_model_can_be_converted_and_that_is_no_step(convert):
    training, x = Training(), torch.ones(2, 4)
    with training.watch() as run:
        converted = convert(training.run().model, x)(x)
        assert run.step == 0
        assert same_bits(converted, training.model(x))


def test_the_users_hooks_and_their_handles_keep_working():
    def step(t):
        def halve_gradient(module, args, output):
            output.register_hook(lambda gradient: gradient / 2)

        if t.index == 1:
            t.model.handle.remove()
            t.model.handle = t.model[2].register_forward_hook(halve_gradient)
        if t.index == 2:
            t.model.handle.remove()
        return plain_step(t)

    def model():
        model = mlp()
        model.handle = model[0].register_forward_hook(doubling_hook)
        return model

    assert_untouched(model=model, step=step)


def test_a_gradient_hook_set_inside_forward_fires_once_and_can_be_removed():
    calls, handles = [], []

    def forward(m, x):
        y = m.fc(x) * 2
        y.retain_grad()
        handles.extend(y.register_hook(lambda _, n=n: calls.append(n)) for n in ("gone", "kept"))
        return y

    training = Training(lambda: Net(forward, fc=nn.Linear(4, 2)))
    with training.watch():
        output = training.model(torch.ones(1, 4))
        handles[0].remove()
        output.sum().backward()
    assert calls == ["kept"]
    assert output.grad.tolist() == [[1, 1]]


def traces(training):
    scaler, optimizer = torch.amp.GradScaler, training.optimizer
    return {
        "hooks": hooks_of(training.model),
        "attributes": [sorted(vars(module)) for module in training.model.modules()],
        "tables": [vars(module._forward_hooks).copy() for module in training.model.modules()],
        "weights' hooks": [dict(w._backward_hooks or {}) for w in training.model.parameters()],
        "optimizer": [*optimizer._optimizer_step_pre_hooks, *optimizer._optimizer_step_post_hooks],
        "wrappers": [torch.autograd.backward, torch.Tensor.backward, *vars(scaler).values()],
        "module's methods": dict(vars(nn.Module)),
        "children": psutil.Process().children(),
        "threads": set(threading.enumerate()),
    }


def assert_nothing_is_left(training, before):
    """A thread of an earlier test may have ended meanwhile."""
    after = traces(training)
    assert after == before | {"threads": before["threads"] & after["threads"]}


def test_the_experiments_change_no_bit_and_leave_nothing(either_sandbox):
    def model():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(4, 2))

    bare = Training(model, data=lambda t: torch.randn(6, 3, 4)).run(4).outcome()
    training = Training(model, data=lambda t: torch.randn(6, 3, 4))
    before = traces(training)
    recording = training.record(4)
    assert_same_outcome(training.outcome(), bare)
    assert_nothing_is_left(training, before)
    facts = [event["data"] for event in RunReader(recording.path).events("fact")]
    assert any(fact.get("method") == "no_grad" and fact["applies"] for fact in facts)


def test_nothing_is_left_once_the_last_run_is_closed():
    training = Training()
    before = traces(training)
    with training.watch() as first:
        second = training.watch()
        training.run()
    training.run()
    second.close()
    assert_nothing_is_left(training, before)
    assert column(vitals.load(first.path).stats("0.weight", signal="weight_grad"), "step") == [0]
    assert len(vitals.load(second.path).stats("0.weight", signal="weight_grad")) == 2


@pytest.mark.parametrize("register", ["register_forward_pre_hook", "register_forward_hook"])
@pytest.mark.parametrize("name", ["", "0"])
def test_a_hook_that_runs_before_ours_may_close_the_run(name, register, capsys):
    bare = Training().run(4).outcome()
    training = Training()
    module = training.model.get_submodule(name)
    getattr(module, register)(lambda *_: run.close() if training.index == 2 else None)
    before = traces(training)
    run = training.watch(audit=False)
    training.run(4)
    assert_same_outcome(training.outcome(), bare)
    assert_nothing_is_left(training, before)
    assert "failed" not in capsys.readouterr().err


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_nothing_is_left_after_a_forward_was_cut_short(error):
    def fail(x):
        raise error

    training = Training(lambda: nn.TransformerEncoderLayer(4, 1, 4, activation=fail).eval())
    before = traces(training)
    with pytest.raises(error), training.watch():
        training.run()
    assert_nothing_is_left(training, before)


def test_a_graph_that_outlives_the_run_still_goes_backward():
    training, x = Training(), torch.ones(2, 3, 4)
    bare = torch.autograd.grad(loss_of(training.model(x)), training.model[0].weight)[0]
    with training.watch():
        loss = loss_of(training.model(x))
    loss.backward()
    assert same_bits(training.model[0].weight.grad, bare)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector", "either_engine")
@pytest.mark.parametrize("ending", ["backward", "dropped", "validation", "error"])
def test_no_activation_or_graph_is_kept_alive(ending):
    kept = []

    class Marker(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.alive = torch.empty(0)  # for as long as this node of the graph is
            kept.append(weakref.ref(context.alive))
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            kept.append(weakref.ref(gradient.untyped_storage()))
            return gradient

    def forward(m, x):
        hidden = m.first(x)
        kept.extend([weakref.ref(hidden), weakref.ref(hidden.untyped_storage())])
        return m.second(Marker.apply(hidden)[..., : 3 if ending == "error" else 4])

    training = Training(lambda: Net(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 2)))
    with training.watch(), torch.set_grad_enabled(ending != "validation"):
        try:
            loss = training.model(torch.ones(2, 3, 4)).square().sum()
        except RuntimeError:
            assert ending == "error"
        if ending == "backward":
            loss.backward()
        loss = None
        assert [reference() is None for reference in kept] == [True] * max(3, len(kept))


def test_the_graph_behind_the_models_input_is_not_kept_alive():
    training, upstream = Training(), torch.ones(2, 4, requires_grad=True)
    with training.watch():
        loss_of(training.model(upstream * 2)).backward()
        upstream = weakref.ref(upstream)
        assert upstream() is None


@pytest.mark.parametrize("closed", [True, False])
def test_a_run_does_not_keep_its_model_alive(closed):
    training = Training()
    run = training.watch()
    weight = weakref.ref(training.run(2).model[0].weight)
    if closed:
        run.close()
    else:
        del run
    del training
    gc.collect()
    is_freed = weight() is None
    lifecycle._end_all()
    Training().watch().close()  # takes the wrappers of the abandoned run with it
    assert is_freed


@pytest.mark.slow
def test_memory_stays_flat(monkeypatch):
    # At their real size, the rules' histories take thousands of steps to fill.
    monkeypatch.setattr("tensorvitals.rules.engine.metric_history._MAX_POINTS", 64)
    training = Training()

    def memory_after(steps):
        for _ in range(steps):
            run.log(loss=training.run().losses.pop())
        run.flush()
        gc.collect()
        # Python's cache of attribute lookups holds on to a few thousand names as it fills.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        # The store holds a segment's rows until it is sealed, which takes many more steps.
        elsewhere = [tracemalloc.Filter(False, f"*/{name}/*") for name in ("store", "numpy")]
        return sum(
            trace.size for trace in tracemalloc.take_snapshot().filter_traces(elsewhere).traces
        )

    with training.watch() as run:
        training.run(100)
        tracemalloc.start()
        try:
            memory_after(600)  # the rules' windows fill
            sizes = [memory_after(200) for _ in range(8)]  # whole blocks, which the rules empty
        finally:
            tracemalloc.stop()
    # A leak shows in every stretch, and another thread's passing work in one or two.
    growth = statistics.median(late - early for early, late in itertools.pairwise(sizes))
    assert growth / 200 < 24, "bytes a step, which one float kept would reach"
