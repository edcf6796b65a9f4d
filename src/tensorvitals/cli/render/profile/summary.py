"""Renders the advice, and then each section that has data."""

from rich.text import Text

from tensorvitals.analysis.performance.advice import Advice
from tensorvitals.analysis.performance.summary import Performance
from tensorvitals.cli.output import new_console, plain, section
from tensorvitals.cli.render.profile import buckets, costs, deep, fusion, memory, steps

_WIDTH = 100


def render(found: Performance) -> list[Text]:
    if not (found.steps or found.memory or found.profile or found.problems):
        return [
            plain(f"{found.name} has no timed steps. vitals.watch(model, optimizer) times them.")
        ]
    advice = [line for place, one in enumerate(found.advice, 1) for line in _advice(place, one)]
    sections = [
        [plain(found.name, "bold")],
        section("Advice", advice or [plain("Nothing stands out.")]),
        section("Steps", steps.render(found.steps) if found.steps else []),
        section("Memory", memory.render(found.memory) if found.memory else []),
        section(
            "Deep profile", deep.render(found.profile) if found.profile else _how_to_profile(found)
        ),
        costs.render(found.costs) if found.costs else [],
        fusion.render(found.fusion) if found.fusion else [],
        section("Buckets", buckets.render(found.buckets) if found.buckets else []),
        section("Not read", [plain(problem, "yellow") for problem in found.problems]),
    ]
    return [line for lines in sections if lines for line in (*lines, Text())][:-1]


def _advice(place: int, one: Advice) -> list[Text]:
    gain = "" if one.gain is None else f" Would save {one.gain:.0%} of a step ({one.basis})."
    paragraphs = [
        plain(one.message, "red" if one.is_urgent else "bold") + plain(gain),
        plain(one.action),
    ]
    lines = [line for text in paragraphs for line in text.wrap(new_console(), _WIDTH - 5)]
    return [plain("   " if at else f"{place}. ") + line for at, line in enumerate(lines)]


def _how_to_profile(found: Performance) -> list[Text]:
    if found.steps is not None and found.steps.imported_from:
        return []
    return [plain("None yet. Call run.profile(), or ask a running job with --request 3.", "dim")]
