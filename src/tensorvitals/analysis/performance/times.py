"""One rank's deep profile, as users read it. Seconds, bytes and calls are means for a step."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tensorvitals.store import RunReader
from tensorvitals.store.format.profiles import StoredProfile

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ModuleTime:
    """Bytes are those allocated, however soon they were freed. `own_` is without children."""

    name: str
    type: str
    calls: float
    forward_seconds: float
    backward_seconds: float
    forward_bytes: float
    backward_bytes: float
    own_forward_seconds: float
    own_backward_seconds: float
    own_forward_bytes: float
    own_backward_bytes: float
    slowest_op: str | None  # None if more time is spent outside ops than in any one
    likeness: str | None  # the same for modules that should take the same time
    each_step_seconds: list[float]
    each_step_python_seconds: list[float]  # its own, outside any op


@dataclass(frozen=True, kw_only=True)
class OpTime:
    """Without the ops that it calls."""

    name: str
    calls: float
    forward_seconds: float
    backward_seconds: float
    optimizer_seconds: float
    other_seconds: float
    forward_bytes: float
    backward_bytes: float
    optimizer_bytes: float
    other_bytes: float


@dataclass(frozen=True, kw_only=True)
class Profile:
    rank: int
    started: float  # seconds since 1970
    first_step: int
    last_step: int
    predates_resume: bool
    clock: str  # "host", or "device" where the times are those of a GPU's kernels
    step_seconds: float
    phases: dict[str, float]  # forward, backward, optimizer, other, evaluation and tensorvitals
    total_seconds: float  # in ops. This and the next three are of all the steps together
    streams: int
    distinct_ops: int
    executions: int
    modules: list[ModuleTime] = field(repr=False)  # in the model's order
    ops: list[OpTime] = field(repr=False)  # the slowest first


def profile_of(stored: StoredProfile, reader: RunReader) -> Profile:
    times = stored.section("times") or {}
    fields = times | times["summary"] | vars(stored)
    fields["predates_resume"] = any(one.number > stored.attempt for one in reader.attempts())
    fields["modules"] = [_known(ModuleTime, row) for row in times["modules"]]
    fields["ops"] = [_known(OpTime, row) for row in times["ops"]]
    return _known(Profile, fields)


def _known(kind: type[T], fields: dict[str, Any]) -> T:
    """A later version may have written more."""
    wanted = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{one.name: fields[one.name] for one in wanted})
