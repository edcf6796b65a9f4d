"""Logged media, one step at a time, reduced to what a page can show."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorvitals.analysis.projection import principal_plane
from tensorvitals.core.errors import ReadError
from tensorvitals.core.records import Media
from tensorvitals.core.utils import strict_json
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.dashboard.cache import ResponseCache
from tensorvitals.dashboard.pictures import data_url
from tensorvitals.dashboard.request import ApiRequest, OfflineRequest, Route
from tensorvitals.store import RunSource

Data = Mapping[str, Any]
MediaIndex = dict[tuple[str, str], list[Media]]  # by name and kind

_MAX_ITEMS = 16
_MAX_IMAGES = 64
_MAX_POINTS = 3000
_MAX_CHARACTERS = 100_000
_MAX_VALUES = 8
_LONGEST_SIDE = 2048
_EVEN_BINS = 48
_OFFLINE_BYTES = 1_500_000
_INDEXES: ResponseCache[MediaIndex] = ResponseCache(
    100_000, size=lambda media_index: sum(map(len, media_index.values()))
)


def names(request: ApiRequest) -> dict[str, Any]:
    stamp, media_index = _INDEXES.stamped(request, None, lambda: _index_media(request.reader()))
    rank = request.integer("rank", None)
    series = [
        {"name": name, "kind": kind, "steps": [item.step for item in chosen]}
        for (name, kind), items in media_index.items()
        if (chosen := _of_rank(items, rank))
    ]
    ranks = sorted({item.rank for items in media_index.values() for item in items})
    return {"stamp": stamp, "series": series, "ranks": ranks}


def at(request: ApiRequest) -> dict[str, Any]:
    """Return what was logged in `step`, by default the last."""
    request.registry.stamp(request.text("run"))  # files are about to be read, so check for links
    media_index = _INDEXES.get(request, None, lambda: _index_media(request.reader()))
    items = media_index.get((request.text("name"), request.text("kind")), [])
    return _shown(_of_rank(items, request.integer("rank", None)), request.integer("step", None))


def offline(reader: RunSource) -> Iterator[OfflineRequest]:
    """Yield a request for the last step of each name, as far as the size limit allows."""
    yield "media/names", {}
    room = _OFFLINE_BYTES
    for (name, kind), items in _index_media(reader).items():
        if (size := len(strict_json.dumps(_shown(_of_rank(items, None), None)))) <= room:
            room -= size
            yield "media/at", {"name": name, "kind": kind}


def _index_media(reader: RunSource) -> MediaIndex:
    media_index = defaultdict(list)
    for item in reader.media():
        if item.kind in _RENDERERS:
            media_index[item.name, item.kind].append(item)
    return dict(media_index)


def _of_rank(items: list[Media], rank: int | None) -> list[Media]:
    """Return one rank's items, by default the lowest's, since media cannot be averaged."""
    chosen = min((item.rank for item in items), default=0) if rank is None else rank
    return [item for item in items if item.rank == chosen]


def _shown(items: list[Media], step: int | None) -> dict[str, Any]:
    step = items[-1].step if items and step is None else step
    chosen = [item for item in items if item.step == step]
    return {"step": step, "count": len(chosen), "items": list(map(_render, chosen[:_MAX_ITEMS]))}


def _render(item: Media) -> Data:
    try:
        return _RENDERERS[item.kind](item.data)
    except ReadError as error:
        return {"problem": str(error)}


def _image(data: Data) -> Data:
    batch = data["pixels"]
    sources = [data_url(pixels, _LONGEST_SIDE) for pixels in batch[:_MAX_IMAGES]]
    count, height, width, _ = batch.shape
    size = {"count": count, "height": height, "width": width}
    return {"sources": sources, "caption": data["caption"], **size}


def _text(data: Data) -> Data:
    text = data["text"]
    return {
        "text": text[:_MAX_CHARACTERS],
        "count": len(text),
        "shown": min(len(text), _MAX_CHARACTERS),
    }


def _pr_curve(data: Data) -> Data:
    # Where nothing passes the threshold, there is no precision.
    has_any = data["tp"] + data["fp"] > 0
    return {key: data[key][has_any] for key in ("precision", "recall", "thresholds")}


@ignore_float_errors
def _histogram(data: Data) -> Data:
    edges = data["edges"]
    counts = data["counts"]
    low = data["min"]
    high = data["max"]
    widths = np.diff(edges)
    if len(widths) and not np.allclose(widths, widths[0], rtol=1e-3, atol=0):
        # TensorBoard's bins widen by a tenth each, so their counts would not show the shape.
        low = max(float(low), edges[0])
        high = min(float(high), edges[-1])
        if low < high:
            even = np.linspace(low, high, _EVEN_BINS + 1)
            below = np.interp(even, edges.clip(low, high), np.append(0, counts.cumsum()))
            below[[0, -1]] = 0, counts.sum()
            edges = even
            counts = np.diff(below)
    return {"edges": edges, "counts": counts, "not_finite": data["not_finite"]}


def _embedding(data: Data) -> Data:
    vectors = data["vectors"]
    labels = data["labels"]
    rows = np.flatnonzero(np.isfinite(vectors).all(axis=1))
    not_finite = len(vectors) - len(rows)
    if len(rows) > _MAX_POINTS:
        rows = np.sort(np.random.default_rng(0).choice(rows, _MAX_POINTS, replace=False))
    points, shares = principal_plane(vectors[rows]) if len(rows) else (np.zeros((0, 2)), [0, 0])
    return {
        "x": points[:, 0],
        "y": points[:, 1],
        "shares": shares,
        "labels": [labels[row] if labels else f"row {row}" for row in rows],
        "has_labels": bool(labels),
        "shape": vectors.shape,
        "not_finite": not_finite,
    }


@ignore_float_errors
def _tensor(data: Data) -> Data:
    values = data["values"]
    finite = values[np.isfinite(values)].astype(np.float64)
    measures = ("min", "mean", "max", "std") if len(finite) else ()
    return {
        "dtype": data["dtype"],
        "shape": values.shape,
        "statistics": {name: getattr(finite, name)() for name in measures},
        "not_finite": values.size - len(finite),
        "first": values.flat[:_MAX_VALUES].astype(np.float64),
        "count": values.size,
    }


_RENDERERS: dict[str, Callable[[Data], Data]] = {
    "image": _image,
    "text": _text,
    "pr_curve": _pr_curve,
    "histogram": _histogram,
    "embedding": _embedding,
    "tensor": _tensor,
}

ROUTES: dict[str, Route] = {"media/names": names, "media/at": at}
