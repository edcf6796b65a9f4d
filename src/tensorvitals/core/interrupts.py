"""Tells the user's exceptions from our failures.

Python runs a signal handler between any two bytecodes, so what the handler raises can surface
anywhere in our code, with any type. Code that catches exceptions on the training thread must let
these through:

    try:
        ...
    except OSError as error:
        reraise_interrupt(error)
        warn(...)
"""

import _signal  # type: ignore[import-not-found]
import functools
import inspect
import itertools
import signal
import traceback
from collections.abc import Callable
from types import CodeType, FrameType, TracebackType

_SIGNALS = signal.valid_signals()
_replaced_handlers: set[CodeType] = set()


def is_interrupt(error: BaseException) -> bool:
    """Return whether `error` is the user's, although it may have surfaced in our code.

    That is true of anything that is not an `Exception`, such as KeyboardInterrupt and SystemExit,
    and of whatever a signal handler raised. Call this where the error was caught.
    """
    if not isinstance(error, Exception):
        return True
    # `signal.getsignal` catches ValueError, so it could swallow the next interrupt.
    handlers = _replaced_handlers | {_code_of(_signal.getsignal(n)) for n in _SIGNALS}
    # The first frame caught the error and is still running. Reading its locals would pin them.
    return any(
        frame.f_code in handlers or _has_handler_arguments(frame) for frame in _frames(error)[1:]
    )


def reraise_interrupt(error: BaseException) -> None:
    """Raise `error` if it is an interrupt, or the interrupt that it replaced on its way here."""
    current = error
    while not is_interrupt(current):
        earlier = current.__context__
        # One that was caught further out is already being handled by the user.
        if earlier is None or not set(_frames(earlier)[:1]) & set(_frames(current)):
            return
        current = earlier
    raise current


class suppress:
    """Like `contextlib.suppress`, but lets interrupts through."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        if not isinstance(error, self._kinds):
            return False
        reraise_interrupt(error)
        return True


def run_to_completion(function: Callable[..., object], *args: object) -> None:
    """Call an idempotent function. If it is cut short, call it once more before raising."""
    try:
        function(*args)
    except BaseException:
        function(*args)
        raise


def remember_handler(handler: object) -> None:
    """Keep recognizing a handler that is being replaced: it may have reset itself to raise next."""
    if (code := _code_of(handler)) is not None:
        _replaced_handlers.add(code)


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not callable(handler):
        return None
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    # A decorator's wrapper shares its code with every function that it decorates.
    return getattr(inspect.unwrap(function), "__code__", None)


def _has_handler_arguments(frame: FrameType) -> bool:
    """Return whether the frame was called with a signal number followed by a frame.

    So no other function of ours may take an int and then a frame by position. A test checks that.
    """
    names, star_name, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names[: frame.f_code.co_argcount]]
    if star_name is not None and type(rest := values.get(star_name)) is tuple:
        arguments += rest
    return any(
        issubclass(type(number), int) and type(following) is FrameType
        for number, following in itertools.pairwise(arguments)
    )
