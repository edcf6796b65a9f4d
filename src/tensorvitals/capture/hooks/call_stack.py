"""Tracks which watched modules each thread is inside."""

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, SupportsIndex

from tensorvitals.capture.model_index import Layer
from tensorvitals.torch_internals.pytree import tensor_leaves

if TYPE_CHECKING:
    from tensorvitals.capture.eval_mode_calls import PendingCall

# The modes of an outermost call. In REPEAT, activation checkpointing is recomputing it.
TRAIN = "train"
EVAL = "eval"
REPEAT = "repeat"
IGNORE = "ignore"
PENDING = "pending"  # TRAIN if a backward follows, and else EVAL

# A call on the stack is a list, since one is made for every module call, and an instance of a class
# with `__slots__` takes three times as long to make. These are its fields.
LAYER = 0
ARGS = 1  # if the inputs will not last, their slots and summaries
KWARGS = 2  # and then None
TRACED = 3  # the detector's `TracedCall`, once NaN or Inf is seen in the call
THREAD = 4
INPUTS = slice(ARGS, KWARGS + 1)


class _CallList(list[list[Any]]):
    """A list that supports weak references."""

    is_routine = False  # the outermost call is training on the CPU, in a routine step


class _ObservedCallList(_CallList):
    """The class of a stack while it is observed, so that at other times observing costs nothing."""

    entered: Callable[[list[Any]], None]
    left: Callable[[list[Any]], None]

    def append(self, call: list[Any]) -> None:
        super().append(call)
        self.entered(call)

    def pop(self, index: SupportsIndex = -1) -> list[Any]:
        self.left(call := super().pop(index))
        return call


class ModuleCallStack(threading.local):
    """The watched modules that this thread is inside."""

    def __init__(self) -> None:
        self.stack = _CallList()
        self.thread = threading.get_ident()
        self.mode = IGNORE
        self.trains = False  # also true in mode IGNORE, in a step that is not recorded
        self.pending: PendingCall | None = None  # the outermost call, if it is pending
        self.caller: FrameType | None = None  # the frame that runs the outermost call's hooks

    def position(self) -> Callable[[], str | None]:
        """Return a function, for any thread, that names the module that this thread is in."""
        # Weakly, since the caller may outlive the model.
        stack = weakref.ref(self.stack)

        def innermost() -> str | None:
            return next((call[LAYER].name for call in (stack() or [])[-1:]), None)

        return innermost

    def follow(
        self, entered: Callable[[list[Any]], None], left: Callable[[list[Any]], None]
    ) -> Callable[[], None]:
        """Report each call that this thread enters and leaves. Return a function that stops it."""
        stack = self.stack
        vars(stack).update(entered=entered, left=left)
        stack.__class__ = _ObservedCallList

        def undo() -> None:
            stack.__class__ = _CallList
            vars(stack).clear()

        return undo

    def unwind_to(self, layer: Layer) -> None:
        """Pop the calls above `layer`, which an exception in a compiled graph leaves behind."""
        if any(call[LAYER] is layer for call in self.stack):
            while self.stack[-1][LAYER] is not layer:
                self.stack.pop()

    def drop_stale_calls(self) -> None:
        """Clear the stack if its calls are over. Ctrl-C in a forward runs no hook to pop them."""
        if not (self.stack and is_running(self.caller, sys._getframe())):
            self.stack.clear()
            self.trains = False
            self.caller = None
            self.pending = None


def summarize_inputs(call: list[Any], summarize: Callable[[Any], object]) -> None:
    """Replace the inputs of a call on the stack with their slots and summaries."""
    if call[KWARGS] is not None:
        inputs = enumerate(tensor_leaves(call[INPUTS]))
        summaries = [(slot, summarize(t)) for slot, t in inputs if t.is_floating_point()]
        call[INPUTS] = summaries, None


def is_running(caller: FrameType | None, frame: FrameType | None) -> bool:
    """Return whether `caller` is `frame` or one of the frames that it was called from."""
    while frame is not None and frame is not caller:
        frame = frame.f_back
    return frame is not None
