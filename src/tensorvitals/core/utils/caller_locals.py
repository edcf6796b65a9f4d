"""Looks up objects and their variable names in the caller's stack frames."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_OUR_PACKAGE = __name__.partition(".")[0] + "."


def is_a(value: object, kind: type) -> bool:
    """Like `isinstance`, but without reading `__class__`, which loads proxies and lazy modules."""
    return issubclass(type(value), kind)


def owners(kind: type[T]) -> list[tuple[T, str]]:
    """Return each `self` of this type on the stack with its method's name, innermost first."""
    methods = (frame for frame in callers() if frame.f_code.co_varnames[:1] == ("self",))
    found = [(variables_of(frame).get("self"), frame.f_code.co_name) for frame in methods]
    return [(owner, method) for owner, method in found if is_a(owner, kind)]  # type: ignore[misc]


def names_of(kind: type) -> dict[int, str]:
    """Return a variable's name for objects of this type, by id. The oldest name wins."""
    names: dict[int, str] = {}
    for frame in callers():
        variables = variables_of(frame)
        owner = variables.pop("self", None)
        attributes = getattr(owner, "__dict__", {})
        for scope in (attributes, frame.f_globals, variables):
            latest_first = list(scope.items())[::-1]
            names |= {id(value): name for name, value in latest_first if is_a(value, kind)}
    return names


def in_main(kind: type[T]) -> list[T]:
    """Return the objects of this type in the script's globals, then in its running functions."""
    main = vars(sys.modules["__main__"])
    frames = [frame for frame in callers() if frame.f_globals is main]
    scopes = [dict(main), *map(variables_of, reversed(frames))]
    return [value for scope in scopes for value in scope.values() if is_a(value, kind)]


def callers() -> Iterator[FrameType]:
    """Yield the running frames that are not ours, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(_OUR_PACKAGE):
            yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a frame's local variables."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 the frame keeps this copy, and with it models that the script deletes.
    # Three references are the frame's, ours and the argument's: the script does not hold it.
    is_copy = type(snapshot) is dict and snapshot is not frame.f_globals
    if is_copy and sys.version_info < (3, 13) and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return variables
