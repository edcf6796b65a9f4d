"""JSON that any parser takes: NaN and the infinities are the strings that `float` reads."""

import dataclasses
import decimal
import json
import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from tensorvitals.core import read_limits

_NO_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_LEVELS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def dumps(value: Any, indent: int | None = None) -> str:
    separators = None if indent else (",", ":")
    return json.dumps(_plain(value), indent=indent, separators=separators, allow_nan=False)


def loads(text: str) -> Any:
    """Read another's JSON. Python's reader recurses, as does much that handles its result."""
    if text.count("[") + text.count("{") > read_limits.NESTING.most:
        data = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
        marks = data.translate(None, _NO_MARKS).replace(b'""', b"")
        brackets = b"".join(marks.split(b'"')[::2])  # those outside strings
        read_limits.NESTING.check(max(accumulate(map(_LEVELS.__getitem__, brackets)), default=0))
    return json.loads(text)


def name_of(nonfinite: float) -> str:
    """Return "NaN", "Infinity" or "-Infinity", which JavaScript's `Number` reads too."""
    return json.dumps(nonfinite)


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else name_of(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else _plain(float(value))
    if type(value).__module__ == "numpy":
        return _plain(value.tolist())
    return str(value)
