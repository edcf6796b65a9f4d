"""Records a run's provenance: versions, command line and git commit."""

import contextlib
import functools
import importlib.metadata
import json
import platform
import re
import subprocess
import sys
from pathlib import Path

from tensorvitals.core import interrupts
from tensorvitals.core.secrets.redact import (
    redact_command,
    redact_config,
    redact_strings,
    remember_secrets,
)
from tensorvitals.core.version import __version__
from tensorvitals.store.format.jsonl import Document

_GIT_SECONDS = 1.0


def describe() -> Document:
    remember_secrets(sys.argv)
    return {"versions": _versions(), "command": redact_command(sys.argv), "git": _git()}


def redacted(document: Document) -> Document:
    """Mask the secrets in a manifest or status. Some format-1 runs hold them unmasked."""
    masked = {
        key: json.loads(_redacted_json(json.dumps(document[key])))
        for key in ("config", "command", "optimizers")
        if document.get(key)
    }
    if document.get("error"):
        masked["error"] = redact_strings(document["error"])
    return document | masked


@functools.lru_cache(maxsize=64)
def _redacted_json(text: str) -> str:
    """Redact a config. This is cached, since a reader asks for the same one many times."""
    return json.dumps(redact_config(json.loads(text)))


def script_stem() -> str:
    """Return a word for the running program that is safe in a folder name."""
    script = script_path()
    if script is None:
        return "run"
    stem = script.parent.name if script.stem == "__main__" else script.stem
    return re.sub(r"[^\w.-]+", "-", stem).strip("-.")[:40] or "run"


def script_path() -> Path | None:
    with interrupts.suppress(OSError, IndexError, ValueError):
        if Path(sys.argv[0]).is_file():
            return Path(sys.argv[0])
    # The script may have changed its directory since.
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(file) if file and sys.argv and Path(file).name == Path(sys.argv[0]).name else None


def _versions() -> dict[str, str]:
    versions = {"tensorvitals": __version__, "python": platform.python_version()}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        loaded = getattr(sys.modules.get("torch"), "__version__", None)
        versions["torch"] = str(loaded or importlib.metadata.version("torch"))
    return versions


def _git() -> Document | None:
    script = script_path()
    for folder in [script.parent, Path()] if script else [Path()]:
        if commit := _ask_git(folder, "rev-parse", "HEAD"):
            changes = _ask_git(folder, "status", "--porcelain", "--untracked-files=no")
            return {"commit": commit, "dirty": None if changes is None else bool(changes)}
    return None


def _ask_git(folder: Path, *arguments: str) -> str | None:
    # These options keep git from locking the user's index or starting a daemon.
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    try:
        output = subprocess.check_output(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_GIT_SECONDS,
        )
    except (OSError, subprocess.SubprocessError) as error:
        interrupts.reraise_interrupt(error)
        return None
    return output.decode(errors="replace").strip()
