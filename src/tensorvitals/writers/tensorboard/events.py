"""Serialises each kind of record as a TensorBoard event."""

import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import Finding
from tensorvitals.core.media.images import png_bytes, to_pil
from tensorvitals.core.records import Media
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.writers.common import flatten
from tensorvitals.writers.tensorboard.schema_pb2 import (
    Event,
    GraphDef,
    HParamsData,
    PRCurveData,
    SessionLog,
    Summary,
)

# TensorFlow's DataType numbers.
_DTYPES = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 5,
    "int8": 6,
    "int64": 9,
    "bool": 10,
    "uint16": 17,
    "float16": 19,
    "uint32": 22,
    "uint64": 23,
}
_STRING = 7
_STATUSES = {
    "finished": "STATUS_SUCCESS",
    "running": "STATUS_RUNNING",
    **dict.fromkeys(("failed", "interrupted", "killed"), "STATUS_FAILURE"),
}


def as_text(text: str) -> str:
    """Escape lone surrogates, which protobuf rejects and a name made from a path may contain."""
    return text.encode(errors="backslashreplace").decode()


def header(time: float) -> bytes:
    return _event(0, time, file_version="brain.Event:2")


def purge(step: int, time: float) -> bytes:
    """Return the event that makes TensorBoard discard this step and later ones."""
    return _event(step, time, session_log={"status": SessionLog.START})


@ignore_float_errors
def scalars(step: int, values: Mapping[str, float], time: float) -> bytes:
    template, places = _scalar_template(tuple(values))
    filled = template.copy()
    filled[places] = np.fromiter(values.values(), float).astype("<f4").view(np.uint8)
    # Protobuf parses concatenated messages as one.
    return _event(step, time) + filled.tobytes()


@functools.lru_cache(maxsize=64)
def _scalar_template(names: tuple[str, ...]) -> tuple[NDArray[np.uint8], NDArray[np.intp]]:
    """Return an event with these names, and where in it the bytes of their values lie."""
    values = [Summary.Value(tag=as_text(name), simple_value=0.0) for name in names]
    template = np.frombuffer(Event(summary={"value": values}).SerializeToString(), np.uint8)
    sizes = np.array([Summary(value=[value]).ByteSize() for value in values], np.intp)
    ends = len(template) - sizes.sum() + sizes.cumsum()
    return template, (ends[:, None] + np.arange(-4, 0)).ravel()


def media(item: Media) -> bytes:
    """Return the event for any kind of media but an embedding, which `projector` writes."""
    if item.kind == "graph":
        return _event(item.step, item.time, graph_def=_graph(item.data["nodes"]))
    values = _VALUES[item.kind](as_text(item.name), item.data)
    return _event(item.step, item.time, summary={"value": list(values)})


def may_hold_training_data(event: Any) -> bool:
    """Return whether a ready-made event has a summary other than numbers and histograms."""
    return any(
        value.WhichOneof("value") not in ("simple_value", "histo")
        and value.metadata.plugin_data.plugin_name not in ("scalars", "histograms", "pr_curves")
        for value in event.summary.value
    )


def finding(found: Finding, time: float) -> bytes:
    # TensorBoard keeps one text for a tag and step, so each finding has its own tag.
    parts = ("findings", found.kind, found.where, f"rank{found.rank}" if found.rank else "")
    value = _verbatim(as_text("/".join(filter(None, parts))), f"{found.severity}: {found}")
    return _event(found.step, time, summary={"value": [value]})


def session_start(config: Mapping[str, Any], time: float) -> bytes:
    """Return the event for the HParams tab.

    It declares no experiment, so the tab shows every run's own settings and all its metrics.
    """
    data = HParamsData(session_start_info={"start_time_secs": time})
    for name, value in flatten(config, "/"):
        entry = data.session_start_info.hparams[as_text(name)]
        if isinstance(value, bool):
            entry.bool_value = value
        elif _fits_a_double(value):
            entry.number_value = value
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            entry.string_value = as_text(text)
    return _session("start", data, time)


def session_end(state: str, time: float) -> bytes:
    info = {"status": _STATUSES.get(state, "STATUS_UNKNOWN"), "end_time_secs": time}
    return _session("end", HParamsData(session_end_info=info), time)


def _session(edge: str, data: Any, time: float) -> bytes:
    tensor = _tensor(np.zeros((), np.float32))
    value = _for_plugin("hparams", f"_hparams_/session_{edge}_info", tensor, data)
    return _event(0, time, summary={"value": [value]})


def _fits_a_double(value: Any) -> bool:
    """Return whether a value can be stored as a number. One NaN would empty the HParams tab."""
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and abs(value) <= 2**53


def _images(tag: str, data: Mapping[str, Any]) -> Iterator[Any]:
    batch = data["pixels"]
    for index, pixels in enumerate(batch):
        height, width, channels = pixels.shape
        image = {"height": height, "width": width, "colorspace": channels}
        yield Summary.Value(
            tag=f"{tag}/{index}" if len(batch) > 1 else tag,
            image=image | {"encoded_image_string": png_bytes(to_pil(pixels))},
        )
    if data["caption"]:
        yield _verbatim(f"{tag}/caption", data["caption"])


def _histogram(tag: str, data: Mapping[str, Any]) -> Iterator[Any]:
    # With no finite value, the extremes are NaN.
    keys = ("min", "max", "sum", "sum_squares") if data["count"] else ()
    totals = {key: float(data[key]) for key in keys}
    # A bucket has only an upper edge, so an empty one goes first.
    buckets = {"bucket_limit": data["edges"].tolist(), "bucket": [0, *data["counts"].tolist()]}
    yield Summary.Value(tag=tag, histo={"num": data["count"], **totals, **buckets})


def _pr_curve(tag: str, data: Mapping[str, Any]) -> Iterator[Any]:
    rows = np.array([data[key] for key in ("tp", "fp", "tn", "fn", "precision", "recall")], "f4")
    settings = PRCurveData(num_thresholds=rows.shape[1])
    yield _for_plugin("pr_curves", tag, _tensor(rows), settings)


def _text(tag: str, data: Mapping[str, Any]) -> Iterator[Any]:
    yield _verbatim(tag, data["text"])


def _array(tag: str, data: Mapping[str, Any]) -> Iterator[Any]:
    yield Summary.Value(tag=tag, tensor=_tensor(data["values"]))


_VALUES = {
    "image": _images,
    "histogram": _histogram,
    "pr_curve": _pr_curve,
    "text": _text,
    "tensor": _array,
}


def _verbatim(tag: str, text: str) -> Any:
    """Return a text summary inside a code fence, so that TensorBoard renders no Markdown in it."""
    # Markdown drops these two characters first, which could join shorter runs of backticks.
    runs = re.findall("`[`\x02\x03]*", text)
    fence = "`" * max(3, max(map(len, runs), default=0) + 1)
    fenced = as_text(f"{fence}\n{text}\n{fence}").encode()
    return _for_plugin("text", tag, {"dtype": _STRING, "string_val": [fenced]})


def _graph(nodes: list[dict[str, Any]]) -> bytes:
    graph = GraphDef(versions={"producer": 22})
    paths = {}
    taken = set()
    for node in nodes:
        path = _folded(node["name"], node["module"])
        while path in taken:
            path += "_"
        taken.add(path)
        paths[node["name"]] = path
        inputs = [f"{paths[name]}:{slot}" if slot else paths[name] for name, slot in node["inputs"]]
        added = graph.node.add(name=path, op=node["op"], input=inputs)
        for shape in node["shapes"]:
            added.attr["_output_shapes"].list.shape.add(dim=[{"size": size} for size in shape])
        if node["source"]:
            added.attr["source"].s = as_text(node["source"]).encode()
    return bytes(graph.SerializeToString())


def _folded(name: str, module: str) -> str:
    """Return a node's path. TensorBoard groups at slashes, and reserves colons and carets."""
    if module:
        name = module.replace(".", "/") + "/" + name.removeprefix(module).lstrip("./")
    return re.sub(r"[^\w./-]", "_", name)


def _tensor(array: NDArray[Any]) -> dict[str, Any]:
    return {
        "dtype": _DTYPES[array.dtype.name],
        "tensor_shape": {"dim": [{"size": size} for size in array.shape]},
        "tensor_content": array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes(),
    }


def _for_plugin(plugin: str, tag: str, tensor: dict[str, Any], settings: Any = None) -> Any:
    content = b"" if settings is None else settings.SerializeToString()
    metadata = {"plugin_data": {"plugin_name": plugin, "content": content}}
    return Summary.Value(tag=tag, metadata=metadata, tensor=tensor)


def _event(step: int, time: float, **what: Any) -> bytes:
    return bytes(Event(step=step, wall_time=time, **what).SerializeToString())
