"""Reads and sets a forward's context: random state, autocast, and the user's source line."""

import contextlib
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch

import tensorvitals

Function = TypeVar("Function", bound=Callable[..., Any])

# Not the whole package: the demo's model counts as the user's code. A test checks that these exist.
INTERNAL_FOLDERS = tuple(
    Path(tensorvitals.__file__).with_name(name)
    for name in ("capture", "core", "debugging", "profiling", "torch_internals")
)
_NOT_USER_CODE = (
    *(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, *INTERNAL_FOLDERS)),
    contextlib.__file__,
)
EXPERIMENT_ROOTS: set[int] = set()  # the ids of their code

_type_of = attrgetter("type")


def random_state(devices: Iterable[torch.device], beyond_torch: bool) -> dict[str, Any]:
    """Return torch's generator states, and with `beyond_torch` Python's and NumPy's too."""
    state: dict[str, Any] = {"cpu": torch.default_generator.get_state()}
    for device in devices:
        state[str(device)] = torch.get_device_module(device).get_rng_state(device)
    return state | other_random_state() if beyond_torch else state


def other_random_state() -> dict[str, Any]:
    """Return Python's and NumPy's states, which take 50 times as long as torch's."""
    legacy: Any = np.random.get_state()
    return {"python": random.getstate(), "numpy": (legacy[0], legacy[1].tolist(), *legacy[2:])}


def set_random_state(state: dict[str, Any]) -> None:
    for name, value in state.items():
        if name == "python":
            random.setstate(value)
        elif name == "numpy":
            np.random.set_state(value)
        elif name == "cpu":
            torch.set_rng_state(value)
        elif (device := usable_device(name)).type != "cpu":
            torch.get_device_module(device).set_rng_state(value, device)


def autocast_state(devices: Iterable[torch.device]) -> dict[str, Any]:
    """Return the autocast dtype of each device type for which autocast is enabled."""
    state = {}
    for kind in ("cpu", *map(_type_of, devices)):
        if torch.is_autocast_enabled(kind):
            state[kind] = torch.get_autocast_dtype(kind)
    return state


@contextlib.contextmanager
def autocast(state: dict[str, Any], devices: Iterable[torch.device]) -> Iterator[None]:
    """Apply exactly this `autocast_state`, overriding any autocast of the caller's."""
    with contextlib.ExitStack() as stack:
        for kind in {"cpu", *(device.type for device in devices)}:
            # The cache would outlive this block if the user's autocast is open around it.
            context = torch.autocast(kind, state.get(kind), kind in state, cache_enabled=False)
            stack.enter_context(context)
        yield


def usable_device(name: str) -> torch.device:
    """Return the named device, or the CPU if it is absent, as for another machine's GPU."""
    device = torch.device(name)
    module = getattr(torch, device.type, None)
    is_present = module is not None and (device.index or 0) < module.device_count()
    return device if is_present else torch.device("cpu")


def accelerators(tensors: Iterable[torch.Tensor | None]) -> list[torch.device]:
    """Return the devices of the tensors, other than the CPU and meta."""
    devices = {tensor.device for tensor in tensors if tensor is not None and not tensor.is_cpu}
    return [device for device in devices if device.type != "meta"]


def experiment_root(function: Function) -> Function:
    """Mark the function that starts an experiment. `users_frame` does not look at its callers."""
    EXPERIMENT_ROOTS.add(id(function.__code__))
    return function


def users_frame() -> FrameType | None:
    """Return the innermost frame of the user's code. In an experiment, look only inside it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame.f_code) not in EXPERIMENT_ROOTS:
        if not frame.f_code.co_filename.startswith(_NOT_USER_CODE):
            return frame
        frame = frame.f_back
    return None


def source_of(frame: FrameType | None = None) -> str | None:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None
