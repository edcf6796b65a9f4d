"""Forward hooks that copies, pickles and torch's own fast paths do not see."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from tensorvitals import torch_internals

# The ids of our hooks, from every run in this process.
_ours: set[int] = set()


class HiddenHooks:
    """A pre-hook and a hook on one module, both with kwargs; the hook also runs on an exception."""

    def __init__(
        self, module: nn.Module, before: Callable[..., None], after: Callable[..., None]
    ) -> None:
        self._handles = [
            module.register_forward_pre_hook(before, with_kwargs=True),
            module.register_forward_hook(after, with_kwargs=True, always_call=True),
        ]
        _ours.update(handle.id for handle in self._handles)
        # The tables stay the same objects, or the handles of the user's hooks would stop working.
        self._tables = torch_internals.hook_tables(module)
        for table in self._tables:
            vars(table)["__reduce_ex__"] = functools.partial(_reduce, table)
            vars(table)["values"] = functools.partial(_values, table)  # what torch.jit.script reads

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
            _ours.discard(handle.id)
        for table in self._tables:
            if _ours.isdisjoint(table):
                vars(table).clear()


def keep_fast_path(layer: nn.Module) -> None:
    """Until `release_fast_path`, have a TransformerEncoderLayer find only the user's hooks.

    In eval mode it looks through `modules()`, and any hook sends it down a slower path whose
    results differ in the last bits.
    """
    vars(layer)["modules"] = functools.partial(_hooked_by_user, layer)


def release_fast_path(layer: nn.Module) -> None:
    vars(layer).pop("modules", None)


def _hooked_by_user(layer: nn.Module) -> Iterator[nn.Module]:
    for module in type(layer).modules(layer):
        if not all(_ours.issuperset(table) for table in torch_internals.hook_tables(module)):
            yield module


def _users_items(table: OrderedDict[int, Any]) -> list[tuple[int, Any]]:
    return [(key, value) for key, value in table.items() if key not in _ours]


def _reduce(table: OrderedDict[int, Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_users_items(table))


def _values(table: OrderedDict[int, Any]) -> list[Any]:
    return [value for _, value in _users_items(table)]
