"""What a signal handler raises reaches the user, wherever it lands, and leaves us in order."""

import contextlib
import gc
import inspect
import linecache
import random
import signal
import sys
import traceback
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from training import Net, Training, column, loss_of, plain_step, rows_of, series

import tensorvitals as vitals
from tensorvitals.capture.memory.tracker import MemoryTracker
from tensorvitals.stats.device import DeviceReader
from tensorvitals.stats.moments import PACKED_BYTES, MomentsBatch
from tensorvitals.store import RunReader
from tensorvitals.torch_internals import unobserved

# An interrupt between `open` and `with`, as in psutil, leaves a file for the collector to close.
pytestmark = pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")

OURS = str(Path(vitals.__file__).parent)


class Preempted(Exception):
    pass


KINDS = [KeyboardInterrupt, SystemExit, Preempted, TimeoutError, ValueError, RuntimeError]


class Interrupter:
    """Sends real signals, whose handler raises `kind`."""

    def __init__(self):
        self.kind = Preempted
        self.raised = None
        self.was_in_our_code = False
        self.events = 0
        self._is_armed = False
        self._nth = 0

    def handle(self, number, frame):
        if self._is_armed:
            self._is_armed = False
            # The wrapper of `backward` is a frame of ours too, but changes no mode.
            while frame is not None and not frame.f_code.co_filename.startswith(OURS):
                frame = frame.f_back
            self.was_in_our_code = frame is not None
            self.raised = self.kind("from the handler")
            raise self.raised

    @contextlib.contextmanager
    def armed(self, how, when):
        """`when` is seconds for a timer, and else the number of a call or a line of ours."""
        self.raised = None
        self.events = 0
        self._nth = when
        self._is_armed = True
        try:
            if how == "timer":
                signal.setitimer(signal.ITIMER_REAL, when)
            elif how == "call":
                sys.setprofile(self._on_call)
            else:
                sys.settrace(self._on_line)
            yield
        finally:
            self._is_armed = False
            sys.setprofile(None)
            sys.settrace(None)
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _on_call(self, frame, event, argument):
        """Python runs handlers as a function begins, and when a C function has returned."""
        if event == "c_return" or (event == "call" and not _is_generator(frame)):
            self._count(frame)

    def _on_line(self, frame, event, argument):
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
        # Python runs no handler on its way into or out of these blocks, but a tracer would.
        if event == "line" and not text.startswith(("with ", "try:")):
            self._count(frame)
        return self._on_line if frame.f_code.co_filename.startswith(OURS) else None

    def _count(self, frame):
        if frame.f_code.co_filename.startswith(OURS):
            self.events += 1
            if self.events == self._nth:
                signal.raise_signal(signal.SIGALRM)


def _is_generator(frame):
    """A profiler also sees it being closed, where no handler runs and errors are dropped."""
    return frame.f_code.co_flags & inspect.CO_GENERATOR


@pytest.fixture
def interrupter():
    interrupter = Interrupter()
    before = signal.signal(signal.SIGALRM, interrupter.handle)
    # Python drops an exception that lands in a finalizer, such as one of an earlier test's garbage.
    gc.disable()
    yield interrupter
    gc.enable()
    signal.signal(signal.SIGALRM, before)
    torch.set_grad_enabled(True)


def where(error):
    return "".join(traceback.format_tb(error.__traceback__)) if error else ""


def modes():
    return (
        torch.is_grad_enabled(),
        torch._C._is_torch_function_enabled(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        np.geterr(),
    )


def model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def iteration(training, run, marker):
    """A step and a validation pass. The largest value of the batch is `marker`."""
    x = torch.rand(6, 4)
    x[0, 0] = marker
    training.loss = lambda: loss_of(training.model.train()(x))
    run.log(loss=plain_step(training))
    with torch.set_grad_enabled(marker % 3 == 0):
        training.model.eval()(x)


def random_moment(rng, how, usual_events):
    """A step that judges a block or takes histograms is several times as long as the others."""
    reach = rng.choice([1, 1, 1, 4])
    return (
        rng.uniform(1e-6, 3e-3 * reach) if how == "timer" else rng.randint(1, usual_events * reach)
    )


def events_in_an_iteration(interrupter, how):
    training = Training(model)
    with training.watch() as run:
        for _ in range(3):
            iteration(training, run, 1)
        with interrupter.armed(how, 0):
            iteration(training, run, 1)
    return interrupter.events


def interrupt_and_resume(interrupter, how, seed, count):
    """Interrupt one run `count` times, and check it after each time and at the end."""
    rng = random.Random(seed)
    usual_events = events_in_an_iteration(interrupter, how)
    training, usual_modes = Training(model), modes()
    marker = 1
    markers = {}  # where the interrupt before each one landed
    with training.watch(rules=None, incidents=False) as run:
        iteration(training, run, marker)
        is_deferred = run._watcher.recorder.is_deferred
        while len(markers) < count:
            interrupter.kind, caught = rng.choice(KINDS), None
            try:
                with interrupter.armed(how, random_moment(rng, how, usual_events)):
                    iteration(training, run, marker)
            except BaseException as error:
                caught = error
                if interrupter.was_in_our_code:
                    assert modes() == usual_modes
            assert caught is interrupter.raised, where(interrupter.raised)
            if caught is None:
                continue
            torch.set_grad_enabled(True)  # torch's own code may have left it off
            assert not run._dispatcher.lock._is_owned()
            assert not run._watcher.steps._lock._is_owned()
            marker += 1
            markers[marker] = where(caught)
            iteration(training, run, marker)
            run.log(marker=marker)
            assert run._watcher.calls.stack == []
    recording = vitals.load(run.path)
    rows = rows_of(recording)  # which checks that no row is there twice
    gaps = {event["step"] for event in RunReader(run.path).events("gap")}
    assert [value for _, value in series(recording, "marker")] == list(markers)
    for step, value in series(recording, "marker"):
        for mode in ("train", "eval"):
            if (row := rows.get((step, mode, "", "input", 0))) is not None:
                assert row["max"] == value or step in gaps, markers[value]
            else:  # an interrupt may cost a row that was still waiting to be entered
                assert mode == "eval" or is_deferred, markers.get(value + 1)
            after = markers.get(value + 1, "") + markers.get(value + 2, "")
            if " in _send\n" not in after:  # which costs the readings that were being copied
                assert any((step, mode, name, "output", 0) in rows for name in "01"), after
    missing = set(range(run.step + 1)) - set(column(recording.stats(), "step"))
    assert missing <= gaps
    in_send = sum(" in _send\n" in landed for landed in markers.values())
    in_receive = sum(" in _receive\n" in landed for landed in markers.values())
    assert len(missing) <= in_send
    assert len(gaps) <= 2 * in_send + in_receive
    timed = column(recording.timings(), "step")
    assert len(timed) == len(set(timed))


def interrupt_a_with_block(interrupter, how, seed, count):
    rng = random.Random(seed)
    usual_events = events_in_an_iteration(interrupter, how)
    for _ in range(count):
        training = Training(model)
        interrupter.kind = rng.choice([KeyboardInterrupt, Preempted])
        steps = rng.choice([0, 1, 9])
        with pytest.raises(interrupter.kind) as caught, training.watch(rules=None) as run:  # noqa: PT012
            for _ in range(steps):
                iteration(training, run, 1)
            with interrupter.armed(how, random_moment(rng, how, usual_events)):
                while interrupter.raised is None:
                    iteration(training, run, 1)
        torch.set_grad_enabled(True)
        assert caught.value is interrupter.raised
        assert vitals.load(run.path).state == "interrupted"
        assert not any(module._forward_hooks for module in training.model.modules())


@pytest.mark.one_in(3)
@pytest.mark.parametrize("how", ["timer", "call", "line"])
def test_training_resumes_in_step_after_interrupts(interrupter, how):
    interrupt_and_resume(interrupter, how, seed=0, count=40)


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_a_gpu")
def test_training_resumes_in_step_after_interrupts_as_on_a_gpu(interrupter):
    interrupt_and_resume(interrupter, "call", seed=0, count=20)


@pytest.mark.parametrize("how", ["timer", "call"])
def test_an_interrupt_ends_the_with_block_as_itself(interrupter, how):
    interrupt_a_with_block(interrupter, how, seed=0, count=4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize("how", ["timer", "call", "line"])
def test_thousands_of_interrupts_leave_training_in_step(interrupter, how, seed):
    interrupt_and_resume(interrupter, how, seed, count=150)


@pytest.mark.slow
@pytest.mark.usefixtures("any_reader")
@pytest.mark.parametrize("how", ["timer", "call"])
def test_hundreds_of_interrupts_leave_training_in_step_with_any_reader(interrupter, how):
    interrupt_and_resume(interrupter, how, seed=11, count=150)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["timer", "call", "line"])
def test_hundreds_of_interrupts_end_the_with_block_as_themselves(interrupter, how):
    interrupt_a_with_block(interrupter, how, seed=1, count=100)


def test_numpys_error_state_is_restored_wherever_an_interrupt_lands():
    def interrupt_at(nth):
        events = iter(range(nth))

        def count(frame, event, argument):  # NumPy's own frames count too
            if event in ("call", "c_return") and next(events, None) is None:
                raise Preempted

        return count

    batch = MomentsBatch(bytearray(PACKED_BYTES), 0)
    with np.errstate(all="raise"):
        for nth in range(100):
            try:
                sys.setprofile(interrupt_at(nth))
                batch.divided(0.0)
                sys.setprofile(None)
                break
            except Preempted:
                assert set(np.geterr().values()) == {"raise"}, nth
    assert 5 < nth < 99


class SubclassedSGD(torch.optim.SGD):
    def step(self):
        return super().step()


@pytest.mark.parametrize("kind", [torch.optim.SGD, SubclassedSGD])
def test_an_interrupted_update_that_is_called_again_ends_its_own_step(kind):
    def interrupt_once(*_):
        if failures:
            raise failures.pop()

    training = Training(optimizer=lambda model: kind(model.parameters(), 0.1))
    with training.watch() as run:
        training.optimizer.register_step_pre_hook(interrupt_once)
        for index in range(4):
            failures = [KeyboardInterrupt()] * (index % 3)
            try:
                training.run()
            except KeyboardInterrupt:
                while failures:
                    with pytest.raises(KeyboardInterrupt):
                        training.optimizer.step()
                training.optimizer.step()
    recording = vitals.load(run.path)
    assert column(recording.stats("", signal="output"), "calls") == [1] * 4
    assert column(recording.stats("0.bias", signal="update"), "step") == [0, 1, 2, 3]
    assert [step for step, _ in series(recording, "optimizer/grad_norm")] == [0, 1, 2, 3]


few_or_many = pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])


def assert_no_hook_is_left(training, interrupter):
    tables = [module._forward_hooks for module in training.model.modules()]
    assert not any(tables), where(interrupter.raised)
    assert not training.optimizer._optimizer_step_pre_hooks, where(interrupter.raised)
    assert not hasattr(torch.autograd.backward, "__wrapped__"), where(interrupter.raised)


@few_or_many
def test_an_interrupt_in_close_still_closes_the_run(interrupter, count):
    def close(nth):
        training = Training(model)
        run = training.watch()
        training.run(2)
        try:
            with interrupter.armed("call", nth):
                run.close()
        except Preempted:
            run.close()
        else:
            assert interrupter.raised is None, where(interrupter.raised)
        assert vitals.load(run.path).state in ("finished", "interrupted"), where(interrupter.raised)
        assert_no_hook_is_left(training, interrupter)
        return interrupter.events

    for nth in random.Random(0).sample(range(1, close(0)), count):
        close(nth)


@few_or_many
def test_an_interrupt_in_watch_leaves_no_hook(interrupter, count):
    def watch(nth):
        training = Training(model)
        run = vitals.start(rules=[])
        try:
            with interrupter.armed("call", nth):
                run.watch(training.model, training.optimizer)
        except Preempted:
            pass
        else:
            assert interrupter.raised is None, where(interrupter.raised)
        run.close()
        assert_no_hook_is_left(training, interrupter)
        return interrupter.events

    watch(0)
    for nth in random.Random(0).sample(range(1, watch(0)), count):
        watch(nth)


@pytest.mark.slow
def test_the_layers_of_a_compiled_model_get_their_hooks_back_after_an_interrupt(interrupter):
    training = Training(lambda: torch.compile(nn.Linear(4, 3), backend="eager"))
    x = torch.ones(2, 4)
    with training.watch() as run:
        training.run(4)
        for nth in range(1, 1000):
            with contextlib.suppress(Preempted), torch.no_grad(), interrupter.armed("call", nth):
                training.model(x)
            if interrupter.raised is None:
                break
            training.run()
    steps = column(vitals.load(run.path).stats("", signal="output"), "step")
    assert steps == list(range(training.index))


@pytest.mark.parametrize("how", ["call", "line"])
@pytest.mark.parametrize("has_grad", [True, False])
def test_modes_are_restored_wherever_our_own_ops_are_interrupted(interrupter, how, has_grad):
    def nested():
        with unobserved(), unobserved():
            pass

    with Training().watch() as run, torch.set_grad_enabled(has_grad):
        usual_modes = modes()
        for nth in range(1, 100):
            with contextlib.suppress(Preempted), interrupter.armed(how, nth):
                run._watcher.recorder.run_guarded(nested)
            assert modes() == usual_modes, where(interrupter.raised)
        assert interrupter.raised is None


@pytest.mark.usefixtures("as_on_a_gpu")
def test_an_interrupted_copy_to_the_host_is_recorded_as_a_gap(interrupter, monkeypatch, capfd):
    training = Training(model)
    with training.watch() as run:
        training.run(2)
        with monkeypatch.context() as patch:
            patch.setattr(DeviceReader, "send", lambda _: signal.raise_signal(signal.SIGALRM))
            with interrupter.armed("timer", 0), pytest.raises(Preempted):
                training.run()
        training.run(2)
    # The copy held the previous step's updates.
    gaps = RunReader(run.path).events("gap")
    assert [(gap["what"], gap["step"]) for gap in gaps] == [("stats", 1)]
    assert "watching failed" not in capfd.readouterr().err


def python_calls_in(function):
    """Return the names of the Python functions that run in a call of a built-in one."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    function()
    sys.setprofile(None)
    return names


@pytest.mark.usefixtures("interrupter")
def test_no_python_code_runs_when_objects_that_we_track_are_freed(tmp_path):
    """Python would drop an interrupt that lands in such code."""
    training = Training(model)
    with training.watch():
        other = torch.optim.SGD(training.model.parameters(), 0.1)
        training.run()
        other.step()
        with vitals.monitor.OutputMonitor(training.model) as monitor:
            training.run()
        with vitals.samples.Writer(tmp_path / "store") as writer:
            writer.add(label=1)
        objects = [other, monitor, writer]
        refs = [weakref.ref(item) for item in objects]
        del other, monitor, writer
        assert python_calls_in(objects.clear) == []
        assert [ref() for ref in refs] == [None] * 3


def test_an_interrupt_that_torch_would_silence_is_raised_by_the_next_call(interrupter, monkeypatch):
    """After a forward has raised, torch turns what a hook raises into a warning."""

    def forward(m, x):
        return m.fc(x if len(x) > 1 else x.T)

    monkeypatch.setattr(
        MemoryTracker, "on_no_output", lambda _: signal.raise_signal(signal.SIGALRM)
    )
    training = Training(lambda: Net(forward, fc=nn.Linear(4, 2)))
    with training.watch(), warnings.catch_warnings():
        warnings.simplefilter("error")
        with interrupter.armed("timer", 0), pytest.raises(RuntimeError, match="shapes"):
            training.model(torch.ones(1, 4))
        with pytest.raises(Preempted):
            training.run()
        training.run()
