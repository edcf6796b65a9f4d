"""Detects an update that does not follow the gradient of the mean objective."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import first_few
from tensorvitals.rules.engine.block import Block, Floats
from tensorvitals.rules.engine.cross_rank import CrossRankBlock, CrossRankRule

Data = dict[str, Any]

_REMEMBERED_STEPS = 24
# A limit for clipping that is this small, and ordinary once multiplied by the loss scale.
_MAX_APPLIED_NORM = 0.009
_MAX_SCALED_NORM = 50
_MIN_GROWTH = 1.1


class _Fault(NamedTuple):
    """A finding, before it has a step."""

    is_alarm: bool
    headline: str
    evidence: str
    advice: str


class GradientMisscaled(CrossRankRule):
    """Reports an optimizer that is not given the gradient of the mean objective.

    The rule covers micro-batches that are weighted wrongly, discarded or clipped too early, ranks
    that get equal weight for unequal numbers of tokens, and a GradScaler's scale that is handled
    wrongly. A constant factor is a warning only under SGD, since adaptive optimizers cancel it. The
    first 5 recorded steps are inspected, and later those that take histograms.

    Args:
        steps: The number of inspected steps that must show the fault.
        share: The fraction of the loss's weight that must be on the wrong micro-batches or ranks.
    """

    kind = "gradient_misscaled"
    steps: int = 3
    share: float = 0.15

    def prepare(self) -> None:
        self._facts: deque[Fact] = deque(maxlen=_REMEMBERED_STEPS)
        self._reported: set[str] = set()  # severities
        self._by_rank: deque[tuple[int, list[Data]]] = deque(maxlen=_REMEMBERED_STEPS)  # and step

    def check(self, block: Block) -> Iterator[Finding]:
        facts = [fact for fact in block.facts if fact.kind == "gradient_scale"]
        self._facts += facts
        if not facts or "warning" in self._reported:
            return
        faults = list(self._faults([fact.data for fact in self._facts]))
        if not faults:
            return
        fault = max(faults, key=lambda fault: fault.is_alarm)
        severity = "warning" if fault.is_alarm else "note"
        if severity not in self._reported:
            self._reported.add(severity)
            since = self._facts[0].step
            message = f"{fault.headline}, from step {since}\n{fault.evidence}"
            yield self.finding(
                severity=severity, step=since, where="", message=message, advice=fault.advice
            )

    def compare(self, window: CrossRankBlock) -> Iterator[Finding]:
        self._by_rank += _labels_by_rank(window)
        seen = [ranks for _, ranks in self._by_rank]
        if self._reported or any(self._mean_of_means([ranks[0] for ranks in seen])):
            return  # the rank has reported its own micro-batches, with the same remedy
        totals = [
            ranks[0] | {name: [sum(one[name]) for one in ranks] for name in ("counts", "weights")}
            for ranks in seen
        ]
        for fault in self._mean_of_means(totals, of_ranks=True):
            self._reported.add("warning")
            since = self._by_rank[0][0]
            yield self.finding(
                step=since,
                where="",
                message=f"{fault.headline}, from step {since}\n{fault.evidence}",
                advice='sum each loss with reduction="sum", all-reduce the number of labels, and '
                "divide by its mean over the ranks. In transformers' Trainer, set "
                "average_tokens_across_devices=True.",
            )

    def _faults(self, seen: list[Data]) -> Iterator[_Fault]:
        yield from self._discarded(seen)
        yield from self._scale_mishandled([one for one in seen if one["scale"] >= 8])
        yield from self._clipped_between(seen)
        yield from self._mean_of_means([one["labels"] for one in seen if one["labels"]])
        yield from self._divided_twice([one for one in seen if one["labels"]])
        yield from self._divided_unevenly([one for one in seen if one["labels"]])
        grown = [one["growth"] for one in seen if one["growth"] > _MIN_GROWTH]
        if len(grown) >= self.steps:
            yield _Fault(
                False,
                "Gradients are changed between backward and the update",
                f"They are not all multiplied by one factor, and one grew {max(grown):.3g} times, "
                "which no clipping does.",
                "unless that is intended, look at what writes to .grad before optimizer.step().",
            )

    def _is_usual(self, hits: list[Data], seen: list[Data]) -> bool:
        return len(hits) >= max(self.steps, len(seen) / 2)

    def _discarded(self, seen: list[Data]) -> Iterator[_Fault]:
        if self._is_usual(hits := [one for one in seen if one["discarded"]], seen):
            # A gradient may be read and cleared on purpose, as the reference gradient of A-GEM is.
            counts = {one["backwards"] for one in hits}
            yield _Fault(
                hits[-1]["is_divided"] or (len(counts) == 1 and min(counts) > 2),
                "Accumulated gradients are cleared before they are applied",
                f"In {len(hits)} inspected steps, those of {hits[-1]['discarded']} of "
                f"{hits[-1]['backwards']} micro-batches were cleared before the next backward.",
                "call zero_grad() only after optimizer.step().",
            )

    def _scale_mishandled(self, seen: list[Data]) -> Iterator[_Fault]:
        seen = [one for one in seen if one["factor"]]
        if self._is_usual(hits := [o for o in seen if _is_near(o["factor"], o["scale"])], seen):
            yield _constant_factor(
                hits[-1],
                "The optimizer applies gradients that still carry the loss scale",
                f"They are {hits[-1]['scale']:g} times too large, and no overflow is skipped.",
                "call scaler.step(optimizer) and scaler.update(), not optimizer.step().",
            )
        if self._is_usual(hits := [o for o in seen if _is_near(1 / o["factor"], o["scale"])], seen):
            yield _constant_factor(
                hits[-1],
                "Gradients are unscaled twice",
                f"They are {hits[-1]['scale']:g} times too small.",
                "leave the unscaling to scaler.unscale_() or scaler.step().",
            )
        hits = [one for one in seen if one["factor"] < 0.5]
        limits = [one["factor"] * one["norm"] * one["scale"] for one in hits]
        if self._is_usual(hits, seen) and _is_limit(limits, [one["factor"] for one in hits]):
            last = hits[-1]
            applied = last["factor"] * last["norm"]
            if applied < _MAX_APPLIED_NORM and limits[-1] <= _MAX_SCALED_NORM:
                yield _Fault(
                    True,
                    "Gradients are clipped before they are unscaled",
                    f"They are clipped to a norm of {limits[-1]:.3g} while they carry a loss scale "
                    f"of {last['scale']:g}, so a norm of {last['norm']:.3g} is applied as "
                    f"{applied:.3g}.",
                    "call scaler.unscale_(optimizer) before clipping.",
                )

    def _clipped_between(self, seen: list[Data]) -> Iterator[_Fault]:
        # A running mean also rescales the sum, but does not leave it at a fixed norm.
        hits = [one for one in seen if one["rescaled"]]
        factors = [factor for one in hits for factor, _ in one["rescaled"]]
        norms = [norm for one in hits for _, norm in one["rescaled"]]
        scaled = [norm * one["scale"] for one in hits for _, norm in one["rescaled"]]
        limits = next((each for each in (norms, scaled) if _is_limit(each, factors)), None)
        if len(hits) >= self.steps and limits and min(factors) < 0.9:
            yield _Fault(
                True,
                "Gradients are clipped while they are still being accumulated",
                f"Between micro-batches their sum was cut to a norm of {limits[-1]:.3g}, by "
                f"factors down to {min(factors):.2g}, so the earlier ones count less.",
                "clip once, after the last backward and before optimizer.step().",
            )

    def _mean_of_means(self, seen: list[Data], of_ranks: bool = False) -> Iterator[_Fault]:
        if len(seen) < self.steps or any(one["is_by_row"] for one in seen):
            return
        # Batches of fixed, different sizes are different sources of data, mixed on purpose.
        is_fixed = len({tuple(one["counts"]) for one in seen}) < self.steps
        if is_fixed and not seen[0]["are_tokens"]:
            return
        is_sum_of_tasks = is_fixed and not of_ranks and sum(seen[0]["weights"]) > 1.02
        errors = list(map(_misplaced_share, seen))
        if np.mean(errors) >= self.share and sum(e >= self.share / 2 for e in errors) >= self.steps:
            what = "Ranks" if of_ranks else "Micro-batches"
            counts = [count for count in seen[int(np.argmax(errors))]["counts"] if count]
            yield _Fault(
                # Terms of one backward may as well be tasks, or sequences that weigh the same.
                not (is_sum_of_tasks or any(one.get("is_one_backward") for one in seen)),
                f"{what} with very different numbers of labels get equal weight",
                f"One step's had {first_few(list(map(str, counts)), 8)} labels, so one label "
                f"weighed {max(counts) / min(counts):.3g} times as much as another. On average "
                f"{np.mean(errors):.0%} of the weight is misplaced (limit {self.share:.0%}).",
                'sum each loss with reduction="sum", and divide it by the number of labels in all '
                "the micro-batches of the step.",
            )

    def _divided_unevenly(self, seen: list[Data]) -> Iterator[_Fault]:
        if self._is_usual(hits := [one for one in seen if _is_divided_unevenly(one)], seen):
            weights = [f"{weight:.3g}" for weight in hits[-1]["labels"]["weights"]]
            yield _Fault(
                # Three weights may have been chosen for as many sources of data.
                len(weights) > 3,
                "The micro-batches of a step are divided by different numbers",
                f"They have the same loss, and weigh {first_few(weights, 8)}.",
                "divide each loss by the number of micro-batches in the whole step.",
            )

    def _divided_twice(self, seen: list[Data]) -> Iterator[_Fault]:
        hits = [one for one in seen if _is_divided_twice(one)]
        if self._is_usual(hits, seen):
            count = hits[-1]["backwards"]
            fault = _constant_factor(
                hits[-1],
                "The loss is divided twice by the number of micro-batches",
                f"The weights of all labels in {count} micro-batches add up to 1/{count}, not 1.",
                "divide once: a trainer or accelerator.backward() may already do so.",
            )
            # A factor of a half may well be a loss's weight.
            yield fault._replace(is_alarm=fault.is_alarm and count > 2)


def _labels_by_rank(window: CrossRankBlock) -> Iterator[tuple[int, list[Data]]]:
    """Yield each step in which all ranks of a data-parallel group have counted their tokens."""
    groups: dict[int, list[int]] = {}
    for one in window.placements:
        if one.data_peers is not None and one.batch == one.rank and not one.is_local_sgd:
            groups.setdefault(one.data_peers, []).append(one.rank)
    by_step: dict[tuple[int, int], dict[int, Data]] = {}
    for group, ranks in groups.items():
        for rank in ranks:
            for fact in window.facts.get(rank, ()):
                labels = fact.data["labels"] if fact.kind == "gradient_scale" else None
                if labels and labels["are_tokens"] and not labels.get("is_one_backward"):
                    by_step.setdefault((fact.step, group), {})[rank] = labels
    for (step, group), counted in sorted(by_step.items()):
        if len(counted) == len(groups[group]) > 1:
            yield step, list(counted.values())


def _misplaced_share(labels: Data) -> float:
    """Return how much of the weight is on the wrong micro-batches, if they all weigh the same."""
    counts = np.array(labels["counts"])
    weights = np.array(labels["weights"])[counts > 0]
    if len(weights) < 2 or not _is_constant(weights):
        return 0.0
    return float(np.abs(counts[counts > 0] / counts.sum() - 1 / len(weights)).sum() / 2)


def _is_divided_twice(data: Data) -> bool:
    count = data["backwards"]
    by_hand = count if data["factor"] and _is_near(data["factor"] * count, 1) else 1
    total = sum(data["labels"]["weights"]) / by_hand
    return count > 1 and bool(data["labels"]["is_only_loss"]) and _is_near(total * count, 1)


def _is_divided_unevenly(data: Data) -> bool:
    """Detect a division by the running count, or of the last micro-batch alone.

    Other weights, and those that follow the numbers of labels, are taken to be chosen.
    """
    weights = np.array(data["labels"]["weights"])
    counts = np.array(data["labels"]["counts"])
    count = data["backwards"]
    if count < 3 or not counts.all() or _is_constant(weights / counts):
        return False
    divisors = np.arange(1, count + 1), np.array([1] * (count - 1) + [count])
    return any(_is_constant(weights * each) for each in divisors)


def _is_constant(values: Floats) -> bool:
    return _is_near(values.min(), values.max())


def _constant_factor(data: Data, headline: str, evidence: str, advice: str) -> _Fault:
    effect = (
        "multiplies the learning rate by the same factor"
        if data["follows_scale"]
        else "may matter only to clipping and eps"
    )
    evidence += f" Under {data['optimizer']} that {effect}."
    return _Fault(data["follows_scale"], headline, evidence, advice)


def _is_limit(norms: list[float], factors: list[float]) -> bool:
    """Return whether varying factors always led to the same norm, as in clipping."""
    if not norms:
        return False
    return _is_near(min(norms), max(norms)) and max(factors) > 1.001 * min(factors)


def _is_near(value: float, other: float) -> bool:
    return math.isclose(value, other, rel_tol=0.02)
