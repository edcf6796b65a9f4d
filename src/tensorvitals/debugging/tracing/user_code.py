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
from tensorvitals.debugging.tracing.rng_autocast import EXPERIMENT_ROOTS, INTERNAL_FOLDERS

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


def running_frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the frames that are not plumbing, innermost first. In an experiment, only its own.

    `start` is a frame that has called only plumbing. It makes the search shorter.
    """
    plumbing = Owner.PLUMBING
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if owner_of(code.co_filename) is not plumbing:
            yield frame
        elif id(code) in EXPERIMENT_ROOTS:
            return
        frame = frame.f_back


def running_locations(start: FrameType | None = None) -> Iterator[tuple[str, int]]:
    return ((frame.f_code.co_filename, frame.f_lineno) for frame in running_frames(start))


def calling_line(start: FrameType | None = None) -> str | None:
    """Return the user's line that is running, or a library's if there is none."""
    lines = lines_among(running_locations(start))
    return lines.user or lines.library
