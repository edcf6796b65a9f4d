"""Keeps a script under `tensorvitals audit` from saving a checkpoint, or destroying one."""

import contextlib
import functools
import multiprocessing.spawn
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from tensorvitals.core.utils.console import info
from tensorvitals.integrations.imports import around_import

_SUFFIXES = {
    *(".bin", ".ckpt", ".distcp", ".gguf", ".h5", ".model", ".msgpack", ".npz", ".onnx"),
    *(".pickle", ".pkl", ".pt", ".pth", ".safetensors", ".tar", ".weights", ".zip"),
    *(".joblib", ".keras", ".nemo"),
}
_CHECKPOINT = re.compile(r"ckpt|checkpoint|snapshot|^global_step", re.IGNORECASE)
_TEXT_SUFFIXES = {".csv", ".json", ".jsonl", ".lock", ".log", ".py", ".pyc", ".txt", ".yaml"}
# A file that says which checkpoint to resume from.
_POINTER = re.compile(r"latest($|\.txt|\.json|_checkpoint)|last_checkpoint")
# How zip archives, pickles and NumPy's files begin.
_SIGNATURES = (b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5", b"\x93NUMPY")
_LIBRARY_CACHES = re.compile(
    r"/(torchinductor_[^/]*|\.triton|torch_extensions|__pycache__|huggingface/(hub|datasets))/"
    r"|/models--"
)


class CheckpointGuard:
    """Calls `stop` with a reason, just before the script would change a checkpoint.

    A few steps' weights must not replace a checkpoint, nor become the latest one to resume from.
    Python's audit events show files being opened, renamed and removed. `torch.save` and safetensors
    write from native code, so they are wrapped.

    Until training has begun, new files may be saved. Other threads and the processes that
    `multiprocessing` starts get a PermissionError in place of `stop`, and may not train alone.

    Args:
        stop: Ends the process. None in a process that the script has spawned.
        folder: Where the script's processes leave a file once they train.
    """

    def __init__(self, stop: Callable[[str], NoReturn] | None, folder: Path | None = None) -> None:
        self.is_active = True
        self._stop = stop
        self._folder = folder or Path(tempfile.mkdtemp(prefix="tensorvitals-audit-"))
        self._pid = os.getpid() if stop else None
        self._created: set[Path] = set()  # by the script
        self._skipped: set[Path] = set()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._opens,
            "os.mkdir": self._makes_folder,
            "os.remove": self._removes,
            "os.rename": self._renames,
            "shutil.rmtree": self._removes_folder,
        }

    def install(self) -> None:
        """Guard this process, and those that it forks or spawns. This cannot be undone."""
        sys.addaudithook(self._on_event)
        around_import("torch", self._importing_torch)
        around_import("safetensors", self._importing_safetensors)
        # A spawned process unpickles this data before it imports the script.
        original = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = lambda name: original(name) | {"guard": self}

    def __reduce__(self) -> tuple[Any, ...]:
        return _guard_spawned_process, (self._folder,)

    def training_begins(self) -> None:
        (self._folder / "script").touch()

    @property
    def has_child_trained(self) -> bool:
        return (self._folder / "child").exists()

    def close(self) -> None:
        """Let this process write again. Any that outlives it takes training to have begun."""
        self.is_active = False
        shutil.rmtree(self._folder, ignore_errors=True)

    def _has_trained(self) -> bool:
        return not self._folder.exists() or any(self._folder.iterdir())

    def _before_update(self, *_: Any) -> None:
        """Nothing would stop a child that trains in place of the script."""
        if os.getpid() != self._pid and not (self._folder / "script").exists():
            (self._folder / "child").touch()
            self._refuse("before it trained")

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        handler = self._handlers.get(event)
        if handler is not None and self.is_active and (path := _as_path(args[0])) is not None:
            handler(path, *args[1:])

    def _opens(self, path: Path, mode: str | None, flags: int) -> None:
        if path in self._skipped:
            self._refuse(f"before it opened {path}, which was not saved")
        # Not `O_RDWR` alone, with which `np.memmap` opens a data set by default.
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT):
            return
        if self._is_guarded(path) or (self._has_trained() and _describes_weights(path)):
            self._writes(path)
        elif not path.exists():
            self._created.add(path)

    def _makes_folder(self, path: Path, *_: Any) -> None:
        is_numbered = any(map(str.isdigit, path.name))
        if is_numbered and _CHECKPOINT.search(path.name) and self._has_trained():
            self._refuse(f"before it saved to {path}")

    def _removes(self, path: Path, *_: Any) -> None:
        if self._is_guarded(path) and self._is_users(path):
            self._refuse(f"before it removed {path}")

    def _removes_folder(self, path: Path, *_: Any) -> None:
        for file in _files_of(path):
            self._removes(file)

    def _renames(self, source: Path, target: Any, *_: Any) -> None:
        if source in self._skipped:
            self._refuse(f"before it renamed {source}, which was not saved")
        if any(self._is_guarded(file) and self._is_users(file) for file in _files_of(source)):
            self._refuse(f"before it renamed {source}")
        if (path := _as_path(target)) is not None and self._is_guarded(path):
            self._writes(path)
        elif path is not None and source in self._created:
            self._created.add(path)

    def _writes(self, path: Path) -> None:
        if self._is_users(path) or self._has_trained():
            self._refuse(f"before it saved to {path}")
        self._created.add(path)

    def _is_guarded(self, path: Path) -> bool:
        if _LIBRARY_CACHES.search(path.as_posix()):
            return False
        # A script may fill a cache of its own, but the files that are there could be anything.
        if not self._is_users(path):
            return _is_named_checkpoint(path) and "cache" not in path.parent.name.lower()
        return _is_named_checkpoint(path) or _has_signature(path)

    def _is_users(self, path: Path) -> bool:
        return path not in self._created and (path.is_file() or path.is_symlink())

    def _refuse(self, reason: str) -> NoReturn:
        if self._stop is None or os.getpid() != self._pid:
            raise PermissionError(f"tensorvitals audit stopped this process {reason}")
        if threading.current_thread() is not threading.main_thread():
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
            is_weights = isinstance(obj, Mapping | torch.nn.Module)
            if path is None and self.is_active and is_weights and self._has_trained():
                # The stream may lead to remote storage, where no event shows what it replaces.
                self._refuse("before it saved a checkpoint to a stream")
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
        sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(self._before_update)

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


def _guard_spawned_process(folder: Path) -> None:
    CheckpointGuard(None, folder).install()


def _as_path(value: Any) -> Path | None:
    is_path = isinstance(value, str | bytes | os.PathLike)
    return Path(os.fsdecode(value)).absolute() if is_path else None


def _files_of(path: Path) -> Iterator[Path]:
    yield path
    yield from path.rglob("*")


def _is_named_checkpoint(path: Path) -> bool:
    is_named = bool(_CHECKPOINT.search(path.name)) and path.suffix not in _TEXT_SUFFIXES
    is_named |= bool(_POINTER.match(path.name))
    return is_named or not _SUFFIXES.isdisjoint(path.suffixes)


def _has_signature(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(8).startswith(_SIGNATURES)
    return False


def _describes_weights(path: Path) -> bool:
    """`save_pretrained` replaces a model's configuration before it writes the weights."""
    is_config = path.name.endswith("config.json") and path.is_file()
    return is_config and any(file.suffix in _SUFFIXES for file in path.parent.iterdir())
