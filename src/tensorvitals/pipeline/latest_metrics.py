"""The last value of each metric, at next to no cost for each call."""

from tensorvitals.core.records import MetricsRecord

_MAX_WAITING = 256


class LatestMetrics:
    def __init__(self) -> None:
        self._waiting: list[MetricsRecord] = []
        self._values: dict[str, float] = {}

    def add(self, record: MetricsRecord) -> None:
        self._waiting.append(record)
        if len(self._waiting) > _MAX_WAITING:
            self._catch_up()

    def get(self, name: str) -> float | None:
        self._catch_up()
        return self._values.get(name)

    def _catch_up(self) -> None:
        waiting = self._waiting
        self._waiting = []
        # Of calls with the same names, which share their tuple, only the last one counts.
        turns = {id(record.names): turn for turn, record in enumerate(waiting)}
        for turn in sorted(turns.values()):
            self._values.update(zip(waiting[turn].names, waiting[turn].values, strict=True))
