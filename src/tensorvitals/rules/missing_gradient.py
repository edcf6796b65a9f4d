"""Detects trainable parameters that get no gradient, or that no optimizer holds."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import Finding
from tensorvitals.core.label_facts import NO_LABELS
from tensorvitals.core.module_names import is_within, lineage, owner
from tensorvitals.core.records import GRAD_NORM, Fact, SeriesKey
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.block import Block, Mask, StatsGrid
from tensorvitals.rules.engine.layer_rule import (
    ALWAYS,
    NEVER,
    UNLESS_CONVERGED,
    Candidate,
    LayerRule,
    StreakCounter,
    StreakHits,
    also_affected,
    pad_columns,
)
from tensorvitals.rules.engine.model_info import ModelInfo
from tensorvitals.rules.engine.progress import Progress
from tensorvitals.rules.logged_values import LoggedZeros
from tensorvitals.rules.zero_gradients import ZeroGradients, ZeroPeriod

_MIN_EMPTY_BATCHES = 8
_KEEP_THE_SCORE = (
    "with top-1 routing, take the softmax over all experts and do not normalise again."
)
_FIND_THE_CUT = (
    "look between the model and the loss for detach(), .item(), argmax, or a new tensor: "
    "torch.tensor(x, requires_grad=True)."
)
# What blocks a path from the loss, and what to try.
_BLOCKS = {
    "normalized": ("a value that is divided by its own sum, and so is always 1", _KEEP_THE_SCORE),
    "softmax": ("a softmax over a single value, which is always 1", _KEEP_THE_SCORE),
    "cancelled": (
        "x + (q - x), in which the two gradients of x cancel",
        "for a straight-through estimator, write x + (q - x).detach().",
    ),
    "rounded": (
        "round, floor, ceil or sign, whose gradient is 0",
        "if the main loss should train it, write x + (x.round() - x).detach().",
    ),
}


class NoGradient(LayerRule):
    """Reports a trainable module that runs, but whose gradient is missing or all zero.

    The rule also fires if the optimizer steps while no weight has a gradient, if the main loss
    cannot train a module that an auxiliary loss does, on frequent batches whose labels are all
    ignored, and if only a penalty on the weights has a gradient. Gradients that are all exactly
    zero are a note after twice `steps`. They are an alarm after ten times `steps` or at the end of
    the run, until a gradient returns. With no model, it reports a logged loss or gradient norm that
    stays exactly zero, unless the loss converged to it.

    Args:
        steps: The number of consecutive recorded steps for which the condition must hold.
    """

    kind = "no_gradient"
    steps: int = 20

    def prepare(self) -> None:
        self._streaks = StreakCounter(self.steps)
        self._whole = StreakCounter(self.steps)
        self._without_grad = StreakCounter(self.steps)
        self._zeros = ZeroGradients(2 * self.steps)
        self._zeros_since: int | None = None  # of the latest period that was reported
        self._logged = LoggedZeros()
        self._has_hinge = False
        self._penalised = StreakCounter(self.steps)
        self._is_only_penalty = False  # no backward so far has passed through the model
        self._penalty_key: tuple[str, int] | None = None
        # For each part with no gradient, by its finding's place and step: the step in which it was
        # found, its weights, and any alarm.
        self._starved: dict[tuple[str, int], tuple[int, list[str]]] = {}
        self._alarms: dict[tuple[str, int], Finding] = {}
        self._recovered: set[tuple[str, int]] = set()
        # For each weight, the fingerprints of all weights in the step in which it first appeared.
        self._first_fingerprints: list[NDArray[np.uint64]] = []

    def check(self, block: Block) -> Iterator[Finding]:
        yield from self._logged.check(block)
        if not block.model.is_watched:
            return
        findings = list(super().check(block))
        self._follow_starved(block.with_unread_steps)
        for finding in findings:
            key = finding.where, finding.step
            if finding.is_alarm and (key in self._starved or key == self._penalty_key):
                self._alarms[key] = finding
                if key in self._recovered:
                    continue
            yield finding
        for key in sorted(self._recovered & self._alarms.keys()):
            finding = self._alarms.pop(key)
            message = f"{finding.message}\nIts gradient arrived later."
            yield dataclasses.replace(finding, severity="note", message=message)
        for period in self._zeros.update(block.with_unread_steps):
            finding = self._all_zero(period, block.progress)
            if period.since == self._zeros_since or self._is_new(finding):
                self._zeros_since = period.since
                yield finding

    def candidates(self, block: Block) -> Iterator[Candidate]:
        yield from self._only_penalty(block)
        weight = block.stats("weight")
        known = len(self._first_fingerprints)
        first_rows = weight.present[:, known:].argmax(0).tolist()
        rows = {row: weight.fingerprint[row].copy() for row in set(first_rows)}
        self._first_fingerprints += [rows[row] for row in first_rows]
        gradient = block.beside(weight, "weight_grad")
        has_gradient_flow = gradient.zeros < gradient.count
        if block.model.sharded:
            # A shard may be empty or hold only unused rows, so use the module's output gradient.
            reaching = block.beside(weight, "output_grad")
            is_cut_off = reaching.zeros == reaching.count
            is_shard = block.trait(weight, layer_predicates.is_sharded)
            has_gradient_flow |= (
                is_shard & (weight.count == 0) | is_shard & gradient.present & ~is_cut_off
            )
        is_expected = block.trait(weight, layer_predicates.is_trainable) & self.covered(
            block, weight
        )
        if block.model.optimizers and block.stats("update").series:
            is_expected = is_expected & block.beside(weight, "update").present
        else:
            is_expected = is_expected & block.trait(weight, layer_predicates.is_trained)
        seen = (
            is_expected
            & (block.beside(weight, "output").count > 0)
            & has_gradient_flow.any(1, keepdims=True)
        )
        seen &= ~(
            gradient.present & ~has_gradient_flow & layer_predicates.zero_init_steps(block)[:, None]
        )
        # Whether a router leaves too many experts idle is for `expert_collapse` to judge.
        seen &= has_gradient_flow | ~layer_predicates.beside_a_busy_expert(
            block, weight, has_gradient_flow
        )
        flows_unread = _flows_in_unread_steps(block)
        if (seen & ~gradient.present).any():
            seen &= gradient.present | ~layer_predicates.in_spare_heads(
                block, weight, has_gradient_flow
            )
        if hits := self._streaks.update(block.steps, ~(has_gradient_flow | flows_unread), seen):
            yield self._describe(block, weight, hits, has_gradient_flow[hits.rows[0]])
        yield from self._none_at_all(block, bool(flows_unread.any()))
        if block.model.optimizers:
            yield from self._under_no_grad(block, is_expected, has_gradient_flow | flows_unread)

    def _follow_starved(self, block: Block) -> None:
        """Note the parts whose gradient has arrived. One weight is enough: others may be spare."""
        for key in self._starved.keys() - self._recovered:
            step, weights = self._starved[key]
            gradient = block.stats("weight_grad")
            columns = layer_predicates.is_among(gradient.names, weights)
            if (gradient.rms[block.steps > step][:, columns] > 0).any():
                self._recovered.add(key)
        if self._penalty_key and not self._is_only_penalty:
            self._recovered.add(self._penalty_key)

    def _candidates_of_fact(self, model: ModelInfo, fact: Fact) -> Iterator[Candidate]:
        self._has_hinge |= fact.kind == "hinge_loss"
        if fact.kind == "blocked_path":
            yield from self._blocked(model, fact)
        elif fact.kind == "only_penalty":
            self._is_only_penalty = fact.data["holds"]
        elif fact.kind == NO_LABELS:
            yield from self._no_labels(fact)

    def _no_labels(self, fact: Fact) -> Iterator[Candidate]:
        seen = fact.data
        fraction = seen["count"] / seen["batches"]
        if seen["count"] < _MIN_EMPTY_BATCHES or fraction < 0.02:
            return
        # Where ranks split each sequence, one of them may often hold only the prompt.
        is_alarm = fraction >= (0.9 if seen["is_distributed"] else 0.2)
        yield self.candidate(
            ALWAYS if is_alarm else NEVER,
            seen["since"],
            "",
            f"Batches have no labels, from step {seen['since']}",
            f"In {seen['count']:,} of {seen['batches']:,} batches all labels were ignored, so the "
            "loss and its gradient were 0.",
            "check that truncation does not leave only the prompt, and that the response template "
            "is found. Drop the samples that have no label.",
        )

    def _blocked(self, model: ModelInfo, fact: Fact) -> Iterator[Candidate]:
        data = fact.data
        names = [name for name in data["weights"] if name in model.parameters and self.covers(name)]
        if model.optimizers:
            names = [name for name in names if model.parameters[name].group is not None]
        # Without another loss, rounding leaves exact zeros, which the statistics show.
        if not names or (data["cause"] == "rounded" and not data["has_auxiliary"]):
            return
        modules = set(map(owner, names))
        biases = [
            n for n, p in model.parameters.items() if p.dimensions < 2 and owner(n) in modules
        ]
        parts = model.parts(names + biases)
        where = next(iter(parts))
        if data["cause"] == "balanced":
            reading = (
                "the main loss had no path to it. Only its mean probabilities were trained, so it "
                "learns to spread the load, and nothing of the task."
            )
            advice = "multiply each expert's output by its routing probability, without detach()."
        else:
            through, advice = _BLOCKS[data["cause"]]
            reading = f"the main loss reached it only through {through}."
        headline = (
            "Only an auxiliary loss trains" if data["has_auxiliary"] else "No gradient reaches"
        )
        yield self.candidate(
            NEVER
            if data["cause"] == "rounded"
            else ALWAYS,  # rounding also serves to detach a mask
            data["since"],
            where,
            f"{headline} {module_label(where)}, from step {data['since']}",
            f"In each step inspected up to step {fact.step}, {reading} "
            f"{also_affected(parts, where)}",
            advice,
        )

    def _all_zero(self, period: ZeroPeriod, progress: Progress) -> Finding:
        is_solved = progress.is_rl and progress.score.is_at_best
        if period.has_ended:
            reading = "Then gradients came back, as they do under sparse rewards."
        elif self._has_hinge:
            reading = "The loss has a hinge, which every sample may already satisfy."
        elif is_solved:
            reading = f"{progress.measure.metric} is at its best, so the task may be solved."
        elif period.has_faded:
            reading = "They faded gradually, so the task may be solved."
        elif period.is_from_start:
            reading = "No weight has ever had a gradient."
        else:
            reading = "They stopped abruptly."
        loss = "" if np.isnan(period.loss) else f", with a loss of {period.loss + 0.0:.3g}"
        is_fault = period.is_lasting and not (self._has_hinge or period.has_faded or is_solved)
        return self.finding(
            severity="warning" if is_fault else "note",
            step=period.since,
            where="",
            message=f"Every gradient is exactly zero, from step {period.since}\n"
            f"For {period.length:,} steps in a row backward left only zeros{loss}. {reading}",
            advice="look for a factor of zero in the loss: advantages from rewards that are all "
            "equal, a mask that leaves no sample, or a loss weight of 0.",
        )

    def _none_at_all(self, block: Block, flows_unread: bool) -> Iterator[Candidate]:
        """Check for no gradient at all. One may be unrecorded, so the weights must not move."""
        update = block.stats("update")
        has_none = ~block.stats("weight_grad").present.any(1) & (block.at_steps(GRAD_NORM) == 0)
        has_none &= ~block.stats("output_grad").present.any(1) & ~(update.rms > 0).any(1)
        has_none &= not flows_unread
        has_stepped = np.asarray(update.present.any(1))
        if hits := self._whole.update_one(block.steps, has_none, has_stepped):
            self._starved["", hits.since[0]] = block.steps[hits.rows[0]], [*block.model.parameters]
            yield self.candidate(
                UNLESS_CONVERGED,
                hits.since[0],
                "",
                f"No gradient reaches the model, from step {hits.since[0]}",
                f"In {self.steps} steps in a row the optimizer stepped, and no weight had one.",
                f"call backward() before step(), and {_FIND_THE_CUT}",
            )

    def _under_no_grad(self, block: Block, is_expected: Mask, flows: Mask) -> Iterator[Candidate]:
        """Check for a part that the script itself calls under no_grad, which counts as "eval"."""
        weight = block.stats("weight")
        output = block.stats("output", "eval")
        is_idle = is_expected & ~flows & flows.any(1, keepdims=True)
        is_idle &= ~block.beside(weight, "output").present
        if output.series and is_idle.any():
            columns = {name: column for column, name in enumerate(output.names)}
            own = np.array([columns.get(owner(name), -1) for name in weight.names])
            is_idle &= output.rearranged(own, weight).present
        else:
            is_idle[:] = False
        # Any other step ends the streak, since a spare part may also run in each validation.
        hits = self._without_grad.update(block.steps, is_idle, np.ones_like(is_idle))
        if hits and not self._is_copy(weight, hits, flows[hits.rows[0]]):
            parts = block.model.parts(hits.names(weight))
            where = next(iter(parts))
            yield self.candidate(
                NEVER,
                hits.since.min(),
                where,
                f"No gradient reaches {module_label(where)}, from step {hits.since.min()}",
                f"An optimizer holds it, but for {self.steps} steps in a row it ran only under "
                f"no_grad(), while other layers trained. {also_affected(parts, where)}",
                "if it should learn, call it outside no_grad(). If not, call "
                "requires_grad_(False) on it.",
            )

    def _only_penalty(self, block: Block) -> Iterator[Candidate]:
        """Check for a model that runs with gradients, while backward reaches only its weights."""
        if not self._is_only_penalty or block.stats("output_grad").present.any():
            self._is_only_penalty = False
            return
        has_run = np.asarray(block.stats("output").present.any(1))
        if hits := self._penalised.update_one(block.steps, has_run, has_run):
            self._penalty_key = "", hits.since[0]
            yield self.candidate(
                ALWAYS,
                hits.since[0],
                "",
                f"Only a penalty on the weights trains the model, from step {hits.since[0]}",
                f"In {self.steps} steps the model ran with gradients, but backward reached none "
                "of its outputs. The loss depends only on norms of the weights.",
                _FIND_THE_CUT,
            )

    def _describe(
        self, block: Block, weight: StatsGrid, hits: StreakHits, has_gradient_flow: Mask
    ) -> Candidate:
        row = hits.rows[0]
        names = hits.names(weight)
        parts = block.model.parts(names)
        order = layer_predicates.positions(block, weight)
        order_of = dict(zip(names, order[hits.columns].tolist(), strict=True))
        # A container's own parameters have no position in the forward order.
        containers = {owner(name) for name in block.stats("output").names if name}
        ran = {
            part: min(places)
            for part, held in parts.items()
            if (places := [order_of[n] for n in held if owner(n) not in containers])
        }
        where = min(ran, key=ran.__getitem__) if ran else next(iter(parts))
        is_zero = bool(hits.at(block.beside(weight, "weight_grad").present).all())
        is_first = bool(ran) and ran[where] < order[has_gradient_flow].min()
        is_midway = bool(ran) and ran[where] < order[has_gradient_flow].max() and not is_zero
        is_cut = is_first or (is_midway and not _is_unused_output(block, row, where))
        alarm_when = UNLESS_CONVERGED if is_zero else ALWAYS
        is_intended = not block.model.optimizers or self._is_copy(weight, hits, has_gradient_flow)
        is_intended |= is_zero and self._has_hinge
        # PPO may clip every ratio, and a policy may become certain, while its critic goes on.
        progress = block.progress
        is_intended |= is_zero and not (
            progress.is_supervised or progress.is_at_start(hits.since.min())
        )
        self._starved[where, hits.since.min()] = block.steps[hits.rows.max()], parts[where]
        return self.candidate(
            alarm_when if is_cut and not is_intended else NEVER,
            hits.since.min(),
            where,
            f"No gradient reaches {module_label(where)}, from step {hits.since.min()}",
            f"It is trainable, but for {self.steps} steps in a row its gradient was "
            f"{'exactly zero' if is_zero else 'missing'} while other layers got theirs. "
            f"{also_affected(parts, where)}",
            "look between it and the loss for detach(), no_grad(), .data, .item(), argmax, round "
            "or a factor of zero. If it is not meant to learn, call requires_grad_(False) on it.",
        )

    def _is_copy(self, weight: StatsGrid, hits: StreakHits, has_gradient_flow: Mask) -> bool:
        """Detect a teacher or target network, which starts as a copy of a trained module."""
        varied = hits.columns[hits.at(weight.std) > 0]
        fingerprints = self._first_fingerprints
        return len(varied) > 0 and all(
            fingerprints[column][column]
            in fingerprints[column][has_gradient_flow[: len(fingerprints[column])]]
            for column in varied.tolist()
        )


def _flows_in_unread_steps(block: Block) -> Mask:
    """Select the weights with a gradient in the steps that were not read. Tasks may alternate."""
    whole = block.with_unread_steps
    if whole is block:
        return np.zeros(1, bool)
    gradient = whole.beside(whole.stats("weight"), "weight_grad")
    is_unread = ~np.isin(whole.steps, block.steps)
    return np.asarray((gradient.zeros < gradient.count)[is_unread].any(0))


def _is_unused_output(block: Block, row: int, part: str) -> bool:
    """Return whether a module that contains `part` returns an unused output, like a spare head."""
    output = block.stats("output")
    has_gradient = block.beside(output, "output_grad").present[row]
    around = layer_predicates.is_among(output.names, list(lineage(part))[1:]) & output.present[row]
    names = np.array(output.names, object)
    return bool(set(names[around & has_gradient]) & set(names[around & ~has_gradient]))


class NotOptimized(LayerRule):
    """Reports a parameter that gets gradients, but is in no optimizer and does not change.

    Args:
        steps: The number of consecutive recorded steps for which the condition must hold.
    """

    kind = "not_optimized"
    steps: int = 20

    def prepare(self) -> None:
        self._streaks = StreakCounter(self.steps)
        self._last_fingerprints = np.zeros(0, np.uint64)

    def candidates(self, block: Block) -> Iterator[Candidate]:
        gradient = block.stats("weight_grad")
        has_no_optimizer = block.trait(gradient, _is_left_out) & self.covered(block, gradient)
        # Whether the weights follow their master copies is for `not_updating` to judge.
        if not has_no_optimizer.any() or block.model.has_master_weights:
            self._streaks = StreakCounter(self.steps)
            return
        # An unwatched optimizer or a manual update would change the weight's fingerprint.
        fingerprints = block.beside(gradient, "weight").fingerprint
        earlier = np.vstack(
            [pad_columns(self._last_fingerprints, fingerprints.shape[1]), fingerprints[:-1]]
        )
        self._last_fingerprints = fingerprints[-1]
        is_unchanged = (fingerprints == earlier) | (earlier == 0)
        seen = (gradient.rms > 0) | ~is_unchanged
        if hits := self._streaks.update(block.steps, is_unchanged & has_no_optimizer, seen):
            yield self._describe(block.model, hits.names(gradient), int(hits.since.min()))

    def _describe(self, model: ModelInfo, names: list[str], since: int) -> Candidate:
        parts = model.parts(names)
        where = max(parts, key=lambda part: len(parts[part]))
        held = [name for name, p in model.parameters.items() if p.group is not None]
        # Giving the optimizer just the head is a common, if wasteful, way to freeze the rest.
        owners = set(map(owner, model.parameters))
        head = next((name for name in reversed(model.types) if name in owners), "")
        is_linear_probe = bool(held) and all(is_within(name, head) for name in held)
        is_linear_probe &= len(names) > len(held) and not model.foreign_tensors
        return self.candidate(
            NEVER if is_linear_probe and model.once_frozen.isdisjoint(names) else ALWAYS,
            since,
            where,
            f"No optimizer holds {module_label(where)}, from step {since}",
            f"It got gradients in {self.steps} steps, and has not changed. "
            f"{also_affected(parts, where)}",
            f"The optimizer holds {model.foreign_tensors} tensors that are not in the model: "
            "was a layer replaced after it was built?"
            if model.foreign_tensors
            else "",
            "build the optimizer from model.parameters() once the model is complete, or use "
            "add_param_group. To freeze a module, call requires_grad_(False) on it.",
        )


def _is_left_out(model: ModelInfo, series: SeriesKey) -> bool:
    return layer_predicates.has_no_optimizer(model, series) and layer_predicates.is_trainable(
        model, series
    )
