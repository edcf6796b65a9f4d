"""Decodes one value of a TensorBoard summary. Media are decoded only on access."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError
from tensorvitals.core.secrets.redact import redact_text
from tensorvitals.core.utils import decompress, tfrecords
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.store.format.schemas import Column
from tensorvitals.writers.tensorboard.schema_pb2 import Event, HParamsData

Data = dict[str, Any]

_KIND_OF_PLUGIN = {
    "images": "image",
    "histograms": "histogram",
    "text": "text",
    "pr_curves": "pr_curve",
}
_FENCED = re.compile(r"(`{3,})\n(.*)\n\1", re.DOTALL)
_BFLOAT16 = 14
# By TensorFlow's DataType number: the packed NumPy dtype, and the field for unpacked values.
_TYPES = {
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    4: ("u1", "int_val"),
    5: ("<i2", "int_val"),
    6: ("i1", "int_val"),
    9: ("<i8", "int64_val"),
    10: ("?", "bool_val"),
    _BFLOAT16: ("<u2", "half_val"),
    17: ("<u2", "int_val"),
    19: ("<u2", "half_val"),
    22: ("<u4", None),
    23: ("<u8", None),
}


def kind_of(value: Any, plugin: str) -> str | None:
    """Return "scalar", a kind of media, or None for what is not read."""
    if value.HasField("simple_value"):
        return "scalar"
    if value.HasField("histo"):
        return "histogram"
    if value.HasField("image"):
        return "image"
    if not value.HasField("tensor"):
        return None
    if plugin in ("scalars", "tensor", "") and value.tensor.dtype in _TYPES:
        return "scalar" if all(size == 1 for size in _shape(value.tensor)) else "tensor"
    return _KIND_OF_PLUGIN.get(plugin)


def number_of(value: Any) -> float:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    return float(_array(value.tensor).item())


def hparams_of(value: Any) -> Data:
    start = HParamsData.FromString(value.metadata.plugin_data.content).session_start_info
    config = {}
    for name, setting in sorted(start.hparams.items()):
        if (kind := setting.WhichOneof("kind")) == "number_value":
            number = setting.number_value  # all are stored as floats
            config[name] = int(number) if number.is_integer() else number
        elif kind in ("string_value", "bool_value"):
            config[name] = getattr(setting, kind)
    return config


@dataclass(frozen=True, eq=False, repr=False)
class LazyMediaData(Mapping[str, Any]):
    """A media item's data, which is read from the event file on each access and never cached."""

    path: Path
    start: int
    length: int
    place: int  # the index among the event's values
    kind: str

    def __getitem__(self, key: str) -> Any:
        return self._read()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __repr__(self) -> str:
        return f"<data in {self.path.name}>"

    @ignore_float_errors
    def _read(self) -> Data:
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                payload = tfrecords.checked_payload(file.read(self.length + tfrecords.FOOTER))
            if payload is None:
                raise ValueError("the file has changed")
            value = Event.FromString(payload).summary.value[self.place]
            return _DECODERS[self.kind](value)
        except (OSError, ValueError, LookupError, DecodeError) as error:
            raise ReadError(
                f"Cannot read the {self.kind} at byte {self.start:,} of {self.path}: {error}."
            ) from error


def _shape(tensor: Any) -> list[int]:
    read_limits.DIMENSIONS.check(len(tensor.tensor_shape.dim))
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if min(shape, default=0) < 0:
        raise ValueError(f"{shape} is not a valid shape")
    return shape


def _array(tensor: Any) -> Column:
    packing, field = _TYPES[tensor.dtype]
    if tensor.tensor_content:
        values = np.frombuffer(tensor.tensor_content, packing).copy()
    elif field is None:
        raise ValueError("unsigned values are read only if they are packed")
    else:
        values = np.array(list(getattr(tensor, field)) or [0]).astype(packing)
        # TensorFlow repeats the last value to fill the shape.
        read_limits.UNPACKED.check(math.prod(_shape(tensor)) * values.itemsize)
        if missing := math.prod(_shape(tensor)) - len(values):
            values = np.pad(values, (0, missing), "edge") if missing > 0 else values[:missing]
    if tensor.dtype == _BFLOAT16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    elif field == "half_val":
        values = values.view("<f2")
    return values.reshape(_shape(tensor))


def _image(value: Any) -> Data:
    # In a tensor, the width and the height come first.
    files = value.tensor.string_val[2:] or [value.image.encoded_image_string]
    return {
        "pixels": decompress.pixels(files),
        "caption": value.metadata.summary_description or None,
    }


def _histogram(value: Any) -> Data:
    if value.HasField("histo"):
        stored = value.histo
        low = stored.min
        high = stored.max
        total = stored.sum
        squares = stored.sum_squares
        ends = np.array(stored.bucket_limit)
        counts = np.array(stored.bucket)
        if len(ends) != len(counts):
            raise ValueError(f"it has {len(counts)} counts for {len(ends)} buckets")
        if len(counts) > 1 and not counts[0]:  # an empty first bucket only gives the lowest edge
            edges = ends
            counts = counts[1:]
        else:
            edges = np.append(ends[:1].min(initial=low), ends)
        if len(counts) and edges[-1] > 1e300:  # TensorFlow's last bucket is open
            edges[-1] = max(high, edges[-2])
        count = stored.num
    else:
        lefts, rights, counts = _array(value.tensor).astype(np.float64).reshape(-1, 3).T
        edges = np.append(lefts[:1], rights)
        count = counts.sum()
        low, high = edges[[0, -1]].tolist() if len(edges) else (math.nan, math.nan)
        total = math.nan
        squares = math.nan
    return {
        "edges": edges,
        "counts": _counts(counts),
        "count": int(_counts(np.array(count))),
        "not_finite": 0,
        "min": low,
        "max": high,
        "sum": total,
        "sum_squares": squares,
    }


def _counts(values: Column) -> Column:
    counts = values.round()
    if not ((counts >= 0) & (counts < 2**62)).all():
        raise ValueError("a count is negative, too large or NaN")
    return counts.astype(np.int64)


def _pr_curve(value: Any) -> Data:
    rows = _array(value.tensor).astype(np.float64)
    if rows.ndim != 2 or len(rows) != 6:
        raise ValueError(f"its shape is {list(rows.shape)}, and not 6 rows")
    counts = dict(zip(("tp", "fp", "tn", "fn"), _counts(rows[:4]), strict=True))
    thresholds = np.linspace(0, 1, rows.shape[1])
    return {"thresholds": thresholds, **counts, "precision": rows[4], "recall": rows[5]}


def _text(value: Any) -> Data:
    text = b"\n".join(value.tensor.string_val).decode(errors="replace")
    # `writers.TensorBoard` puts text in a code fence, so that it is not rendered as Markdown.
    fenced = _FENCED.fullmatch(text)
    return {"text": redact_text(fenced[2] if fenced and fenced[1] not in fenced[2] else text)}


def _tensor(value: Any) -> Data:
    values = _array(value.tensor)
    is_widened = value.tensor.dtype == _BFLOAT16
    return {"values": values, "dtype": "bfloat16" if is_widened else values.dtype.name}


_DECODERS: dict[str, Callable[[Any], Data]] = {
    "image": _image,
    "histogram": _histogram,
    "pr_curve": _pr_curve,
    "text": _text,
    "tensor": _tensor,
}
