"""Reports mistakes in the training loop, which capture records as facts."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.module_names import is_within
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.layer_rule import ALWAYS, NEVER, Candidate, LayerRule, also_affected
from tensorvitals.rules.engine.rule import Rule


class StaleGradient(Rule):
    """Reports gradients that are not cleared between optimizer steps.

    Args:
        steps: The total number of updates that must have used uncleared gradients.
    """

    kind = "stale_gradient"
    steps: int = 5

    def prepare(self) -> None:
        self._is_reported = False

    def check(self, block: Block) -> Iterator[Finding]:
        for fact in block.facts:
            seen = fact.data
            if fact.kind == "stale_gradients" and seen["updates"] >= self.steps:
                if not self._is_reported:
                    yield self.finding(
                        step=seen["since"],
                        where="",
                        message=f"Gradients are not cleared, from step {seen['since']}\n"
                        f"In {seen['updates']} steps (limit {self.steps}), backward added to "
                        f"gradients that {seen['optimizer']} had already applied.",
                        advice="call optimizer.zero_grad() after each optimizer.step().",
                    )
                self._is_reported = True


class WrongMode(LayerRule):
    """Reports a module with dropout or running statistics that is trained in eval mode.

    Args:
        steps: The number of steps for which the module must stay in eval mode. Modes are read every
            8 steps.
    """

    kind = "wrong_mode"
    steps: int = 10

    def prepare(self) -> None:
        self._parts: dict[str, tuple[int, dict[str, Any]]] = {}  # with the step it began in
        self._checked: set[tuple[str, int]] = set()
        self._validations = np.zeros(0, np.int64)  # the latest steps with a no_grad forward

    def check(self, block: Block) -> Iterator[Finding]:
        self._waiting += self._candidates_of_modes(block)  # also where no layer was read
        return super().check(block)

    def candidates(self, block: Block) -> tuple[()]:
        return ()

    def _candidates_of_modes(self, block: Block) -> Iterator[Candidate]:
        validated = block.steps[block.stats("output", "eval").present.any(1)]
        self._validations = np.concatenate([self._validations[-100:], validated])
        for fact in block.facts:
            if fact.kind == "modes":
                yield from self._overdue(block, fact.step - 1)
                if (step := fact.data.get("validated_at")) is not None:
                    self._validations = np.append(self._validations, step)
                self._parts = {
                    part["name"]: (self._parts.get(part["name"], (fact.step,))[0], part)
                    for part in fact.data["parts"]
                }
        yield from self._overdue(block, block.last)

    def _overdue(self, block: Block, now: int) -> Iterator[Candidate]:
        for name, (since, part) in self._parts.items():
            if now - since + 1 >= self.steps and (name, since) not in self._checked:
                self._checked.add((name, since))
                dropouts, norms = self._in_training(block, name, part)
                if dropouts or norms:
                    yield self._describe(block, name, since, dropouts, norms)

    def _in_training(self, block: Block, name: str, part: Any) -> tuple[list[str], list[str]]:
        """Return the dropouts and norms, except those frozen or before every trained layer."""
        parameters = block.model.parameters
        trained = {n for n, p in parameters.items() if p.trainable and is_within(n, name)}
        if block.model.optimizers:
            trained = {n for n in trained if parameters[n].group is not None}
        flowing = set(block.stats("output_grad").names) if trained else set()
        dropouts, norms = (
            [layer for layer in part[role] if layer in flowing and self.covers(layer)]
            for role in ("dropout", "norm")
        )
        weights = {layer: f"{layer}.weight" for layer in norms}
        return dropouts, [n for n, w in weights.items() if w in trained or w not in parameters]

    def _describe(
        self, block: Block, name: str, since: int, dropouts: list[str], norms: list[str]
    ) -> Candidate:
        # Modes are read only every few steps, so the validation may be a few steps earlier.
        lag = since - self._validations
        was_validated = bool(((lag >= 0) & (lag <= 8)).any())
        has_unused = layer_predicates.has_unused_statistics(block, norms)
        is_accident = was_validated or (not name and (bool(dropouts) or has_unused))
        if block.progress.is_rl:  # a policy is best trained just as it acts, without dropout
            is_accident = bool(norms) and has_unused
        effects = ["dropout is off"] * bool(dropouts)
        effects += ["running statistics are not updated"] * bool(norms)
        first = [*dropouts, *norms][0]
        return self.candidate(
            ALWAYS if is_accident else NEVER,
            since,
            name,
            f"Training {module_label(name)} in eval mode, from step {since}",
            f"For {self.steps} steps or more, {' and '.join(effects)}."
            + (" It began after a validation pass." if was_validated else ""),
            f"This affects {first}. {also_affected([*dropouts, *norms], first)}",
            "call model.train() before training, and again after each validation.",
        )
