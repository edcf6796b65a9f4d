"""`diff`: compares two runs and assembles the result."""

import os
from collections.abc import Mapping

from tensorvitals.analysis.diff import growth
from tensorvitals.analysis.diff.cause import DivergenceContext, explain
from tensorvitals.analysis.diff.gap_map import GapMap
from tensorvitals.analysis.diff.metrics import MetricScan
from tensorvitals.analysis.diff.names import NameMatcher
from tensorvitals.analysis.diff.pairing import Readers
from tensorvitals.analysis.diff.result import Compared, Diff, Difference, span
from tensorvitals.analysis.diff.settings import differing_settings
from tensorvitals.analysis.diff.tensors import FirstDivergence, TensorScan
from tensorvitals.analysis.diff.tolerance import Tolerance
from tensorvitals.analysis.open_path import open_reader
from tensorvitals.analysis.recording import Recording
from tensorvitals.analysis.report import coverage_gaps
from tensorvitals.core.errors import UsageError
from tensorvitals.core.metric_roles import is_objective
from tensorvitals.core.records import UPDATE_EXTREMES

RunChoice = str | os.PathLike[str] | Recording

_MARGIN = 32  # steps, since it takes several to tell a tensor of integers from one of large floats


def diff(
    a: RunChoice,
    b: RunChoice,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    rename: Mapping[str, str] | None = None,
) -> Diff:
    """Find the first step, and the first tensor in it, where two runs diverge.

    Tensors are compared bit for bit by their fingerprints, unless `rtol` or `atol` is given. A
    statistic may then move by `atol + rtol * size`, where the size is the largest magnitude for
    `min` and `max` and the rms for the others. Integer tensors still compare by bits. Where both
    runs dumped a tensor, its values decide. Only steps that both runs have are compared.

    Args:
        a: A run, a log, a folder of runs (meaning its latest), or a `Recording`.
        b: The run to compare it with.
        rtol: The gap allowed, relative to the tensor's size.
        atol: The absolute gap allowed.
        rename: Maps names in `a` to names in `b`. A key is a metric, or a layer with everything
            under it. Other layers match by name, then by position, type and shape.

    Returns:
        A `Diff`. Its `first` is None both for runs that agree and for runs with nothing in common,
        so test `verdict == "identical"` to prove that a run is reproducible.

    Raises:
        ReadError: There is no run or log at one of the paths.
        UsageError: A tolerance is not a finite number from 0 up, or `rename` has an unknown key.

    Example:
        ```python
        result = vitals.diff("vitals/baseline", "vitals/refactor", rename={"enc": "encoder"})
        assert result.verdict == "identical", result
        ```
    """
    Tolerance.of(rtol, atol)  # validate before any file is read
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(
        isinstance(name, str) for entry in rename.items() for name in entry
    ):
        raise UsageError(f"rename takes a dict such as {{'enc': 'encoder'}}, not {rename!r}.")
    left, right = (open_reader(one.path if isinstance(one, Recording) else one) for one in (a, b))
    return compare((left, right), rtol, atol, rename)


def compare(
    readers: Readers,
    rtol: float | None,
    atol: float | None,
    rename: Mapping[str, str],
    gap_map: GapMap | None = None,
) -> Diff:
    """Compare two open runs, filling in `gap_map` if it is given."""
    left, right = readers
    tolerance = Tolerance.of(rtol, atol)
    manifests = (left.manifest(), right.manifest())
    names = NameMatcher(*manifests, rename)
    compared = Compared()
    tensors = TensorScan(readers, names, tolerance, compared, gap_map)
    metrics = MetricScan(readers, names, tolerance, compared)
    unknown = [key for key in names.unknown() if not (tensors.pairing.has(key) or metrics.has(key))]
    if unknown and (compared.tensors or compared.metric_values or manifests[0].get("modules")):
        raise UsageError(
            f"rename has {unknown[0]!r}, which is not a layer or metric of {left.path}. "
            "Its keys are names in the first run, and its values names in the second."
        )

    found = tensors.first
    first = _earliest(found, [one for one in metrics.firsts if metrics.decides(one.name)])
    cause = None
    explanation: list[str] = []
    if first is not None:
        context = DivergenceContext(
            readers,
            names,
            tensors.signals,
            metrics.firsts,
            tolerance.is_exact,
            list(tensors.tolerated.values()),
        )
        cause, explanation = explain(context, first, found)
        explanation += _caveats(first, tensors.first_in_values)
    verdict, summary = _verdict(first, compared, tolerance, left.world_size() > 1)
    return Diff(
        a=str(left.path),
        b=str(right.path),
        rtol=None if rtol is None else tolerance.rtol,
        atol=None if atol is None else tolerance.atol,
        verdict=verdict,
        summary=summary,
        first=first,
        first_in_values=tensors.first_in_values,
        cause=cause,
        explanation=explanation,
        growth=growth.over_ranks(tensors.growths if found else metrics.growths),
        metrics=metrics.firsts,
        settings=differing_settings(*manifests),
        renamed=names.renamed,
        only_in_a=tensors.pairing.only_in(0) + metrics.only_in(0),
        only_in_b=tensors.pairing.only_in(1) + metrics.only_in(1),
        compared=compared,
        limits=_limits(readers, tensors, compared),
    )


def fill_map(readers: Readers, rtol: float | None, atol: float | None, gap_map: GapMap) -> None:
    """Compare only the tensors, and only around the steps that the map covers."""
    names = NameMatcher(readers[0].manifest(), readers[1].manifest(), {})
    steps = range(gap_map.first_step - _MARGIN, gap_map.last_step + _MARGIN + 1)
    TensorScan(readers, names, Tolerance.of(rtol, atol), Compared(), gap_map, steps)


def _earliest(found: FirstDivergence | None, metrics: list[Difference]) -> Difference | None:
    """Return the first difference: the tensor's, unless a metric shows one earlier.

    A metric wins only at a step where no tensor was compared, or if it is the objective.
    """
    if found is None:
        return metrics[0] if metrics else None
    for metric in metrics:
        is_unseen = found.agreed_at is None or metric.step > found.agreed_at
        if metric.step < found.difference.step and (is_unseen or is_objective(metric.name)):
            return metric
    return found.difference


def _caveats(first: Difference, in_values: Difference | None) -> list[str]:
    lines = []
    if first.a.get("count") != first.b.get("count"):
        lines.append(f"It has {first.a['count']:,} values in A and {first.b['count']:,} in B.")
    elif first.a.get("calls") != first.b.get("calls") and first.rank is not None:
        lines.append(f"It comes in {first.a['calls']} calls in A and {first.b['calls']} in B.")
    if first.evidence == "fingerprint":
        if not first.dtypes:
            lines.append(
                "Its statistics agree: a tiny change, or equal values in another order, dtype or "
                "memory layout. Dumps of both runs would tell."
            )
        lines.append(
            f"Values are first seen to differ at step {in_values.step}, in {in_values.label}."
            if in_values
            else "No other evidence shows that values differ."
        )
    return lines


def _verdict(
    first: Difference | None, compared: Compared, tolerance: Tolerance, has_ranks: bool
) -> tuple[str, str]:
    if first is not None:
        rank = f" on rank {first.rank}" if has_ranks and first.rank is not None else ""
        what = "The bits first differ" if first.evidence == "fingerprint" else "The runs diverge"
        return "different", f"{what} at {span(first.step, first.last_step)}{rank}, in {first.label}"
    if compared.first_step is None or compared.last_step is None:
        return "incomparable", "Nothing could be compared: no step has a tensor or metric in both"
    amounts = ((compared.tensors, "tensors"), (compared.metric_values, "metric values"))
    extent = " and ".join(f"{count:,} {noun}" for count, noun in amounts if count)
    extent += f" of {span(compared.first_step, compared.last_step)}"
    if not tolerance.is_exact:
        return "close", f"Within rtol={tolerance.rtol:g}, atol={tolerance.atol:g} in {extent}"
    if compared.by_statistics:
        return "close", f"No difference in {extent}, though not all could be compared bit for bit"
    return "identical", f"Identical in {extent}"


def _limits(readers: Readers, tensors: TensorScan, compared: Compared) -> list[str]:
    lines = [f"{remark} ({count:,} tensors)." for remark, count in tensors.remarks.items()]
    if readers[0].path.resolve() == readers[1].path.resolve():
        lines.append("A and B are the same run. A folder of runs stands for its latest.")
    if compared.metric_values and not compared.tensors:
        lines.append("Only metrics were compared: the runs have no tensor in common.")
    extents = [(reader.first_step(), reader.last_step()) for reader in readers]
    if extents[0] != extents[1]:
        a, b = ("no steps" if last is None else span(first, last) for first, last in extents)
        lines.append(f"A has {a} and B has {b}; only steps that both have were compared.")
    unwatched = {gap["name"] for reader in readers for gap in coverage_gaps(reader)}
    unwatched.discard(UPDATE_EXTREMES)
    if compared.tensors and unwatched:
        lines.append(f"Layers not fully recorded: {len(unwatched):,}. The runs' reports list them.")
    for side, (letter, reader) in enumerate(zip("AB", readers, strict=True)):
        if count := tensors.pairing.unpaired_rows[side]:
            lines.append(f"{count:,} tensors of {letter} have no counterpart in their step.")
        if absent := sorted(set(range(reader.world_size())) - set(reader.ranks())):
            lines.append(f"{letter} has no records of rank {', '.join(map(str, absent))}.")
        if reader.events("gap"):
            lines.append(f"{letter} dropped records while it ran.")
        if reader.damage:
            lines.append(f"{letter} has damaged files: {', '.join(reader.damage)}.")
    return lines
