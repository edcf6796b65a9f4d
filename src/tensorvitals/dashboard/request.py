"""An API request's parameters, and the types that a route can return."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, overload

from tensorvitals.core.errors import UsageError
from tensorvitals.dashboard.run_registry import RunRegistry
from tensorvitals.store import RunSource

if TYPE_CHECKING:
    from tensorvitals.analysis.recording import Recording

T = TypeVar("T")
_REQUIRED: Any = object()
_LARGEST = 2**62


@dataclass(frozen=True)
class File:
    """A response that is not JSON. If it has a name, the browser downloads it."""

    content: bytes
    media_type: str
    name: str | None = None


class ApiRequest:
    """Parses a request's parameters and opens its runs.

    A parameter that is invalid, or is missing and has no default, raises `UsageError`.
    """

    def __init__(self, registry: RunRegistry, parameters: Sequence[tuple[str, str]]) -> None:
        self.registry = registry
        self._parameters = parameters
        self._readers: dict[str, RunSource] = {}

    def answer(self, route: Callable[["ApiRequest"], T]) -> T:
        """Call a route, and record any damage that its readers found."""
        try:
            return route(self)
        finally:
            for key, reader in self._readers.items():
                self.registry.note_damage(self.text(key), reader)

    def about(self, run: str) -> "ApiRequest":
        """Return a request whose only parameter is the given run."""
        return ApiRequest(self.registry, [("run", run)])

    def texts(self, key: str) -> list[str]:
        return [value for name, value in self._parameters if name == key]

    @overload
    def text(self, key: str) -> str: ...
    @overload
    def text(self, key: str, default: T) -> str | T: ...
    def text(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._parsed(key, default, str, "text")

    @overload
    def integer(self, key: str) -> int: ...
    @overload
    def integer(self, key: str, default: T) -> int | T: ...
    def integer(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._parsed(key, default, _integer, "a whole number")

    def number(self, key: str, default: T) -> float | T:
        return self._parsed(key, default, _finite, "a number")  # type: ignore[no-any-return]

    def count(self, key: str, default: int, most: int) -> int:
        """Return a size clamped between 1 and `most`, so that no request can exhaust memory."""
        return min(max(self.integer(key, default), 1), most)

    def choice(self, key: str, choices: Sequence[str]) -> str:
        """Return a parameter that must be one of `choices`. The first is the default."""
        if (value := self.text(key, choices[0])) not in choices:
            raise UsageError(f"{key} takes one of {', '.join(choices)}, but got {value!r}.")
        return value

    def reader(self, key: str = "run") -> RunSource:
        if key not in self._readers:
            self._readers[key] = self.registry.open(self.text(key))
        return self._readers[key]

    def recording(self) -> "Recording":
        from tensorvitals.analysis.recording import Recording

        return Recording(self.reader())

    def _parsed(self, key: str, default: Any, parse: Callable[[str], Any], wanted: str) -> Any:
        if not (values := self.texts(key)):
            if default is _REQUIRED:
                raise UsageError(f"The request has no {key!r}, which takes {wanted}.")
            return default
        try:
            return parse(values[0])
        except ValueError:
            raise UsageError(f"{key} takes {wanted}, but got {values[0]!r}.") from None


Route = Callable[[ApiRequest], Any]  # returns a `File`, or what `strict_json` can write
OfflineRequest = tuple[str, dict[str, Any]]  # a route, and its parameters beside `run`


def _integer(text: str) -> int:
    return min(max(int(text), -_LARGEST), _LARGEST)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value
