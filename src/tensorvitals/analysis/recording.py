"""`load` and `Recording`: the public API for reading a run."""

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
from tensorvitals.analysis.graph.by_rank import RankGraphs
from tensorvitals.analysis.graph.nodes import Node, NodeGraph
from tensorvitals.analysis.open_path import open_reader
from tensorvitals.analysis.performance.profiles import Profile, profile_of
from tensorvitals.analysis.report import build_report, coverage_gaps
from tensorvitals.analysis.selection import (
    LabelFilter,
    RankChoice,
    SignalChoice,
    StepChoice,
    parse_ranks,
    parse_steps,
    tensor_matcher,
)
from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import GRAD_NORM, MEDIA_KINDS, SIGNALS, Epoch, Media
from tensorvitals.core.saved_tensor import SavedTensor
from tensorvitals.core.selectors import parse_signals
from tensorvitals.store import RunSource
from tensorvitals.store.format import schemas
from tensorvitals.store.read.step_set import ALL_STEPS, StepSet

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from tensorvitals.samples import Samples


def load(path: str | os.PathLike[str] | None = None) -> "Recording":
    """Open a run, live or finished, or another tool's log. This does not import torch.

    Args:
        path: A run's folder; a TensorBoard, CSV or JSON log; a MindSpore dump; or a folder of runs,
            which means the one started or resumed last. Defaults to `./vitals`.

    Returns:
        A `Recording` of the run.

    Raises:
        ReadError: There is no run or log at `path`.
        UsageError: `path` is not a path.

    Example:
        ```python
        recording = vitals.load("vitals")
        recording.metrics("loss")
        recording.stats("blocks.*.attn", signal="output", steps="0,400-412")
        ```
    """
    return Recording(path)


class Recording:
    """The data of one run, as returned by `load`.

    Every call reads the folder again, one file at a time, so a live run's new steps appear. Tables
    are `pyarrow.Table`s sorted by step, then rank, then order of execution. Steps that a resume
    superseded are left out. A damaged file causes one warning, and the rest is returned. An invalid
    argument raises `UsageError`.

    The methods share these filters, which select everything by default. `name` is an exact name
    (`""` is the model), or a glob if nothing has that name. `steps` is a number, range, slice,
    iterable, or text such as `"0,5-8"`, `"100-"` or `"0-900/100"` (every 100th step).

    Args:
        path: As for `load`.
    """

    def __init__(self, path: str | os.PathLike[str] | RunSource | None) -> None:
        self._opened = open_reader(path)

    @property
    def _reader(self) -> RunSource:
        self._opened = self._opened.current()
        return self._opened

    @functools.cached_property
    def _graphs(self) -> RankGraphs:
        return RankGraphs(self._tensors)

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r})"

    def _repr_html_(self) -> str:
        from tensorvitals.analysis.notebook_html import as_html

        return as_html(build_report(self._reader))

    @property
    def path(self) -> Path:
        """The absolute path of the run's folder, or of the log."""
        return self._opened.path

    @property
    def name(self) -> str:
        """The run's name."""
        return str(self.manifest["name"])

    @property
    def state(self) -> str:
        """One of `running`, `finished`, `failed`, `interrupted` and `killed`.

        The state is `unknown` if the status file is damaged, and `imported` for another tool's log.
        """
        return str(self._reader.run_status()["state"])

    @property
    def config(self) -> dict[str, Any]:
        """The config that the run was started with. One given on resuming replaces it."""
        return dict(self.manifest["config"])

    @property
    def manifest(self) -> dict[str, Any]:
        """Versions, command line, commit and modules, with each process's status in `attempts`."""
        reader = self._reader
        attempts = [
            {"rank": attempt.rank, "first_step": attempt.first_step, **reader.status(attempt)}
            for attempt in reader.attempts()
        ]
        return {**reader.manifest(), "attempts": attempts}

    @property
    def coverage(self) -> list[dict[str, Any]]:
        """What was not recorded, as dicts of `name`, `signal` (None for all) and `reason`."""
        return coverage_gaps(self._reader)

    @property
    def findings(self) -> list[Finding]:
        """The findings, likeliest root cause first. What several ranks found is listed once."""
        return findings_of(self._reader)

    def metrics(self, name: str | None = None) -> pa.Table:
        """Return logged numbers.

        Args:
            name: A metric's name, or a glob.

        Returns:
            A table of step, name, value, time and rank.
        """
        labels = LabelFilter(name)
        rows = self._rows("metrics", labels, ALL_STEPS, None)
        if labels.has_name(GRAD_NORM) and (norms := rank_merging.grad_norms(self._opened)).num_rows:
            rows = schemas.join([rows, norms], "metrics")
            order = np.lexsort([schemas.to_numpy(rows[column]) for column in ("rank", "step")])
            rows = schemas.take(rows, order)
        return arrow_tables.plain_table(rows)

    def timings(self, *, steps: StepChoice = None, ranks: RankChoice = None) -> pa.Table:
        """Return the time and memory of each step.

        Args:
            steps: The steps to include.
            ranks: One rank or several.

        Returns:
            A table of step, rank and time; total, data, between, rollout, forward, backward, tail
            and pause, in seconds; and memory and device_memory, in bytes. What was not measured is
            NaN.
        """
        rows = self._reader.rows("timings", parse_steps(steps), parse_ranks(ranks))
        return arrow_tables.plain_table(rows)

    @property
    def profiles(self) -> list[Profile]:
        """The deep profiles, oldest first, with one `Profile` for each rank that took part."""
        reader = self._reader
        return [profile_of(stored, reader) for stored in reader.profiles()]

    @property
    def epochs(self) -> list[Epoch]:
        """The epochs that have ended, each with its number (from 1) and its last step."""
        return self._reader.epochs()

    def media(
        self,
        name: str | None = None,
        *,
        kind: str | None = None,
        steps: StepChoice = None,
        ranks: RankChoice = None,
    ) -> list[Media]:
        """Return logged values other than numbers, such as images and text.

        Args:
            name: A logged name, or a glob.
            kind: Only items of this kind, such as `"image"`.
            steps: The steps to include.
            ranks: One rank or several.

        Returns:
            A list of `Media`. An item's files are read only when its `data` is accessed.
        """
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
        """The names that were passed to `Run.log_samples`."""
        return self._reader.sample_names()

    def samples(self, name: str) -> "Samples":
        """Return the samples that all ranks have kept under a name so far.

        Args:
            name: One of `sample_names`.

        Returns:
            A `Samples` with the logged fields, plus `step` and `rank`.

        Raises:
            UsageError: The run has no samples of that name.
        """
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
        """List the tensors that dumps saved, without reading their values.

        Args:
            query: A case-sensitive substring of the tensor's name.
            regex: Treat `query` and `source` as regular expressions.
            signal: One signal or several, such as `"output"`.
            steps: The steps to include.
            ranks: One rank or several.
            slots: One or several positions among a module's inputs or outputs.
            source: A substring of the `"file:line"` of the tensor's graph node. `"model.py:3"` does
                not match line 31.

        Returns:
            A list of `SavedTensor`, by step, rank and order of execution.

        Raises:
            ReadError: `source` is given, and the run has no graph.

        Example:
            ```python
            tensor = recording.tensors("blocks.1.attn", signal="output", steps=412)[0]
            tensor.value()  # a NumPy array
            ```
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
        """The steps at which any tensor was saved."""
        return self._reader.dumped_steps()

    @property
    def graph(self) -> NodeGraph:
        """The model's traced graph, from the lowest rank that has one.

        A dump adds a graph when its run closes, and so does logging a `Graph`. A tensor's `node`
        belongs to the graph of the tensor's own rank.

        Raises:
            ReadError: The run has no graph.
        """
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
        """Return per-layer statistics, with one row per tensor, step and rank.

        Args:
            name: A layer's or tensor's name, or a glob.
            signal: One or several of `input`, `output`, `output_grad`, `input_grad`, `weight`,
                `weight_grad`, `update`, `buffer` and `attribute`, or a probe's signal.
            steps: The steps to include. A row of merged steps matches if it holds any of them.
            ranks: One rank or several.
            mode: `"train"`, `"eval"`, or None for both.
            merge_ranks: Combine the ranks' rows as if they described one tensor: shards and batches
                are merged, and replicas count once. `rank` is then null and `calls` is summed. If
                one rank has merged steps, all are merged to match.

        Returns:
            A table of step, last_step, rank, mode, name, signal, slot, calls, count, min, max,
            mean, std, rms, abs_mean, zeros, nans, infs and fingerprint. `zeros`, `nans` and `infs`
            are counts. The other statistics cover the finite values, and are NaN if there are none.
            An update that was measured on a sample has a `count` of 4,096, and no `min` or `max`.
            `last_step` exceeds `step` only where old steps were merged to stay within the disk
            budget.

        Example:
            ```python
            recording.stats("blocks.*.attn", signal="output", steps="400-412")
            ```
        """
        labels = self._label_filter(name, signal, mode)
        chosen = parse_steps(steps)
        rank_set = parse_ranks(ranks)
        if not merge_ranks:
            return arrow_tables.plain_table(self._rows("stats", labels, chosen, rank_set))
        wanted = labels
        if signal is not None:
            signals = parse_signals(signal, self._reader.signals())
            if {"weight_grad", "update"} & {*signals}:  # the weights show what each rank holds
                labels = self._label_filter(name, {*signals, "weight"}, mode)
        rows = rank_merging.read_merged(self._reader, labels, chosen, rank_set)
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
        """Return the histograms of layers' tensors, with one row per occupied bin.

        Args:
            name: A layer's or tensor's name, or a glob.
            signal: One signal or several, as for `stats`.
            steps: The steps to include.
            ranks: One rank or several.
            mode: `"train"`, `"eval"`, or None for both.

        Returns:
            A table of step, rank, mode, name, signal, slot, lower, upper and count.
        """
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
        """Return the activity of each unit (neuron or channel) of layers' outputs.

        Args:
            name: A layer's name, or a glob.
            steps: The steps to include.
            ranks: One rank or several.
            mode: `"train"`, `"eval"`, or None for both.

        Returns:
            A table of step, rank, mode, name, slot, unit, samples, active and abs_mean.
        """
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
        """Plot metrics, layers' curves, or a heat map of all layers, with alarms marked.

        Args:
            *names: Metrics, by name or glob; the loss by default. With `signal`, these are layers,
                and giving none draws the heat map.
            signal: The layers' signal to plot, such as `"output"`.
            statistic: With `signal`, one of `rms`, `mean`, `min` and `max`. The heat map also takes
                `std`, `abs_mean`, `abs_max`, `zeros` and, for updates, `update_ratio`.
            steps: The plot spans from the first of these steps to the last.
            rank: Only this rank. By default metrics are averaged over ranks, and layers show the
                extremes of all ranks.

        Returns:
            A Plotly figure.

        Example:
            ```python
            recording.plot("val/*", "optimizer/grad_norm")
            recording.plot("blocks.0.attn", signal="output_grad", steps="200-")
            ```
        """
        from tensorvitals.analysis.figures import plot

        if not all(isinstance(name, str) for name in names):
            raise UsageError(f'plot takes names, as in plot("loss", "val/*"), but got {names!r}.')
        if rank is not None and rank not in (ranks := self._reader.ranks()):
            raise UsageError(f"rank takes one of this run's, {ranks}, but got {rank!r}.")
        return plot(self._reader, names, signal, statistic, parse_steps(steps), rank)

    def sql(self, query: str) -> pa.Table:
        """Run a DuckDB query over the run. No DuckDB extension is downloaded.

        Args:
            query: SQL over the views `metrics`, `stats` (both modes), `timings` and `findings`.
                Rows are unordered unless it has `order by`.

        Returns:
            The query's result as a table.

        Raises:
            UsageError: The query fails.

        Example:
            ```python
            recording.sql("select name, max(max) as peak from stats group by name")
            ```
        """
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
        return self._graphs.of(self._opened, rank)

    def _rows(
        self, table: str, labels: LabelFilter, steps: StepSet, ranks: set[int] | None
    ) -> pa.RecordBatch:
        return labels.narrow(self._reader.rows(table, steps, ranks, labels.keep))
