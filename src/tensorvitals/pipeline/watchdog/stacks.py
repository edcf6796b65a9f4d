"""Reads other threads' stacks, and infers what the training thread is doing."""

import dis
import linecache
import re
import sys
import sysconfig
import threading
from collections import defaultdict
from types import CodeType, FrameType
from typing import NamedTuple

from tensorvitals.rules import stall

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_NOT_THE_USERS = ("torch", "tensorvitals")  # even if installed from a checkout
_PROMPTS = ("bdb", "pdb", "code", "getpass", "_pydevd_bundle", "pydevd")
_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "triton.compiler")
_SAVERS = ("torch.serialization", "torch.distributed.checkpoint", "safetensors")
_SAVING = re.compile(r"(^|_)(save|upload)(_|$)")
_JOINING = ("join", "_wait_for_tstate_lock", "_shutdown")
_MAX_FRAMES = 100


class StackFrame(NamedTuple):
    """A frame without its variables, which must not be kept alive."""

    code: CodeType
    offset: int
    line: int
    module: str

    @property
    def source(self) -> str:
        return f"{self.code.co_filename}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.code.co_filename, self.line).strip()

    def is_in(self, *packages: str) -> bool:
        return f"{self.module}.".startswith(tuple(f"{package}." for package in packages))


Stack = list[StackFrame]  # outermost first


class TrainingLoop:
    """Learns the training loop from where the training thread was while steps were completing."""

    def __init__(self) -> None:
        self._offsets: dict[CodeType, set[int]] = defaultdict(set)

    def add(self, stack: Stack) -> None:
        for stack_frame in _script(stack):
            if not stack_frame.code.co_filename.startswith(
                "<eval_with_key"
            ):  # torch.fx generates these without limit
                self._offsets[stack_frame.code].add(stack_frame.offset)

    def contains(self, stack: Stack) -> bool:
        """Return whether the stack is in the training loop, or in any loop if none is known."""
        if not self._offsets:
            return not is_interactive() and any(map(_loops_around, _script(stack)))
        return any(
            offset in loop
            for stack_frame in _script(stack)
            if stack_frame.code in self._offsets
            for loop in _loops_around(stack_frame)
            for offset in self._offsets[stack_frame.code]
        )


def of_training_thread(starter: threading.Thread) -> Stack:
    """Return the stack of `starter`, or another thread's if it has ended or is joining one."""
    frames = sys._current_frames()
    # This thread's frame would form a cycle that keeps training tensors until a collection.
    del frames[threading.get_ident()]
    others = [thread for thread in threading.enumerate() if not thread.daemon]
    stack: Stack = []
    for thread in (starter, *others):
        if thread.is_alive() and (stack := _read(frames.get(thread.ident or 0))):
            innermost = stack[-1]
            if not (innermost.is_in("threading") and innermost.code.co_name in _JOINING):
                return stack
    return _read(frames.get(starter.ident or 0)) if starter.is_alive() else stack


def of_every_thread() -> dict[str, list[str]]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return {
        f"{names.get(ident, 'unnamed')} ({ident})": [
            f"{stack_frame.source} in {stack_frame.code.co_name}: {stack_frame.text}".removesuffix(
                ": "
            )
            for stack_frame in _read(frame)[-_MAX_FRAMES:]
        ]
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    }


def innermost_user_frame(stack: Stack) -> StackFrame | None:
    return next(
        (stack_frame for stack_frame in reversed(stack) if _is_user_code(stack_frame)), None
    )


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def waits_for_input(stack: Stack) -> bool:
    # A debugger or a console that only runs the script lies outside the script's own frames.
    return any(
        stack_frame.is_in(*_PROMPTS) and not _is_user_code(stack_frame)
        for stack_frame in _script(stack)
    ) or any(re.search(r"(?<![\w.])input\(", stack_frame.text) for stack_frame in stack[-1:])


def slow_work(stack: Stack) -> str | None:
    """Return "compiling" or "saving" if the stack shows such work, which may take long."""
    if any(stack_frame.is_in(*_COMPILERS) for stack_frame in stack):
        return "compiling"
    if any(
        stack_frame.is_in(*_SAVERS) or _SAVING.search(stack_frame.code.co_name)
        for stack_frame in stack
    ):
        return "saving"
    return None


def waits_in(stack: Stack) -> str | None:
    for stack_frame in reversed(stack):
        if stack_frame.is_in("torch.utils.data"):
            return stall.IN_DATA_LOADER
        if stack_frame.is_in("torch.distributed.distributed_c10d"):
            return f"{stall.IN_COLLECTIVE} {stack_frame.code.co_name}"
        if stack_frame.is_in("torch.autograd"):
            return stall.IN_BACKWARD
        if stack_frame.is_in("torch.optim"):
            return stall.IN_OPTIMIZER
    return None


def _read(frame: FrameType | None) -> Stack:
    stack = []
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        stack.append(StackFrame(frame.f_code, frame.f_lasti, frame.f_lineno or 0, module))
        frame = frame.f_back
    return stack[::-1]


def _script(stack: Stack) -> Stack:
    """Drop the frames that launch the script or notebook cell, which have loops of their own."""
    tops = [
        i for i, c in enumerate(stack) if (c.module, c.code.co_name) == ("__main__", "<module>")
    ]
    return stack[max(tops, default=0) :]


def _loops_around(stack_frame: StackFrame) -> list[range]:
    jumps = (
        range(jump.argval, jump.offset + 1)
        for jump in dis.get_instructions(stack_frame.code)
        # The jump that cannot be interrupted comes back from an `except` or an `await`.
        if "JUMP" in jump.opname and "NO_INTERRUPT" not in jump.opname
    )
    # A `for` jumps back to the instruction that fetches its next item, so that is inside.
    return [loop for loop in jumps if stack_frame.offset in loop]


def _is_user_code(stack_frame: StackFrame) -> bool:
    file = stack_frame.code.co_filename
    is_library = file.startswith((_STANDARD_LIBRARY, "<frozen ")) or "-packages" in file
    return stack_frame.module == "__main__" or not (
        is_library or stack_frame.is_in(*_NOT_THE_USERS)
    )
