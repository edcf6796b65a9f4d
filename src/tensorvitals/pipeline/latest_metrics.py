"""Keeps the last value of each metric."""

from tensorvitals.core.records import MetricsRecord

_MAX_WAITING = 256


class LatestMetrics:
    """The last value of each metric. Records are merged in batches, to keep `log` cheap."""

    def __init__(self) -> None:
        self._waiting: list[MetricsRecord] = []
        self._values: dict[str, float] = {}

    def add(self, record: MetricsRecord) -> None:
        self._waiting.append(record)
        if len(self._waiting) > _MAX_WAITING:
            self._merge_waiting()

    def get(self, name: str) -> float | None:
        self._merge_waiting()
        return self._values.get(name)

    def _merge_waiting(self) -> None:
        waiting = self._waiting
        self._waiting = []
        # Of calls with the same names, which share their tuple, only the last one counts.
        last = {id(record.names): index for index, record in enumerate(waiting)}
        for index in sorted(last.values()):
            self._values.update(zip(waiting[index].names, waiting[index].values, strict=True))
