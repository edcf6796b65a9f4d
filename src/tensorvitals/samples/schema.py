"""The types that a field can have."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensorvitals.core.errors import UsageError

Type = str | tuple[str, tuple[int, ...]]
Schema = dict[str, Type]

INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = ("float32", "float64")
HALVES = ("float16", "bfloat16")  # in arrays only
NUMBERS = ("bool", *INTEGERS, *FLOATS)
CATEGORIES = ("bool", *INTEGERS, "string")
COMPARABLE = (*NUMBERS, "string")
_PLAIN = (*COMPARABLE, "bytes", "image")


def dtype_of(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(name)


def checked(schema: object) -> Schema:
    """Validate a schema, and return it with every shape as a tuple."""
    if not isinstance(schema, Mapping) or not schema:
        raise UsageError(
            f'A schema maps fields to types, as in {{"label": "int64"}}, not {schema!r}.'
        )
    return {checked_name(name): _checked_type(name, kind) for name, kind in schema.items()}


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise UsageError(f"A field's name must be printable text, not {name!r}.")
    return str(name)


def _checked_type(name: str, kind: Any) -> Type:
    if isinstance(kind, str) and kind in _PLAIN:
        return kind
    if isinstance(kind, tuple | list) and len(kind) == 2 and isinstance(kind[1], tuple | list):
        dtype, shape = kind
        is_shape = shape and all(isinstance(n, int | np.integer) and n >= -1 for n in shape)
        if isinstance(dtype, str) and dtype in NUMBERS + HALVES and is_shape:
            return dtype, tuple(map(int, shape))
    raise UsageError(
        f"Field {name!r} cannot have the type {kind!r}. Use one of {', '.join(_PLAIN)}, or for an "
        'array its dtype and shape, as in ("float16", (3, -1)), where -1 is any length.'
    )


def checked_fields(fields: str | Iterable[str], schema: Schema) -> list[str]:
    names = listed(fields)
    for name in names:
        if not isinstance(name, str) or name not in schema:
            raise UsageError(f"There is no field {name!r}. The fields are {list(schema)}.")
    return list(dict.fromkeys(names))


def listed(fields: str | Iterable[str]) -> list[str]:
    """Return one field name, or several, as a list."""
    return [fields] if isinstance(fields, str) or not isinstance(fields, Iterable) else list(fields)
