"""Gives a replay in the training process its random numbers, without rewinding other threads'."""

import contextlib
import functools
import random
import threading
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tensorvitals.debugging.tracing import rng_autocast


class RandomStreams:
    """A context in which this thread's random numbers do not come from the training's streams.

    With no other thread, the global generators are set and then restored. Otherwise that would
    make a loader thread repeat its numbers. So the functions of `random` and `numpy.random` send
    this thread to private generators, and torch's CPU generator is set only once an op needs it.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = list(devices)
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "RandomStreams":
        self._is_alone = not _has_other_threads()
        self._saved = rng_autocast.random_state(self._devices, beyond_torch=True)
        self._cpu_state = self._saved["cpu"]
        self._uses_cpu_generator = self._is_alone
        self._python = random.Random()
        self._numpy = np.random.RandomState()
        self._stack.callback(self._restore)
        if not self._is_alone:
            self.set_state(self._saved)
            self._stack.enter_context(_redirected(random, self._python))
            self._stack.enter_context(_redirected(np.random, self._numpy))
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def set_state(self, state: dict[str, Any]) -> None:
        """Continue from a state that `rng_autocast.random_state` returned."""
        if not self._is_alone:
            state = dict(state)
            if "python" in state:
                self._python.setstate(state.pop("python"))
                self._numpy.set_state(state.pop("numpy"))
            if not self._uses_cpu_generator:
                self._cpu_state = state.pop("cpu", self._cpu_state)
        rng_autocast.set_random_state(state)

    def use_cpu_generator(self) -> None:
        """Call this before an op that draws from torch's default CPU generator."""
        if not self._uses_cpu_generator:
            self._uses_cpu_generator = True
            current = torch.default_generator.get_state()
            # If the model has seeded the generator itself, its state is right already.
            if torch.initial_seed() == _seed_of(self._saved["cpu"]):
                self._saved["cpu"] = current
                torch.default_generator.set_state(self._cpu_state)

    def _restore(self) -> None:
        saved = self._saved
        if not self._is_alone:
            del saved["python"], saved["numpy"]
            if not self._uses_cpu_generator and torch.initial_seed() == _seed_of(saved["cpu"]):
                del saved["cpu"]
        rng_autocast.set_random_state(saved)


def _has_other_threads() -> bool:
    current = threading.current_thread()
    return any(
        thread is not current and not thread.name.startswith("tensorvitals")
        for thread in threading.enumerate()
    )


def _seed_of(state: torch.Tensor) -> int:
    return torch.Generator().set_state(state).initial_seed()


@contextlib.contextmanager
def _redirected(module: ModuleType, private: object) -> Iterator[None]:
    """Make this thread's calls of the module's functions go to the same methods of `private`."""
    thread = threading.get_ident()

    def dispatch(name: str, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(private, name) if threading.get_ident() == thread else originals[name]
        return function(*args, **kwargs)

    originals = {name: getattr(module, name) for name in module.__all__ if hasattr(private, name)}
    vars(module).update({name: functools.partial(dispatch, name) for name in originals})
    try:
        yield
    finally:
        vars(module).update(originals)
