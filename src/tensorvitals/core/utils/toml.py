"""Reads a TOML file that a user wrote."""

import re
import sys
from pathlib import Path
from typing import Any

from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils.encoding import decode_text

# A dotted key nests tables, and tomllib's memory grows with the square of its length.
_KEY_PART = r"""\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{read_limits.NESTING.most}}}")


def read_toml(path: Path, contents: str, header: str) -> dict[str, Any]:
    """Return the file's document. For errors, it holds `contents`, under lines like `header`."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with path.open("rb") as file:
            read_limits.SETTINGS.check(len(data := file.read(read_limits.SETTINGS.most + 1)))
        if _DEEP_KEY.search(text := decode_text(data)):
            raise read_limits.LimitError(read_limits.NESTING.excess)
        document: dict[str, Any] = tomllib.loads(text)
    except (read_limits.LimitError, RecursionError) as error:
        excess = read_limits.NESTING.excess if isinstance(error, RecursionError) else error
        raise ReadError(
            f"Cannot read the {contents} in {path}: {excess}. Write them below a line {header}."
        ) from None
    except OSError as error:
        raise ReadError(f"Cannot read the {contents} in {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ReadError(
            f"{path} is not TOML: {error}. Write text in straight quotes, numbers as in 0.5 or "
            f"1e-4, and {header} above each entry."
        ) from None
    return document
