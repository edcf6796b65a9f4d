"""Strict JSON objects that carry their own checksum, one to a line."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

Document = dict[str, Any]

_FLOAT = "$float"
_TAIL_LENGTH = len(b', "crc32": "00000000"}')
_MAX_DEPTH = 32


class DamageError(Exception):
    """The bytes of a file are not those that were written. The message says how."""


def encode(document: Mapping[str, Any]) -> bytes:
    """Return one line. NaN and Inf come back from `decode`; other strange values become text."""
    body = json.dumps(plain(document, tag_floats=True), allow_nan=False).encode()[:-1]
    return body + _tail(body) + b"\n"


def decode(line: bytes) -> Document:
    line = line.rstrip(b"\n")
    body = line[:-_TAIL_LENGTH]
    if line[-_TAIL_LENGTH:] != _tail(body):
        raise DamageError("its checksum does not match")
    try:
        document: Document = json.loads(body + b"}", object_hook=_untag_float)
    except (ValueError, RecursionError) as error:
        raise DamageError("it is not JSON") from error
    return document


def plain(value: Any, *, tag_floats: bool = False, _within: tuple[int, ...] = ()) -> Any:
    """Return a copy that strict JSON can hold, with the repr of whatever it cannot."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        if math.isfinite(value):
            return value
        return {_FLOAT: repr(value)} if tag_floats else repr(value)
    if not isinstance(value, Mapping | list | tuple):
        return _safe_repr(value)
    if id(value) in _within or len(_within) >= _MAX_DEPTH:
        return "..."
    within = (*_within, id(value))
    if isinstance(value, Mapping):
        return {str(k): plain(v, tag_floats=tag_floats, _within=within) for k, v in value.items()}
    return [plain(item, tag_floats=tag_floats, _within=within) for item in value]


def _safe_repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return f"<{type(value).__name__}>"


def _tail(body: bytes) -> bytes:
    return b', "crc32": "%08x"}' % zlib.crc32(body)


def _untag_float(document: Document) -> Any:
    if len(document) == 1 and document.get(_FLOAT) in ("nan", "inf", "-inf"):
        return float(document[_FLOAT])
    return document
