"""The protocol of a writer, and the options that all of them have."""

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
    """What a writer is told of its run. `epoch` counts those that ended before `first_step`."""

    name: str
    path: Path
    config: dict[str, Any]  # as stored: plain values, with secrets masked
    rank: int
    world_size: int
    first_step: int
    epoch: int
    is_resumed: bool


class WriterOptions(TypedDict, total=False):
    include: Patterns
    exclude: Patterns
    every: int | Literal["epoch"]
    ranks: int | Iterable[int] | Literal["all"]
    layer_stats: bool | str | Iterable[str]
    on_error: Literal["warn", "raise"]


class Writer:
    """Override the methods that you need. They are called in order, on a thread of this writer's.

    `include` and `exclude` take globs, and compiled patterns to search for, and choose metrics and
    media by name. With `every`, the last value of each metric is passed on once in so many steps,
    or once an "epoch". `layer_stats` adds the layers' statistics, or those named, as metrics.
    A writer that raises is dropped with a warning, unless `on_error` is "raise".
    """

    # So that a subclass need not call `__init__`.
    include: tuple[str | Pattern[str], ...] | None = None
    exclude: tuple[str | Pattern[str], ...] = ()
    every: int | Literal["epoch"] = 1
    ranks: frozenset[int] | None = frozenset({0})
    layer_stats: tuple[str, ...] = ()
    on_error = "warn"
    # For a client that shuts itself down at exit, before an unclosed run would be closed.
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
        """The run has begun."""

    def write_metrics(self, step: int, values: dict[str, float], time: float) -> None:
        """Numbers of one step. A step can come more than once, and steps need not rise."""

    def write_media(self, media: Media) -> None:
        """An image, histogram, curve, embedding, text, tensor or graph. Do not change it."""

    def write_finding(self, finding: Finding) -> None:
        """A new finding, or one whose severity has changed."""

    def end_epoch(self, epoch: int, step: int) -> None:
        """The epoch of this number, from 1, has ended, and all its metrics have been passed on."""

    def idle(self) -> None:
        """Nothing is waiting. This comes several times a second, for work due by the clock."""

    def flush(self) -> None:
        """The user has asked that nothing be held back."""

    def close(self, state: str) -> None:
        """The run has "finished", "failed" or been "interrupted". It follows an error too."""

    def takes(self, name: str) -> bool:
        is_included = self.include is None or matches(name, self.include)
        return is_included and not matches(name, self.exclude)


def check_writers(writers: Any) -> list[Writer]:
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
