"""The rules' description of the model, built from facts."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tensorvitals.core.module_names import is_within, lineage, owner
from tensorvitals.core.records import CADENCE, PROBES, SIGNALS, Fact


class ParameterInfo(NamedTuple):
    """One row of a `parameters` fact."""

    name: str
    dtype: str
    dimensions: int
    trainable: bool
    group: str | None  # as in the name of its learning rate; None if no optimizer holds it
    eps: float | None  # its optimizer's, if that divides by the size of the gradient


class ModelInfo:
    """The model's modules, parameters and optimizers. `version` increases at every change."""

    def __init__(self) -> None:
        self.types: dict[str, str] = {}  # each module's nearest class that is torch's own
        self.parameters: dict[str, ParameterInfo] = {}
        self.optimizers = 0
        self.signals: tuple[str, ...] = SIGNALS  # the built-in ones, and those of the probes
        self.foreign_tensors = 0  # tensors that an optimizer holds and the model does not
        self.has_master_weights = False  # those tensors are trained in place of the model's
        self.once_frozen: set[str] = set()
        self.half_outputs: set[str] = set()  # modules whose output is float16
        self.ends_in: dict[str, str] = {}  # "tanh" or "sigmoid", by the module that ends in it
        self.feeds: dict[str, str] = {}  # "tanh", "sigmoid" or "attention", by the preceding module
        self.gates: set[str] = set()  # modules whose sigmoid output multiplies something
        self.sharded: set[str] = set()  # parameters of which this rank holds only a shard
        self.changed_at: int | None = None  # the last step in which modules were added or removed
        self.retyped_at = 0  # the last step in which a module was replaced by another type
        self.is_sampled = False  # some steps have only the weights' gradients
        self.version = 0

    @property
    def is_watched(self) -> bool:
        """Whether there is a model. If not, the run has only what it logs."""
        return bool(self.types or self.parameters)

    def update(self, fact: Fact) -> None:
        data = fact.data
        if fact.kind == "modules":
            if self.types:
                self.changed_at = fact.step
            if any(self.types.get(name, kind) != kind for name, kind in data["types"].items()):
                self.retyped_at = fact.step
            self.types = data["types"]
        elif fact.kind == "parameters":
            self.parameters = {row[0]: ParameterInfo(*row) for row in data["parameters"]}
            self.optimizers = data["optimizers"]
            self.foreign_tensors = data["strays"]
            self.once_frozen.update(p.name for p in self.parameters.values() if not p.trainable)
        elif fact.kind == "master_weights":
            self.has_master_weights = True
        elif fact.kind == "wiring":
            self.half_outputs = set(data["float16"])
            self.gates = set(data["gates"])
            self.ends_in = data["gives"]
            self.feeds = data["feeds"]
        elif fact.kind == PROBES:
            self.signals = (*SIGNALS, *data["signals"])
        elif fact.kind == CADENCE:
            self.is_sampled = True
        elif fact.kind == "placement":
            self.sharded = set(data["shards"])
        else:
            return
        self.version += 1

    def parts(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Group parameters by module where they are all its trainable ones. Others stay single."""
        names = list(names)
        trainable = {name for name, p in self.parameters.items() if p.trainable}.union(names)
        total = Counter(above for name in trainable for above in lineage(name))
        chosen = Counter(above for name in names for above in lineage(name))
        groups: dict[str, list[str]] = {}
        for name in names:
            widest = [above for above in lineage(name) if chosen[above] == total[above]][-1]
            groups.setdefault(widest, []).append(name)
        return {_innermost(group, widest): group for widest, group in groups.items()}


def _innermost(names: list[str], widest: str) -> str:
    if names == [widest]:
        return widest
    return next(m for m in lineage(owner(names[0])) if all(is_within(n, m) for n in names))
