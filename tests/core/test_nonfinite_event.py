import json
from pathlib import Path

from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.rules.nonfinite import finding_of

RELEASED = Path(__file__).parents[1] / "fixtures/format-1/rank-0/attempt-0-from-0"


def lines_of(name):
    return [json.loads(line) for line in (RELEASED / name).read_text().splitlines()]


def test_an_event_of_format_1_keeps_its_keys_and_values():
    facts = [line["payload"] for line in lines_of("events.jsonl") if line["kind"] == "fact"]
    [stored] = [fact["data"] for fact in facts if fact["kind"] == "nonfinite"]
    event = NonFiniteEvent.from_data(stored)
    assert (event.reached, event.reproduced, event.count) == ("loss", True, 2)
    written = event.to_data()
    assert {key: stored[key] for key in stored.keys() & written.keys()}.items() <= written.items()
    assert all(stored[key] in (None, False, True) for key in stored.keys() - written.keys())
    assert NonFiniteEvent.from_data(written) == event


def test_the_advice_depends_on_fields_and_not_on_wording():
    event = NonFiniteEvent(phase="forward", where="a", flags=1, count=1, size=1, op="div")
    reworded = NonFiniteEvent.from_data(event.replace(explanation="x is not finite").to_data())
    assert "divisor" in finding_of(0, "error", reworded).advice
    passed_on = event.replace(explanation="anything", has_nonfinite_operand=True)
    assert "divisor" not in finding_of(0, "error", passed_on).advice
