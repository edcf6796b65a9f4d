"""What users type: steps, slices, searches, watchpoints, conditions and templates."""

import json
import math
import operator
import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mutation import VALUES, folder_of, mutants, only_our_complaints, texts_like

import tensorvitals as vitals
from tensorvitals.analysis.selection import parse_steps, text_matcher
from tensorvitals.cli.tensors import parse_slice
from tensorvitals.rules.watchpoints.config import from_entry, from_toml, to_entries
from tensorvitals.rules.watchpoints.selection import ChosenSteps
from tensorvitals.samples.conditions import Condition
from tensorvitals.writers.templates import Template, count_code

AT = np.arange(60)
small = st.integers(0, 40)
spans = st.builds(lambda first, more: range(first, first + more + 1), small, st.integers(0, 9))
strided = st.builds(range, small, small, st.integers(-5, 5).filter(bool))
choices = st.one_of(
    small.map(lambda step: (step, [step])),
    st.lists(small).map(lambda steps: (steps, steps)),
    strided.map(lambda steps: (steps, steps)),
    st.builds(slice, st.none() | small, st.none() | small, st.none() | st.integers(1, 5)).map(
        lambda part: (part, AT[part])
    ),
    st.lists(spans, min_size=1).map(
        lambda parts: (", ".join(f"{p[0]}-{p[-1]}" for p in parts), [s for p in parts for s in p])
    ),
    st.builds(lambda first, by: (f"{first}-/{by}", AT[first::by]), small, st.integers(1, 5)),
)


@given(choices)
def test_readers_and_watchpoints_take_the_steps_that_python_would(choice):
    written, steps = choice
    expected = np.isin(AT, list(steps)).tolist()
    assert parse_steps(written).touch(AT, AT).tolist() == expected
    if any(expected):
        assert ChosenSteps(written).has(AT).tolist() == expected
        assert ChosenSteps(ChosenSteps(written).text).has(AT).tolist() == expected


odd = st.sampled_from([*VALUES, 2**62 - 1, 2**62])


@given(texts_like("0,5-8, 100-", "3-90/10") | odd | st.lists(odd) | st.builds(slice, odd, odd, odd))
def test_odd_steps_are_refused_or_mean_the_same_to_both(steps):
    with only_our_complaints():
        touched = parse_steps(steps).touch(AT, AT).tolist()
        assert ChosenSteps(steps).has(AT).tolist() == touched


@pytest.mark.parametrize("steps", ["", "8-5", "-1", "5/2", "0-9/0", "1,3-9/2", True, [-1], 0.5])
@pytest.mark.parametrize("parse", [parse_steps, ChosenSteps])
def test_what_are_no_steps_is_refused(parse, steps):
    with pytest.raises(vitals.Error, match="chooses no steps"):
        parse(steps)


bounds = st.none() | st.integers(-(10**9), 10**9)
ranges = st.builds(slice, bounds, bounds, bounds.filter(lambda stride: stride != 0))


@given(st.lists(st.integers(-99, 99) | ranges, min_size=1))
def test_a_slice_is_read_as_python_writes_it(index):
    def written(part):
        ends = [part.start, part.stop, part.step] if isinstance(part, slice) else [part]
        return ":".join("" if end is None else str(end) for end in ends)

    assert parse_slice(f"[{', '.join(map(written, index))}, ...]") == (*index, ...)


@given(texts_like("[0, :4, ..., -1::2]"))
def test_a_spoilt_slice_is_refused_or_is_one_that_python_takes(text):
    with only_our_complaints():
        for part in parse_slice(text):
            assert part is ... or isinstance(part, int) or part.indices(5)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # of `re`
@given(texts_like(r"blocks\.(\d{1,2})\.[a-z]+$") | st.just("(" * 5000))
def test_a_search_finds_its_own_text_and_a_spoilt_pattern_is_refused(query):
    assert text_matcher("query", query, False)(f"a{query}b")
    with only_our_complaints():
        assert text_matcher("query", query, True)("blocks.1.a") == bool(
            re.search(query, "blocks.1.a")
        )


thresholds = st.floats(allow_nan=False, allow_infinity=False)
patterns = st.lists(st.text("ab.*[]\"'\\# é", min_size=1), min_size=1, max_size=3)
entries = st.fixed_dictionaries(
    {"condition": st.just("TensorTooLarge"), "max_gt": thresholds},
    optional={"mean_gt": thresholds, "layers": patterns, "steps": st.just("3-9/2")},
)


@given(st.lists(entries, min_size=1, max_size=3), st.sampled_from(["utf-8", "utf-16"]))
def test_watchpoints_come_back_from_a_file_and_from_a_manifest(written, encoding):
    lines = []
    for entry in written:
        lines += ["[[watchpoint]]", *(f"{key} = {json.dumps(v)}" for key, v in entry.items())]
    with folder_of({"a.toml": "\n".join(lines).encode(encoding)}) as folder:
        stored = json.loads(json.dumps(to_entries(from_toml(folder / "a.toml"))))
    for entry, found in zip(written, stored, strict=True):
        assert {key: found[key] for key in entry} == entry
    assert json.loads(json.dumps(to_entries(map(from_entry, stored)))) == stored


WATCHPOINTS = b"""[[watchpoint]]
condition = "TensorRange"
layers = ["blocks.*", "head"]
signals = "output"
steps = "0,5-8"
range_start_inclusive = -1
range_end_inclusive = 1
range_percentage_gt = 50
[[watchpoint]]
condition = "TensorUnchanged"
name = "stuck"
steps = [1, 2]
rtol = 1e-5
"""


@given(mutants(WATCHPOINTS))
@example(WATCHPOINTS + b"self = 1")
@example(WATCHPOINTS + b"atol = " + b"9" * 5000)
def test_a_spoilt_file_of_watchpoints_is_read_or_refused(data):
    with folder_of({"a.toml": data}) as folder, only_our_complaints():
        from_toml(folder / "a.toml")


@given(st.data())
def test_a_setting_of_the_wrong_sort_is_refused(data):
    with folder_of({"a.toml": WATCHPOINTS}) as folder:
        entry = data.draw(st.sampled_from(to_entries(from_toml(folder / "a.toml"))))
    key = data.draw(st.sampled_from([*entry, "exclude", "self", "kind"]))
    with only_our_complaints():
        from_entry(entry | {key: data.draw(odd)})


SIGNS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
SIGNS |= {">": operator.gt, ">=": operator.ge}
few_floats = st.sampled_from([-math.inf, -1.5, 0.0, 2.0, math.inf, math.nan])


@given(st.lists(few_floats, min_size=1), st.sampled_from(list(SIGNS)), few_floats)
def test_a_condition_on_samples_orders_as_python_does_with_nan_last(column, sign, value):
    def key(number):
        return (1, 0) if math.isnan(number) else (0, number)

    found = Condition.of("loss", "float64", sign, value).mask(np.array(column))
    assert found.tolist() == [SIGNS[sign](key(number), key(value)) for number in column]


@given(
    st.sampled_from(["int32", "int64", "float32", "float64", "bool", "string"]),
    st.sampled_from([*SIGNS, "in", "not in", "=", None]),
    odd | st.lists(odd, max_size=3),
)
def test_an_odd_condition_on_samples_is_answered_or_refused(kind, sign, value):
    column = np.array(["a", None], object) if kind == "string" else np.array([0, 1], kind)
    with only_our_complaints():
        assert len(Condition.of("field", kind, sign, value).mask(column)) == 2


literals = st.text("ab {}-%").map(lambda text: text.replace("{", "{{").replace("}", "}}"))
fields = st.sampled_from(["{loss}", "{loss:.3f}", "{loss:>12.2e}", "{step:05d}", "{run:^9}"])


@given(st.lists(literals | fields).map("".join), st.floats(), st.integers(0, 2**62))
def test_a_template_is_filled_as_by_str_format(text, loss, step):
    values = {"loss": loss, "step": step, "run": "é {x}"}
    assert Template(text).fill(values) == text.format(**values)


@given(
    texts_like("--at={step:05d} {a/b.c:>9.3f} {{x}}", "{step:c}", "sh -c {step:9}"),
    st.sampled_from([0.5, 1e300, math.nan, -1, 2**62, "", "-x\0\ud800"]),
)
@example("{step:c}", 2**62)
def test_a_spoilt_template_is_refused_at_once_or_takes_any_value(text, value):
    assert count_code(text.split(" ")) > 0
    try:
        template = Template(text)
    except vitals.Error:
        return
    assert isinstance(template.fill_argument(dict.fromkeys(template.names, value)), str)
