"""Keeps a script under `tensorvitals audit` from saving a checkpoint, or destroying one."""

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from tensorvitals.core.utils.console import info
from tensorvitals.integrations.imports import around_import

_SUFFIXES = {
    *(".bin", ".ckpt", ".distcp", ".gguf", ".h5", ".model", ".msgpack", ".npz", ".onnx"),
    *(".pickle", ".pkl", ".pt", ".pth", ".safetensors", ".tar", ".weights", ".zip"),
}
_CHECKPOINT = re.compile(r"ckpt|checkpoint|snapshot|^global_step", re.IGNORECASE)
_TEXT_SUFFIXES = {".csv", ".json", ".jsonl", ".lock", ".log", ".py", ".pyc", ".txt", ".yaml"}
_CACHES = re.compile(r"cache|torchinductor|triton", re.IGNORECASE)


class CheckpointGuard:
    """Calls `stop` with a reason, just before the script would change a checkpoint.

    A few steps' weights must not replace a checkpoint, nor become the latest one to resume from.
    Python's audit events show files being opened, renamed and removed. `torch.save` and safetensors
    write from native code, so they are wrapped.

    Args:
        stop: Ends the process.
        has_trained: Returns whether training has begun. Until then, new files may be saved.
    """

    def __init__(self, stop: Callable[[str], NoReturn], has_trained: Callable[[], bool]) -> None:
        self.is_active = True
        self._stop = stop
        self._has_trained = has_trained
        self._pid = os.getpid()
        self._created: set[Path] = set()  # by the script, before training
        self._skipped: set[Path] = set()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._opens,
            "os.mkdir": self._makes_folder,
            "os.remove": self._removes,
            "os.rename": self._renames,
            "shutil.rmtree": self._removes_folder,
        }

    def install(self) -> None:
        """Guard this process and its forks. An audit hook cannot be removed."""
        sys.addaudithook(self._on_event)
        around_import("torch", self._importing_torch)
        around_import("safetensors", self._importing_safetensors)

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        handler = self._handlers.get(event)
        if handler is not None and self.is_active and (path := _as_path(args[0])) is not None:
            handler(path, *args[1:])

    def _opens(self, path: Path, mode: str | None, flags: int) -> None:
        if path in self._skipped:
            self._refuse(f"before it opened {path}, which was not saved")
        if flags & (os.O_WRONLY | os.O_RDWR) and _is_checkpoint(path):
            self._writes(path)

    def _makes_folder(self, path: Path, *_: Any) -> None:
        is_numbered = any(map(str.isdigit, path.name))
        if is_numbered and _CHECKPOINT.search(path.name) and self._has_trained():
            self._refuse(f"before it saved to {path}")

    def _removes(self, path: Path, *_: Any) -> None:
        if _is_checkpoint(path) and self._is_users(path):
            self._refuse(f"before it removed {path}")

    def _removes_folder(self, path: Path, *_: Any) -> None:
        for file in path.rglob("*"):
            self._removes(file)

    def _renames(self, source: Path, target: Any, *_: Any) -> None:
        if source in self._skipped:
            self._refuse(f"before it renamed {source}, which was not saved")
        if _is_checkpoint(source) and self._is_users(source):
            self._refuse(f"before it renamed {source}")
        if (path := _as_path(target)) is not None and _is_checkpoint(path):
            self._writes(path)

    def _writes(self, path: Path) -> None:
        if self._is_users(path) or self._has_trained():
            self._refuse(f"before it saved to {path}")
        self._created.add(path)

    def _is_users(self, path: Path) -> bool:
        return path not in self._created and path.is_file()

    def _refuse(self, reason: str) -> NoReturn:
        if os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
            raise PermissionError(f"tensorvitals audit stopped this thread {reason}")
        self._stop(reason)

    @contextlib.contextmanager
    def _importing_torch(self) -> Iterator[None]:
        yield
        torch = sys.modules["torch"]
        original = torch.save

        @functools.wraps(original)
        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            path = _as_path(f)
            if path is None or not self.is_active:
                original(obj, f, *args, **kwargs)
            elif self._is_users(path) or self._has_trained():
                # Many scripts save in their first step, so stopping here would audit too little.
                if path not in self._skipped:
                    info(f"the audit does not save {path}.")
                self._skipped.add(path)
            else:
                self._created.add(path)
                original(obj, f, *args, **kwargs)

        torch.save = save  # type: ignore[attr-defined]
        torch.serialization.save = save
        self._guard_writes_of(torch.jit, "save", position=1)
        self._guard_writes_of(torch.jit.RecursiveScriptModule, "save", position=1)

    @contextlib.contextmanager
    def _importing_safetensors(self) -> Iterator[None]:
        yield
        self._guard_writes_of(sys.modules["safetensors"], "serialize_file", position=1)

    def _guard_writes_of(self, owner: Any, name: str, position: int) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def write(*args: Any, **kwargs: Any) -> Any:
            given = args[position] if position < len(args) else kwargs.get("f")
            if self.is_active and (path := _as_path(given)) is not None:
                self._writes(path)
            return original(*args, **kwargs)

        setattr(owner, name, write)


def _as_path(value: Any) -> Path | None:
    is_path = isinstance(value, str | bytes | os.PathLike)
    return Path(os.fsdecode(value)).absolute() if is_path else None


def _is_checkpoint(path: Path) -> bool:
    if _CACHES.search(str(path.parent)):
        return False
    is_named = bool(_CHECKPOINT.search(path.name)) and path.suffix not in _TEXT_SUFFIXES
    return is_named or not _SUFFIXES.isdisjoint(path.suffixes)
