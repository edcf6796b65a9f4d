"""Names the folders and files of a run, and parses those names."""

import errno
import functools
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorvitals.core import interrupts

FORMAT = "tensorvitals"
FORMAT_VERSION = 1

MANIFEST = "manifest.json"
STATUS = "attempt.json"
EVENTS = "events.jsonl"
FINDINGS = "findings.jsonl"
MEDIA = "media.jsonl"
MEDIA_FOLDER = "media"
SHARED_MEDIA = "media-shared.jsonl"  # the media log without training data, for other users
DUMPS = "dumps.jsonl"
DUMPS_FOLDER = "dumps"
SAMPLES = "samples.jsonl"
SAMPLES_FOLDER = "samples"
INCIDENTS_FOLDER = "incidents"
PROFILES_FOLDER = "profiles"
REQUESTS_FOLDER = "requests"
OPEN_STEP = "open-step.arrows"
ANNOUNCED = ".announced"
PROBE = ".probe"
# Events of these kinds replace the one before, so each has a `<kind>.json` and not a growing log.
LATEST_ONLY = ("cost", "coverage")

NO_LIMIT = 2**62  # past every step, with room for arithmetic in int64

_ATTEMPT = re.compile(r"rank-(\d+)/attempt-(\d+)-from-(\d+)")
_FORMAT_FIELD = re.compile(rb'"format"\s*:\s*"%b"' % FORMAT.encode())
_LIVE = re.compile(r"(\d+)\.arrows")
_SEALED = re.compile(r"(\d+)-(\d+)\.steps_(-?\d+)_(-?\d+)\.by_(\d+)\.([0-9a-f]{8})\.parquet")


@dataclass(frozen=True)
class Attempt:
    """The folder that one process of one rank writes to."""

    path: Path
    rank: int
    number: int
    first_step: int
    superseded_from: int = NO_LIMIT  # the earliest step that a later attempt resumed from


@dataclass(frozen=True)
class Segment:
    """A file of one table. Merging replaces neighbours by a file that has all their numbers."""

    path: Path
    first_number: int
    last_number: int
    first_step: int = -NO_LIMIT
    last_step: int = NO_LIMIT
    width: int = 1  # steps to a bucket
    checksum: int | None = None  # None while live

    @property
    def is_live(self) -> bool:
        return self.checksum is None


def new_attempt(run: Path, rank: int, number: int, first_step: int) -> Attempt:
    path = run / f"rank-{rank}" / f"attempt-{number}-from-{first_step}"
    return Attempt(path, rank, number, first_step)


def attempt_number(folder_name: str) -> int | None:
    match = _ATTEMPT.fullmatch(f"rank-0/{folder_name}")
    return int(match[2]) if match else None


def list_attempts(run: Path) -> list[Attempt]:
    """Return every attempt, by rank and then oldest first."""
    ranks = [name for name in _names_in(str(run)) if name.startswith("rank-")]
    names = (f"{rank}/{name}" for rank in ranks for name in _names_in(f"{run}/{rank}"))
    return list(_attempts(run, frozenset(names)))


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (names alone are much cheaper)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP):
            return []
        raise


@functools.lru_cache(maxsize=8)
def _attempts(run: Path, names: frozenset[str]) -> Sequence[Attempt]:
    found = [
        (int(match[1]), int(match[2]), int(match[3]), run / name)
        for name in names
        if (match := _ATTEMPT.fullmatch(name))
    ]
    # Ranks resume together, so a later attempt also supersedes those of ranks that are gone.
    starts = {(number, first_step) for _, number, first_step, _ in found}
    limits = {
        number: min((step for later, step in starts if later > number), default=NO_LIMIT)
        for number, _ in starts
    }
    return [
        Attempt(path, rank, number, first_step, limits[number])
        for rank, number, first_step, path in sorted(found)
    ]


def latest_attempts(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Return the attempts of the latest start or resume, by rank."""
    last = max((attempt.number for attempt in attempts), default=0)
    return [attempt for attempt in attempts if attempt.number == last]


def sample_store(attempt: Attempt, name: str, part: int = 0) -> Path:
    """Return the folder of the samples `name`. Each change of schema begins a new `part`."""
    # Names are any text, and some disks ignore case, so a hash keeps the folders distinct.
    words = "-".join(re.findall(r"[a-z0-9_]+", name.lower()))[:40]
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]
    suffix = f".{part}" if part else ""
    return attempt.path / SAMPLES_FOLDER / f"{words}-{digest}{suffix}".lstrip("-")


def section_of(file: str) -> str:
    """Return the section of a run, such as "media" or "incidents", that a relative path is in."""
    parts = file.split("/")
    return parts[2 if _ATTEMPT.match(file) and len(parts) > 2 else 0].removesuffix(".jsonl")


def live_name(number: int) -> str:
    return f"{number:06}.arrows"


def sealed_name(numbers: tuple[int, int], steps: tuple[int, int], width: int, checksum: int) -> str:
    """Return a sealed segment's file name, which `parse_segment` reads back."""
    return (
        f"{numbers[0]:06}-{numbers[1]:06}.steps_{steps[0]}_{steps[1]}"
        f".by_{width}.{checksum:08x}.parquet"
    )


def parse_segment(path: Path) -> Segment | None:
    if match := _LIVE.fullmatch(path.name):
        return Segment(path, int(match[1]), int(match[1]))
    if match := _SEALED.fullmatch(path.name):
        first, last, first_step, last_step, width = map(int, match.groups()[:5])
        return Segment(path, first, last, first_step, last_step, width, int(match[6], 16))
    return None


def list_segments(folder: Path) -> Sequence[Segment]:
    """Return the files that hold each row of a table once, oldest first.

    A new file appears before those it replaces are deleted, so both can exist, also after a kill.
    """
    names = _steady_listing(folder)
    latest = _latest_listing(folder)
    if (segments := latest.get(names)) is None:
        latest.clear()
        segments = latest[names] = _current_segments(folder, names)
    return segments


@functools.lru_cache(maxsize=256)
def _latest_listing(folder: Path) -> dict[frozenset[str], Sequence[Segment]]:
    """Return a folder's cache slot. Parsing a full table's names costs more than reading a file."""
    return {}


def _current_segments(folder: Path, names: frozenset[str]) -> Sequence[Segment]:
    found = filter(None, (parse_segment(folder / name) for name in names))
    current: list[Segment] = []
    for segment in sorted(
        found, key=lambda s: (s.first_number, -s.last_number, s.is_live, -s.width)
    ):
        if not current or segment.first_number > current[-1].last_number:
            current.append(segment)
    return current


def _steady_listing(folder: Path) -> frozenset[str]:
    # A listing is not atomic and can miss both a new file and the one it replaces, so it is
    # repeated until two agree.
    names: frozenset[str] | None = None
    while True:
        try:
            again = frozenset(os.listdir(folder))  # noqa: PTH208 (names alone are much cheaper)
        except (FileNotFoundError, NotADirectoryError):
            return frozenset()
        if again == names:
            return again
        names = again


def is_run(folder: Path) -> bool:
    try:
        with (folder / MANIFEST).open("rb") as file:
            if _FORMAT_FIELD.search(file.read(256)):
                return True
    except OSError as error:
        interrupts.reraise_interrupt(error)
    return os.path.isdir(folder) and bool(list_attempts(folder))  # noqa: PTH112 (never raises)
