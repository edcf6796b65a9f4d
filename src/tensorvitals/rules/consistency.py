"""Reports computations that should agree and do not: across modes, calls and precisions."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import ClassVar

from tensorvitals.core.checks import DEVIATION, VALIDATION, Deviation
from tensorvitals.core.findings import Finding
from tensorvitals.core.metric_roles import is_validation
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import first_few
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.deviation_rule import DeviationRule, Problem
from tensorvitals.rules.engine.rule import ignores_losses


class EvalMismatch(DeviationRule):
    """Reports evaluation that does not compute what training does.

    Dropout that stays on in eval mode is a note until the script validates with one call for each
    batch, since Monte Carlo dropout makes several. Validation in training mode is reported once a
    validation metric is logged after it.
    """

    kind = "eval_mismatch"
    _problems: ClassVar = {
        "dropout": Problem(
            "Dropout stays on in eval mode",
            "Validation is then random, and worse than the model is.",
            "pass training=self.training to F.dropout, and a dropout_p of 0 to attention in eval "
            "mode. Create nn.Dropout in __init__.",
        ),
        "random_mask": Problem(
            "A random mask is applied in eval mode",
            "It is not rescaled as dropout is, so it may corrupt the input on purpose.",
            "if this is dropout, apply it only if self.training, and divide by the kept fraction.",
        ),
        "mode": Problem(
            "The model computes something else in eval mode",
            "Validation then measures a function that was never trained.",
            "check what depends on self.training here. A mask should not, and dropout must divide "
            "by the fraction that it keeps.",
        ),
        "no_grad": Problem(
            "The model computes something else without gradients",
            "Validation then measures a function that was never trained.",
            "check the path that this module takes under no_grad.",
        ),
        "training_mode": Problem(
            "Validation runs in training mode",
            "Dropout makes it random, and batch norm learns from the validation data.",
            "call model.eval() before validation, and model.train() after it.",
        ),
    }

    def prepare(self) -> None:
        super().prepare()
        self._dropout: tuple[Deviation, int] | None = None  # with its step
        self._samples_repeatedly = False
        self._validates_once = False
        self._in_training: list[Fact] = []  # passes that no metric has shown to be validation

    @ignores_losses
    def notice(self, fact: Fact) -> Iterable[Finding]:
        if fact.kind == VALIDATION:
            self._samples_repeatedly |= fact.data["repeats"]
            self._validates_once |= not fact.data["in_training"]
            # Step 0 may both make targets without gradients, and validate an averaged copy.
            self._in_training += [fact] * bool(fact.data["in_training"] and fact.step)
        elif fact.kind == DEVIATION and fact.data["problem"] == "dropout":
            self._dropout = self._dropout or (Deviation(**fact.data), fact.step)
        else:
            return super().notice(fact)
        if self._dropout is None or self._samples_repeatedly:
            return ()
        deviation, step = self._dropout
        return self._report(dataclasses.replace(deviation, is_certain=self._validates_once), step)

    def check(self, block: Block) -> Iterator[Finding]:
        if not self._in_training or self._samples_repeatedly or self._validates_once:
            return
        for name in filter(is_validation, block.metric_names):
            for fact in self._in_training:
                if fact.step in block.metric(name)[0]:
                    active = fact.data["in_training"]
                    deviation = Deviation(
                        kind=self.kind,
                        problem="training_mode",
                        evidence=f"{name} was logged after calls without gradients in which "
                        f"{first_few(active, 3)} stayed in training mode.",
                        is_certain=True,
                        where=active[0],
                    )
                    yield from self._report(deviation, fact.step)


class StaleState(DeviationRule):
    """Reports an output that depends on more than its input and the current weights.

    That is a cast or another tensor that was cached before an update, or state that a module keeps
    for each row when the next batch does not continue the rows, or a position offset that is never
    reset. Another counter that changes the output in eval mode may be a warm-up, and is a note.
    """

    kind = "stale_state"
    _problems: ClassVar = {
        "autocast": Problem(
            "The forward uses old weights that autocast has cached",
            "The cache lasts until the outermost autocast block ends.",
            "enter autocast inside the loop, around the forward and the loss only.",
        ),
        "cached": Problem(
            "The forward uses a tensor that was computed from old weights",
            "The weights have changed since it was cached.",
            "compute it in each forward, or clear it after each update.",
        ),
        "first_batch": Problem(
            "The forward uses a tensor that was computed from an earlier batch",
            "It describes other samples than these.",
            "compute it in each forward.",
        ),
        "repeat": Problem(
            "The output depends on earlier calls",
            "Something outside the modules' buffers and attributes keeps state, or is random.",
            "if this is not intended, reset any cache object or global before each batch.",
        ),
        "positions": Problem(
            "The positions keep counting from batch to batch",
            "Each call adds its length to it, although the next does not continue its rows.",
            "reset it before each batch, or advance it only while generating.",
        ),
        "counter": Problem(
            "The output depends on the number of calls",
            "Each call advances it, in eval mode too, so validation changes the model.",
            "reset it before each batch. If it is a schedule, advance it only if self.training.",
        ),
        "carried": Problem(
            "State is carried between unrelated batches",
            "It comes from the previous batch, whose rows this batch does not continue.",
            "reset the state before each batch.",
        ),
    }


class PrecisionLoss(DeviationRule):
    """Reports a module whose 16-bit result differs from its float32 one far beyond rounding.

    The error must exceed 10%, and be ten times that of every layer before it. Both runs make
    the same routing choices. Quantisers are exempt, since rounding may flip their results.
    Angles are also compared with those from a buffer's values before it was cast to 16 bits.
    """

    kind = "precision_loss"
    _problems: ClassVar = {
        "angles": Problem(
            "Angles are lost to 16-bit rounding",
            "Large positions round to the same value.",
            "compute positions, angles, and their sine and cosine in float32 with autocast off, "
            "and cast only the result.",
        ),
        "table": Problem(
            "Angles come from a buffer that was cast to 16 bits",
            "The error grows with the position, and a float32 copy of the model does not have it.",
            "compute it again in float32 after model.to(dtype), which also casts buffers, or keep "
            "the model in float32 and use autocast.",
        ),
        "other": Problem(
            "A result is lost to 16-bit rounding",
            "Rounding alone causes a few percent at most.",
            "cast this module's input to float32, and run it with autocast off.",
        ),
    }
