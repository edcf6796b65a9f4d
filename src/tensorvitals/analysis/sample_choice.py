"""Chooses the default steps and fields for showing logged samples, and formats their values."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorvitals.core.errors import UsageError
from tensorvitals.core.metric_roles import is_loss
from tensorvitals.samples import Samples

NONE_LOGGED = (
    'has no samples. Keep some with run.log_samples("val", image=x, label=y, loss=losses).'
)
_FEW = 8
_LABEL = re.compile(r"label|target|class|categor|^y$", re.IGNORECASE)
_PREDICTION = re.compile(r"pred|guess|^y_hat$", re.IGNORECASE)


@dataclass(frozen=True)
class FieldRoles:
    """The fields of a sample set by type, and those guessed to be loss, label and prediction."""

    numbers: list[str]
    categories: list[str]
    loss: str | None
    label: str | None
    prediction: str | None


def guess_fields(samples: Samples) -> FieldRoles:
    numbers = [field for field, kind in samples.schema.items() if is_number(kind)]
    categories = list(samples.category_fields)
    predictions = [field for field in categories if _PREDICTION.search(field)]
    labels = (f for f in categories if _LABEL.search(f) and f not in predictions)
    loss = next(filter(is_loss, numbers), None)
    return FieldRoles(numbers, categories, loss, next(labels, None), next(iter(predictions), None))


def is_number(kind: object) -> bool:
    return isinstance(kind, str) and kind.startswith(("int", "uint", "float", "bfloat"))


def steps_of(samples: Samples) -> list[int]:
    return list(np.unique(samples.column("step")).tolist()) if len(samples) else []


def has_few_per_step(samples: Samples, steps: list[int]) -> bool:
    """Return whether samples are spread over many steps, so that the last alone says little.

    That is the case for the worst samples of a training epoch.
    """
    return len(steps) > _FEW and len(samples) < _FEW * len(steps)


def parse_value(samples: Samples, field: str, text: str) -> Any:
    """Parse `text` as a value of the field's type."""
    if field not in samples.schema:
        raise UsageError(f"There is no field {field!r}. There are: {', '.join(samples.schema)}.")
    kind = samples.schema[field]
    try:
        if kind == "bool":
            return {"true": True, "false": False}[text.lower()]
        if is_number(kind):
            return int(text) if re.fullmatch(r"\s*[-+]?\d+\s*", text) else float(text)
    except (KeyError, ValueError):
        raise UsageError(f"The field {field!r} holds {kind}, which {text!r} is not.") from None
    return text


def summarize_value(value: Any, max_length: int) -> Any:
    """Return a number unchanged, and anything else as text of about `max_length` at most."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, str):
        return value if len(value) <= max_length else f"{value[:max_length]}…"
    return f"image {value.width}×{value.height}" if hasattr(value, "width") else value
