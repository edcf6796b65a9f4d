"""Module hooks that copies, pickles and torch's own fast paths do not see."""

import functools
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import compress, repeat
from operator import attrgetter
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from tensorvitals import torch_internals

# The keys of the hidden hooks, from every run in this process.
_own_keys: set[int] = set()
# How many modules have hooks under each key.
_uses: Counter[int] = Counter()
# The keys that belong to monitors. Copies omit these hooks too, but fast paths must not skip them.
monitors: set[int] = set()


def new_key() -> int:
    """Return one key for all of a run's hooks, so that torch.compile sees equal blocks as equal."""
    key = RemovableHandle(OrderedDict()).id
    _own_keys.add(key)
    return key


class HiddenHooks:
    """A pre-hook and a hook on one module, both with kwargs; the hook also runs on an exception."""

    def __init__(
        self, module: nn.Module, key: int, before: Callable[..., None], after: Callable[..., None]
    ) -> None:
        self._key = key
        self._before = before
        self._after = after
        self._is_removed = False
        _own_keys.add(key)
        _uses[key] += 1
        # The tables stay the same objects, or the handles of the user's hooks would stop working.
        self._tables = torch_internals.hook_tables(module)
        self._pre_hooks, self._hooks, *options = self._tables
        for table in options:
            table[key] = True
        for table in self._tables:
            vars(table)["__reduce_ex__"] = functools.partial(_reduce, table)
            vars(table)["values"] = functools.partial(_values, table)  # what torch.jit.script reads
        self.resume()

    def are_suspended(self) -> bool:
        return self._key not in self._pre_hooks

    def are_alone(self) -> bool:
        """Return whether no other hook is beside these, whose order `resume` would change."""
        return len(self._pre_hooks) == len(self._hooks) == 1 and self._key in self._pre_hooks

    def suspend(self) -> None:
        """Remove the hooks until `resume`."""
        self._pre_hooks.pop(self._key, None)
        self._hooks.pop(self._key, None)

    def resume(self) -> None:
        if not self._is_removed:
            self._pre_hooks[self._key] = self._before
            self._hooks[self._key] = self._after

    def remove(self) -> None:
        if self._is_removed:
            return
        remove_hooks(self._tables, self._key)  # first, so that an interrupted call can be repeated
        self._is_removed = True
        _uses[self._key] -= 1
        if not _uses[self._key]:
            del _uses[self._key]
            _own_keys.discard(self._key)
            monitors.discard(self._key)


class HookGroup:
    """The `HiddenHooks` of many modules under one key. Loops in C suspend and resume them."""

    def __init__(self, members: list[HiddenHooks]) -> None:
        self._members = members
        self._key = members[0]._key if members else 0
        self._all_tables = _tables_of(members)
        self._lengths: list[int] = []  # of those tables, when `_tables` were chosen
        self._tables: list[OrderedDict[int, Any]] = []
        self._taken: list[Callable[..., None] | None] = []  # from each of `_tables`

    def suspend(self) -> None:
        """Remove the hooks that are alone on their module, until `resume`."""
        if (lengths := list(map(len, self._all_tables))) != self._lengths:
            self._tables = _tables_of(list(filter(HiddenHooks.are_alone, self._members)))
            self._lengths = lengths
        # One call, so that an interrupt cannot lose a hook.
        self._taken.extend(map(OrderedDict.pop, self._tables, repeat(self._key), repeat(None)))

    def resume(self) -> None:
        taken = self._taken
        tables = compress(self._tables, taken)
        # A module that was renamed meanwhile has new hooks under this key, which stay.
        deque(map(OrderedDict.setdefault, tables, repeat(self._key), filter(None, taken)), maxlen=0)
        # Afterwards, since a signal handler may close the run at any time.
        for removed in filter(attrgetter("_is_removed"), self._members):
            if removed._pre_hooks.get(self._key) is removed._before:
                removed.suspend()
        self._taken = []


class HiddenHook:
    """One hook without options, in the module's table of that name. It holds the module weakly."""

    def __init__(self, module: nn.Module, table_name: str, function: Callable[..., None]) -> None:
        self._module = weakref.ref(module)
        self._table_name = table_name
        self._function = function
        self._key = new_key()

    def __call__(self, *args: Any) -> None:
        self._function(*args)

    def install(self, is_first: bool = False) -> None:
        for table in self._tables():
            vars(table)["__reduce_ex__"] = functools.partial(_reduce, table)
            table[self._key] = self
            if is_first:
                table.move_to_end(self._key, last=False)

    def remove(self) -> None:
        remove_hooks(self._tables(), self._key)
        _own_keys.discard(self._key)

    def _tables(self) -> list[OrderedDict[int, Any]]:
        module = self._module()
        return [] if module is None else [vars(module)[self._table_name]]


def remove_hooks(tables: list[OrderedDict[int, Any]], key: int) -> None:
    for table in tables:
        table.pop(key, None)
        if _own_keys.isdisjoint(table):
            vars(table).clear()


def keep_fast_path(layer: nn.Module) -> None:
    """Until `release_fast_path`, have a TransformerEncoderLayer find only the user's hooks.

    In eval mode it looks through `modules()`, and any hook sends it down a slower path whose
    results differ in the last bits.
    """
    vars(layer)["modules"] = functools.partial(_hooked_by_user, layer)


def release_fast_path(layer: nn.Module) -> None:
    vars(layer).pop("modules", None)


def has_users_hooks(module: nn.Module) -> bool:
    tables = torch_internals.hook_tables(module)
    return any(key not in _own_keys or key in monitors for table in tables for key in table)


def count_users_pre_hooks(module: nn.Module) -> int:
    return len(_users_items(torch_internals.hook_tables(module)[0]))


def _tables_of(members: list[HiddenHooks]) -> list[OrderedDict[int, Any]]:
    return [table for one in members for table in (one._pre_hooks, one._hooks)]


def _hooked_by_user(layer: nn.Module) -> Iterator[nn.Module]:
    for module in type(layer).modules(layer):
        if has_users_hooks(module):
            yield module


def _users_items(table: OrderedDict[int, Any]) -> list[tuple[int, Any]]:
    return [(key, value) for key, value in table.items() if key not in _own_keys]


def _reduce(table: OrderedDict[int, Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_users_items(table))


def _values(table: OrderedDict[int, Any]) -> list[Any]:
    return [value for _, value in _users_items(table)]
