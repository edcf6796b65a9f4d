"""The last value of each metric, at a cost that does not grow with the size of a call."""

from tensorvitals.records import Metrics

_MAX_CALLS = 64


class Latest:
    def __init__(self) -> None:
        self._calls: dict[tuple[str, ...], tuple[float, ...]] = {}  # by their names, oldest first
        self._older: dict[str, float] = {}

    def add(self, record: Metrics) -> None:
        self._calls.pop(record.names, None)
        self._calls[record.names] = record.values
        if len(self._calls) > _MAX_CALLS:
            oldest = next(iter(self._calls))
            self._older.update(zip(oldest, self._calls.pop(oldest), strict=True))

    def get(self, name: str) -> float | None:
        for names, values in reversed(self._calls.items()):
            if name in names:
                return dict(zip(names, values, strict=True))[name]
        return self._older.get(name)
