"""What each module costs, and how near it comes to the machine's peaks."""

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
    """A module with all that is inside it. The last three are None outside a deep profile."""

    name: str
    type: str
    is_leaf: bool
    parameters: int
    forward_flops: int
    backward_flops: int
    forward_bytes: int  # read and written
    backward_bytes: int
    activation_bytes: int  # kept for backward
    seconds: float | None = None  # forward and backward, a step
    bound: Literal["compute", "memory"] | None = None
    share_of_peak: float | None = None  # the least time that the peaks allow, over `seconds`


@dataclass(frozen=True, kw_only=True, repr=False)
class Costs:
    """`costs["blocks.0"]` is one module, and `costs[""]` the whole model."""

    modules: list[ModuleCost]
    from_shapes: bool = True  # or else a copy had to be run with values
    peaks: Peaks | None = None
    step_seconds: float | None = None
    not_traced: str | None = None  # why there are no modules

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
        """Numbered neighbours that cost the same are shown once."""
        shown: dict[str, ModuleCost] = {}
        copies: Counter[str] = Counter()
        last: dict[str, ModuleCost] = {}  # by parent
        for module in self.modules:
            parent, _, own = module.name.rpartition(".")
            if module.name and parent not in shown:
                continue
            twin = last.get(parent)
            if not (own.isdigit() and twin and dataclasses.replace(module, name=twin.name) == twin):
                twin = last[parent] = shown[module.name] = module
            copies[twin.name] += 1
        return [(module, copies[name]) for name, module in shown.items()]


def scaled(value: float, unit: str = "") -> str:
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
    """Name the layer of matrix products that is furthest, in seconds, from what its size allows."""
    step = costs.step_seconds
    peaks = costs.peaks
    if not step or peaks is None:
        return []
    slow = [
        (module.seconds * (1 - module.share_of_peak) / step, module)
        for module in costs.modules
        if module.is_leaf and module.bound == "compute" and module.seconds and module.share_of_peak
        if module.share_of_peak < _FAR_BELOW_PEAK
        # A small layer's time is all overhead, which is no fault of its shapes.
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
