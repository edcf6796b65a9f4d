"""What all monitors share: the records, the switch and the hooks' lifetime."""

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
    names: Names
    max_records: int | None
    detach: bool
    cpu: bool


class UnknownLayerError(UsageError, KeyError):
    __str__ = UsageError.__str__  # KeyError's would put quotes around the message


class BaseMonitor:
    """Holds `records` in firing order. `monitor[3]` is one of them, `monitor["fc"]` a layer's.

    `names` chooses layers by glob pattern or compiled regex. `max_records` keeps only the latest.
    `detach` keeps copies with no graph, which in-place ops cannot change; `cpu` does the same
    and moves them. The hooks go at `close()`, or when nothing refers to the monitor any more.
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
        return self._records

    @records.setter
    def records(self, records: Iterable[Any]) -> None:
        # Whoever took the old list keeps what is in it.
        self._records = RecordList(self._records, self.name_records_index)
        self._records[:] = records

    @property
    def name_records_index(self) -> dict[str, list[int]]:
        """The positions in `records` of each layer's."""
        return self._records.by_name()

    @name_records_index.setter
    def name_records_index(self, positions: dict[str, list[int]]) -> None:
        self._records.use_positions(positions)

    def __getitem__(self, i: int | slice | str) -> Any:
        if isinstance(i, int | numbers.Integral | slice):
            return self.records[i]
        if not isinstance(i, str):
            raise UsageError(f"A monitor takes a position or a layer's name, but got {i!r}.")
        if i not in self.name_records_index:
            raise UnknownLayerError(f"{i!r} is not monitored. These are: {self.monitored_layers}.")
        return [self.records[at] for at in self.name_records_index[i]]

    def clear_recorded_data(self) -> None:
        self.records.clear()

    def enable(self) -> None:
        self._enable = True

    def disable(self) -> None:
        self._enable = False

    def is_enable(self) -> bool:
        return self._enable

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def close(self) -> None:
        """Stop for good, and keep the records."""
        self.disable()
        self.remove_hooks()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "hooks"):  # a wrong call may have ended __init__ early
            self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the records and no hooks, so its end does not take the original's."""
        return vars(self) | {"hooks": [], "_positions": self.name_records_index}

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
            # Selective checkpointing gives wrong gradients if it sees ops of ours.
            with no_dispatch_modes():
                value = tree_map(value, self._copy)
        self._records.add(name, value, self._max_records)

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu" if self._cpu else tensor.device, copy=True)

    def _recording_hook(self, name: str, read: Callable[..., Any]) -> Hook:
        """Return a hook that records `read(monitor, *its arguments)` and lets the monitor die."""
        reference = weakref.ref(self)

        def hook(*arguments: Any) -> None:
            monitor = reference()
            if monitor is not None and monitor.is_enable():
                monitor._record(name, read(monitor, *arguments))

        return hook


def identity(value: Any) -> Any:
    return value


def unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value


def checked(argument: str, function: Transform) -> Transform:
    if not callable(function):
        raise UsageError(f"{argument} takes a function of one value, but got {function!r}.")
    return function
