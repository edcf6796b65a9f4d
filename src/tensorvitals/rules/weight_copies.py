"""Judges the facts about EMA and target copies of the weights, for the `not_updating` rule."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorvitals.core.metric_roles import words_of
from tensorvitals.core.module_names import differing_prefixes
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import module_label

# A copy that never changes is also what a frozen reference, or a target before its first update,
# looks like. A name alone therefore gives only a note.
_FOLLOWERS = frozenset({"ema", "momentum", "shadow", "target"})
_SEPARATE = _FOLLOWERS | {"old", "ref", "reference", "teacher"}
_STEPS_TO_ROUND_AWAY = 60
_STEPS_OF_A_WHOLE_RUN = 100
_STEPS_TO_MENTION = 1000
_ROUNDED_FRACTION = 0.25  # of the share of the source's values that have changed
_DEEP_COPY = (
    "make it with copy.deepcopy, and update it with copy_ or lerp_, not by assigning .data."
)


class CopyFault(NamedTuple):
    """A finding about a copy, as the arguments of `LayerRule.candidate`."""

    is_alarm: bool
    step: int
    where: str
    lines: tuple[str, str, str]


def copy_faults(fact: Fact) -> Iterator[CopyFault]:
    data = fact.data
    if fact.kind == "weight_alias":
        part, source = differing_prefixes(data["name"], data["source"])
        lines = (
            f"{_subject(part)} shares its memory with {module_label(source)}",
            f"{data['name']} gets no gradient, but is the same memory as {data['source']}, so "
            "every update changes both and it is not a separate copy.",
            _DEEP_COPY,
        )
        # Sharing memory is also a way to tie a weight without its gradient.
        yield CopyFault(bool(_hints(part, source) & _SEPARATE), fact.step, part, lines)
    elif fact.kind == "shared_modules":
        for pair in data["pairs"]:
            for part, source in (pair, pair[::-1]):
                # An average's wrapper may hold the model itself, as "ema.online_model".
                if _hints(part.rpartition(".")[2], source) & _FOLLOWERS:
                    lines = (
                        f"{_subject(part)} is the same module as {module_label(source)}",
                        "Every update changes both, so it cannot lag behind.",
                        "unless they are meant to share weights, make it with copy.deepcopy.",
                    )
                    yield CopyFault(False, fact.step, part, lines)
    elif fact.kind == "weight_copy":
        yield from _not_following(fact)


def _not_following(fact: Fact) -> Iterator[CopyFault]:
    data = fact.data
    part, source = differing_prefixes(data["name"], data["source"])
    steps = fact.step - data["since"]
    evidence = (
        f"{data['name']} began as a copy of {data['source']}. By step {fact.step}, "
        f"{data['source_changed']:.0%} of the source's values had changed, and "
    )
    headline = f"{_subject(part)} does not follow {module_label(source)}"
    if data["changed"]:
        is_rounded = data["changed"] < _ROUNDED_FRACTION * data["source_changed"]
        is_settled = steps >= _STEPS_TO_ROUND_AWAY and data["source_changed"] > 0.5
        is_average = data["moves"] > 1  # a target changes once, and then waits for its next update
        if is_rounded and is_settled and is_average and data["dtype"] in ("float16", "bfloat16"):
            lines = (
                headline,
                f"{evidence}{data['changed']:.1%} of its own: {data['dtype']} rounds the other "
                "updates away.",
                "keep the average in float32.",
            )
            yield CopyFault(True, data["since"], part, lines)
    elif _hints(part, source) & _FOLLOWERS:
        is_whole_run = data["is_final"] and steps >= _STEPS_OF_A_WHOLE_RUN
        if is_whole_run or steps >= _STEPS_TO_MENTION:
            lines = (
                headline,
                f"{evidence}none of its own.",
                "unless its first update is still to come, check that it runs and writes in place: "
                "`p = ...`, or an entry assigned in a state_dict, changes nothing.",
            )
            yield CopyFault(False, data["since"], part, lines)


def _hints(part: str, source: str) -> set[str]:
    if words_of(source) & {"source", "src"}:  # the two sides of a translation
        return set()
    return words_of(part) - words_of(source)


def _subject(part: str) -> str:
    return f"The copy in {module_label(part)}"
