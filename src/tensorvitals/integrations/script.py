"""Runs a script in this process as `python` would, and watches whatever it trains."""

import atexit
import builtins
import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from tensorvitals.core.utils.console import info
from tensorvitals.integrations.imports import around_import
from tensorvitals.integrations.script_logs import ScriptLogs

if TYPE_CHECKING:
    from tensorvitals.integrations.discovery import Discovery

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
WRONG_CALL = 2


class Script:
    """A script or module to run under `tensorvitals run`.

    This imports neither torch nor NumPy, which read variables that the script may be about to set.
    """

    def __init__(
        self, target: str, arguments: list[str], is_module: bool, options: dict[str, Any]
    ) -> None:
        self._target = target
        self._arguments = arguments
        self._is_module = is_module
        self._options = options
        self._discovery: Discovery | None = None
        self._logs = ScriptLogs()
        self._has_failed = False
        self._pid = os.getpid()

    def run(self) -> None:
        """Run the script. Its exceptions propagate, and the interpreter sets the exit status."""
        self._logs.install()
        around_import("torch", self._importing_torch)
        # Not on return: the script's threads and exit handlers may still train.
        atexit.register(self._finish)
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
        # Never restored, so that its classes can still be pickled after its last line.
        self._our_main = sys.modules["__main__"]
        sys.modules["__main__"] = main
        try:
            code = self._load_module(main) if self._is_module else self._load_file(main)
            exec(code, vars(main))
        except BaseException as error:
            is_exit = isinstance(error, SystemExit)
            self._has_failed = not isinstance(error, SystemExit) or bool(error.code)
            if self._has_failed and self._discovery is not None:
                self._discovery.close(error)
            if not is_exit:
                _hide_our_frames_from_excepthook()
            raise

    def _load_file(self, main: ModuleType) -> CodeType:
        path = Path(self._target).absolute()
        sys.argv = [self._target, *self._arguments]
        _put_first_on_path(path.resolve().parent)
        loader = importlib.machinery.SourceFileLoader("__main__", str(path))
        vars(main).update(__file__=str(path), __loader__=loader)
        return compile(path.read_bytes(), str(path), "exec", dont_inherit=True)

    def _load_module(self, main: ModuleType) -> CodeType:
        sys.argv = ["-m", *self._arguments]
        _put_first_on_path(Path.cwd())
        spec = _find_spec(self._target)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = _find_spec(f"{self._target}.__main__")
        get_code = getattr(spec and spec.loader, "get_code", None)
        if spec is None or get_code is None or (code := get_code(spec.name)) is None:
            info(f"-m {self._target}: no module of that name can be run from {Path.cwd()}.")
            sys.exit(WRONG_CALL)
        sys.argv[0] = spec.origin or self._target
        vars(main).update(__file__=spec.origin, __cached__=spec.cached, __spec__=spec)
        vars(main).update(__loader__=spec.loader, __package__=spec.parent)
        assert isinstance(code, CodeType)
        return code

    @contextlib.contextmanager
    def _importing_torch(self) -> Iterator[None]:
        yield
        if os.getpid() != self._pid:
            return
        try:
            from tensorvitals.integrations.discovery import Discovery

            self._discovery = Discovery(self._options, self._logs)
        except Exception as error:
            info(f"cannot look for a model ({error!r}). The script runs unwatched.")

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        if self._discovery is not None:
            self._discovery.close(None)
        self._logs.remove()
        if not self._has_failed and not (self._discovery and self._discovery.saw_training):
            self._say_no_training()

    def _say_no_training(self) -> None:
        info(
            f"saw no training in {self._target}. If it trains in other processes, start it "
            "with `torchrun -m tensorvitals run`, or call vitals.watch(model, optimizer) in it."
        )


def _put_first_on_path(folder: Path) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = str(folder)


def _find_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    """Return None if there is no such module. Errors of its parent packages propagate."""
    if not all(name.split(".")):
        return None
    try:
        return importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def _hide_our_frames_from_excepthook() -> None:
    scripts_hook = sys.excepthook

    def hook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        sys.excepthook = scripts_hook
        # The frames above ours are those of the `tensorvitals` command, or of runpy.
        while traceback is not None and traceback.tb_frame.f_code is not Script.run.__code__:
            traceback = traceback.tb_next
        error.__traceback__ = traceback
        pending: list[BaseException | None] = [error]
        seen = {id(None)}
        while pending:
            if (linked := pending.pop()) is not None and id(linked) not in seen:
                seen.add(id(linked))
                linked.__traceback__ = _without_our_frames(linked.__traceback__)
                pending += linked.__cause__, linked.__context__
        scripts_hook(kind, error, error.__traceback__)

    sys.excepthook = hook


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback is not None:
        if not traceback.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        entry.tb_next = traceback
        traceback = entry
    return traceback
