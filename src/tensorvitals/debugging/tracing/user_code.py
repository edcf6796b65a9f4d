"""Tells the user's code from a library's, to report the line that the user can change."""

import contextlib
import enum
import functools
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

import tensorvitals
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.debugging.tracing.rng_autocast import EXPERIMENT_ROOTS, INTERNAL_FOLDERS

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_OWN = f"{Path(tensorvitals.__file__).parent}{os.sep}"
_STANDARD_LIBRARY = (f"{sysconfig.get_path('stdlib')}{os.sep}", "<frozen ")
_PLUMBING = (_TORCH, contextlib.__file__, *(f"{folder}{os.sep}" for folder in INTERNAL_FOLDERS))

_code_of = attrgetter("f_code")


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
    plumbing = Owner.PLUMBING
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if owner_of(code.co_filename) is not plumbing:
            yield frame
        elif id(code) in EXPERIMENT_ROOTS:
            return
        frame = frame.f_back


def running_locations() -> Iterator[tuple[str, int]]:
    return ((frame.f_code.co_filename, frame.f_lineno) for frame in running_frames())


def calling_frame() -> list[FrameType]:
    """Return the innermost frame of the user's code, or else of a library's, if there is one."""
    frames = list(running_frames())
    return ([f for f in frames if owner_of(f.f_code.co_filename) is Owner.USER] or frames)[:1]


class FrameCache:
    """Remembers at which depths `search` found its frames, since a search at every step is slow."""

    def __init__(self, search: Callable[[], list[FrameType]]) -> None:
        self._search = search
        self.clear()

    def clear(self) -> None:
        self._found: tuple[list[int], list[CodeType] | None] = [], None

    def frames(self) -> list[FrameType]:
        """Return the frames at those depths if they run the same code, or else search again."""
        depths, codes = self._found
        try:
            frames = list(map(sys._getframe, depths))
        except ValueError as error:  # the stack is not that deep
            reraise_interrupt(error)
            frames = []
        if frames and list(map(_code_of, frames)) == codes:
            return frames
        frames = self._search()
        self._found = _depths_of(frames), list(map(_code_of, frames))
        return frames


def _depths_of(frames: list[FrameType]) -> list[int]:
    """Return the depths of running frames, innermost first, as the caller sees them."""
    depths = []
    depth = 0
    current: Any = sys._getframe(1)
    for frame in frames:
        while current is not frame:
            current = current.f_back
            depth += 1
        depths.append(depth)
    return depths
