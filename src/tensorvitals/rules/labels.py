"""Reports labels that teach a language model the wrong thing, or that it cannot learn."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensorvitals.core.findings import Finding
from tensorvitals.core.label_facts import (
    END_TOKEN,
    FROZEN_ROWS,
    LABEL_OFFSET,
    SEVERAL_OFFSETS,
    is_double_shift,
)
from tensorvitals.core.records import Fact
from tensorvitals.rules.engine.rule import Rule, ignores_losses

Evidence = Mapping[str, Any]

_SHIFT_ONCE = (
    "shift the labels exactly once. Causal models of transformers shift them in their loss, so "
    "pass labels=input_ids; a plain cross_entropy needs logits[:, :-1] and labels[:, 1:]."
)
_WRONG_WAY = "The labels are shifted the wrong way"
_IDENTICAL = 0.02  # distances, as fractions of a row's usual distance from the mean row
_CLOSE = 0.3
_MIN_LATE_COUNT = 12


class _Reported:
    """Gives each problem one finding, which a later alarm replaces if it was a note."""

    def __init__(self) -> None:
        self._reported: dict[str, tuple[int, str]] = {}  # the step and severity, by problem

    def step_if_new(self, fact: Fact, severity: str) -> int | None:
        step, earlier = self._reported.get(fact.kind, (fact.data.get("since", fact.step), None))
        if earlier in (severity, "warning"):
            return None
        self._reported[fact.kind] = step, severity
        return step


class LabelShift(Rule):
    """Reports a language model that is not trained on the next token.

    Labels that are shifted twice, or along the batch, are an alarm. So are labels that are not
    shifted or shifted the wrong way, if the model is causal and each token has a direct path to its
    own logits. Masked language models, autoencoders and heads for later tokens beside one for the
    next are not reported. Since steps may alternate between offsets, labels that skip tokens are
    reported only after 16 steps, or when the run ends. The finding is withdrawn if later steps
    train on the next token, or on several later ones.

    Args:
        labels: The number of labels that must show the offset.
    """

    kind = "label_shift"
    labels: int = 32

    def prepare(self) -> None:
        self._reported = _Reported()
        self._from_graph: Evidence = {"is_hidden": True}
        self._copies = False  # as an experiment has shown
        self._finding: Finding | None = None
        self._is_cleared = False

    @ignores_losses
    def notice(self, fact: Fact) -> Iterable[Finding]:
        if self._is_cleared:
            return ()
        if fact.kind == SEVERAL_OFFSETS:
            self._is_cleared = True
            return [self.withdraw(self._finding)] if self._finding else ()
        return self._judge(fact) if fact.kind == LABEL_OFFSET else ()

    def _judge(self, fact: Fact) -> Iterator[Finding]:
        seen = fact.data
        if seen.get("copies"):
            self._copies = True
            seen = {**seen, **self._from_graph}
        else:
            self._from_graph = seen
        if self._copies and seen.get("is_hidden"):
            seen = {**seen, "is_causal": True, "can_copy": True}
        if seen["count"] - seen["next_by_chance"] < self.labels or not (found := _shift(seen)):
            return
        severity, headline, meaning = found
        offset = seen["offset"]
        token = f"t {'+' if offset > 0 else '-'} {abs(offset)}" if offset else "t itself"
        evidence = (
            f"token {token}: of {seen['count']:,} labels, {seen['next_by_chance']:,} equal the "
            "next token"
        )
        if "shape" in seen:
            evidence = f"token t of the next row, in {seen['count']:,} labels"
        if (step := self._reported.step_if_new(fact, severity)) is not None:
            self._finding = self.finding(
                severity=severity,
                step=step,
                where="",
                message=f"{headline}\nThe logits at position t are trained on {evidence}. "
                f"{meaning}",
                advice=_SHIFT_ONCE if severity == "warning" else f"if not intended, {_SHIFT_ONCE}",
            )
            yield self._finding


def _shift(seen: Evidence) -> tuple[str, str, str] | None:
    """Return the severity, the headline and what it means."""
    if shape := seen.get("shape"):
        meaning = (
            f"The ids have shape {tuple(shape)}, and the model's sequences are {shape[1]} long."
        )
        return "warning", "The labels are shifted along the batch", meaning
    if is_double_shift(seen):
        return "warning", "The labels are shifted twice", "Generated text will skip tokens."
    if seen["offset"] > 0:
        meaning = "That is right only for an extra head, as in multi-token prediction."
        return "note", "The labels skip the next token", meaning
    if seen["offset"] < 0:
        # A backward language model has the same labels, but has not read them.
        if seen.get("is_causal") and seen["can_copy"]:
            return "warning", _WRONG_WAY, "The model is causal, so it has already read them."
        return "note", _WRONG_WAY, "That is right only for a backward model."
    if seen["is_causal"] and seen["can_copy"]:
        meaning = "The model is causal and reads that token, so it learns only to copy its input."
        return "warning", "The labels are not shifted", meaning
    is_path_unknown = seen["is_hidden"] or (seen["is_causal"] and not seen["has_trained_embedding"])
    if seen["can_copy"] or is_path_unknown:
        return "note", "The labels are not shifted", "That is right only for an autoencoder."
    return None


class UnlearnableToken(Rule):
    """Reports an end token that is never a label, and a label that a frozen head cannot predict.

    The first is a token that follows the spans of labels, so BOS, role and prompt tokens are not
    reported. The second has a row in the head that is the mean row or a copy of another, or a loss
    that stays far above the others'.

    Args:
        occurrences: How often the token must have been seen.
    """

    kind = "unlearnable_token"
    occurrences: int = 8

    def prepare(self) -> None:
        self._reported = _Reported()

    @ignores_losses
    def notice(self, fact: Fact) -> Iterable[Finding]:
        if fact.kind == END_TOKEN:
            return self._judge_end_token(fact)
        return self._judge_frozen_rows(fact) if fact.kind == FROZEN_ROWS else ()

    def _judge_end_token(self, fact: Fact) -> Iterator[Finding]:
        seen = fact.data
        if seen["count"] < max(self.occurrences, seen["span_ends"] / 3):
            return
        severity = _end_token_severity(seen)
        effect = "The model does not learn to generate it, so it will not stop there."
        if severity and seen.get("has_single_labels"):
            severity = "note"  # a reranker or a classifier never generates
            effect += " Every answer is one token, so that matters only if the model generates."
        if severity is None or (step := self._reported.step_if_new(fact, severity)) is None:
            return
        token = seen["token"]
        role = "as padding" if seen["place"] == "padding" else "as an attended input"
        advice = "keep the label of each sequence's last token."
        if seen["place"] == "padding":
            advice = "append the end token to each text, and mask only the padding after it."
        elif seen["is_padding_id"]:
            advice = (
                f"token {token} also pads the batch, so mask the labels by the attention mask and "
                "not by id, or pad with another token."
            )
        name = "The end token" if severity == "warning" or seen["is_declared_end"] else "Token"
        yield self.finding(
            severity=severity,
            step=step,
            where=seen["head"],
            message=f"{name} {token} is never a label\nIn {seen['rows']:,} sequences it came right "
            f"after the last label {seen['count']:,} times, {role}, and was never a label itself. "
            f"{effect}",
            advice=advice,
        )

    def _judge_frozen_rows(self, fact: Fact) -> Iterator[Finding]:
        seen = fact.data
        frequent = [one for one in seen["suspects"] if one["count"] >= self.occurrences]
        judged = [(_row_severity(one, seen), one) for one in frequent]
        severity = "warning" if any(given == "warning" for given, _ in judged) else "note"
        labels = [one for given, one in judged if given == severity]
        if not labels or (step := self._reported.step_if_new(fact, severity)) is None:
            return
        first = labels[0]
        verb = "cannot" if severity == "warning" else "may not be able to"
        share = f"It is {first['count']:,} of {seen['labels']:,} labels."
        lines = [
            f"The frozen head {verb} predict token {first['token']}",
            f"{share} {_describe_row(first)}".strip(),
        ]
        if first["loss"] is not None:
            lines.append(
                f"Its loss is {first['loss']:.2f}, and the median {seen['median_loss']:.2f}."
            )
        if others := ", ".join(str(one["token"]) for one in labels[1:]):
            lines.append(f"The same holds for {others}.")
        yield self.finding(
            severity=severity,
            step=step,
            where=seen["head"],
            message="\n".join(lines),
            advice="train the head and the embedding for new tokens. With PEFT, pass "
            "trainable_token_indices, or list both in modules_to_save.",
        )


def _end_token_severity(seen: Evidence) -> str | None:
    if seen["place"] == "padding":
        return "note"  # the texts may have been meant to have no end
    if seen["is_padding_id"]:
        return "warning"
    if seen["is_declared_end"]:
        # It may only separate packed samples, or be their BOS.
        is_bos = seen["starts_rows"] and seen["place"] != "last"
        return "note" if is_bos or seen["follows_an_end"] else "warning"
    if seen["follows_one_token"]:
        return None  # it follows the real end token, as a newline does in a chat template
    if seen["place"] == "last":
        if seen["count"] < 0.9 * seen["rows"]:
            return None
        # If it marks no text's length, it may only fill the place that the shift leaves over.
        return "note" if seen.get("is_in_full_rows") else "warning"
    return "note" if seen["place"] == "between_labels" else None


def _row_severity(label: Evidence, seen: Evidence) -> str | None:
    loss = label["loss"]
    if loss is not None and loss < math.log(2) - 0.1:
        return None  # it wins, whatever its row looks like
    if _is_within(label, _IDENTICAL, "to_mean", "to_nearest"):
        return "warning"
    if _is_stuck(label, seen):
        excess = label["least_late_loss"] - math.log(seen["labels"] / label["count"])
        others_fell = seen["median_loss"] < 0.7 * seen["first_median_loss"]
        # Interchangeable tokens, such as random digits, also have close rows and a high loss. But
        # it is lower than that of predicting them by their frequency.
        is_untrained = _is_within(label, _CLOSE, "to_mean", "to_zero")
        is_untrained |= _is_within(label, _CLOSE, "to_nearest") and excess > 0
        if is_untrained or (others_fell and excess > 1):
            return "warning"
    return "note" if _is_within(label, _CLOSE, "to_mean", "to_zero") else None


def _is_stuck(label: Evidence, seen: Evidence) -> bool:
    """Return whether the label's loss is high every time, and is not falling."""
    if label["late_count"] < _MIN_LATE_COUNT or label["earlier_loss"] is None:
        return False
    is_high = label["least_late_loss"] > max(1.0, 2 * seen["median_loss"])
    return bool(is_high and label["loss"] > 0.9 * label["earlier_loss"])


def _is_within(label: Evidence, limit: float, *distances: str) -> bool:
    return any(label[name] is not None and label[name] < limit for name in distances)


def _describe_row(label: Evidence) -> str:
    places = {"to_mean": "the mean row", "to_nearest": "another token's", "to_zero": "zero"}
    near = [name for name in places if _is_within(label, _CLOSE, name)]
    if not near:
        return ""
    name = min(near, key=lambda name: round(label[name], 2))
    return (
        f"Its row of the head looks untrained: its distance from {places[name]} is "
        f"{label[name]:.2f} of the rows' usual spread."
    )
