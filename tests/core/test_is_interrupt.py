import functools
import signal

import pytest

from tensorvitals.core import interrupts
from tensorvitals.core.interrupts import is_interrupt, reraise_interrupt

NUMBER = signal.SIGUSR1


def function(number, frame):
    raise TimeoutError


def takes_anything(*_):
    raise ValueError


def takes_more(kind, number, frame):
    raise kind


def resets_itself(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise OSError


def deletes_its_arguments(number, frame):
    del number, frame
    raise RuntimeError


def calls_another(number, frame):
    int("not a number")


class Handler:
    def __call__(self, *arguments):
        del arguments
        raise KeyError

    def method(self, number, frame):
        del number, frame
        raise OSError


@pytest.fixture(autouse=True)
def _handler_is_restored():
    before = signal.getsignal(NUMBER)
    yield
    signal.signal(NUMBER, before)


def interrupted():
    signal.raise_signal(NUMBER)


@pytest.mark.parametrize(
    "handler",
    [
        function,
        takes_anything,
        functools.partial(takes_more, OSError),
        functools.partial(deletes_its_arguments),
        resets_itself,
        deletes_its_arguments,
        calls_another,
        Handler(),
        Handler().method,
        signal.default_int_handler,
    ],
)
def test_what_any_kind_of_handler_raises_is_an_interrupt(handler):
    signal.signal(NUMBER, handler)
    with pytest.raises((Exception, KeyboardInterrupt)) as caught, interrupts.suppress(Exception):
        interrupted()
    assert is_interrupt(caught.value)


def test_a_failure_of_ours_is_no_interrupt_even_inside_a_handler():
    def handler(number, frame):
        with interrupts.suppress(ValueError):
            float("not a number")
        done.append(number)

    done = []
    signal.signal(NUMBER, handler)
    interrupted()
    assert done == [NUMBER]


def test_a_failure_of_ours_is_no_interrupt_while_the_user_handles_one():
    def ours():
        with interrupts.suppress(ValueError):
            float("not a number")

    signal.signal(NUMBER, function)
    try:
        interrupted()
    except TimeoutError:
        ours()


def test_an_interrupt_that_was_turned_into_another_error_is_raised_as_itself():
    def converts():
        try:
            interrupted()
        except OSError as error:
            raise LookupError from error

    signal.signal(NUMBER, function)
    with pytest.raises(TimeoutError):  # noqa: PT012
        try:
            converts()
        except LookupError as error:
            reraise_interrupt(error)
