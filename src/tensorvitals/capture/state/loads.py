"""Reports what each `load_state_dict` matched, and emits `on_state_loaded`."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from tensorvitals.capture.listener import Listeners, StepListener
from tensorvitals.capture.model_index import ModelIndex, inner_module, join
from tensorvitals.capture.protocols import Sink
from tensorvitals.capture.state import load_log
from tensorvitals.capture.state.load_log import Load, written_since
from tensorvitals.capture.step import Step
from tensorvitals.core.checks import checked, not_applicable
from tensorvitals.core.module_names import is_within
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import counted

_MAX_FACTS = 32  # of complete loads, and as many of incomplete ones
_MAX_LOADS_A_FACT = 64


class LoadTracker(StepListener):
    """Reads the loads into the model and its optimizers, as the step after them begins.

    Attributes:
        modules: The loads into modules since the previous step, each with the module's name.
        has_loaded_optimizer: Whether an optimizer's state was loaded since the previous step.
        optimizer_is_due: Whether one has been loaded since this step began.
    """

    def __init__(self, model_index: ModelIndex, sink: Sink, listeners: Listeners) -> None:
        self.modules: list[tuple[str, Load]] = []
        self.has_loaded_optimizer = False
        self._model_index = model_index
        self._sink = sink
        self._listeners = listeners
        self._has_begun = False
        self._is_due = True
        self.optimizer_is_due = False
        self._facts = {True: 0, False: 0}  # by whether the loads were complete

    def module_loaded(self) -> None:
        self._is_due = True

    def optimizer_loaded(self, optimizer: Optimizer) -> None:
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if not held.isdisjoint(map(id, self._model_index.model.parameters())):
            self._is_due = True
            self.optimizer_is_due = True

    @property
    def is_swap(self) -> bool:
        """Whether the latest loads put other weights in and back out, as to validate an average."""
        modules = [where for where, _ in self.modules]
        return len(set(modules)) < len(modules) and not self.has_loaded_optimizer

    def filled(self, names: list[str]) -> set[str]:
        """Return those of the model's tensors that the latest loads filled, and nothing since."""
        filled: set[str] = set()
        for where, load in self.modules:
            if load.matched:
                missing = {join(where, key) for key in [*load.missing, *written_since(load)]}
                filled.update(n for n in names if is_within(n, where) and n not in missing)
        return filled

    def before_step(self, step: Step) -> None:
        if not self._is_due:
            return
        was_running = self._has_begun
        self._has_begun = True
        self._is_due = False
        self.has_loaded_optimizer = self.optimizer_is_due
        self.optimizer_is_due = False
        names = {id(layer.module): layer.name for layer in self._model_index.layers}
        taken = load_log.take(lambda module: id(_unwrapped(module)) in names)
        self.modules = [(names[id(_unwrapped(module))], load) for module, load in taken]
        if self.modules or self.has_loaded_optimizer:
            self._emit_fact(step, was_running)
            if was_running:
                self._listeners.on_state_loaded(step)
        elif not was_running:
            reason = "no load_state_dict was seen (before watch(), only `run` and `audit` see one)"
            self._sink.add_fact(not_applicable("state_not_loaded", step.number, "keys", reason))

    def _emit_fact(self, step: Step, was_running: bool) -> None:
        rejecting = [at for at, (_, load) in enumerate(self.modules) if _rejects(load)]
        self._facts[not rejecting] += 1
        count = self._facts[not rejecting]
        if count > _MAX_FACTS:
            return
        data = {
            "modules": len(self.modules),
            "optimizer": self.has_loaded_optimizer,
            "mid_run": was_running,
            "incomplete": [self._describe(at) for at in rejecting[:_MAX_LOADS_A_FACT]],
        }
        self._sink.add_fact(Fact("state_loaded", step.number, data))
        if self.modules and count == 1:
            matched = counted(sum(load.matched for _, load in self.modules), "key")
            unused = sum(len(load.unexpected) for _, load in self.modules)
            detail = f"load_state_dict matched {matched}, and left {unused:,} unused"
            self._sink.add_fact(checked("state_not_loaded", step.number, "keys", detail))

    def _describe(self, at: int) -> dict[str, Any]:
        where, load = self.modules[at]

        def matched_by(others: list[tuple[str, Load]]) -> int:
            return sum(
                other.matched
                for name, other in others
                if is_within(name, where) or is_within(where, name)
            )

        unused = set(load.unexpected).intersection(
            *(other.unexpected for _, other in self.modules if other.checkpoint == load.checkpoint)
        )
        return {
            "where": where,
            "source": load.source,
            "matched": load.matched,
            "missing": len(load.missing),
            "unexpected": len(load.unexpected),
            "renamed": load.renamed,
            "first_missing": load.missing[0],
            "first_unexpected": next(iter(load.unexpected), None),
            "matched_earlier": matched_by(self.modules[:at]),
            "matched_later": matched_by(self.modules[at + 1 :]),
            "matched_elsewhere": len(load.unexpected) - len(unused),
            "differs_by_prefix": _differs_by_prefix(load),
        }


def _rejects(load: Load) -> bool:
    """Return whether keys are missing for another reason than that the checkpoint is partial."""
    return bool(load.missing) and (bool(load.unexpected) or not load.matched)


def _differs_by_prefix(load: Load) -> bool:
    """Return whether the unused keys are the missing ones, but for a wrapper's name."""
    pairs = zip(sorted(load.missing), sorted(load.unexpected), strict=False)
    is_same_size = load.renamed == len(load.missing) == len(load.unexpected)
    return is_same_size and all(a.endswith(f".{b}") or b.endswith(f".{a}") for a, b in pairs)


def _unwrapped(module: nn.Module) -> nn.Module:
    while (inner := inner_module(module)) is not None:
        module = inner
    return module
