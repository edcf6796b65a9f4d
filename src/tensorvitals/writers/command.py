"""Runs a command with logged values in its arguments."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import Media
from tensorvitals.core.secrets.redact import redact_text
from tensorvitals.core.utils.console import warn
from tensorvitals.core.utils.formatting import printable
from tensorvitals.writers.base import RunInfo, Writer
from tensorvitals.writers.common import (
    EpochCounter,
    FailureReporter,
    check_seconds,
    check_severity,
    reaches,
)
from tensorvitals.writers.templates import Template, Value, count_code

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tensorvitals.writers.base import WriterOptions

_ERROR_BYTES = 2**14
_OF_RUN = ("step", "epoch", "run")
_OF_FINDING = ("kind", "severity", "where", "rank", "message", "advice", "incident")


class Command(Writer):
    """Runs a program each time that every metric or text named in its arguments has a new value.

    No shell is involved, and a value stays within its argument. A text is cut at 30,000 characters,
    and one that would begin an argument with `-` gets a space before it. A non-zero exit status or
    a timeout is reported once, and the program is still run the next time.

    Args:
        args: The program and its arguments. `{name}` and `{name:format}` are replaced by logged
            values, as are `{step}`, `{epoch}` and `{run}`. Double a literal brace. A placeholder is
            refused where it could be run as code: in the program's name, in the code given to a
            well-known shell or interpreter, and in the arguments of programs such as `ssh`. Use
            `env` there.
        names: More metrics or texts to wait for.
        timeout: Seconds after which the program's whole process group is killed.
        env: Environment variables to add. Their values take the same placeholders.
        findings: A severity: "note", "warning" or "error". The program then runs at each finding of
            at least that severity, and not on values. It can use `{finding.kind}`, and likewise
            `severity`, `where`, `rank`, `message`, `advice` and `incident`. Metrics are the latest
            that were forwarded, or empty.
        **options: The options of `Writer`.

    Raises:
        vitals.Error: The program is not found, would never run, or has an unsafe placeholder.

    Example:
        ```python
        vitals.writers.Command(["notify-send", "epoch {epoch}: {val/loss:.3f}"])
        ```
    """

    def __init__(
        self,
        args: Sequence[str | os.PathLike[str]],
        names: str | Iterable[str] = (),
        *,
        timeout: float = 30.0,
        env: Mapping[str, str] | None = None,
        findings: str | None = None,
        **options: Unpack[WriterOptions],
    ) -> None:
        super().__init__(**options)
        self.timeout = check_seconds("timeout", timeout)
        self.findings = None if findings is None else check_severity("findings", findings)
        self._args = _arguments(args)
        self._env = _variables({} if env is None else env)
        listed = list(names) if isinstance(names, Iterable) and type(names) is not str else [names]
        if not all(isinstance(name, str) for name in listed):
            raise UsageError(f"names takes the names of metrics or texts, but got {names!r}.")
        used = {name for part in (*self._args, *self._env.values()) for name in part.names}
        of_finding = {name for name in used if name.startswith("finding.")}
        if of_finding - {f"finding.{field}" for field in (_OF_FINDING if findings else ())}:
            raise UsageError(
                f'{{finding.NAME}} needs findings="warning" or another severity, and NAME is one '
                f"of {', '.join(_OF_FINDING)}. Got {', '.join(sorted(of_finding))}."
            )
        self.names = frozenset(map(str, listed)) | (used - of_finding - set(_OF_RUN))
        if not self.names and findings is None:
            raise UsageError(
                "The command would never run. Put a metric into it, as in {val/loss}, or pass "
                "names= or findings=."
            )

    def takes(self, name: str) -> bool:
        return name in self.names and super().takes(name)

    def open(self, run: RunInfo) -> None:
        self._run_name = run.name
        self._epochs = EpochCounter(run.epoch + 1)
        self._failures = FailureReporter(self)
        self._values: dict[str, Value] = {}
        self._has_run = False

    def write_metrics(self, step: int, values: dict[str, float], time: float) -> None:
        self._gather(step, values)

    def write_media(self, media: Media) -> None:
        if media.kind == "text":
            self._gather(media.step, {media.name: media.data["text"]})

    def write_finding(self, finding: Finding) -> None:
        if self.findings is not None and reaches(finding, self.findings):
            fields = {f"finding.{field}": getattr(finding, field) for field in _OF_FINDING}
            given = {name: value for name, value in fields.items() if value is not None}
            self._run(finding.step, self._values | given)

    def end_epoch(self, epoch: int, step: int) -> None:
        self._epochs.end(step)

    def close(self, state: str) -> None:
        self._failures.warn_of_total()
        if state == "finished" and self.findings is None and not self._has_run:
            missing = ", ".join(map(repr, sorted(self.names - set(self._values))))
            warn(f"the writer Command never ran, since it got no metric or text named {missing}.")

    def _gather(self, step: int, values: Mapping[str, Value]) -> None:
        self._values.update(values)
        if self.findings is None and self.names <= self._values.keys():
            complete = self._values
            self._values = {}
            self._run(step, complete)

    def _run(self, step: int, values: dict[str, Value]) -> None:
        self._has_run = True
        values = values | {"step": step, "epoch": self._epochs.of(step), "run": self._run_name}
        args = [part.fill_argument(values) for part in self._args]
        env = os.environ | {name: part.fill(values) for name, part in self._env.items()}
        # Use a file: a child process that outlives the command would keep a pipe open.
        with tempfile.TemporaryFile() as errors:
            if (failure := _execute(args, env, errors, self.timeout)) is not None:
                self._failures.report(f"{args[0]} {failure}", _last_line(errors))


def _execute(args: list[str], env: dict[str, str], errors: IO[bytes], limit: float) -> str | None:
    """Run the command, and return a description of its failure, or None if it succeeded."""
    try:
        process = subprocess.Popen(
            args, stdin=subprocess.DEVNULL, stderr=errors, env=env, start_new_session=True
        )
    except OSError as error:
        return f"could not be started: {error.strerror}"
    try:
        status = process.wait(limit)
    except subprocess.TimeoutExpired:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()
        return f"was killed after {limit:g} s"
    return f"ended with status {status}" if status else None


def _last_line(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _ERROR_BYTES, 0))
    # Redact before truncating, since half of a secret would not be recognised.
    text = redact_text(file.read(_ERROR_BYTES).decode(errors="replace"))
    return printable(text.strip().rpartition("\n")[2][-300:])


def _arguments(args: Any) -> list[Template]:
    is_list = isinstance(args, Sequence) and not isinstance(args, str) and len(args) > 0
    if not is_list or not all(
        isinstance(a, str | os.PathLike) and "\0" not in str(a) for a in args
    ):
        raise UsageError(
            'Command takes a list of strings, such as ["notify-send", "loss {loss:.3f}"], since no '
            f"shell splits a line. Got {args!r}."
        )
    texts = [
        a if isinstance(a, str) else os.fsdecode(a).replace("{", "{{").replace("}", "}}")
        for a in args
    ]
    templates = [Template(text) for text in texts]
    for text, template in zip(texts[: count_code(texts)], templates, strict=False):
        if template.names:
            raise UsageError(
                f"A value in {text!r} could be run as code. Pass it as a variable, as in "
                """Command(["sh", "-c", 'echo "$LOSS"'], env={"LOSS": "{loss}"})."""
            )
    if shutil.which(program := templates[0].fill({})) is None:
        raise UsageError(f"Command cannot find a program named {program!r}.")
    return templates


def _variables(env: Any) -> dict[str, Template]:
    if not isinstance(env, Mapping) or not all(
        isinstance(name, str) and name.isidentifier() and isinstance(text, str) and "\0" not in text
        for name, text in env.items()
    ):
        raise UsageError('env takes variables with their texts, such as {"LOSS": "{loss:.3f}"}.')
    return {name: Template(text) for name, text in env.items()}
