"""Fills `{name}` placeholders in a command's arguments, and finds where they would be unsafe."""

import contextlib
import re
import string
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from tensorvitals.core import read_limits
from tensorvitals.core.errors import UsageError

Value = float | int | str

# These programs take code, or the name of a script, and then its arguments.
_INTERPRETERS = re.compile(
    r"(a|ba|da|k|mk|z|c|tc|fi|rba)?sh|(python|pypy|perl|ruby|php|lua)[\d.]*|node|[gmn]?awk|sed"
    r"|osascript|rscript|flock"
)
_CODE_FLAG = re.compile(r"-[a-zA-Z]*[ceE][a-zA-Z]*|--(command|eval|expression)(=.*)?", re.DOTALL)
_SCRIPT = re.compile(r"[^\s{]+\.(py|sh|bash|pl|rb|js|php|lua|R)|-m")
_TAKE_A_VALUE = {"-o", "-O", "+o", "+O", "-v", "-F", "-r", "-W", "-X", "--rcfile", "--init-file"}
# These programs join all their arguments into a line for a shell.
_JOINERS = re.compile(
    r"ssh|su|runuser|watch|parallel|tmux|sbatch|cmd|powershell|pwsh|.*\.(bat|cmd)"
)


class Template:
    """A string with placeholders. Unlike in `str.format`, dots and brackets are part of a name."""

    def __init__(self, text: str) -> None:
        try:
            self._parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise UsageError(f"Cannot read {text!r}: {error}. Double a literal brace.") from None
        self.names = [name for _, name, _, _ in self._parts if name is not None]
        for literal, name, spec, conversion in self._parts:
            if name is None:
                continue
            if any(
                float(size) > read_limits.FIELD_WIDTH.most
                for size in re.findall(r"\d+", spec or "")
            ):
                raise UsageError(
                    f"In {text!r}, {read_limits.FIELD_WIDTH.excess}. Make it narrower."
                )
            if not name or conversion or literal.endswith("$") or not _is_format(spec or ""):
                raise UsageError(
                    f"{text!r} has a placeholder that is not like {{loss}} or {{loss:.3f}}. "
                    "Double a literal brace."
                )

    def fill(self, values: Mapping[str, Value]) -> str:
        return "".join(
            literal + ("" if name is None else _format(values.get(name, ""), spec or ""))
            for literal, name, spec, _ in self._parts
        )

    def fill_argument(self, values: Mapping[str, Value]) -> str:
        """Like `fill`, but a logged text that would look like an option gets a leading space."""
        text = self.fill(values)
        is_own = not self.names or self._parts[0][0] != ""
        has_text = any(isinstance(values.get(name), str) for name in self.names)
        return f" {text}" if text.startswith("-") and has_text and not is_own else text


def count_code(args: Sequence[str]) -> int:
    """Return how many leading arguments determine what is run, and so may have no placeholder."""
    for at, argument in enumerate(args):  # not only the first, because of `sudo`, `nice` and such
        program = PurePath(argument).name.lower().removesuffix(".exe")
        rest = args[at + 1 :]
        splits = program == "env" and any(re.match(r"-\w*S|--split", word) for word in rest)
        if splits or ("{" not in argument and _JOINERS.fullmatch(program)):
            return len(args)
        if _INTERPRETERS.fullmatch(program):
            return at + 1 + _count_interpreter_args(rest)
    return 1


def _count_interpreter_args(args: Sequence[str]) -> int:
    """Count an interpreter's own arguments: up to a script, or the code after its last flag."""
    count = 0
    is_due = True
    for at, argument in enumerate(args, start=1):
        is_value = at > 1 and args[at - 2] in _TAKE_A_VALUE
        if _SCRIPT.fullmatch(argument) and not is_value:
            return at + (argument == "-m")
        is_due = is_due or bool(_CODE_FLAG.fullmatch(argument))
        if is_due:
            count = at
            is_due = is_value or argument.startswith(("-", "+"))
    return count


def _is_format(spec: str) -> bool:
    for sample in (0.0, 0, ""):
        with contextlib.suppress(ValueError):
            format(sample, spec)
            return True
    return False


def _format(value: Value, spec: str) -> str:
    if isinstance(value, float) and value.is_integer() and spec.endswith("d"):
        value = int(value)
    try:
        text = format(value, spec)
    except (ValueError, OverflowError):  # as with a NaN for "d"
        text = str(value)
    return text[: read_limits.FIELD_WIDTH.most].replace("\0", "").encode(errors="replace").decode()
