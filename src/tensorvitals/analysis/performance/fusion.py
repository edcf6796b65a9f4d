"""Estimates the time saved by fusing ops, or by running independent branches in parallel."""

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from tensorvitals.analysis.performance import groups, op_graph
from tensorvitals.analysis.performance.advice import Advice
from tensorvitals.analysis.performance.op_graph import Op, Peaks, runs_kernel, short_name
from tensorvitals.core.module_names import lineage
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.store.format.profiles import StoredProfile

_SHOWN = 20
_WITH_RECIPE = 5
_ADVISED = 3
_MIN_GAIN = 0.01
_FLOPS_PER_ELEMENT = 100  # matmul FLOPs that occupy a worker as long as one element does


@dataclass(frozen=True, kw_only=True)
class CompileTrial:
    """The measured time of one call of a group, eager and compiled, and the saving per step.

    `failure` says why, if the group could not be measured.
    """

    eager_seconds: float | None = None
    compiled_seconds: float | None = None
    saved_seconds: float | None = None  # negative if compiling made it slower
    gain: float | None = None
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class FusionGroup:
    """Ops that could be one kernel, over all their occurrences. Figures are per step."""

    ops: list[str]  # without the reshapes between them
    pattern: str
    phase: str
    modules: list[str]  # the innermost module that holds each occurrence
    source: str | None
    count: float
    saved_bytes: int
    saved_launches: int
    seconds: float | None  # measured
    saved_seconds: float
    gain: float | None  # as a fraction of the step
    trial: CompileTrial | None = None
    recipe: dict[str, Any] | None = field(default=None, repr=False)  # what `verify` rebuilds


@dataclass(frozen=True, kw_only=True)
class Branches:
    """Chains of forward ops that do not depend on each other."""

    starts: list[str]  # the module in which each begins
    source: str | None
    count: float
    saved_seconds: float
    gain: float | None


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """The candidates for fusion and for parallel branches in one profile."""

    groups: list[FusionGroup]  # the best first
    branches: list[Branches]
    peaks: Peaks
    step_seconds: float | None


def summarize(profiles: list[StoredProfile]) -> Fusion | None:
    graph, times = op_graph.sections(profiles)
    with op_graph.damage_as_read_error():
        return None if graph is None or "not_traced" in graph else of_graph(graph, times)


def of_graph(graph: dict[str, Any], times: dict[str, Any] | None = None) -> Fusion:
    estimator = _Estimator(graph, times)
    ops = graph["ops"]
    like_groups = defaultdict(list)
    like_branches = defaultdict(list)
    for group in groups.fusable_groups(ops):
        like_groups[estimator.likeness(group)].append(group)
    for chains in groups.branches(graph):
        like_branches[tuple(map(estimator.likeness, chains))].append(chains)
    found = sorted(map(estimator.group, like_groups.values()), key=lambda one: -one.saved_seconds)
    found[_WITH_RECIPE:] = [dataclasses.replace(one, recipe=None) for one in found[_WITH_RECIPE:]]
    forks = sorted(map(estimator.branches, like_branches.values()), key=lambda b: -b.saved_seconds)
    return Fusion(
        groups=found[:_SHOWN],
        branches=forks[:_SHOWN],
        peaks=estimator.peaks,
        step_seconds=estimator.step,
    )


class _Estimator:
    """Estimates savings from the op graph, the machine's peaks and any measured times."""

    def __init__(self, graph: dict[str, Any], times: dict[str, Any] | None) -> None:
        self.peaks = Peaks(**graph["peaks"])
        self.step: float | None = times["step_seconds"] if times else None
        self._graph = graph
        self._ops = graph["ops"]
        self._tensors = graph["tensors"]
        self._users = groups.users_of(self._ops)
        self._seconds = op_graph.op_seconds(self._ops, self.peaks, times)

    def likeness(self, indices: list[int]) -> tuple[object, ...]:
        """Return a key that is equal for groups with the same ops and input shapes."""
        return tuple(
            (op["op"], op["phase"], *(str(self._tensors[at]["shape"]) for at in op["inputs"]))
            for op in self._kernels(indices)
        )

    def group(self, alike: list[list[int]]) -> FusionGroup:
        first = alike[0]
        peaks = self.peaks
        kernels = self._kernels(first)
        count = sum(self._ops[group[0]]["runs"] for group in alike)
        taken, given, moved = groups.border(first, self._graph, self._users)
        saved_bytes = max(sum(op["bytes"] for op in kernels) - moved, 0) * count
        saved_launches = (len(kernels) - 1) * count
        saved = saved_bytes / peaks.bytes_per_second + saved_launches * peaks.launch_seconds
        seconds = None
        if self.step:
            seconds = sum(self._seconds[at] * self._ops[at]["runs"] for g in alike for at in g)
            # Cap the saving by the measured time, as the fused kernel still has work to do.
            left = (moved / peaks.bytes_per_second + peaks.launch_seconds) * count
            saved = min(saved, seconds * saved / (saved + left))
        patterns = {op["pattern"] for op in kernels}
        return FusionGroup(
            ops=[short_name(op) for op in kernels],
            pattern=next((p for p in ("reduce", "broadcast") if p in patterns), "elementwise"),
            phase=kernels[0]["phase"],
            modules=list(dict.fromkeys(_common_module(self._kernels(group)) for group in alike)),
            source=next((op["source"] for op in kernels if op["source"]), None),
            count=count,
            saved_bytes=round(saved_bytes),
            saved_launches=round(saved_launches),
            seconds=seconds,
            saved_seconds=saved,
            gain=saved / self.step if self.step else None,
            recipe={
                "inputs": [self._tensors[at] | {"index": at} for at in taken],
                "ops": [
                    {key: self._ops[at][key] for key in ("op", "args", "kwargs", "outputs")}
                    for at in first
                ],
                "outputs": given,
            },
        )

    def branches(self, alike: list[list[list[int]]]) -> Branches:
        heads = [self._ops[chain[0]] for chain in alike[0]]
        runs = [self._ops[chains[0][0]]["runs"] for chains in alike]
        saved = sum(n * self._overlap(chains) for n, chains in zip(runs, alike, strict=True))
        return Branches(
            starts=[op["module"] for op in heads],
            source=heads[0]["source"],
            count=sum(runs),
            saved_seconds=saved,
            gain=saved / self.step if self.step else None,
        )

    def _overlap(self, chains: list[list[int]]) -> float:
        """Return the seconds saved by running the chains in parallel.

        Together they take as long as the longest chain, or as their total work, if that is more.
        """
        lengths = [sum(self._seconds[index] for index in chain) for chain in chains]
        busy = sum(self._busy_seconds(index) for chain in chains for index in chain)
        saved = sum(lengths) - max(*lengths, busy)
        return saved if saved > 1e-9 else 0.0

    def _busy_seconds(self, index: int) -> float:
        op = self._ops[index]
        peaks = self.peaks
        seconds = self._seconds[index]
        sizes = (math.prod(self._tensors[at]["shape"]) for at in op["outputs"] + op["inputs"])
        work = max([*sizes, op["flops"] / _FLOPS_PER_ELEMENT])
        filled = min(math.ceil(work / peaks.grain) / peaks.workers, 1)
        # Only kernel time overlaps. The rest of the op's time is on the host, and stays serial.
        kernel = min(peaks.least_seconds(op) / filled, seconds) if filled else 0
        return float(seconds - kernel * (1 - filled))

    def _kernels(self, indices: list[int]) -> list[Op]:
        return [self._ops[index] for index in indices if runs_kernel(self._ops[index])]


def _common_module(ops: list[Op]) -> str:
    lineages = [set(lineage(op["module"])) for op in ops]
    return max(set.intersection(*lineages), key=len)


def label(group: FusionGroup) -> str:
    if len(group.ops) <= 3:
        return " + ".join(group.ops)
    kinds = list(dict.fromkeys(group.ops))
    return f"{len(group.ops)} ops ({', '.join(kinds[:3])}{', …' * (len(kinds) > 3)})"


def place(module: str, source: str | None) -> str:
    return module_label(module) + (f" ({PurePath(source).name})" if source else "")


def advice(fusion: Fusion) -> list[Advice]:
    """Advise on the best groups and branches. A measured gain overrides the estimate."""
    found = []
    for group in fusion.groups:
        gain = group.gain
        seen = "could be one kernel"
        is_measured = False
        if (trial := group.trial) and trial.eager_seconds and trial.compiled_seconds:
            gain = trial.gain
            is_measured = True
            seen = f"ran {trial.eager_seconds / trial.compiled_seconds:.1f} times as fast compiled"
        if gain is None or gain < _MIN_GAIN:
            continue
        others = f" and {len(group.modules) - 1} like it" if len(group.modules) > 1 else ""
        where = place(group.modules[0], group.source)
        found.append(
            Advice(
                kind="fusion",
                message=f"In the {group.phase} of {where}{others}, {label(group)} {seen}.",
                action=f"Put {'these modules' if others else place(group.modules[0], None)} "
                "under torch.compile.",
                gain=gain,
                basis="measured" if is_measured else "estimated",
            )
        )
    found = sorted(found, key=lambda one: -(one.gain or 0))[:_ADVISED]
    for fork in fusion.branches[:1]:
        if fork.gain and fork.gain >= _MIN_GAIN:
            found.append(
                Advice(
                    kind="branches",
                    message=f"{len(fork.starts)} branches from "
                    f"{place(fork.starts[0], fork.source)} do not depend on each other, "
                    "and each leaves part of the machine idle.",
                    action="Join them into one wider op, or on a GPU give each a stream.",
                    gain=fork.gain,
                )
            )
    return found
