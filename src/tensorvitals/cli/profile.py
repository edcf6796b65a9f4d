import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorvitals.cli import output
from tensorvitals.cli.options import AsJson
from tensorvitals.core.errors import UsageError

if TYPE_CHECKING:
    from tensorvitals.analysis.performance.steps import StepTrace
    from tensorvitals.analysis.performance.summary import Performance
    from tensorvitals.store import RunSource

_PATH_HELP = "A run, a folder of runs (the latest is used), or MindSpore profiler output."
_NO_DEEP_PROFILE = (
    "needs a deep profile. Take one with run.profile(), or of a running job with --request 3."
)


def profile(
    path: Annotated[Path, typer.Argument(help=_PATH_HELP)] = Path("vitals"),
    request: Annotated[
        int | None,
        typer.Option(
            metavar="STEPS",
            help="First ask the running job to profile 1 to 100 steps, and wait for the result.",
        ),
    ] = None,
    verify: Annotated[
        bool,
        typer.Option(
            "--verify",
            help="Measure the three best fusions with torch.compile, for three minutes at most. "
            "Needs torch and the kind of device that was profiled.",
        ),
    ] = False,
    csv: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the time of each phase, for every step and rank."),
    ] = None,
    timeline: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the deep profile's timeline of all ranks, for Perfetto."
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Let --csv and --timeline replace existing files.")
    ] = False,
    split_shares: Annotated[
        str | None,
        typer.Option(
            metavar="20,30,50",
            help="Evaluate DDP buckets that hold these percentages of the gradient bytes, in the "
            "order that gradients become ready.",
        ),
    ] = None,
    split_indices: Annotated[
        str | None,
        typer.Option(
            metavar="20,35",
            help="Evaluate DDP buckets split at these gradients: the first 20 to be ready, the "
            "next 15, and the rest.",
        ),
    ] = None,
    project_ranks: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Project the step time to this many ranks. By default 8 and 64."
        ),
    ] = None,
    latency_ms: Annotated[
        float | None,
        typer.Option(
            help="The time of a tiny all-reduce between two ranks, in place of the fitted one."
        ),
    ] = None,
    bandwidth_gb_s: Annotated[
        float | None, typer.Option(help="The link's bandwidth in GB/s, in place of the fitted one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where time and memory go, and what to do about it.

    Starts with advice, then shows each rank's step time by phase and its memory. If the run has a
    deep profile, from run.profile() or --request, it adds time by module and op, cost against the
    machine's peaks, candidates for fusion, and advice on DDP's bucket_cap_mb.

    \b
    Examples:
      tensorvitals profile
      tensorvitals profile --request 3 --timeline trace.json
    """
    from tensorvitals.analysis.open_path import open_reader
    from tensorvitals.analysis.performance import steps, summary
    from tensorvitals.cli.job_requests import request_profile
    from tensorvitals.cli.render.profile.summary import render

    _check_outputs(path, [file for file in (csv, timeline) if file], force)
    if request is not None and not request_profile(path, request):
        return
    bucket_options = {
        "shares": split_shares,
        "indices": split_indices,
        "ranks": project_ranks,
        "latency_ms": latency_ms,
        "bandwidth_gb_s": bandwidth_gb_s,
    }
    if steps.is_mindspore(path):
        if verify or timeline or any(one is not None for one in bucket_options.values()):
            raise UsageError("For MindSpore's files, only the step trace is shown or exported.")
        trace = steps.trace_of_mindspore(path)
        found = summary.of_mindspore(path, trace)
    else:
        reader = open_reader(path, warn=False)  # damage is part of the summary
        found = summary.of_run(reader, **bucket_options)
        trace = steps.trace_of(reader) if csv else steps.StepTrace({})
    if verify:
        found = _verified(found)
    if timeline:
        _write_timeline(reader, timeline, force)
    if csv:
        _write_csv(trace, csv, force)
    if as_json:
        output.print_json(found)
    else:
        written = (output.plain(f"Wrote {file}") for file in (csv, timeline) if file)
        output.print_lines([*render(found), *written])


def _check_outputs(path: Path, files: list[Path], force: bool) -> None:
    """Validate the output paths before any job is asked, anything compiled, or a file written."""
    from tensorvitals.analysis.importers.mindspore.profiler import files_in

    taken = {os.path.realpath(file) for file in (path, *files_in(path))}
    for file in files:
        if (real := os.path.realpath(file)) in taken:
            raise UsageError(f"{file} is read or written already by this command. Give another.")
        if file.is_file() and not force:
            raise UsageError(f"{file} exists. Give another path, or --force to replace it.")
        taken.add(real)


def _verified(found: "Performance") -> "Performance":
    from tensorvitals.analysis.performance.summary import with_advice
    from tensorvitals.profiling.verify import verify

    if found.fusion is None:
        why = found.costs and found.costs.not_traced
        raise UsageError(f"There is no graph. {why}" if why else f"--verify {_NO_DEEP_PROFILE}")
    output.print_error("tensorvitals: compiling the best candidates, for three minutes at most")
    return with_advice(dataclasses.replace(found, fusion=verify(found.fusion)))


def _write_csv(trace: "StepTrace", path: Path, force: bool) -> None:
    from tensorvitals.analysis.exporters.files import new_file
    from tensorvitals.analysis.performance.steps import write_csv

    if not trace.timings:
        raise UsageError("No step was timed, so there is no step trace to write.")
    with new_file(path, force) as staging, staging.open("w", newline="") as file:
        write_csv(trace, file)


def _write_timeline(reader: "RunSource", path: Path, force: bool) -> None:
    from tensorvitals.analysis.exporters.files import new_file
    from tensorvitals.analysis.performance.profiles import latest
    from tensorvitals.analysis.performance.timeline import merged_timeline

    if not (stored := latest(reader)):
        raise UsageError(f"--timeline {_NO_DEEP_PROFILE}")
    with new_file(path, force) as staging:
        staging.write_bytes(merged_timeline(stored))
