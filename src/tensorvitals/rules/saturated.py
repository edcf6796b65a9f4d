"""Detects sigmoids and tanhs that are saturated, and so pass almost no gradient."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from tensorvitals.core.records import SeriesKey
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.block import Block, Floats
from tensorvitals.rules.engine.layer_rule import (
    IF_SLOW,
    IF_STALLED,
    UNLESS_CONVERGED,
    Candidate,
    LayerRule,
    StreakCounter,
    also_affected,
)
from tensorvitals.rules.engine.model_info import ModelInfo

# A sigmoid for rare labels rightly starts at 0.01, where its slope is 0.04 of the greatest.
_OUTPUT_LEEWAY = 5
_CONSTANT = 1e-3  # standard deviation


class Saturated(LayerRule):
    """Reports a sigmoid or tanh that works in its flat range, where little gradient passes.

    Args:
        slope: The limit for the function's mean slope, as a fraction of its maximum slope. After
            the model's last layer, the limit is a fifth of this.
        steps: The number of consecutive recorded steps for which the condition must hold.
    """

    kind = "saturated"
    slope: float = 0.1
    steps: int = 20

    def prepare(self) -> None:
        self._streaks = StreakCounter(self.steps)

    def candidates(self, block: Block) -> Iterator[Candidate]:
        output = block.stats("output")
        role = block.trait(output, role_of, object)
        has_gradient = block.matches(output, "output_grad") >= 0
        checked = (role != "") & has_gradient & self.covered(block, output)
        if not checked.any():
            return
        slopes = mean_slopes(lambda statistic: getattr(output, statistic), role)
        last_weighted = block.matches(block.stats("weight_grad"), "output")
        is_leaf = block.trait(output, layer_predicates.is_linear)
        positions = layer_predicates.positions(block, output)
        layers = last_weighted[(last_weighted >= 0) & is_leaf[last_weighted]]
        is_hidden = positions < positions[layers].max(initial=-1)
        limits = np.where(is_hidden, self.slope, self.slope / _OUTPUT_LEEWAY)
        if hits := self._streaks.update(block.steps, slopes < limits, checked & output.present):
            names = hits.names(output)
            column = hits.columns[0]
            where = names[0]
            since = hits.since[0]
            function = role[column].removeprefix("feeds ")
            subject = f"The {function} after" if role[column] != function else f"The {function} in"
            # Gates and outputs may saturate, but not at the same end for every input.
            spread = hits.at(output.std)[0]
            is_stuck = spread < (
                _CONSTANT if role[column] == function else abs(hits.at(output.mean)[0]) / 4
            )
            alarm_when = UNLESS_CONVERGED if is_hidden[column] or is_stuck else IF_SLOW
            # A critic saturates to reach large returns, and a generator to draw black pixels.
            progress = block.progress
            is_learned = not (progress.is_supervised or progress.is_at_start(since))
            may_be_meant = where in block.model.gates or (
                is_learned and not (is_stuck and is_hidden[column])
            )
            yield self.candidate(
                IF_STALLED if may_be_meant else alarm_when,
                since,
                where,
                f"{subject} {module_label(where)} is saturated, from step {since}",
                f"Its mean slope is {max(hits.at(slopes)[0], 0):.2g} of its greatest (limit "
                f"{limits[column]:g}, for {self.steps} steps), so little gradient passes. "
                f"{also_affected(names, where)}",
                "lower the learning rate, and normalise its input or make the weights before it "
                "smaller. For a last sigmoid, use a loss that takes logits.",
            )


def mean_slopes(statistic: Callable[[str], Floats], role: np.ndarray | str) -> Floats:
    """Return mean slopes: exact from a function's output, or estimated from a Gaussian input."""
    mean, std, rms = map(statistic, ("mean", "std", "rms"))
    steepness = np.where(role == "feeds tanh", math.pi / 4, math.pi / 16)
    spread = 1 + 2 * steepness * std**2
    estimate = np.exp(-steepness * mean**2 / spread) / np.sqrt(spread)
    is_bounded = (statistic("max") <= 1) & (statistic("min") >= -1)  # an RNN may use ReLU
    of_tanh = np.where(is_bounded, 1 - rms**2, 1)
    of_sigmoid = 4 * (mean - rms**2)
    return np.where(role == "tanh", of_tanh, np.where(role == "sigmoid", of_sigmoid, estimate))


def role_of(model: ModelInfo, series: SeriesKey) -> str:
    """Return an output's role: "tanh", "sigmoid", "feeds tanh", "feeds sigmoid", or "" for none."""
    if series.slot:
        return ""
    kind = model.types.get(series.name, "")
    if kind in ("Tanh", "Sigmoid"):
        return kind.lower()
    if layer_predicates.is_recurrent(model, series):
        return "tanh"
    if (fed := model.feeds.get(series.name)) in ("tanh", "sigmoid"):
        return f"feeds {fed}"
    return model.ends_in.get(series.name, "")
