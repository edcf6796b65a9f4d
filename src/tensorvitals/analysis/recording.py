"""A recorded run, as users read it."""

import dataclasses
import functools
import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tensorvitals.analysis import arrow_tables, rank_merging
from tensorvitals.analysis.findings import findings_of
from tensorvitals.analysis.graph.grouping import graph_of
from tensorvitals.analysis.graph.nodes import Node, NodeGraph
from tensorvitals.analysis.open_path import open_reader
from tensorvitals.analysis.performance.profiles import Profile, profile_of
from tensorvitals.analysis.selection import (
    LabelFilter,
    RankChoice,
    SignalChoice,
    StepChoice,
    parse_ranks,
    parse_steps,
    tensor_matcher,
)
from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import GRAD_NORM, MEDIA_KINDS, SIGNALS, Epoch, Media
from tensorvitals.core.saved_tensor import SavedTensor
from tensorvitals.core.selectors import parse_signals
from tensorvitals.distributed.placements import Placements
from tensorvitals.store import RunReader
from tensorvitals.store.format import schemas
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from tensorvitals.samples import Samples

_NO_GRAPH_IN_RUN = (
    "A dump brings one when its run closes: vitals.watch(model, optimizer, dump=0). "
    "Or log it: run.log(graph=vitals.Graph(model, x))."
)
_NO_GRAPH_IN_LOG = "Of other tools' logs, only a MindSpore dump with its graphs/*.ir files has one."


def load(path: str | os.PathLike[str] | None = None) -> "Recording":
    """Open a run, live or finished, or another tool's log (see docs/importing.md).

    Of a folder of runs (by default ./vitals), open the latest.
    """
    return Recording(path)


class Recording:
    """A run's data. Every call reads the folder again, so on a live run it sees new steps.

    Tables are sorted by step, then by rank, then in the order in which things happened. `name` is
    an exact name ("" is the model), or a glob if nothing has that name. `steps` is a number, range,
    slice, iterable, or text such as "0,5-8". `mode` is "train", "eval", or None for both.
    """

    def __init__(self, path: str | os.PathLike[str] | RunReader | None) -> None:
        self._opened = open_reader(path)
        self._graphs: dict[tuple[RunReader, int | None], NodeGraph] = {}

    @property
    def _reader(self) -> RunReader:
        self._opened = self._opened.current()
        return self._opened

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r})"

    def _repr_html_(self) -> str:
        from tensorvitals.analysis.notebook_html import as_html
        from tensorvitals.analysis.report import build_report

        return as_html(build_report(self._reader))

    @property
    def path(self) -> Path:
        return self._opened.path

    @property
    def name(self) -> str:
        return str(self.manifest["name"])

    @property
    def state(self) -> str:
        """One of running, finished, failed, interrupted and killed; unknown if that is damaged.

        Another tool's log does not tell, and is "imported".
        """
        return str(self._reader.run_status()["state"])

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.manifest["config"])

    @property
    def manifest(self) -> dict[str, Any]:
        """Where the run came from: versions, command line, commit, modules, and its attempts."""
        reader = self._reader
        attempts = [
            {"rank": attempt.rank, "first_step": attempt.first_step, **reader.status(attempt)}
            for attempt in reader.attempts()
        ]
        return {**reader.manifest(), "attempts": attempts}

    @property
    def coverage(self) -> list[dict[str, Any]]:
        """What was not recorded: a name, a signal (None for all of them) and the reason."""
        return coverage_gaps(self._reader)

    @property
    def findings(self) -> list[Finding]:
        """What the rules concluded, the likeliest root cause first."""
        return findings_of(self._reader)

    def metrics(self, name: str | None = None) -> pa.Table:
        """Return step, name, value, time and rank."""
        labels = LabelFilter(name)
        rows = self._rows("metrics", labels, ALL_STEPS, None)
        if labels.has_name(GRAD_NORM) and (norms := rank_merging.grad_norms(self._opened)).num_rows:
            rows = schemas.join([rows, norms], "metrics")
            order = np.lexsort([schemas.to_numpy(rows[column]) for column in ("rank", "step")])
            rows = schemas.take(rows, order)
        return arrow_tables.plain_table(rows)

    def timings(self, *, steps: StepChoice = None, ranks: RankChoice = None) -> pa.Table:
        """Return step, rank, time, total, data, forward, backward, tail and pause, in seconds.

        `memory` and `device_memory` are in bytes, and NaN in steps that did not read them.
        """
        rows = self._reader.rows("timings", parse_steps(steps), parse_ranks(ranks))
        return arrow_tables.plain_table(rows)

    @property
    def profiles(self) -> list[Profile]:
        """The deep profiles, oldest first: one for each rank that took part in each."""
        reader = self._reader
        return [profile_of(stored, reader) for stored in reader.profiles()]

    @property
    def epochs(self) -> list[Epoch]:
        """The number of each epoch that has ended, from 1, and its last step."""
        return self._reader.epochs()

    def media(
        self,
        name: str | None = None,
        *,
        kind: str | None = None,
        steps: StepChoice = None,
        ranks: RankChoice = None,
    ) -> list[Media]:
        """Return what was logged beside numbers. An item's files are read when its `data` is."""
        if kind not in (None, *MEDIA_KINDS):
            raise UsageError(f"kind takes one of {', '.join(MEDIA_KINDS)}, but got {kind!r}.")
        items = self._reader.media(parse_ranks(ranks))
        if name is not None:
            named = [item for item in items if item.name == name]
            items = named or [item for item in items if fnmatchcase(item.name, name)]
        at = np.array([item.step for item in items], np.int64)
        chosen = compress(items, parse_steps(steps).touch(at, at))
        return [item for item in chosen if kind in (None, item.kind)]

    @property
    def sample_names(self) -> list[str]:
        """The names under which samples were kept."""
        return self._reader.sample_names()

    def samples(self, name: str) -> "Samples":
        """Return the rows kept under `name` by all ranks, as they are now, with step and rank."""
        return self._reader.samples(name)

    def tensors(
        self,
        query: str = "",
        *,
        regex: bool = False,
        signal: SignalChoice = None,
        steps: StepChoice = None,
        ranks: RankChoice = None,
        slots: RankChoice = None,
        source: str | None = None,
    ) -> list[SavedTensor]:
        """Return the saved tensors whose names hold `query`, in the order of execution.

        `source`, such as "model.py:31", chooses by the line that the tensor's node comes from.
        """
        is_chosen = tensor_matcher(query, regex, signal, slots)
        if source is None:
            return self._tensors(is_chosen, steps, ranks)
        nodes = functools.cache(lambda rank: {*self._graph(rank).nodes(regex=regex, source=source)})
        return self._tensors(
            lambda tensor: is_chosen(tensor) and self._node(tensor) in nodes(tensor.rank),
            steps,
            ranks,
        )

    @property
    def dumped_steps(self) -> list[int]:
        """The steps of which any tensor was saved."""
        return self._reader.dumped_steps()

    @property
    def graph(self) -> NodeGraph:
        """That of the lowest rank that has one. A tensor's `node` is in its own rank's."""
        return self._graph(None)

    def stats(
        self,
        name: str | None = None,
        *,
        signal: SignalChoice = None,
        steps: StepChoice = None,
        ranks: RankChoice = None,
        mode: str | None = "train",
        merge_ranks: bool = False,
    ) -> pa.Table:
        """Return a row for each tensor and step, or bucket of merged steps that overlaps `steps`.

        With `merge_ranks`, the ranks' rows become one, as of a single tensor, with a null rank:
        shards and batches are merged, and replicas count once.
        """
        labels = self._label_filter(name, signal, mode)
        chosen = parse_steps(steps)
        rank_set = parse_ranks(ranks)
        if not merge_ranks:
            return arrow_tables.plain_table(self._rows("stats", labels, chosen, rank_set))
        wanted = labels
        if signal is not None:
            signals = parse_signals(signal, self._reader.signals())
            if "weight_grad" in signals:  # the weights show which ranks are replicas
                labels = self._label_filter(name, {*signals, "weight"}, mode)
        rows = self._rows("stats", labels, chosen, rank_set)
        # Where one rank has merged steps, the same steps of all others are needed too.
        while steps is not None and not np.array_equal(*schemas.step_bounds(rows)):
            count = rows.num_rows
            rows = self._rows(
                "stats", labels, StepSet.of_spans(*schemas.step_bounds(rows)), rank_set
            )
            if rows.num_rows <= count:
                break
        placements = Placements(self._reader)
        rows = schemas.take(rows, np.flatnonzero(~rank_merging.has_unknown_size(rows, placements)))
        rows = rank_merging.merge_ranks(rows, placements)
        table = arrow_tables.plain_table(schemas.take(rows, np.flatnonzero(wanted.keep(rows))))
        no_rank = pa.nulls(table.num_rows, pa.int32())
        return table.set_column(table.schema.get_field_index("rank"), "rank", no_rank)

    def histograms(
        self,
        name: str | None = None,
        *,
        signal: SignalChoice = None,
        steps: StepChoice = None,
        ranks: RankChoice = None,
        mode: str | None = "train",
    ) -> pa.Table:
        """Return step, rank, mode, name, signal, slot, lower, upper and count of occupied bins."""
        labels = self._label_filter(name, signal, mode)
        rows = self._rows("histograms", labels, parse_steps(steps), parse_ranks(ranks))
        return arrow_tables.histogram_table(rows)

    def units(
        self,
        name: str | None = None,
        *,
        steps: StepChoice = None,
        ranks: RankChoice = None,
        mode: str | None = "train",
    ) -> pa.Table:
        """Return step, rank, mode, name, slot, unit, samples, active and abs_mean of each unit."""
        rows = self._rows(
            "units", LabelFilter(name, mode=mode), parse_steps(steps), parse_ranks(ranks)
        )
        return arrow_tables.unit_table(rows)

    def plot(
        self,
        *names: str,
        signal: str | None = None,
        statistic: str = "rms",
        steps: StepChoice = None,
        rank: int | None = None,
    ) -> "Figure":
        """Return a Plotly figure of the named metrics, or else of the loss, with alarms marked.

        With `signal`, it is of the named layers, or else a heat map of them all. It spans from the
        first of `steps` to the last.
        """
        from tensorvitals.analysis.figures import plot

        if not all(isinstance(name, str) for name in names):
            raise UsageError(f'plot takes names, as in plot("loss", "val/*"), but got {names!r}.')
        if rank is not None and rank not in (ranks := self._reader.ranks()):
            raise UsageError(f"rank takes one of this run's, {ranks}, but got {rank!r}.")
        return plot(self._reader, names, signal, statistic, parse_steps(steps), rank)

    def sql(self, query: str) -> pa.Table:
        """Run a DuckDB query over the views metrics, stats (both modes), timings and findings."""
        from tensorvitals.analysis.query import run_sql

        return run_sql(self._reader, query)

    def _label_filter(
        self, name: str | None, signal: SignalChoice, mode: str | None
    ) -> LabelFilter:
        if signal is None or (isinstance(signal, str) and signal in SIGNALS):
            return LabelFilter(name, signal, mode)  # without reading the run's events
        return LabelFilter(name, signal, mode, self._reader.signals())

    def _tensors(
        self, keep: Callable[[SavedTensor], bool], steps: StepChoice, ranks: RankChoice
    ) -> list[SavedTensor]:
        found = self._reader.tensors(parse_steps(steps), parse_ranks(ranks), keep)
        return [dataclasses.replace(tensor, _node=self._node) for tensor in found]

    def _node(self, tensor: SavedTensor) -> Node | None:
        return self._graph(tensor.rank).node_of(tensor)

    def _graph(self, rank: int | None) -> NodeGraph:
        """A rank without a graph of its own has that of the lowest with one."""
        reader = self._opened
        if (reader, rank) not in self._graphs:
            ranks = reader.ranks() if rank is None else [rank, *reader.ranks()]
            graph = next(filter(None, map(self._own_graph, ranks)), None)
            if graph is None:
                remedy = _NO_GRAPH_IN_LOG if reader.imported_from else _NO_GRAPH_IN_RUN
                raise ReadError(f"{self.path} has no graph. {remedy}")
            self._graphs[reader, rank] = graph
        return self._graphs[reader, rank]

    def _own_graph(self, rank: int) -> NodeGraph | None:
        def select(
            keep: Callable[[SavedTensor], bool],
            signal: SignalChoice,
            steps: StepChoice,
            slots: RankChoice,
        ) -> list[SavedTensor]:
            is_chosen = tensor_matcher("", False, signal, slots)
            return self._tensors(lambda tensor: is_chosen(tensor) and keep(tensor), steps, rank)

        key = self._opened, rank
        if key not in self._graphs and (graph := graph_of(self._opened, rank, select)):
            self._graphs[key] = graph
        return self._graphs.get(key)

    def _rows(
        self, table: str, labels: LabelFilter, steps: StepSet, ranks: set[int] | None
    ) -> pa.RecordBatch:
        return labels.narrow(self._reader.rows(table, steps, ranks, labels.keep))


def coverage_gaps(reader: RunReader) -> list[dict[str, Any]]:
    """Return what the latest attempt of any rank did not cover, each gap once."""
    latest = {event["rank"]: event["gaps"] for event in reader.events("coverage")}
    gaps = (gap for gaps in latest.values() for gap in gaps)
    return list({(gap["name"], gap["signal"], gap["reason"]): gap for gap in gaps}.values())
