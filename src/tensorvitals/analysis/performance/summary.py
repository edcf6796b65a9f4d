"""Combines all the analyses of time and memory, with the best advice first."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from tensorvitals.analysis.performance import buckets, costs, fusion, memory, profiles, steps
from tensorvitals.analysis.performance.advice import Advice, best_first
from tensorvitals.analysis.performance.buckets import BucketSummary
from tensorvitals.analysis.performance.costs import Costs
from tensorvitals.analysis.performance.fusion import Fusion
from tensorvitals.analysis.performance.memory import MemorySummary
from tensorvitals.analysis.performance.profiles import ProfileSummary
from tensorvitals.analysis.performance.steps import StepSummary
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils.permissions import permission_message
from tensorvitals.store import RunSource

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Performance:
    """What `tensorvitals profile` shows.

    A section is None if it has no data. The last four need a deep profile.
    """

    name: str
    advice: list[Advice] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why a section cannot be read
    steps: StepSummary | None = None
    memory: MemorySummary | None = None
    profile: ProfileSummary | None = None
    costs: Costs | None = None
    fusion: Fusion | None = None
    buckets: BucketSummary | None = None


def of_run(reader: RunSource, **bucket_options: Any) -> Performance:
    problems: list[str] = []

    def part(summarize: Callable[[], T]) -> T | None:
        try:
            return summarize()
        except ReadError as error:
            problems.append(str(error))
            return None

    stored = part(lambda: profiles.latest(reader)) or []
    found = Performance(
        name=reader.manifest()["name"],
        steps=part(lambda: steps.summarize(steps.trace_of(reader))),
        memory=part(lambda: memory.summarize_memory(reader)),
        profile=part(lambda: profiles.summarize(reader)),
        costs=part(lambda: costs.summarize(stored)),
        fusion=part(lambda: fusion.summarize(stored)),
        buckets=part(lambda: buckets.summarize(stored, **bucket_options)),
    )
    problems += (f"{file} is damaged: {why}." for file, why in reader.damage.items())
    problems += map(permission_message, sorted(reader.unreadable))
    return with_advice(replace(found, problems=list(dict.fromkeys(problems))))


def of_mindspore(path: Path, trace: steps.StepTrace) -> Performance:
    return with_advice(Performance(name=path.absolute().name, steps=steps.summarize(trace)))


def with_advice(found: Performance) -> Performance:
    advice = [
        *(steps.advice(found.steps) if found.steps else ()),
        *(memory.advice(found.memory) if found.memory else ()),
        *profiles.advice(found.profile),
        *(costs.advice(found.costs) if found.costs else ()),
        *(fusion.advice(found.fusion) if found.fusion else ()),
        *buckets.advice(found.buckets),
    ]
    return replace(found, advice=best_first(advice))
