"""How runs end, in real processes that get real signals."""

import signal
import subprocess
import sys
import textwrap

import pytest
from crossing import slow

import tensorvitals as vitals
from tensorvitals.store import RunReader

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

PRELUDE = """
import ctypes, os, signal, sys, threading, time
import tensorvitals as vitals
signal.signal(signal.SIGINT, signal.default_int_handler)

def train(run, steps=5):
    for _ in range(steps):
        run.log(loss=1.0)

def ready():
    print("ready", flush=True)

def wait():
    ready()
    while True:
        time.sleep(0.01)

def hang_in_c():
    # A mutex locked twice: like a collective, it is not woken by a signal.
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    threading.Timer(0.05, ready).start()
    libc.pthread_mutex_lock(mutex)

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
"""
DIED = -signal.SIGTERM


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_script(*parts, send=None):
    """Return the exit status and the output. `send` is sent once the script is ready."""
    script = "\n".join(map(textwrap.dedent, (PRELUDE, *parts)))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-W", "error", "-c", script], **pipes) as process:
        try:
            if send is not None:
                assert process.stdout.readline() == "ready\n"
                process.send_signal(send)
            output, _ = process.communicate(timeout=90)
        finally:
            process.kill()
    return process.returncode, output


def ending():
    """Return the state, the error and how many values were logged."""
    recording = vitals.load()
    status = RunReader(recording.path).run_status()
    return status["state"], status.get("error"), recording.metrics("loss").num_rows


def in_a_run(form, body):
    return {
        "with": f"with vitals.start() as run:\n    train(run); {body}",
        "bare": f"run = vitals.start()\ntrain(run); {body}",
        "finally": f"run = vitals.start()\ntry: train(run); {body}\nfinally: run.close()",
    }[form]


@pytest.mark.parametrize("form", ["with", "bare", "finally"])
def test_an_exception_is_the_runs_end(form):
    assert run_script(in_a_run(form, "raise ValueError('bad batch')"))[0] == 1
    assert ending() == ("failed", "ValueError: bad batch", 5)


def test_a_run_made_while_handling_an_exception_is_not_blamed_for_it():
    try:
        raise MemoryError
    except MemoryError:
        with vitals.start() as run:
            run.log(loss=1.0)
    assert ending() == ("finished", None, 1)


@pytest.mark.parametrize("form", ["with", "bare"])
def test_ctrl_c_is_the_runs_end(form):
    assert run_script(in_a_run(form, "wait()"), send=signal.SIGINT)[0] == -signal.SIGINT
    assert ending() == ("interrupted", "KeyboardInterrupt", 5)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "script",
    [
        in_a_run("with", "wait()"),
        in_a_run("bare", "hang_in_c()"),
        "threading.Thread(target=lambda: (train(vitals.start()), wait())).start()",
        in_a_run("bare", "signal.signal(15, signal.signal(15, print)); hang_in_c()"),
        "vitals.start(dir='other').close()\n" + in_a_run("bare", "hang_in_c()"),
    ],
    ids=["with", "stuck in C", "off the main thread", "default restored", "second run"],
)
def test_sigterm_still_kills_and_is_the_runs_end(script):
    assert run_script(script, send=signal.SIGTERM) == (DIED, "")
    assert ending() == ("interrupted", "SIGTERM", 5)


@pytest.mark.parametrize("trials", [2, slow(10)])
def test_sigterm_does_not_crash_a_process_whose_threads_come_and_go(trials):
    script = """
        def dive(depth):
            return depth and dive(depth - 1)
        def churn():
            while True:
                threading.Thread(target=dive, args=[500]).start()
                dive(500)
        train(vitals.start())
        for _ in range(4):
            threading.Thread(target=churn, daemon=True).start()
        hang_in_c()
    """
    assert {run_script(script, send=signal.SIGTERM) for _ in range(trials)} == {(DIED, "")}


def test_without_our_c_handler_sigterm_still_kills_a_stuck_process():
    script = "sys.modules['tensorvitals.session._sigterm'] = None\n"
    script += in_a_run("bare", "run.flush(); hang_in_c()")
    assert run_script(script, send=signal.SIGTERM) == (DIED, "")
    assert ending() == ("killed", None, 5)


def test_none_of_the_users_code_runs_after_a_fatal_sigterm():
    script = (
        "try:\n with vitals.start() as run: train(run); terminate()\nfinally: print(flush=True)"
    )
    assert run_script(script) == (DIED, "")


@pytest.mark.parametrize("form", ["with", "bare"])
@pytest.mark.parametrize("is_before", [True, False], ids=["installed before", "installed after"])
def test_a_handler_that_exits_keeps_its_status(form, is_before):
    install = "signal.signal(signal.SIGTERM, lambda *_: (print('handled'), sys.exit(7)))"
    parts = (install, in_a_run(form, "wait()"))
    parts = parts if is_before else (in_a_run(form, f"{install}; wait()"),)
    assert run_script(*parts, send=signal.SIGTERM) == (7, "handled\n")
    assert ending() == ("interrupted", "SIGTERM", 5)


@pytest.mark.parametrize(
    ("steps", "expected"), [(1, ("interrupted", "SIGTERM", 6)), (5, ("finished", None, 10))]
)
def test_a_run_goes_on_if_the_handler_does(steps, expected):
    install = "signal.signal(signal.SIGTERM, lambda *_: print('handled'))"
    script = in_a_run("with", f"terminate(); train(run, {steps})")
    assert run_script(install, script) == (0, "handled\n")
    assert ending() == expected


@pytest.mark.parametrize(
    ("leave", "status", "expected"),
    [
        ("signal.signal(15, signal.SIG_DFL), terminate()", DIED, ("interrupted", "SIGTERM", 5)),
        ("run.close(), os._exit(3)", 3, ("interrupted", "SIGTERM", 5)),
        ("os._exit(3)", 3, ("killed", None, 5)),
    ],
)
def test_a_handler_that_leaves_abruptly_loses_no_data(leave, status, expected):
    install = f"signal.signal(signal.SIGTERM, lambda *_: ({leave}))"
    assert run_script(install, in_a_run("with", "wait()"), send=signal.SIGTERM) == (status, "")
    assert ending() == expected


def test_an_ignored_sigterm_stays_ignored():
    script = in_a_run("with", "terminate(); train(run, 1)")
    assert run_script("signal.signal(signal.SIGTERM, signal.SIG_IGN)", script) == (0, "")
    assert ending() == ("finished", None, 6)


@pytest.mark.parametrize(
    ("handler", "status"),
    [("signal.SIG_DFL", DIED), ("lambda *_: (run.close(), sys.exit(7))", 7)],
    ids=["default", "handler closes the run"],
)
def test_a_signal_inside_our_own_lock_does_not_deadlock(handler, status):
    script = f"""
        class Slow(vitals.rules.Rule):
            kind = "slow"
            def notice(self, fact):
                if fact.step == 4:
                    wait()
        signal.signal(signal.SIGTERM, {handler})
        run = vitals.start(rules=[Slow()])
        train(run)
    """
    assert run_script(script, send=signal.SIGTERM) == (status, "")
    assert ending() == ("interrupted", "SIGTERM", 5)


def test_forked_children_die_alone_however_early_they_are_terminated():
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        with vitals.start() as run:
            for _ in range(20):
                if (child := os.fork()) == 0:
                    hang_in_c()
                os.kill(child, signal.SIGTERM)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
            train(run)
    """
    assert run_script(script)[0] == 0
    assert ending() == ("finished", None, 5)


def test_asyncio_handles_signals_as_without_us():
    script = """
        import asyncio
        async def main():
            loop, stop = asyncio.get_running_loop(), asyncio.Event()
            loop.add_signal_handler(signal.SIGTERM, stop.set)
            terminate()
            await stop.wait()
        run = vitals.start()
        asyncio.run(main())
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        train(run)
        hang_in_c()
    """
    assert run_script(script, send=signal.SIGTERM) == (DIED, "")
    assert ending() == ("interrupted", "SIGTERM", 5)


@pytest.mark.parametrize(
    ("then", "expected"),
    [("pass", ("interrupted", "SIGTERM", 5)), ("run.close()", ("finished", None, 5))],
)
def test_the_users_own_faulthandler_still_prints_and_kills(then, expected):
    script = f"""
        import faulthandler
        train(run := vitals.start())
        faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
        {then}
        hang_in_c()
    """
    status, output = run_script(script, send=signal.SIGTERM)
    assert status == DIED
    assert "in hang_in_c" in output
    assert ending() == expected


def test_we_listen_again_once_the_users_faulthandler_has_handed_sigterm_back():
    script = """
        import faulthandler
        with vitals.start(dir="other"):
            faulthandler.register(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
        train(vitals.start())
        hang_in_c()
    """
    assert run_script(script, send=signal.SIGTERM) == (DIED, "")
    assert ending() == ("interrupted", "SIGTERM", 5)


def test_a_run_closed_off_the_main_thread_leaves_sigterm_fatal():
    script = """
        closer = threading.Thread(target=vitals.start().close)
        closer.start()
        closer.join()
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        hang_in_c()
    """
    assert run_script(script, send=signal.SIGTERM) == (DIED, "")


def test_our_handlers_cannot_be_seen_and_none_is_left():
    script = """
        import _signal
        def traces():
            native = ctypes.pythonapi.PyOS_getsig(signal.SIGTERM)
            functions = _signal.signal, _signal.getsignal
            files = os.listdir("/dev/fd")
            return native, functions, files, signal.getsignal(15), threading.enumerate()
        vitals.start().close()
        for handler in (signal.SIG_DFL, signal.SIG_IGN, print):
            signal.signal(signal.SIGTERM, handler)
            before = traces()
            with vitals.start(), vitals.start():
                assert signal.getsignal(signal.SIGTERM) is handler
                assert signal.signal(signal.SIGTERM, repr) is handler
                assert signal.signal(signal.SIGTERM, handler) is repr
            assert traces() == before
    """
    assert run_script(script) == (0, "")


@pytest.mark.slow
def test_lightning_stops_in_its_own_way_and_its_loader_workers_in_theirs():
    script = """
        import warnings
        warnings.simplefilter("ignore")
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def training_step(self, batch, index):
                run.log(loss=1.0)
                if index == 4:
                    terminate()
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
            def on_train_batch_end(self, *_):
                print("signalled", self.trainer.received_sigterm)
        run = vitals.start()
        loader = torch.utils.data.DataLoader(torch.ones(99, 2), num_workers=1)
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
        trainer.fit(Model(), loader)
    """
    status, output = run_script(script)
    assert status == 0, output
    assert output.count("signalled True") == 1
    assert ending() == ("interrupted", "SIGTERM", 5)


def test_sigterm_during_the_closing_of_a_failed_run_lets_that_finish():
    status, _ = run_script("""
        class Slow(vitals.rules.Rule):
            kind = "slow"
            def check(self, block):
                terminate()
                time.sleep(0.3)

        with vitals.start(rules=[Slow()]) as run:
            train(run)
            raise ValueError("bad batch")
    """)
    assert status == DIED
    assert ending() == ("failed", "ValueError: bad batch", 5)
