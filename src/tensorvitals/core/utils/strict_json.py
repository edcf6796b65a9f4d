"""Writes JSON that any parser accepts, and reads JSON from other programs safely."""

import dataclasses
import decimal
import json
import math
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

from tensorvitals.core import read_limits

_SCALARS = {type(None), bool, int, str}
_NON_STRUCTURAL = bytes(set(range(256)) - set(b'"[]{}'))
_LEVELS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def dumps(value: Any, indent: int | None = None) -> str:
    """Serialize any value. NaN and Inf become strings that `float` can parse."""
    separators = None if indent else (",", ":")
    return json.dumps(plain(value, _convert), indent=indent, separators=separators, allow_nan=False)


def loads(text: str) -> Any:
    """Parse JSON, refusing deep nesting, since the parser and the code after it recurse."""
    if text.count("[") + text.count("{") > read_limits.NESTING.most:
        data = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
        marks = data.translate(None, _NON_STRUCTURAL).replace(b'""', b"")
        brackets = b"".join(marks.split(b'"')[::2])  # those outside strings
        read_limits.NESTING.check(max(accumulate(map(_LEVELS.__getitem__, brackets)), default=0))
    return json.loads(text)


def name_of(nonfinite: float) -> str:
    """Return "NaN", "Infinity" or "-Infinity", which JavaScript's `Number` reads too."""
    return json.dumps(nonfinite)


def plain(
    value: Any,
    convert: Callable[[Any], Any],
    max_depth: float = math.inf,
    _parents: tuple[int, ...] = (),
) -> Any:
    """Return a copy of `value` that strict JSON can hold.

    Args:
        value: Mappings, lists and tuples, nested in any way.
        convert: Returns the replacement for a leaf that is not exactly a JSON type, such as NaN.
        max_depth: Containers at this depth, and those that contain themselves, become "...".
    """
    if type(value) in _SCALARS or (type(value) is float and math.isfinite(value)):
        return value
    if not isinstance(value, list | tuple | Mapping):
        return convert(value)
    if id(value) in _parents or len(_parents) >= max_depth:
        return "..."
    parents = (*_parents, id(value))
    if isinstance(value, list | tuple):
        return [plain(item, convert, max_depth, parents) for item in value]
    return {str(key): plain(item, convert, max_depth, parents) for key, item in value.items()}


def _convert(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else name_of(value)
    if isinstance(value, str | int):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: plain(getattr(value, f.name), _convert) for f in dataclasses.fields(value)}
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else _convert(float(value))
    return plain(value.tolist(), _convert) if type(value).__module__ == "numpy" else str(value)
