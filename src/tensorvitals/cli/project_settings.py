"""Takes the options that a command was not given from `[tool.tensorvitals]` in pyproject.toml.

A key is the name of any option of `run`, `audit` or `check`, so a new option needs no code here.
"""

import difflib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from tensorvitals.cli import output
from tensorvitals.core import read_limits
from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils.toml import read_toml

_TABLE = "[tool.tensorvitals]"
_COMMANDS = ("run", "audit", "check")


class ConfiguredCommand(TyperCommand):
    """A command that uses the project's settings. Every command's default folder is their `dir`."""

    def invoke(self, ctx: Any) -> Any:
        keys = {
            parameter.name: key
            for parameter in self.params
            if (key := self._key_for(parameter))
            and ctx.get_parameter_source(parameter.name).name == "DEFAULT"
        }
        if keys and (path := _find_file()):
            settings = _read(path, ctx)
            used = {name: key for name, key in keys.items() if key in settings}
            ctx.params.update({name: settings[key] for name, key in used.items()})
            if used:
                output.print_error(f"tensorvitals: using {', '.join(used.values())} from {path}")
        return super().invoke(ctx)

    def _key_for(self, parameter: Any) -> str | None:
        if parameter.default == Path("vitals"):
            return "dir"
        is_option = parameter.param_type_name == "option"
        return _key(parameter) if is_option and self.name in _COMMANDS else None


def _key(option: Any) -> str:
    return str(max(option.opts, key=len).lstrip("-"))


def _find_file() -> Path | None:
    """Return the nearest pyproject.toml, if it mentions us. Otherwise its errors are not ours."""
    try:
        folder = Path.cwd()
        paths = (one / "pyproject.toml" for one in (folder, *folder.parents))
        if (path := next(filter(Path.is_file, paths), None)) is None:
            return None
        with path.open("rb") as file:
            data = file.read(read_limits.SETTINGS.most)
    except OSError:
        return None
    is_mentioned = b"tensorvitals" in data.replace(b"\0", b"").lower()  # zeros: it may be UTF-16
    return Path(os.path.relpath(path)) if is_mentioned else None


def _read(path: Path, ctx: Any) -> dict[str, Any]:
    """Return the settings by key, each checked and converted as its option would be."""
    document = read_toml(path, "settings", _TABLE)
    tools = document["tool"] if isinstance(document.get("tool"), dict) else {}
    near_misses = [*document, *(name for name in tools if name != "tensorvitals")]
    table = tools.get("tensorvitals", {})
    if not isinstance(table, dict) or "tensorvitals" in map(str.lower, near_misses):
        raise UsageError(f"{path}: write the settings as key = value, below a line {_TABLE}.")
    options = {
        _key(parameter): parameter
        for name in _COMMANDS
        for parameter in ctx.parent.command.commands[name].params
        if parameter.param_type_name == "option"
    }
    settings = {}
    for written, value in table.items():
        key = written.replace("_", "-")
        if key not in options:
            close = difflib.get_close_matches(key.lower(), options, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(options)}."
            raise UsageError(f"{path}: {_TABLE} has no setting {written!r}. {hint}")
        if key in settings:
            raise UsageError(f"{path}: {_TABLE} sets {key} twice, with - and with _. Remove one.")
        try:
            given = _as_typed(options[key], value, path.parent)
            settings[key] = options[key].process_value(ctx, given)
        except typer.BadParameter as error:
            problem = error.message.rstrip(".")
            raise UsageError(f"{path}: {written} in {_TABLE} is invalid: {problem}.") from None
    return settings


def _as_typed(option: Any, value: Any, folder: Path) -> Any:
    """Return a value as the command line would give it. Paths start from `folder`."""
    if option.is_flag:
        if not isinstance(value, bool):
            raise typer.BadParameter(f"it takes true or false, without quotes, not {value!r}")
        return value
    if isinstance(value, dict) and _key(option) == "set":
        value = list(_assignments(value))
    items = value if option.multiple and isinstance(value, list) else [value]
    if any(type(item) not in (str, int, float) for item in items):
        wanted = "text or a list of texts" if option.multiple else "one number or text"
        raise typer.BadParameter(f"it takes {wanted}, not {json.dumps(value, default=str)}")
    texts = list(map(str, items))
    if option.metavar in ("DIR", "FILE"):
        texts = [str(folder / Path(text).expanduser()) for text in texts]
    return texts if option.multiple else texts[0]


def _assignments(table: dict[str, Any]) -> Iterator[str]:
    """Yield KIND.SETTING=VALUE for each entry of a table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from (f"{key}.{rest}" for rest in _assignments(value))
        else:
            yield f"{key}={json.dumps(value, default=str)}"
