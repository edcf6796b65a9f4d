import os
import signal
import threading

import pytest

from tensorvitals.core.utils import worker as worker_module
from tensorvitals.core.utils.worker import Worker


@pytest.fixture
def gate():
    """The worker's rounds block while this is cleared."""
    gate = threading.Event()
    gate.set()
    return gate


@pytest.fixture
def worker(gate):
    def work():
        while worker.next_round(None):
            gate.wait()

    worker = Worker("test")
    worker.start(work)
    yield worker
    gate.set()
    worker.stop()
    worker.join(60)
    assert not worker.is_running


def test_a_waiter_is_woken_by_the_end_of_its_round_and_not_by_a_timer(worker, monkeypatch):
    monkeypatch.setattr(worker_module, "_STALL_CHECK_SECONDS", 3600)
    for count in range(1, 200):
        assert worker.wait_for_round(lambda: True)
        assert worker.rounds_ended >= count


def test_a_waiter_can_give_up_on_a_stalled_round(worker, gate):
    gate.clear()
    assert not worker.wait_for_round(iter([True, True, False]).__next__)


def test_a_signal_handler_can_wait_in_the_middle_of_a_wait(worker, gate):
    results = []

    def handler(*_):
        gate.set()
        results.append(worker.wait_for_round(lambda: True))

    gate.clear()
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        assert worker.wait_for_round(
            lambda: bool(results) or not signal.raise_signal(signal.SIGUSR1)
        )
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert results == [True]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_thread(worker):
    if not (child := os.fork()):
        os._exit(worker.wait_for_round(lambda: True))
    assert os.waitpid(child, 0)[1] == 0
