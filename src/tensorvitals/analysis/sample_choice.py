"""Chooses the default steps and fields for showing logged samples, and formats their values."""

import bisect
import itertools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorvitals.core.errors import UsageError
from tensorvitals.core.metric_roles import is_loss
from tensorvitals.core.records import WORST_OF_STEPS
from tensorvitals.samples import Samples
from tensorvitals.store import RunSource

NONE_LOGGED = (
    'has no samples. Keep some with run.log_samples("val", image=x, label=y, loss=losses).'
)
_FEW = 8
# The words that end the name of a label or a prediction, the surest first.
_LABELS = ("label", "target", "truth", "gt", "true", "actual", "gold", "y", "class", "category")
_PREDICTIONS = ("prediction", "pred", "predicted", "predict", "guess", "hat", "yhat", "ypred")
# These say only how the class is written.
_FORMS = ("id", "idx", "index", "name", "str", "text", "value")


@dataclass(frozen=True)
class FieldRoles:
    """The fields of a sample set by type, and those guessed to be loss, label and prediction."""

    numbers: list[str]
    categories: list[str]
    loss: str | None
    label: str | None
    prediction: str | None  # only one that can be compared with the label


def guess_fields(samples: Samples) -> FieldRoles:
    numbers = [field for field, kind in samples.schema.items() if is_number(kind)]
    categories = list(samples.category_fields)
    predictions = _named(categories, _PREDICTIONS)
    labels = {f: rest for f, rest in _named(categories, _LABELS).items() if f not in predictions}
    pairs = [
        (label, prediction)
        for label, of_label in labels.items()
        for prediction, of_prediction in predictions.items()
        if (of_label <= of_prediction or of_prediction <= of_label)
        and _are_comparable(samples, label, prediction)
    ]
    # "coarse_pred" goes with "coarse_label", and not with "label".
    pairs.sort(key=lambda pair: labels[pair[0]] != predictions[pair[1]])
    label, prediction = pairs[0] if pairs else (next(iter(labels), None), None)
    return FieldRoles(numbers, categories, next(filter(is_loss, numbers), None), label, prediction)


def _named(fields: list[str], role: tuple[str, ...]) -> dict[str, set[str]]:
    """Return the fields whose names give them a role, the surest first, with their other words.

    "pred_class_id" and "coarse_pred" are predictions, but "pred_correct" and "pred_length" are not.
    """
    general = {*_LABELS, *_PREDICTIONS, *_FORMS, "ground"}
    found = []
    for field in fields:
        spelled = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", field)
        words = [
            w.lower() if w.lower() in general else w.lower().removesuffix("s") for w in spelled
        ]
        rest = set(words) - general
        places = [role.index(word) for word in words if word in role]
        if places and words[-1] in general and rest.isdisjoint({"is", "has", "num", "n"}):
            found.append(((len(rest), min(places), len(words)), field, rest))
    return {field: rest for _, field, rest in sorted(found, key=lambda one: one[0])}


def _are_comparable(samples: Samples, a: str, b: str) -> bool:
    """Return whether both fields hold numbers, or both hold texts and share one."""
    kinds = samples.schema[a], samples.schema[b]
    if "string" not in kinds:
        return True
    shared = samples.categories(a).keys() & samples.categories(b).keys()
    return kinds[0] == kinds[1] and bool(shared - {None})


def is_number(kind: object) -> bool:
    return isinstance(kind, str) and kind.startswith(("int", "uint", "float", "bfloat"))


def steps_of(samples: Samples) -> list[int]:
    return list(np.unique(samples.column("step")).tolist()) if len(samples) else []


def kept_sets(reader: RunSource, name: str, samples: Samples) -> list[list[int]]:
    """Return the steps of each set of samples that belong together, the latest last.

    A set is usually one step. The worst samples of a training epoch are spread over its steps.
    """
    steps = steps_of(samples)
    if any(event["name"] == name for event in reader.events(WORST_OF_STEPS)):
        # A resume also starts a new choice.
        starts = [attempt.first_step for attempt in reader.attempts()]
        starts = sorted(starts + [epoch.step + 1 for epoch in reader.epochs()])
        sets = itertools.groupby(steps, lambda step: bisect.bisect_right(starts, step))
        return [list(members) for _, members in sets]
    return [steps] if steps and _is_spread(samples) else [[step] for step in steps]


def _is_spread(samples: Samples) -> bool:
    """Return whether each step has so few samples that the last alone says little."""
    counts = np.unique(samples.column("step"), return_counts=True)[1]
    is_uneven = len(set(counts[:-1])) > 1
    return (len(counts) > _FEW or is_uneven) and len(samples) < _FEW * len(counts)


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
