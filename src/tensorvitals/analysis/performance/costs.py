"""Computes each module's FLOPs and bytes, and how close it comes to the machine's peak rates."""

import dataclasses
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from tensorvitals.analysis.performance import op_graph
from tensorvitals.analysis.performance.advice import Advice
from tensorvitals.analysis.performance.op_graph import Peaks
from tensorvitals.core.module_names import lineage
from tensorvitals.store.format.profiles import StoredProfile

_COUNTS = (
    "parameters",
    "forward_flops",
    "backward_flops",
    "forward_bytes",
    "backward_bytes",
    "activation_bytes",
)
_FAR_BELOW_PEAK = 0.15
_MIN_LOST_FRACTION = 0.1


@dataclass(frozen=True, kw_only=True)
class ModuleCost:
    """The cost of a module, including its children, for one forward and backward.

    Attributes:
        name: The module's name. The model is `""`.
        type: The module's class name.
        is_leaf: Whether the module has no children.
        parameters: The number of parameter elements.
        forward_flops: Floating-point operations in forward.
        backward_flops: Floating-point operations in backward.
        forward_bytes: Bytes read and written in forward.
        backward_bytes: Bytes read and written in backward.
        activation_bytes: Bytes kept for backward.
        seconds: The measured time of forward and backward per step. This and the next two are None
            outside a deep profile.
        bound: Whether compute or memory bandwidth limits the module.
        share_of_peak: The shortest time that the machine's peaks allow, divided by `seconds`.
    """

    name: str
    type: str
    is_leaf: bool
    parameters: int
    forward_flops: int
    backward_flops: int
    forward_bytes: int
    backward_bytes: int
    activation_bytes: int
    seconds: float | None = None
    bound: Literal["compute", "memory"] | None = None
    share_of_peak: float | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Costs:
    """The cost of every module. `costs["blocks.0"]` is one module, and `costs[""]` the model.

    Attributes:
        modules: A `ModuleCost` for each module.
        from_shapes: True if shapes sufficed, and False if a copy had to run on real values.
        peaks: The machine's measured peak rates, in a deep profile.
        step_seconds: The measured step time, in a deep profile.
        not_traced: Why the model could not be traced, if `modules` is empty.
    """

    modules: list[ModuleCost]
    from_shapes: bool = True
    peaks: Peaks | None = None
    step_seconds: float | None = None
    not_traced: str | None = None

    def __getitem__(self, name: str) -> ModuleCost:
        return {module.name: module for module in self.modules}[name]

    def __repr__(self) -> str:
        if self.not_traced:
            return self.not_traced
        rows = [["module", "type", "weights", "FLOPs", "backward", "moved", "backward", "kept"]]
        for module, copies in self._folded():
            name = (module.name or "(model)") + (f" ×{copies}" if copies > 1 else "")
            sizes = (scaled(getattr(module, key), "B" * ("bytes" in key)) for key in _COUNTS)
            rows.append([name, module.type, *sizes])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(
                cell.ljust(width) if at < 2 else cell.rjust(width)
                for at, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in rows
        )

    def _folded(self) -> list[tuple[ModuleCost, int]]:
        """Return (module, copies), collapsing numbered siblings that cost the same."""
        shown: dict[str, ModuleCost] = {}
        copies: Counter[str] = Counter()
        last: dict[str, ModuleCost] = {}  # by parent
        for module in self.modules:
            parent, _, own = module.name.rpartition(".")
            if module.name and parent not in shown:
                continue
            twin = last.get(parent)
            if not (own.isdigit() and twin and dataclasses.replace(module, name=twin.name) == twin):
                twin = module
                last[parent] = module
                shown[module.name] = module
            copies[twin.name] += 1
        return [(module, copies[name]) for name, module in shown.items()]


def scaled(value: float, unit: str = "") -> str:
    """Format a value with an SI prefix, as in "1.5 GB"."""
    power = next((power for power in range(6) if abs(value) < 999.5 * 1000**power), 6)
    return f"{value / 1000**power:.3g} {' kMGTPE'[power].strip()}{unit}".strip()


def summarize(profiles: list[StoredProfile]) -> Costs | None:
    """Return the costs of a step on the first rank that has them."""
    graph, times = op_graph.sections(profiles)
    with op_graph.damage_as_read_error():
        return None if graph is None else of_graph(graph, times)


def of_graph(graph: dict[str, Any], times: dict[str, Any] | None = None) -> Costs:
    if "not_traced" in graph:
        return Costs(modules=[], not_traced=str(graph["not_traced"]))
    peaks = Peaks(**graph["peaks"]) if "peaks" in graph else None
    sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for module in graph["modules"]:
        for name in lineage(module["name"]):
            sums[name]["parameters"] += module["parameters"]
            sums[name]["activation_bytes"] += module["activation_bytes"]
    for op in graph["ops"]:
        parts = {f"{op['phase']}_{key}": op[key] for key in ("flops", "bytes")}
        if peaks:
            is_compute = peaks.compute_seconds(op) > peaks.memory_seconds(op)
            parts["compute" if is_compute else "memory"] = peaks.least_seconds(op)
        for name in lineage(op["module"]):
            for key, value in parts.items():
                sums[name][key] += value * op["runs"]
    parents = {name for module in graph["modules"] for name in list(lineage(module["name"]))[1:]}
    measured = op_graph.module_seconds(times)
    modules = []
    for module in graph["modules"]:
        name = module["name"]
        compute = sums[name]["compute"]
        memory = sums[name]["memory"]
        seconds = measured.get(name)
        least = compute + memory
        modules.append(
            ModuleCost(
                name=name,
                type=module["type"],
                is_leaf=name not in parents,
                seconds=seconds,
                bound=("compute" if compute > memory else "memory") if least else None,
                share_of_peak=least / seconds if least and seconds else None,
                **{key: round(sums[name][key]) for key in _COUNTS},
            )
        )
    return Costs(
        modules=modules,
        from_shapes=graph["from_shapes"],
        peaks=peaks,
        step_seconds=times["step_seconds"] if times else None,
    )


def advice(costs: Costs) -> list[Advice]:
    """Name the compute-bound layer that loses the most time against the machine's peak."""
    step = costs.step_seconds
    peaks = costs.peaks
    if not step or peaks is None:
        return []
    slow = [
        (module.seconds * (1 - module.share_of_peak) / step, module)
        for module in costs.modules
        if module.is_leaf and module.bound == "compute" and module.seconds and module.share_of_peak
        if module.share_of_peak < _FAR_BELOW_PEAK
        # A small layer's time is all launch overhead, which other shapes would not fix.
        and module.seconds * module.share_of_peak > 100 * peaks.launch_seconds
    ]
    lost, module = max(slow, key=lambda pair: pair[0], default=(0, None))
    if module is None or lost < _MIN_LOST_FRACTION:
        return []
    return [
        Advice(
            kind="below_peak",
            message=f"{module.name or 'The model'} is compute-bound, yet reaches "
            f"{module.share_of_peak:.0%} of this machine's {peaks.dtype} peak.",
            action="See its ops in the timeline. Narrow or odd sizes, strided inputs and "
            "denormal values all slow a matrix product.",
        )
    ]
