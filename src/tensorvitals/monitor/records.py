"""The list that holds a monitor's records."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex


class RecordList(list[Any]):
    """A list that tracks the positions of each layer's records as it is edited.

    Monitor subclasses append to the list and to `by_name()` themselves, so both stay plain
    containers. A record that is inserted in any other way belongs to no layer.
    """

    def __init__(self, records: Iterable[Any], positions: dict[str, list[int]]) -> None:
        super().__init__(records)
        self._positions = {name: list(own) for name, own in positions.items()}
        self._shift = 0  # records removed from the front since the positions were renumbered

    def by_name(self) -> dict[str, list[int]]:
        if shift := self._shift:
            for positions in self._positions.values():
                positions[:] = [at - shift for at in positions if at >= shift]
            self._shift = 0
        return self._positions

    def use_positions(self, positions: dict[str, list[int]]) -> None:
        self._positions = positions
        self._shift = 0

    def add(self, name: str, value: Any, limit: int | None) -> None:
        self._positions.setdefault(name, []).append(len(self) + self._shift)
        self.append(value)
        while limit is not None and len(self) > limit:
            self.pop(0)

    def pop(self, index: SupportsIndex = -1) -> Any:
        value = self[index]
        del self[index]
        return value

    def remove(self, value: Any) -> None:
        # `==` on tensors is elementwise, so search by identity first.
        same = [at for at, record in enumerate(self) if record is value]
        del self[same[0] if same else self.index(value)]

    def clear(self) -> None:
        del self[:]

    def insert(self, index: SupportsIndex, value: Any) -> None:
        with self._names() as names:
            super().insert(index, value)
            names.insert(index, None)

    def reverse(self) -> None:
        with self._names() as names:
            super().reverse()
            names.reverse()

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        keys = list(map(key, self)) if key else self
        order = sorted(range(len(self)), key=keys.__getitem__, reverse=reverse)
        with self._names() as names:
            super().__setitem__(slice(None), [self[at] for at in order])
            names[:] = [names[at] for at in order]

    def __delitem__(self, index: SupportsIndex | slice) -> None:
        if index == 0:
            # A bounded monitor does this at every record, so the renumbering is put off.
            super().__delitem__(0)
            self._shift += 1
            if self._shift > len(self):
                self.by_name()
            return
        with self._names() as names:
            super().__delitem__(index)
            del names[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if not isinstance(index, slice):
            super().__setitem__(index, value)
            return
        values = list(value)
        with self._names() as names:
            if len(values) != len(names[index]):  # otherwise each inherits the layer it replaces
                known = dict(zip(map(id, self), names, strict=True))
                names[index] = [known.get(id(one)) for one in values]
            super().__setitem__(index, values)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain list, so that saved records load without this package."""
        return list, (), None, iter(self)

    @contextlib.contextmanager
    def _names(self) -> Iterator[list[str | None]]:
        """Yield each record's layer, to be edited as the records are."""
        names: list[str | None] = [None] * len(self)
        for layer, positions in self.by_name().items():
            for at in positions:
                if at < len(names):
                    names[at] = layer
        yield names
        for positions in self._positions.values():
            positions.clear()
        for at, name in enumerate(names):
            if name is not None:
                self._positions[name].append(at)
