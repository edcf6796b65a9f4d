"""The base class of writers, and the options that all writers take."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from re import Pattern
from typing import Any, Literal, TypedDict

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.module_names import matches
from tensorvitals.core.records import Media

Patterns = str | Pattern[str] | Iterable[str | Pattern[str]] | None

STATISTICS = ("min", "max", "mean", "std", "rms", "abs_mean", "zeros", "nans", "infs")


@dataclass(frozen=True)
class RunInfo:
    """Describes the run to `Writer.open`.

    Attributes:
        name: The run's name.
        path: The run folder.
        config: The run's config as stored: plain values, with secrets masked.
        rank: The rank of this process.
        world_size: The number of ranks.
        first_step: The step at which this process starts or resumes.
        epoch: The number of epochs that ended before `first_step`.
        is_resumed: Whether the run continues an earlier one in the same folder.
    """

    name: str
    path: Path
    config: dict[str, Any]
    rank: int
    world_size: int
    first_step: int
    epoch: int
    is_resumed: bool


class WriterOptions(TypedDict, total=False):
    """The keyword arguments of `Writer`, which every built-in writer accepts."""

    include: Patterns
    exclude: Patterns
    every: int | Literal["epoch"]
    ranks: int | Iterable[int] | Literal["all"]
    layer_stats: bool | str | Iterable[str]
    on_error: Literal["warn", "raise"]


class Writer:
    """Base class for forwarding a run's metrics, media and findings to another place.

    Override the methods that you need. They are called in order, on a thread that belongs to this
    writer alone, so a slow writer does not hold up training. A writer that falls 128 MiB behind
    misses metrics and media until it catches up, but gets every finding and epoch. The run folder
    gets everything, whatever the writers do.

    Args:
        include: Globs, or compiled patterns to search for, that select metrics and media by name.
            None selects all.
        exclude: Patterns for names to leave out. They take precedence over `include`.
        every: Forward the last value of each metric, with its own step, once in this many steps, or
            once per epoch with "epoch". A NaN or Inf is never skipped. Media and findings are not
            thinned.
        ranks: The rank that writes, a list of ranks, or "all". A writer on a single rank also gets
            the alarms of the other ranks.
        layer_stats: Also forward layer statistics, as metrics named `layers/SIGNAL/NAME/STATISTIC`.
            True selects all of min, max, mean, std, rms, abs_mean, zeros, nans and infs; a name or
            a list selects some.
        on_error: What an exception in the writer causes. "warn" disables the writer with one
            warning. "raise" raises `vitals.WriterError` from the run's next `log`, `end_epoch`,
            `flush` or `close`.

    Attributes:
        closes_with_main_thread: Set this in a subclass whose client library shuts itself down at
            exit. If the run is still open when the main thread ends, the writer is closed then.

    Raises:
        vitals.Error: An argument is invalid.

    Example:
        ```python
        class Best(vitals.writers.Writer):
            best = float("inf")

            def write_metrics(self, step, values, time):
                self.best = min(self.best, values.get("val/loss", self.best))


        run = vitals.watch(model, optimizer, writers=[Best()])
        ```
    """

    # Class-level defaults, so that a subclass need not call `__init__`.
    include: tuple[str | Pattern[str], ...] | None = None
    exclude: tuple[str | Pattern[str], ...] = ()
    every: int | Literal["epoch"] = 1
    ranks: frozenset[int] | None = frozenset({0})
    layer_stats: tuple[str, ...] = ()
    on_error = "warn"
    closes_with_main_thread = False

    def __init__(
        self,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        every: int | Literal["epoch"] = 1,
        ranks: int | Iterable[int] | Literal["all"] = 0,
        layer_stats: bool | str | Iterable[str] = False,
        on_error: Literal["warn", "raise"] = "warn",
    ) -> None:
        self.include = None if include is None else _patterns("include", include)
        self.exclude = () if exclude is None else _patterns("exclude", exclude)
        if every != "epoch" and not _is_integer_from(every, 1):
            raise UsageError(f'every takes a number of steps or "epoch", but got {every!r}.')
        listed = _as_tuple(ranks)
        if ranks != "all" and not all(_is_integer_from(rank, 0) for rank in listed):
            raise UsageError(f'ranks takes a rank, a list of them or "all", but got {ranks!r}.')
        if on_error not in ("warn", "raise"):
            raise UsageError(f'on_error takes "warn" or "raise", but got {on_error!r}.')
        self.every = every
        self.on_error = on_error
        self.ranks = None if ranks == "all" else frozenset(listed)
        self.layer_stats = _statistics(layer_stats)

    def open(self, run: RunInfo) -> None:
        """Prepare to write. This is called first.

        Args:
            run: The run that has started.
        """

    def write_metrics(self, step: int, values: dict[str, float], time: float) -> None:
        """Write the metrics of one step. A step can come more than once, and steps need not rise.

        Args:
            step: The step that the values belong to.
            values: The values, by metric name.
            time: When they were logged, in seconds since 1970.
        """

    def write_media(self, media: Media) -> None:
        """Write an image, histogram, PR curve, embedding, text, tensor or graph.

        Args:
            media: The logged item. Other writers get the same object, so do not modify it.
        """

    def write_finding(self, finding: Finding) -> None:
        """Write a finding.

        Args:
            finding: A new finding, or one whose severity has changed.
        """

    def end_epoch(self, epoch: int, step: int) -> None:
        """Mark the end of an epoch. This is called after all of the epoch's metrics.

        Args:
            epoch: The epoch's number, from 1.
            step: The epoch's last step.
        """

    def idle(self) -> None:
        """Do periodic work. This is called several times a second while no record is queued."""

    def flush(self) -> None:
        """Write out anything that is buffered. `run.flush()` calls this, and waits up to 5 s."""

    def close(self, state: str) -> None:
        """Finish writing and release resources. This is called last.

        `run.close()` waits up to 60 s for all writers together.

        Args:
            state: How the run ended: "finished", "failed" or "interrupted". It is also "failed"
                after this writer has raised an exception.
        """

    def takes(self, name: str) -> bool:
        """Decide whether to forward a metric or a media item.

        Args:
            name: The name under which it was logged.

        Returns:
            Whether the name matches `include` and does not match `exclude`.
        """
        is_included = self.include is None or matches(name, self.include)
        return is_included and not matches(name, self.exclude)


def check_writers(writers: Any) -> list[Writer]:
    """Validate the `writers` argument, and return it as a list without duplicates."""
    listed = list(_as_tuple(writers)) if writers is not None else []
    for writer in listed:
        if not isinstance(writer, Writer):
            raise UsageError(
                "writers takes instances of tensorvitals.writers.Writer, such as "
                f"[writers.TensorBoard()], but got {writer!r}."
            )
    return list({id(writer): writer for writer in listed}.values())


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _is_integer_from(value: Any, least: int) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and int(value) >= least


def _patterns(argument: str, value: Any) -> tuple[str | Pattern[str], ...]:
    patterns = _as_tuple(value)
    if not all(isinstance(pattern, str | Pattern) for pattern in patterns):
        raise UsageError(f'{argument} takes patterns such as "val/*", but got {value!r}.')
    return patterns


def _statistics(chosen: Any) -> tuple[str, ...]:
    names = (STATISTICS if chosen else ()) if isinstance(chosen, bool) else _as_tuple(chosen)
    if not all(name in STATISTICS for name in names):
        raise UsageError(
            f"layer_stats takes True or some of {', '.join(STATISTICS)}, but got {chosen!r}."
        )
    return names
