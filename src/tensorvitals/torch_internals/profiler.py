"""The private APIs of torch.profiler that we use."""

import contextlib
import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import profiler

from tensorvitals.core import interrupts
from tensorvitals.torch_internals import c_library

_C: Any = torch._C
_ERRORS_ONLY = 2
_STARTERS = ("_prepare_profiler", "_enable_profiler")

# Unlike `record_function` this is not an op, so no dispatch mode sees it. It is 10x cheaper.
span: Callable[[str], contextlib.AbstractContextManager[None]] = _C._profiler._RecordFunctionFast


def is_in_use() -> bool:
    """Whether a profiler is recording on any thread, or is warming up to."""
    if _C._autograd._profiler_enabled() or profiler._is_profiler_enabled:
        return True
    known = (one for one in gc.get_referrers(profiler.profile) if type(one) is profiler.profile)
    return any(getattr(one, "entered", False) and one.kineto_results is None for one in known)


def before_another_starts(callback: Callable[[], None]) -> Callable[[], None]:
    """Call `callback` before a profiler starts. Return an undo function.

    Only one profiler can be active, and the second to start raises.
    """
    originals = {name: getattr(profiler, name) for name in _STARTERS}

    def preceded(original: Callable[..., Any]) -> Callable[..., Any]:
        def start(*args: Any, **kwargs: Any) -> Any:
            callback()
            return original(*args, **kwargs)

        return start

    vars(profiler).update({name: preceded(original) for name, original in originals.items()})
    return lambda: vars(profiler).update(originals)


def start(on_cuda: bool) -> Any:
    device = "cuda" if on_cuda else None
    recording = profiler.profile(use_kineto=True, use_device=device, profile_memory=True)
    with _quiet_kineto():
        recording.__enter__()
    return recording


def stop(recording: Any) -> list[Any]:
    """Stop and return Kineto's events. Its own JSON export breaks on names with quotes."""
    recording.__exit__(None, None, None)
    return list(recording.kineto_results.events())


def mute_warnings() -> Callable[[], None]:
    """Silence torch's C++ warnings, and return an undo function.

    The allocator logs one when it frees a block that is older than the profile.
    """
    try:
        level = ctypes.c_int.in_dll(c_library(), "FLAGS_caffe2_log_level")
    except (OSError, ValueError) as error:
        interrupts.reraise_interrupt(error)
        return lambda: None
    earlier = level.value
    level.value = max(level.value, _ERRORS_ONLY)
    return lambda: setattr(level, "value", earlier)


@contextlib.contextmanager
def _quiet_kineto() -> Iterator[None]:
    """Silence Kineto, which reads its log level once, when it is first used."""
    was_unset = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if was_unset:
            del os.environ["KINETO_LOG_LEVEL"]
