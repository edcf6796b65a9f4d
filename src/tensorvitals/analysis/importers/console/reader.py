"""Builds a `Log` from console output, keeping the names that recur in the same kind of line."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tensorvitals.analysis.importers.console.lines import COUNTER, Line, parse_line
from tensorvitals.analysis.importers.console.steps import Steps, find_steps
from tensorvitals.analysis.importers.console.text import clean_lines
from tensorvitals.analysis.importers.log import Log, Points, epochs_of, join_points
from tensorvitals.core.metric_roles import is_loss, is_validation, words_of
from tensorvitals.core.secrets.redact import redact_config, redact_name

Shape = tuple[tuple[Hashable, ...], tuple[str, ...]]  # how a line gives its position, and its names

_RESULT_WORDS = {"reward", "rew", "return", "acc", "accuracy", "ppl", "perplexity", "cost", "mse"}
_SETTING_WORDS = {"weight", "weights", "coef", "coeff", "factor", "every", "lambda"}
_ENOUGH_STEPS = 5  # for a series that has no printed step, or is no result of training
_LINES_TO_COMPARE = 8

_OTHER_LINES = "left out where it is printed in another kind of line, such as a summary"
_UNCLEAR = "left out where the number or its unit is ambiguous"
_CUT = "the last line has no line end and may be cut off, so its last value is left out"


class _Kind(NamedTuple):
    """What the lines of one shape have in common."""

    position: Hashable
    names: frozenset[str]
    has_result: bool
    is_validation: bool

    def is_like(self, other: "_Kind") -> bool:
        fewer = min(len(self.names), len(other.names))
        return self.position == other.position and len(self.names & other.names) > fewer / 2


def read(text: str) -> Log | None:
    """Return the series in console output, or None if it has none that a training would print."""
    remarks: dict[str, str] = {}
    complete, _, rest = text.rpartition("\n")
    lines = _parse(complete)
    lines += _unfinished(rest, lines, remarks)
    _keep_series(lines, remarks)
    counts = Counter(name for line in lines for name in line.values)
    if not counts:
        return None
    main = max(counts, key=lambda name: (_is_result(name), not is_validation(name), counts[name]))
    steps, source = find_steps(lines, main)
    names, points = _points(lines, steps)
    has_position = any(line.has_position for line in lines if main in line.values)
    own = points.take(points.code == (names.index(main) if main in names else -1))
    if has_position:
        is_log = len(set(own.step)) >= (2 if _is_result(main) else _ENOUGH_STEPS)
    else:
        is_log = _is_result(main) and len(own.step) >= _ENOUGH_STEPS
    if not is_log:
        return None
    dated = {i: step for i, step in steps.items() if lines[i].epoch is not None}
    epochs = epochs_of(np.array([lines[i].epoch for i in dated]), np.array(list(dated.values())))
    shown = list(map(redact_name, names))
    remarks = {redact_name(name): reason for name, reason in remarks.items()}
    return Log(shown, points, epochs, remarks=remarks, step_source=source)


def _parse(text: str) -> list[Line]:
    """Return the lines that have values or a position. A heading marks the line under it."""
    lines = []
    heading = ""
    last = Line()
    for line in map(parse_line, clean_lines(text)):
        if heading and not line.has_position:
            line.values = {_under(heading, name): value for name, value in line.values.items()}
        heading = "" if line.values or line.has_position else line.split
        if (line.values or line.unclear or line.has_position) and not _is_copy(line, last):
            lines.append(line)
        last = line if line.values else last
    return lines


def _under(heading: str, name: str) -> str:
    return name if is_validation(name) or "train" in words_of(name) else f"{heading}/{name}"


def _is_copy(line: Line, last: Line) -> bool:
    """Return whether another process printed the same line, which has no step to show that."""
    is_same = (line.values, line.epoch) == (last.values, last.epoch) and line.count is None
    # A loss of 0 or NaN does repeat, and a short line may by chance.
    is_precise = (_is_result(name) and value.number % 1 > 0 for name, value in line.values.items())
    return is_same and line.epoch is not None and len(line.values) > 1 and any(is_precise)


def _unfinished(text: str, earlier: list[Line], remarks: dict[str, str]) -> list[Line]:
    """Return what is certain in a last line that may still be being written."""
    may_go_on = text.endswith(tuple("0123456789.,eE+-"))
    parsed = _parse(text) + _parse(text + "1" * may_go_on)
    if len(parsed) != 2:
        return []
    line, longer = parsed
    if _is_copy(line, next((one for one in reversed(earlier) if one.values), Line())):
        return []
    # With fewer names than usual, the step or the word "validation" may be yet to come.
    alike = [one for one in earlier if _shape(one) == _shape(line)][-_LINES_TO_COMPARE:]
    has_position = bool(alike) and (line.count, line.epoch) == (longer.count, longer.epoch)
    for name, value in list(line.values.items()):
        precisions = [one.values[name].precision for one in alike]
        has_all_digits = value.precision > 1 and precisions == [value.precision] * _LINES_TO_COMPARE
        is_whole = has_all_digits or repr(longer.values.get(name)) == repr(value)
        if not (has_position and is_whole):
            del line.values[name]
            remarks[name] = _CUT
    return [line] if line.values else []


def _shape(line: Line) -> Shape:
    count = line.count
    # With no epoch, a bar of another length is another loop, such as a final evaluation.
    length = count.total if count and count.name == COUNTER and line.epoch is None else None
    position = (count and count.name, length, line.has_counter, line.epoch is not None)
    return position, tuple(line.values)


def _keep_series(lines: list[Line], remarks: dict[str, str]) -> None:
    """Remove the values that belong to no series: settings, summaries and chance matches."""
    begin = next((i for i, line in enumerate(lines) if _is_progress(line)), 0)
    later = set(map(_shape, lines[begin:]))
    for line in lines[:begin]:  # the config or the script's source, or a first evaluation
        if _shape(line) not in later or not any(v.number % 1 for v in line.values.values()):
            line.values = {}
    shapes = list(map(_shape, lines))
    # Each name belongs to the kind of line in which it is most often printed.
    homes: dict[str, _Kind] = {}
    foreign = {}
    examples = dict(zip(shapes, lines, strict=True))
    for shape, _ in sorted(Counter(shapes).items(), key=lambda s: (not s[0][0][0], -s[1])):
        kind = _Kind(
            shape[0],
            frozenset(shape[1]),
            any(map(_is_result, shape[1])),
            examples[shape].is_validation,
        )
        alike = functools.cache(kind.is_like)
        foreign[shape] = {name for name in kind.names if not alike(homes.setdefault(name, kind))}
    found = defaultdict(list)
    for line, shape in zip(lines, shapes, strict=True):
        for name in line.values.keys() - foreign[shape]:
            found[name].append(line)
    kept = {name for name, own in found.items() if _is_series(name, own, homes[name])}
    mixed = {name for name in kept if len({line.values[name].unit for line in found[name]}) > 1}
    unclear = {
        name for line in lines[begin:] for name in line.unclear if name in kept or is_loss(name)
    }
    repeated = {name for names in foreign.values() for name in names if _is_result(name)}
    for name in remarks.keys() - kept:
        del remarks[name]
    remarks |= dict.fromkeys(sorted(repeated & kept), _OTHER_LINES)
    remarks |= dict.fromkeys(sorted(mixed | unclear), _UNCLEAR)
    kept -= mixed
    for line, shape in zip(lines, shapes, strict=True):
        if line.values:
            own = (line.values.keys() & kept) - foreign[shape]
            line.values = {name: value for name, value in line.values.items() if name in own}
            if not line.values:  # so that it is not taken for a heading
                line.count = None
                line.epoch = None


def _is_progress(line: Line) -> bool:
    return line.has_position and any(map(_is_result, line.values))


def _is_series(name: str, lines: list[Line], kind: _Kind) -> bool:
    first = lines[0]
    number = first.values[name].number
    numbers = {line.values[name].number for line in lines}
    may_be_secret = number.is_integer() or (math.isfinite(number) and len(numbers) == 1)
    if may_be_secret and redact_config(int(number), name) != int(number):
        return False
    if len(lines) == 1:  # a setting or a total, unless it is a first evaluation or a last NaN
        is_evaluation = is_validation(name) and kind.has_result and kind.is_validation
        return is_evaluation or (name.lower() == "loss" and math.isnan(number))
    if first.has_position:
        return True
    # Without a step, constants are settings, and whole numbers are sizes or line numbers.
    return len(numbers) > 1 and (kind.has_result or not all(map(float.is_integer, numbers)))


def _is_result(name: str) -> bool:
    words = words_of(name)
    return (is_loss(name) or bool(words & _RESULT_WORDS)) and words.isdisjoint(_SETTING_WORDS)


def _points(lines: list[Line], steps: Steps) -> tuple[list[str], Points]:
    """Return the values, without those that a redrawn bar or another rank repeats."""
    codes: dict[str, int] = {}
    rows: dict[Hashable, tuple[int, int, float, float, int]] = {}
    shown: dict[str, str] = {}
    # A training bar may go on showing the last evaluation.
    running = (
        line
        for line in lines
        if line.is_bar and line.count and line.count.number != line.count.total
    )
    stale = set(filter(is_validation, {name for line in running for name in line.values}))
    for index, step in steps.items():
        line = lines[index]
        is_redrawn = line.is_bar or (line.is_validation and line.count and line.count.total)
        for name, value in line.values.items():
            text = repr(value.number)
            if name in stale and shown.get(name) == text:
                continue
            shown[name] = text
            code = codes.setdefault(name, len(codes))
            key = (step, code, line.rank, None if is_redrawn else text)
            rows[key] = (step, code, value.number, line.time, line.rank)
    table = list(rows.values())
    distinct = {(step, code, repr(x)): (step, code, x, time, 0) for step, code, x, time, _ in table}
    by_rank = Counter((step, code, rank) for step, code, _, _, rank in table)
    most = {
        (step, code): count
        for (step, code, _), count in sorted(by_rank.items(), key=lambda r: r[1])
    }
    if len(distinct) <= sum(most.values()):  # the ranks agree
        table = list(distinct.values())
    kinds = ("i8", "i4", "f8", "f8", "i4")
    parts = [Points(*map(np.array, zip(*table, strict=True), kinds))] if table else []
    return list(codes), join_points(parts)
