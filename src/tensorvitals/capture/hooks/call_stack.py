"""Which watched modules each thread is inside."""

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

# What an outermost call turns out to be. In REPEAT, checkpointing is running it again.
TRAIN = "train"
EVAL = "eval"
REPEAT = "repeat"
IGNORE = "ignore"
PENDING = "pending"  # TRAIN if a backward follows, and else EVAL


class _CallList(list[list[Any]]):
    """A plain list takes no weak reference."""


class _ObservedCallList(_CallList):
    """What a stack turns into for a while, so that at other times a call costs nothing more."""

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
        # [layer, args, kwargs, the sentry's note on it, thread], as a list, which is cheapest.
        # Where the inputs will not last, `args` has their slots and glimpses, and `kwargs` is None.
        self.stack = _CallList()
        self.thread = threading.get_ident()
        self.mode = IGNORE
        self.trains = False  # which IGNORE does too, in a step that is not recorded
        self.pending: PendingCall | None = None  # the outermost call, if it is one
        self.caller: FrameType | None = None  # the frame that runs the outermost call's hooks

    def position(self) -> Callable[[], str | None]:
        """Return what tells any thread which module this one is in, if any."""
        # Weakly, since whoever asks may outlive the model.
        stack = weakref.ref(self.stack)

        def innermost() -> str | None:
            return next((call[0].name for call in (stack() or [])[-1:]), None)

        return innermost

    def follow(
        self, entered: Callable[[list[Any]], None], left: Callable[[list[Any]], None]
    ) -> Callable[[], None]:
        """Tell of each call that this thread enters and leaves. Return the undo."""
        stack = self.stack
        vars(stack).update(entered=entered, left=left)
        stack.__class__ = _ObservedCallList

        def undo() -> None:
            stack.__class__ = _CallList
            vars(stack).clear()

        return undo

    def unwind_to(self, layer: Layer) -> None:
        """An exception inside a compiled graph leaves behind the calls that it had entered."""
        if any(call[0] is layer for call in self.stack):
            while self.stack[-1][0] is not layer:
                self.stack.pop()

    def drop_stale_calls(self) -> None:
        """Ctrl-C in a forward runs no hook on the way out, and leaves its calls on the stack."""
        if not (self.stack and is_running(self.caller, sys._getframe())):
            self.stack.clear()
            self.trains = False
            self.caller = None
            self.pending = None


def summarize_inputs(call: list[Any], summarize: Callable[[Any], object]) -> None:
    """Replace the inputs of a call on the stack with their slots and glimpses."""
    if call[2] is not None:
        inputs = enumerate(tensor_leaves(call[1:3]))
        call[1:3] = [(slot, summarize(t)) for slot, t in inputs if t.is_floating_point()], None


def is_running(caller: FrameType | None, frame: FrameType | None) -> bool:
    """Return whether `caller` is `frame` or one of the frames that it was called from."""
    while frame is not None and frame is not caller:
        frame = frame.f_back
    return frame is not None
