"""A block's metrics, kept as they were logged until a rule asks for one."""

from itertools import chain


class Logged:
    def __init__(self) -> None:
        # By the names of a call: its turn among all calls, its step and its values.
        self._calls: dict[tuple[str, ...], list[tuple[int, int, tuple[float, ...]]]] = {}
        self._turn = 0
        self._places: dict[str, list[tuple[tuple[str, ...], int]]] | None = None

    def add(self, step: int, names: tuple[str, ...], values: tuple[float, ...]) -> None:
        self._turn += 1
        self._calls.setdefault(names, []).append((self._turn, step, values))

    def names(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self._calls)))

    def pairs(self, name: str) -> list[tuple[int, float]]:
        """Return the steps and values of a metric, in the order logged. Add nothing after this."""
        if self._places is None:
            self._places = {}
            for names in self._calls:
                for place, known in enumerate(names):
                    self._places.setdefault(known, []).append((names, place))
        found = [
            (turn, place, step, values[place])
            for names, place in self._places.get(name, ())
            for turn, step, values in self._calls[names]
        ]
        return [entry[2:] for entry in sorted(found)]
