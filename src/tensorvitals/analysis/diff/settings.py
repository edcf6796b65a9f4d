"""Compares the settings that two runs were started with."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from tensorvitals.analysis.diff.result import Setting
from tensorvitals.store.format.jsonl import Document
from tensorvitals.store.write.job_identity import command_settings

_SECTIONS = ("config", "optimizer", "dtype", "world_size", "command", "git", "versions", "watch")


def differing_settings(a: Document, b: Document) -> list[Setting]:
    left = _sections(a)
    right = _sections(b)
    found = []
    for section in _SECTIONS:
        # A section that one kind of log never records is not a difference.
        if left.get(section) is None or right.get(section) is None:
            continue
        x, y = (dict(flatten(section, one[section])) for one in (left, right))
        values = ((name, x.get(name), y.get(name)) for name in x | y)
        # NaN is unequal to itself, but its text is not.
        found += [Setting(n, p, q) for n, p, q in values if p != q and _text(p) != _text(q)]
    return found


def flat_config(manifest: Document) -> dict[str, Any]:
    """Return a run's config by dotted names. If it has none, use its options and optimizers."""
    config = manifest["config"]
    if not config:
        optimizer = _sections(manifest)["optimizer"] or {}
        config = command_settings(manifest.get("command") or ()) | {"optimizer_settings": optimizer}
    return dict(pair for key in config for pair in flatten(key, config[key]))


def parameter_dtypes(manifest: Document) -> dict[str, str]:
    modules = manifest.get("modules", ())
    return {p["name"]: p["dtype"] for module in modules for p in module.get("parameters", ())}


def _sections(manifest: Document) -> Document:
    optimizers = [
        {"type": one["type"], **_numbered(one["groups"])} for one in manifest.get("optimizers", ())
    ]
    return manifest | {
        "optimizer": _numbered(optimizers) or None,
        "dtype": ", ".join(sorted(set(parameter_dtypes(manifest).values()))) or None,
        "command": shlex.join(manifest["command"]) if "command" in manifest else None,
    }


def _numbered(items: list[Document]) -> Document:
    """Key items by index, but inline the first, so that a lone item matches the first of many."""
    return {**items[0], **{str(n): item for n, item in enumerate(items) if n}} if items else {}


def flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flatten(f"{name}.{key}", item)
    else:
        yield name, value


def _text(value: Any) -> str:
    return json.dumps(value, default=repr)
