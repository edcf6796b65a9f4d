"""Shows where the time and memory of the latest deep profile went."""

import time

from rich.text import Text

from tensorvitals.analysis.performance.profiles import ModuleTime, OpTime, Profile, ProfileSummary
from tensorvitals.cli.output import columns, plain
from tensorvitals.core.utils.formatting import counted, short_name

_ROWS = 8
_NAME_WIDTH = 36
_PHASES = {"other": "outside the model"}


def render(summary: ProfileSummary) -> list[Text]:
    """Render the rank with the slow layer, or else the first rank."""
    slow = summary.slow_layer
    shown = next((one for one in summary.ranks if slow and one.rank == slow.rank), summary.ranks[0])
    lines = [plain(_heading(summary, shown))]
    if shown.predates_resume:
        lines.append(plain("It is from before the run was resumed.", "yellow"))
    if summary.missing_ranks:
        ranks = ", ".join(map(str, summary.missing_ranks[:8]))
        more = " and others" if len(summary.missing_ranks) > 8 else ""
        lines.append(plain(f"There is none from rank {ranks}{more}.", "yellow"))
    return [*lines, *_totals(shown), Text(), *_modules(shown), Text(), *_ops(shown)]


def _heading(summary: ProfileSummary, shown: Profile) -> str:
    first = shown.first_step
    last = shown.last_step
    steps = f"Step {first}" if first == last else f"Steps {first}–{last}"
    size = len(summary.ranks) + len(summary.missing_ranks)
    rank = f" of rank {shown.rank} ({size} ranks)" if size > 1 else ""
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(shown.started))
    since = f", {counted(summary.steps_since, 'step')} before the last" * bool(summary.steps_since)
    return f"{steps}{rank}, profiled at {when}{since}."


def _totals(profile: Profile) -> list[Text]:
    hooks = profile.phases["tensorvitals"]
    parts = ", ".join(
        f"{_PHASES.get(phase, phase)} {_ms(seconds)}"
        for phase, seconds in profile.phases.items()
        if seconds and phase != "tensorvitals"
    )
    kernels = "; in kernels" if profile.clock == "device" else ""
    return [
        plain(f"{_ms(profile.step_seconds)} ms a step{kernels}: {parts}."),
        plain(f"tensorvitals' own hooks take {_ms(hooks)} ms of it, charged to no module."),
        plain(
            f"{counted(profile.executions, 'execution')} of {counted(profile.distinct_ops, 'op')} "
            f"on {counted(profile.streams, 'stream')}, {_ms(profile.total_seconds)} ms in all."
        ),
    ]


def _modules(profile: Profile) -> list[Text]:
    def own(module: ModuleTime) -> float:
        return module.own_forward_seconds + module.own_backward_seconds

    titles = ("module", "own ms", "forward", "backward", "with children", "calls", "allocates MiB")
    rows = [
        (
            _name(module.name or "(model)"),
            *map(_ms, (own(module), module.own_forward_seconds, module.own_backward_seconds)),
            _ms(module.forward_seconds + module.backward_seconds),
            f"{module.calls:.4g}",
            _mib(module.own_forward_bytes + module.own_backward_bytes),
        )
        for module in sorted(profile.modules, key=own, reverse=True)
    ]
    return _table(titles, rows)


def _ops(profile: Profile) -> list[Text]:
    titles = ("op", "ms", "forward", "backward", "optimizer", "calls", "allocates MiB")
    return _table(titles, [_op(op) for op in profile.ops])


def _op(op: OpTime) -> tuple[str, ...]:
    seconds = op.forward_seconds, op.backward_seconds, op.optimizer_seconds
    size = op.forward_bytes + op.backward_bytes + op.optimizer_bytes + op.other_bytes
    total = sum(seconds) + op.other_seconds
    return _name(op.name), *map(_ms, (total, *seconds)), f"{op.calls:.4g}", _mib(size)


def _table(titles: tuple[str, ...], rows: list[tuple[str, ...]]) -> list[Text]:
    cells = [[plain(title, "dim") for title in titles]]
    cells += [list(map(plain, row)) for row in rows[:_ROWS]]
    rest = [plain(f"and {len(rows) - _ROWS:,} more", "dim")] if len(rows) > _ROWS else []
    return columns(cells, right=range(1, len(titles))) + rest if rows else []


def _name(name: str) -> str:
    return short_name(name, _NAME_WIDTH)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f}"


def _mib(size: float) -> str:
    return f"{size / 2**20:,.2f}"
