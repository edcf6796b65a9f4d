"""Tells the user's code from a library's, to report the line that the user can change."""

import contextlib
import enum
import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

import tensorvitals
from tensorvitals.debugging.tracing.rng_autocast import INTERNAL_FOLDERS, is_experiment_root

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_OWN = f"{Path(tensorvitals.__file__).parent}{os.sep}"
_STANDARD_LIBRARY = (f"{sysconfig.get_path('stdlib')}{os.sep}", "<frozen ")
_PLUMBING = (_TORCH, contextlib.__file__, *(f"{folder}{os.sep}" for folder in INTERNAL_FOLDERS))


class Owner(enum.Enum):
    """Whose code a file holds."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    PLUMBING = enum.auto()  # ours, and torch's thin wrappers, whose lines explain nothing


class Lines(NamedTuple):
    """The innermost "file:line" of the user's code, and of a library that it called."""

    user: str | None
    library: str | None


@functools.cache
def owner_of(file: str) -> Owner:
    if file.startswith(f"{_OWN}demo{os.sep}"):
        return Owner.USER
    if file.startswith(f"{_TORCH}distributions{os.sep}"):
        return Owner.LIBRARY
    if file.startswith(_PLUMBING):
        return Owner.PLUMBING
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))  # noqa: PTH206
    return (
        Owner.LIBRARY if is_installed or file.startswith((_OWN, *_STANDARD_LIBRARY)) else Owner.USER
    )


def lines_among(locations: Iterable[tuple[str, int]]) -> Lines:
    """Choose the lines to report from a call stack's files and lines, innermost first."""
    library = None
    for file, line in locations:
        owner = owner_of(file)
        if owner is Owner.USER:
            return Lines(f"{file}:{line}", library)
        if owner is Owner.LIBRARY and library is None:
            library = f"{file}:{line}"
    return Lines(None, library)


def running_frames() -> Iterator[FrameType]:
    """Yield the frames that are not plumbing, innermost first. In an experiment, only its own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if owner_of(frame.f_code.co_filename) is not Owner.PLUMBING:
            yield frame
        elif is_experiment_root(frame.f_code):
            return
        frame = frame.f_back


def running_locations() -> Iterator[tuple[str, int]]:
    return ((frame.f_code.co_filename, frame.f_lineno) for frame in running_frames())


def calling_line() -> str | None:
    """Return the user's line that is running, or a library's if there is none."""
    lines = lines_among(running_locations())
    return lines.user or lines.library
