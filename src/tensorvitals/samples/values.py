"""Copies a user's values into a field's type. A value that would change raises ValueError."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core import interrupts
from tensorvitals.core.media.base import MAX_BYTES, as_array, is_tensor
from tensorvitals.core.media.images import Image, is_pil_or_figure, to_pil
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.samples.schema import HALVES, NUMBERS, Type, dtype_of

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_BYTES = (bytes, bytearray, memoryview)


def is_array(value: object) -> bool:
    return is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind not in "OUST")


def numbers(value: Any) -> NDArray[Any]:
    """Return a copy in host memory, with the same dtype."""
    if isinstance(value, (str, dict, set, Image, *_BYTES)) or is_pil_or_figure(value):
        raise ValueError(f"it must be a number or an array, not {type(value).__name__}")
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise ValueError("its mask would be lost. Keep the mask in a field of its own")
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "f" and value.dtype.itemsize > 8:
            raise ValueError("a long double would be rounded. Convert it to float64")
        if value.dtype.kind == "V" and value.dtype.name == "bfloat16":
            return np.array(value, order="C")
    try:
        array = as_array(value, "it")
    except (TypeError, RuntimeError) as error:
        interrupts.reraise_interrupt(error)
        raise ValueError(f"its values cannot be read ({error})") from None
    if is_tensor(value) and str(value.dtype) == "torch.bfloat16":
        return array.astype(dtype_of("bfloat16"))
    if isinstance(value, list | tuple) and array.dtype.kind == "f":
        _refuse_rounded_integers(value, array)
    return array


def _refuse_rounded_integers(given: Any, array: NDArray[Any]) -> None:
    """Raise if NumPy rounded a large integer when it converted a mixed list to floats."""
    for place in np.argwhere(np.abs(array) >= np.float64(2**53)).tolist():
        item = given
        for position in place:
            item = item[position]
        if isinstance(item, int | np.integer) and int(item) != int(array[tuple(place)]):
            raise ValueError(f"{item} would be rounded. Pass an array of integers")


def type_of(value: Any) -> Type:
    if isinstance(value, str):
        return "string"
    if isinstance(value, _BYTES):
        return "bytes"
    if isinstance(value, Image) or is_pil_or_figure(value):
        return "image"
    if not isinstance(value, int | float | Sequence) and not hasattr(value, "__array__"):
        raise ValueError(
            f"it must be a number, string, bytes, array or image, not {type(value).__name__}"
        )
    array = numbers(value)
    return array_type(array.dtype, array.shape)


def array_type(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Type:
    if shape:
        return dtype.name, shape
    return "float32" if dtype.name in HALVES else dtype.name


def convert(value: Any, kind: Type) -> Any:
    if kind == "image":
        first, *others = pictures(value)
        if others:
            raise ValueError(f"it holds {1 + len(others)} images, and a row takes one")
        return first
    if kind == "string" and isinstance(value, str):
        return _bounded(str.encode(value)).decode()  # a lone surrogate is a ValueError
    if kind == "bytes" and isinstance(value, _BYTES):
        return _bounded(bytes(value))
    if isinstance(kind, str) and kind not in NUMBERS:
        raise ValueError(f"it must be {kind}, not {type(value).__name__}")
    return fit(numbers(value)[None], kind, is_typed=is_array(value))[0]


def _bounded(data: bytes) -> bytes:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it takes {len(data):,} bytes, and the most is {MAX_BYTES:,}")
    return data


@ignore_float_errors
def fit(rows: NDArray[Any], kind: Type, *, is_typed: bool) -> NDArray[Any]:
    """Convert rows of numbers to a field's type.

    `is_typed` says that the values came with a dtype, as an array does and a list does not.
    """
    name, shape = (kind, ()) if isinstance(kind, str) else kind
    given = rows.shape[1:]
    if len(given) != len(shape) or any(n not in (-1, m) for n, m in zip(shape, given, strict=True)):
        raise ValueError(
            f"it has the shape {given}, and the field has {shape}. "
            "In a declared schema, -1 stands for any length"
        )
    source = rows.dtype
    target = dtype_of(name)
    if source == target or not rows.size:
        return rows.astype(target, copy=False)
    from_float = "float" in source.name
    to_float = "float" in name
    if (source.kind == "b") != (name == "bool") or (from_float and not to_float):
        raise ValueError(f"it is {source.name}, and the field is {name}. Convert it first")
    if from_float and is_typed and shape and target.itemsize <= source.itemsize:
        raise ValueError(f"its {source.name} would be rounded to {name}. Convert it first")
    fitted = rows.astype(target)
    if from_float:
        changed = np.isinf(fitted) & ~np.isinf(rows)
    else:
        changed = (fitted.astype(source) != rows) | ((fitted < 0) != (rows < 0))
        if to_float:  # the cast back may saturate, and so hide a rounding at the very top
            changed |= fitted.astype(np.float64) >= float(np.iinfo(source).max + 1)
    if changed.any():
        raise ValueError(f"{rows[changed][0]} does not fit in {name}")
    return fitted


def pictures(value: Any) -> list[Any]:
    """Return copies of one or more images, as PIL images."""
    import PIL.Image

    if isinstance(value, PIL.Image.Image):
        if value.mode not in _PNG_MODES or not value.width * value.height:
            raise ValueError(
                f"PNG cannot hold an image of mode {value.mode} and size {value.size}. "
                "Convert it, or keep it as an array"
            )
        try:
            return [value.copy()]
        except OSError as error:
            interrupts.reraise_interrupt(error)
            raise ValueError(f"the image cannot be read ({error})") from None
    if is_pil_or_figure(value) or (is_array(value) and str(value.dtype).endswith("uint8")):
        value = Image(value)
    if not isinstance(value, Image):
        raise ValueError(f"it must be a PIL image or vitals.Image(...), not {type(value).__name__}")
    data = value.to_data()
    if data["caption"] is not None:
        raise ValueError("its caption would be lost. Keep that in a field of its own")
    return [to_pil(pixels).copy() for pixels in data["pixels"]]
