"""A run's samples, a page at a time, with their pictures and explanations."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorvitals.analysis import sample_choice
from tensorvitals.core.media.images import Image
from tensorvitals.dashboard.cache import ResponseCache
from tensorvitals.dashboard.pictures import data_url
from tensorvitals.dashboard.request import ApiRequest, Route
from tensorvitals.samples import Samples

_PAGE = 48
_MAX_CATEGORIES = 200
_MAX_STEPS = 500
_MAX_BOXES = 2000
_SHORTEST_SIDE = 5


class _Limits(NamedTuple):
    """How much of a sample is shown."""

    pictures: int
    side: int
    characters: int
    elements: int  # of an array that is written out


_TILE = _Limits(pictures=4, side=448, characters=400, elements=64)
_WHOLE = _Limits(pictures=16, side=1600, characters=50_000, elements=4096)


@dataclass(frozen=True)
class _OpenedSamples:
    """A sample store and what is known of it as a whole, cached between pages."""

    samples: Samples
    sets: dict[str, list[int]]  # the steps of each choice, the default first
    fields: sample_choice.FieldRoles


_OPENED: ResponseCache[_OpenedSamples] = ResponseCache(8)


def names(request: ApiRequest) -> list[str]:
    return request.reader().sample_names()


def page(request: ApiRequest) -> dict[str, Any]:
    """Return one page. A filter or sort key that these samples do not have is ignored."""
    samples, about = _choose(request)
    number = min(max(request.integer("page", 0), 0), max(len(samples) - 1, 0) // _PAGE)
    rows = [_shown(row, about["fields"], _TILE) for row in samples.page(number, _PAGE)]
    return about | {"page": number, "page_size": _PAGE, "rows": rows}


def one(request: ApiRequest) -> dict[str, Any] | None:
    """Return the sample at a `position` among all pages, large. `stamp` is that of its page."""
    samples, about = _choose(request)
    position = request.integer("position")
    return (
        _shown(samples[position], about["fields"], _WHOLE) if 0 <= position < len(samples) else None
    )


def _choose(request: ApiRequest) -> tuple[Samples, dict[str, Any]]:
    """Return the filtered and sorted samples, and what the controls show."""
    stamp, opened = _OPENED.stamped(request, request.text("name"), lambda: _open(request))
    samples = opened.samples
    fields = opened.fields
    steps = list(opened.sets)
    step = _among(request, "step", ["all", *steps], steps[0] if steps else "all")
    by = _among(request, "by", ["", *fields.categories], fields.label or "")
    sort = _among(request, "sort", ["", *fields.numbers], fields.loss or "")
    if step != "all" and len(steps) > 1:
        samples = samples.where(("step", "in", opened.sets[step]))
    # As JSON, a value has one spelling in a URL, whatever its type.
    counts = samples.categories(by) if by else {}
    values = {json.dumps(value): value for value in counts}
    category = _among(request, "category", list(values), "")
    if category:
        samples = samples.where((by, "==", values[category]))
    if sort:
        samples = samples.sort(sort, descending=not request.integer("lowest", 0))
    commonest = set(sorted(values, key=lambda key: -counts[values[key]])[:_MAX_CATEGORIES])
    return samples, {
        "stamp": stamp,
        "fields": fields,
        "steps": list(dict.fromkeys([*steps[:_MAX_STEPS], step, "all"])),
        "chosen": {"step": step, "by": by, "sort": sort, "category": category},
        "categories": [
            {"key": key, "name": str(value), "count": counts[value]}
            for key, value in values.items()
            if key in commonest or key == category
        ],
        "category_count": len(counts),
        "count": len(samples),
    }


def _open(request: ApiRequest) -> _OpenedSamples:
    name = request.text("name")
    samples = request.reader().samples(name)
    sets = sample_choice.kept_sets(request.reader(), name, samples)
    if len(sets) == 1 and len(sets[0]) > 1:
        choices = {"all": sets[0]} | {str(step): [step] for step in sets[0][::-1]}
    else:
        choices = {f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]): s for s in sets[::-1]}
    return _OpenedSamples(samples, choices, sample_choice.guess_fields(samples))


def _among(request: ApiRequest, key: str, choices: list[str], default: str) -> str:
    return given if (given := request.text(key, default)) in choices else default


def _shown(
    row: dict[str, Any], fields: sample_choice.FieldRoles, limits: _Limits
) -> dict[str, Any]:
    explanation = _explanation(row.get("explanation"))
    pictures: list[dict[str, Any]] = []
    values = {}
    for field, value in row.items():
        if len(pictures) < limits.pictures and (pixels := _pixels(value)) is not None:
            height, width, _ = pixels.shape
            source = data_url(pixels, limits.side)
            pictures.append({"field": field, "source": source, "width": width, "height": height})
        elif field != "explanation" or explanation is None:
            is_short = isinstance(value, np.ndarray) and value.size <= limits.elements
            value = str(value.tolist()) if is_short else value
            values[field] = sample_choice.summarize_value(value, limits.characters)
    pair = [row.get(field or "") for field in (fields.label, fields.prediction)]
    is_wrong = fields.prediction and None not in pair and pair[0] != pair[1]
    return {
        "pictures": pictures,
        # A list, since JavaScript would put fields that are named by numbers first.
        "values": list(values.items()),
        "wrong": fields.prediction if is_wrong else None,
        "explanation": explanation,
    }


def _pixels(value: Any) -> Any:
    """Return a value's pixels if it is an image, or an array with the shape of one."""
    if isinstance(value, np.ndarray):
        if sum(side >= _SHORTEST_SIDE for side in value.shape) != 2:
            return None
        value = value.astype(np.float32) if value.dtype.name == "bfloat16" else value
    elif not hasattr(value, "width"):
        return None
    try:
        (pixels,) = Image(value).to_data()["pixels"]
    except (TypeError, ValueError):
        return None
    return pixels


def _explanation(text: Any) -> dict[str, Any] | None:
    """Parse a saved explanation. Return None if the field holds something else."""
    try:
        saved = json.loads(text)
        layers = [
            {
                "probability": float(layer["probability"]),
                "boxes": np.array(layer["boxes"][:_MAX_BOXES], float).reshape(-1, 4),
            }
            for layer in saved["layers"]
        ]
        name = saved["label"] if saved["label_name"] is None else saved["label_name"]
        reason = saved["reason"] and str(saved["reason"])
        return {"name": str(name), "mode": str(saved["mode"]), "layers": layers, "reason": reason}
    except (KeyError, RecursionError, TypeError, ValueError):
        return None


ROUTES: dict[str, Route] = {"samples/names": names, "samples/page": page, "samples/one": one}
