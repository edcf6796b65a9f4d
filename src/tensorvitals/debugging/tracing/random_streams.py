"""Gives a replay in the training process random generators of its own.

Setting the global generators and restoring them afterwards would make another thread, such as a
loader's, repeat its numbers.
"""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tensorvitals import torch_internals
from tensorvitals.debugging.tracing import rng_autocast
from tensorvitals.torch_internals.pytree import tensor_leaves

Function = Callable[..., Any]


@contextlib.contextmanager
def private_random_streams(devices: Iterable[torch.device]) -> Iterator[None]:
    """Make this thread use copies of the CPU generators of Python, NumPy and torch.

    The generators of `devices` are used as they are, and restored at the end.
    """
    devices = list(devices)
    saved = rng_autocast.random_state(devices, beyond_torch=True)
    restored = {str(device): saved[str(device)] for device in devices}
    generator = torch.Generator()

    def manual_seed(seed: int) -> torch.Generator:
        for device in devices:
            state = torch.Generator(device).manual_seed(int(seed)).get_state()
            rng_autocast.set_random_state({str(device): state})
        return generator.manual_seed(int(seed))

    replacements: dict[Function, Function] = {
        **_methods_for(random, random.Random()),
        **_methods_for(np.random, np.random.RandomState()),
        torch.get_rng_state: generator.get_state,
        torch.set_rng_state: generator.set_state,
        torch.manual_seed: manual_seed,
    }
    # With no other thread, it is safe to undo whatever reached the real generators in another way.
    is_alone = not _has_other_threads()
    try:
        with _redirected(replacements), _DrawFrom(generator):
            rng_autocast.set_random_state(saved)
            yield
    finally:
        rng_autocast.set_random_state(saved if is_alone else restored)


class _DrawFrom(torch_internals.DispatchMode):
    """Passes `generator` to each op that would draw from torch's default CPU generator."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not _uses_default_cpu_generator(op, args, kwargs):
            return op(*args, **kwargs)
        if _takes_generator(op.overloadpacket):
            return op.overloadpacket(*args, **kwargs | {"generator": self._generator})
        # A few ops take no generator. The default one gets the private state while they run.
        default = torch.default_generator
        earlier = default.get_state()
        default.set_state(self._generator.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            self._generator.set_state(default.get_state())
            default.set_state(earlier)


def _uses_default_cpu_generator(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    # Attention is tagged as random, but the CPU's kernel has no dropout.
    if torch.Tag.nondeterministic_seeded not in op.tags or "attention" in str(op):
        return False
    if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
        return False
    devices = [kwargs.get("device"), *(tensor.device for tensor in tensor_leaves(args))]
    return next((device.type for device in devices if device is not None), "cpu") == "cpu"


@functools.cache
def _takes_generator(packet: Any) -> bool:
    overloads = (getattr(packet, name) for name in packet.overloads())
    return any(
        argument.name == "generator"
        for overload in overloads
        for argument in torch_internals.arguments_of(overload)
    )


def _methods_for(module: ModuleType, private: object) -> dict[Function, Function]:
    names = (name for name in module.__all__ if hasattr(private, name))
    return {getattr(module, name): getattr(private, name) for name in names}


def _has_other_threads() -> bool:
    current = threading.current_thread()
    return any(
        thread is not current and not thread.name.startswith("tensorvitals")
        for thread in threading.enumerate()
    )


@contextlib.contextmanager
def _redirected(replacements: dict[Function, Function]) -> Iterator[None]:
    """Make this thread call the replacements, under any name that a module has imported."""
    thread = threading.get_ident()
    originals = {id(function): function for function in replacements}

    def dispatch(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        # On a device, checkpointing repeats the forward on a thread of autograd's.
        is_replay = threading.get_ident() == thread or torch_internals.backward_id() != -1
        return (replacements[original] if is_active and is_replay else original)(*args, **kwargs)

    namespaces = [
        vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType
    ]
    places = [
        (namespace, name, value)
        for namespace in namespaces
        for name, value in list(namespace.items())
        if id(value) in originals
    ]
    is_active = True  # a module that is imported meanwhile keeps the wrapper
    try:
        for namespace, name, original in places:
            namespace[name] = functools.partial(dispatch, original)
        yield
    finally:
        is_active = False
        for namespace, name, original in places:
            namespace[name] = original
