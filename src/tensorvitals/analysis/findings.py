"""A run's findings as a whole, and the rules that it was judged by."""

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from tensorvitals.analysis.rerun_rules import judge_rank
from tensorvitals.core.findings import Finding, ranked
from tensorvitals.core.utils.console import warn
from tensorvitals.distributed.compare_ranks import RankComparison, step_windows
from tensorvitals.distributed.dedupe_findings import dedupe_across_ranks, demote_straggler_effects
from tensorvitals.rules import Rule, defaults
from tensorvitals.store import RunReader

Changes = Mapping[str, bool | Mapping[str, Any]]

_WINDOWS_TO_READ = 8  # so that a long run opens quickly; `check` reads them all
_JUDGED: WeakKeyDictionary[RunReader, list[Finding]] = WeakKeyDictionary()


def findings_of(reader: RunReader) -> list[Finding]:
    """Return what was found, each cause once, and what only all the ranks together show."""
    found = _judged(reader) if reader.imported_from else reader.findings()
    if len(reader.ranks()) < 2:
        return ranked(found)
    comparison = RankComparison(rules_of(reader, quiet=True))
    kinds = {rule.kind for rule in comparison.rules}
    # No one process sees hosts that share no disk, nor the last steps of the others.
    compared = compare_ranks(reader, comparison.rules, _WINDOWS_TO_READ)
    live = [finding for finding in found if finding.kind in kinds]
    told = {(finding.kind, finding.advice) for finding in live}
    late = [finding for finding in compared if (finding.kind, finding.advice) not in told]
    own = dedupe_across_ranks((f for f in found if f.kind not in kinds), reader)
    return ranked(demote_straggler_effects([*own, *live, *late]))


def _judged(reader: RunReader) -> list[Finding]:
    """Another tool's log has no findings of its own. Its reader never changes, so once will do."""
    if reader not in _JUDGED:
        rules = defaults()
        _JUDGED[reader] = [f for rank in reader.ranks() for f in judge_rank(reader, rank, rules)]
    return _JUDGED[reader]


def compare_ranks(reader: RunReader, rules: Iterable[Rule], most: int | None) -> list[Finding]:
    is_over = reader.run_status()["state"] != "running"
    return RankComparison(rules).check_windows(reader, step_windows(reader), is_over, most)


def rules_of(reader: RunReader, changes: Changes | None = None, quiet: bool = False) -> list[Rule]:
    """Return the built-in rules with the settings that the run had, and then `changes`."""
    known = {rule.kind: rule.default_settings() for rule in defaults()}
    recorded = reader.manifest().get("rules")
    if not isinstance(recorded, dict):
        recorded = known
    settings: dict[str, Any] = dict.fromkeys(known, False)
    for kind, own in recorded.items():
        if kind in known and isinstance(own, dict):
            # A setting that this version does not have is passed over.
            settings[kind] = {k: v for k, v in own.items() if v != known[kind].get(k, v)}
        elif not quiet:
            warn(f"the run's rule {kind!r} is not built in, and is left out. The others are run.")
    for kind, change in (changes or {}).items():
        if isinstance(change, Mapping):
            change = {**(settings.get(kind) or {}), **change}
        settings[kind] = change
    return defaults(**settings)
