"""Resolves which labels to explain in each image, and their names."""

import operator
from collections.abc import Mapping
from typing import Any

from torch import nn

from tensorvitals.core.errors import UsageError


def names_of(model: nn.Module, given: Any) -> dict[int, str]:
    if given is None:
        given = getattr(getattr(model, "config", None), "id2label", None) or {}
    try:
        pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
        return {int(label): str(name) for label, name in pairs}
    except (TypeError, ValueError):
        raise UsageError("label_names must be a list of names, or a dict by label.") from None


def chosen_labels(
    labels: Any, count: int, is_one_image: bool, names: dict[int, str]
) -> list[list[int] | None]:
    """Return each image's labels, or None where they are those above the threshold."""
    labels = _plain(labels)
    if is_one_image or not isinstance(labels, list):
        return [_labels_of_one(labels, names)] * count
    if len(labels) != count:
        raise UsageError(
            f"labels has {len(labels)} entries for {count} images. Pass one label for all, "
            f"or {count} entries, each a label or a list of labels."
        )
    return [_labels_of_one(_plain(entry), names) for entry in labels]


def require_known(chosen: list[list[int] | None], count: int) -> None:
    for label in (label for labels in chosen for label in labels or ()):
        if not 0 <= label < count:
            raise UsageError(f"There is no label {label}: the model's are 0 to {count - 1}.")


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def _labels_of_one(entry: Any, names: dict[int, str]) -> list[int] | None:
    if entry is None:
        return None
    entries = entry if isinstance(entry, list) else [entry]
    return list(dict.fromkeys(_number(label, names) for label in entries))


def _number(label: Any, names: dict[int, str]) -> int:
    if isinstance(label, str):
        for number, name in names.items():
            if name == label:
                return number
        raise UsageError(f"No label is named {label!r}. Pass its number, or label_names=.")
    if isinstance(label, bool) or not hasattr(label, "__index__"):
        raise UsageError(f"A label is a whole number or a name, not {label!r}.")
    return operator.index(label)
