"""The base class of monitors: their records, their on/off switch and their hooks' lifetime."""

import numbers
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypedDict

from torch import Tensor, nn

from tensorvitals.core.errors import UsageError
from tensorvitals.core.validation import whole_number
from tensorvitals.monitor.hooks import Hook
from tensorvitals.monitor.records import RecordList
from tensorvitals.monitor.selection import Instance, Names, select
from tensorvitals.torch_internals import no_dispatch_modes
from tensorvitals.torch_internals.pytree import tree_map

if TYPE_CHECKING:
    from typing_extensions import Self

Transform = Callable[[Any], Any]


class Options(TypedDict, total=False):
    """The keyword arguments of `BaseMonitor`, which every monitor accepts."""

    names: Names
    max_records: int | None
    detach: bool
    cpu: bool


class UnknownLayerError(UsageError, KeyError):
    """A monitor was indexed with the name of a layer that it does not monitor."""

    __str__ = UsageError.__str__  # KeyError's would put quotes around the message


class BaseMonitor:
    """Base class of the monitors, which keep records in memory in the order their hooks fire.

    By default a record is the live tensor: it holds its graph, and a later in-place op changes it.
    The hooks are removed by `close()`, at the end of a `with` block, or when the monitor is
    garbage-collected, so keep it in a variable. A subclass gets `max_records`, `detach` and `cpu`
    by adding records with `self._record(name, value)`.

    Args:
        names: Selects layers by a glob pattern, a compiled regex or a list of them. With
            `instance`, both must match.
        max_records: Keeps only this many of the latest records, counted over all layers.
        detach: Keeps copies with no graph, which in-place ops cannot change.
        cpu: Like `detach`, and also moves the copies to the CPU.

    Attributes:
        monitored_layers: The names of the selected layers.

    Raises:
        UsageError: An argument is invalid, or a pattern in `names` matches no layer.
    """

    def __init__(
        self,
        *,
        names: Names = None,
        max_records: int | None = None,
        detach: bool = False,
        cpu: bool = False,
    ) -> None:
        self.hooks: list[Any] = []
        # Not `__del__`, which would also run for a closed monitor: a finalizer can lose a Ctrl-C.
        self._finalizer: weakref.finalize[..., Any] | None = None
        self._finalizer = weakref.finalize(self, _remove_all, self.hooks)
        self.monitored_layers: list[str] = []
        self._records = RecordList((), {})
        self._enable = True
        if max_records is not None:
            max_records = whole_number("max_records", max_records, 1)
        for option, given in (("detach", detach), ("cpu", cpu)):
            if not isinstance(given, bool):
                raise UsageError(f"{option} takes True or False, but got {given!r}.")
        self._names = names
        self._max_records = max_records
        self._detach = detach
        self._cpu = cpu

    @property
    def records(self) -> list[Any]:
        """All records, in firing order. To save them as a plain list, use `monitor[:]`."""
        return self._records

    @records.setter
    def records(self, records: Iterable[Any]) -> None:
        # Make a new list, so that a caller who holds the old one keeps its contents.
        self._records = RecordList(self._records, self.name_records_index)
        self._records[:] = records

    @property
    def name_records_index(self) -> dict[str, list[int]]:
        """The positions in `records` of each layer's records. They follow edits to the list."""
        return self._records.by_name()

    @name_records_index.setter
    def name_records_index(self, positions: dict[str, list[int]]) -> None:
        self._records.use_positions(positions)

    def __getitem__(self, i: int | slice | str) -> Any:
        """Return one record, a slice of the records, or the list of one layer's records.

        Args:
            i: A position, a slice, or a layer's name.

        Raises:
            KeyError: No monitored layer has that name. The error is also a `UsageError`.
        """
        if isinstance(i, int | numbers.Integral | slice):
            return self.records[i]
        if not isinstance(i, str):
            raise UsageError(f"A monitor takes a position or a layer's name, but got {i!r}.")
        if i not in self.name_records_index:
            raise UnknownLayerError(f"{i!r} is not monitored. These are: {self.monitored_layers}.")
        return [self.records[at] for at in self.name_records_index[i]]

    def clear_recorded_data(self) -> None:
        """Delete all records."""
        self.records.clear()

    def enable(self) -> None:
        """Resume recording."""
        self._enable = True

    def disable(self) -> None:
        """Pause recording. The hooks stay in place."""
        self._enable = False

    def is_enable(self) -> bool:
        """Return whether the monitor is recording."""
        return self._enable

    def remove_hooks(self) -> None:
        """Remove the monitor's hooks from the network."""
        _remove_all(self.hooks)

    def close(self) -> None:
        """Stop recording and remove the hooks. The records are kept."""
        self.disable()
        self.remove_hooks()
        if self._finalizer is not None:
            self._finalizer.detach()

    def __enter__(self) -> "Self":
        """Return the monitor, which is closed at the end of the `with` block."""
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the hooks out of a copy, so that deleting it does not remove the original's."""
        return vars(self) | {"hooks": [], "_finalizer": None, "_positions": self.name_records_index}

    def __setstate__(self, state: dict[str, Any]) -> None:
        records = RecordList(state["_records"], state.pop("_positions"))
        vars(self).update(state, _records=records)

    def _monitor_modules(self, net: nn.Module, instance: Instance) -> list[tuple[str, nn.Module]]:
        modules = select(net, instance, self._names)
        for name, _ in modules:
            self.monitored_layers.append(name)
            self.name_records_index[name] = []
        return modules

    def _record(self, name: str, value: Any) -> None:
        if self._detach or self._cpu:
            # Selective checkpointing gives wrong gradients if it sees the monitor's ops.
            with no_dispatch_modes():
                value = tree_map(value, self._copy)
        self._records.add(name, value, self._max_records)

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu" if self._cpu else tensor.device, copy=True)

    def _recording_hook(self, name: str, read: Callable[..., Any]) -> Hook:
        """Return a hook that records `read(monitor, *arguments)`, and holds the monitor weakly."""
        reference = weakref.ref(self)

        def hook(*arguments: Any) -> None:
            monitor = reference()
            if monitor is not None and monitor.is_enable():
                monitor._record(name, read(monitor, *arguments))

        return hook


def _remove_all(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


def identity(value: Any) -> Any:
    return value


def unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value


def checked(argument: str, function: Transform) -> Transform:
    if not callable(function):
        raise UsageError(f"{argument} takes a function of one value, but got {function!r}.")
    return function
