"""Recognises a dump's folders and file names, and finds its iterations."""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tensorvitals.analysis.importers.mindspore.statistics import is_statistics

STATISTICS = "statistic.csv"
MAPPING = "mapping.csv"
NPY = re.compile(
    r"(?P<op>[^.]+)\.(?P<name>.+)\.\d+\.\d+\.(?P<time>\d+)\.(?P<io>input|output)\.(?P<slot>\d{1,9})"
    r"\.[^.]+(?:\.(?P<dtype>[^.]+))?\.npy"
)
BIN = re.compile(
    r"(?P<name>.+)_(?P<io>input|output)_(?P<slot>\d{1,9})_shape(?P<shape>(?:_\d+)*)_+"
    r"(?:kNumberType)?(?P<dtype>(?:B?Float|U?Int|Complex)\d+|Bool)_.+\.bin"
)
RAW = re.compile(r"[^.]+\..+\.\d+\.\d+\.\d{10,}")

_RANK = re.compile(r"(?:rank|device)_(\d{1,9})")
_NUMBER = re.compile(r"\d{1,18}")
_OLD_ITERATION = re.compile(r"iteration_(\d{1,18})")
_PEEK_FILES = 50  # how many of a folder's files are checked for a tensor's name


class GraphIteration(NamedTuple):
    """The dump of one graph in one iteration. The folder of its constants has no step."""

    path: Path  # a folder, or a file of statistics
    rank: int = 0
    graph: int = 0
    step: int | None = 0
    rank_folder: Path | None = None


def find_iterations(path: Path) -> list[GraphIteration]:
    """Return the iterations of a dump, or of a folder or statistic.csv in one. Otherwise none."""
    path = Path(os.path.normpath(path.absolute()))
    if path.is_file():
        if not is_statistics(path):
            return []
        around = [
            iteration
            for iteration in _enclosing_iterations(path.parent)
            if iteration.path == path.parent
        ]
        return [around[0]._replace(path=path) if around else GraphIteration(path)]
    rank_folders = [folder for folder in _folders(path) if _RANK.fullmatch(folder.name)]
    iterations = [
        iteration for rank_folder in rank_folders for iteration in _iterations_of_rank(rank_folder)
    ] or _enclosing_iterations(path)
    if not iterations and _folders(path) == []:
        iterations = [
            GraphIteration(path, step=int(path.name) if _NUMBER.fullmatch(path.name) else 0)
        ]
    return iterations if any(_holds_tensors(iteration.path) for iteration in iterations) else []


def _enclosing_iterations(path: Path) -> list[GraphIteration]:
    rank_folders = (folder for folder in (path, *path.parents[:3]) if _RANK.fullmatch(folder.name))
    return [
        iteration
        for rank_folder in rank_folders
        for iteration in _iterations_of_rank(rank_folder)
        if iteration.path.is_relative_to(path)
    ]


def _iterations_of_rank(rank_folder: Path) -> list[GraphIteration]:
    rank = int(rank_folder.name.partition("_")[2])
    iterations = []
    for net in _folders(rank_folder):
        if old := _OLD_ITERATION.fullmatch(net.name):
            iterations.append(GraphIteration(net, rank, 0, int(old[1]), rank_folder))
            continue
        for graph in (folder for folder in _folders(net) if _NUMBER.fullmatch(folder.name)):
            for folder in _folders(graph):
                if folder.name == "constants" or _NUMBER.fullmatch(folder.name):
                    step = None if folder.name == "constants" else int(folder.name)
                    iterations.append(
                        GraphIteration(folder, rank, int(graph.name), step, rank_folder)
                    )
    return iterations


def _holds_tensors(folder: Path) -> bool:
    with suppress(OSError), os.scandir(folder) as scan:
        for entry in islice(scan, _PEEK_FILES):
            if any(form.fullmatch(entry.name) for form in (NPY, BIN, RAW)):
                return True
            if re.fullmatch(r"\d+\.npy", entry.name) and (folder / MAPPING).is_file():
                return True
    return is_statistics(folder / STATISTICS)


def _folders(path: Path) -> list[Path]:
    try:
        with os.scandir(path) as scan:
            return sorted(path / entry.name for entry in scan if entry.is_dir())
    except OSError:
        return []
