"""Strict JSON objects that carry their own checksum, one to a line."""

import contextlib
import functools
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorvitals.core import interrupts
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils import strict_json
from tensorvitals.core.utils.permissions import permission_message

Document = dict[str, Any]

_FLOAT = "$float"
_TAIL_LENGTH = len(b', "crc32": "00000000"}')
_MAX_DEPTH = 32
_VERSION = b'"format_version": %d'


class CorruptFileError(Exception):
    """The bytes of a file are not those that were written. The message says how."""


@contextlib.contextmanager
def as_read_error(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a ReadError that names it.

    This is for a file that the user asked for, where skipping it would leave no result.
    """
    try:
        yield
    except PermissionError as error:
        raise ReadError(permission_message(path)) from error
    except OSError as error:
        interrupts.reraise_interrupt(error)
        raise ReadError(f"Cannot read {path}: {error.strerror}.") from error
    except CorruptFileError as error:
        raise ReadError(f"{path} is damaged: {error}.") from None


def encode(document: Mapping[str, Any]) -> bytes:
    """Return one line. NaN and Inf survive `decode`, and objects that JSON lacks become text."""
    return with_checksum(json.dumps(plain(document, tag_floats=True), allow_nan=False))


def with_checksum(text: str) -> bytes:
    """Add the checksum and a newline to the text of a non-empty JSON object."""
    body = text.encode()[:-1]
    return body + _tail(body) + b"\n"


def decode(line: bytes) -> Document:
    if not is_intact(line):
        raise CorruptFileError("its checksum does not match")
    return parse(line.rstrip(b"\n")[:-_TAIL_LENGTH] + b"}")


def is_intact(line: bytes) -> bool:
    line = line.rstrip(b"\n")
    return line[-_TAIL_LENGTH:] == _tail(line[:-_TAIL_LENGTH])


def is_complete(line: bytes) -> bool:
    """Return false for a last line that is still being written, or was cut short by a kill."""
    return line.endswith(b"\n") or is_intact(line[:-1])  # the newline itself may be damaged


def parse(data: bytes) -> Document:
    """Parse a JSON object without checking its checksum."""
    try:
        document = json.loads(data, object_hook=_untag_float)
    except (ValueError, RecursionError) as error:
        interrupts.reraise_interrupt(error)
        raise CorruptFileError("it is not JSON") from error
    if not isinstance(document, dict):
        raise CorruptFileError("it is not a JSON object")
    return document


def refuse_newer_format(path: Path, data: bytes, supported: int) -> None:
    """Raise ReadError if `data` has a format version above `supported`.

    Call this before checking the checksum, which a newer format may compute in another way.
    """
    try:
        version = parse(data).get("format_version")
    except CorruptFileError:
        return
    if not isinstance(version, int) or version <= supported:
        return
    as_supported = data.replace(_VERSION % version, _VERSION % supported, 1)
    is_flipped_bit = (
        version < 10 and (version ^ supported).bit_count() == 1 and is_intact(as_supported)
    )
    if not is_flipped_bit:
        raise ReadError(
            f"{path} has format {version}, and this tensorvitals reads only up to format "
            f"{supported}. Upgrade it: pip install --upgrade tensorvitals"
        )


def plain(value: Any, *, tag_floats: bool = False) -> Any:
    """Return a copy that strict JSON can hold, with the repr of any other object.

    With `tag_floats`, NaN and Inf become objects that `decode` turns back into floats.
    """
    return strict_json.plain(value, functools.partial(_convert, tag_floats), _MAX_DEPTH)


def _convert(tag_floats: bool, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT: repr(value)} if tag_floats else repr(value)
    if value is None or isinstance(value, str | int | float):
        return value
    try:
        return repr(value)
    except Exception as error:
        interrupts.reraise_interrupt(error)
        return f"<{type(value).__name__}>"


def _tail(body: bytes) -> bytes:
    return b', "crc32": "%08x"}' % zlib.crc32(body)


def _untag_float(document: Document) -> Any:
    if len(document) == 1 and document.get(_FLOAT) in ("nan", "inf", "-inf"):
        return float(document[_FLOAT])
    return document
