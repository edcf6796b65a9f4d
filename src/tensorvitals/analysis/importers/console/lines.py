"""Finds the named numbers in one printed line, and what the line says about its position."""

import functools
import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorvitals.analysis.importers import cells
from tensorvitals.core.metric_roles import is_loss, is_validation, words_of
from tensorvitals.core.secrets.redact import redact_text

COUNTER = "the counter n/N"  # stands for the name of a count that has none

# The most likely first.
_STEP_NAMES = (
    *("global_step", "global_steps", "num_updates", "total_timesteps", "num_timesteps"),
    *("step", "iteration", "iter", "iters", "itr", "it", "steps", "timesteps", "update", "updates"),
    *("batch", "batch_idx", "batches", COUNTER),
)
_EPOCH_NAMES = ("epoch", "ep", "episode")
_MAX_STEP = 2**40
_MAX_WORDS = 6
_MAX_NAME = 80

# After one of these, "step" or "epoch" is not the current one.
_NOT_CURRENT = {"per", "max", "total", "warmup", "every", "best", "last", "num", "of", "from"}
_PROSE = {"the", "a", "an", "is", "was", "are", "to", "from", "and", "with", "than", "by", "for"}
_NO_METRICS = {"eta", "v_num", "rank", "pid"}

_DATE = re.compile(r"(?<!\d)\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{3}(?:\d{3})?)?Z?")
_CLOCK = re.compile(
    r"(?<![\w.])(?:\d\d/\d\d(?:/\d{2,4})? )?\d{1,4}:\d\d(?::\d\d)?(?:[.,]\d+)?(?!\d)"
)
_BAR = re.compile(r"(?<!\d)\d{1,3}% ?\|[^|]{0,400}\||[━─█╸╺]+|\[[=>. ]{5,200}\]")
_RANK = re.compile(r"\b(?:rank|default)[ _:=]{0,2}(\d{1,5})\b(?!\.\d)", re.IGNORECASE)
_TASK = re.compile(r" *\[?(\d{1,4})[:\]]:? (?=\D)")  # as `srun --label` writes it
_LEVEL = re.compile(r"\b(?:INFO|DEBUG|WARNING|WARN)\b")
_CODE = re.compile(
    r"""\s*(?:\#\s|//|>>>|["'][^"']*["']:|(?:def|assert|return|if|elif|for|while)\s"""
    r"|(?!(?i:epoch|iter|step))[\w.]+\(|[\w.]+ ?= ?[\w.]*[({\[])"
)
# Other ways to give a position: "[3, 200]", "[3/9][200/500]", "Train: 3 [200/500]", "Epoch(val)",
# "200 train 0.5" and "loss at step 200: 0.5".
_REWRITES = (
    (re.compile(r"^(\d+) (?=(?:train|val|valid|test|\w{0,20}loss) [-+\w.]+$)"), r"step \1 | "),
    (re.compile(r"^\[(\d+), +(\d+)\]"), r"epoch \1 batch \2"),
    (re.compile(r"\[(\d+/\d+)\] ?(?=\[ *\d+/)"), r"| epoch \1 "),
    (re.compile(r"\b(Train|Training): (?=\d+ \[ *\d+/)"), r"\1 | epoch "),
    (re.compile(r"\b(Epoch|Iter)\((train|val|test)\)"), r"\2 | \1"),
    (
        re.compile(
            r"^([A-Za-z ]{1,40}) (?:at|after) ((?:step|epoch|iteration) \d+) ?[:=](?= ?[-\dn])"
        ),
        r"\2 | \1:",
    ),
)
_MORE_NUMBERS = re.compile(r" ?[:=] ?-?\d")  # as after the 1 of "top 1: 0.75"
_NUMBER = re.compile(
    r"""(?<![^\s:=(\[|,'"])
    (?P<number>[-+]?(?:
        (?:[1-9]\d{0,2}(?:,\d{3}){1,6}(?!\d)(?:\.\d+)?|\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?
        |(?<!of\ )(?i:nan|inf(?:inity)?)\b))
    (?:\ {0,12}/\ {0,12}(?P<total>\d[\d,]{0,15}(?<!,))(?![\d.]))?
    (?P<unit>\ (?:ms|s|sec|secs|seconds|min|[KMG]i?B|%)(?![\w/:=])|(?:[\w%/+-]|[.,]\d)*)
    (?:\ {1,3}\(\ {0,3}(?P<mean>\d+\.\d+|nan)\))?""",
    re.VERBOSE,
)
_UNIT = re.compile(r"|%|[mµun]?s|secs?|seconds|min|[KMG]i?B|G")
# The text between two numbers, reversed, so that the name is found from its end in linear time.
_REVERSED_NAME = re.compile(
    r"""(?:\((?:rosnet|\d\dtaolf\.pn)|\[)?[\s"']*(?P<sign>[:=|]?)[\s"']*
    (?P<name>(?:[\w/@.%+-]|\)[\w/%@ ]{1,20}\(|\ (?![\ -]))*)(?P<before>.?)""",
    re.VERBOSE,
)
_SPLIT_WORD = re.compile(
    r"(?<![\w./-])(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)"
    r"|(?P<val>val|valid(?:ation|ate|ating)?|eval(?:uation|uate|uating)?|dev))(?![\w/-]|\.\w)",
    re.IGNORECASE,
)
_AXIS_PREFIX = re.compile(r"^(?:train(?:er|ing)?|val(?:id)?|eval|test|time|misc|current)[_/]")


class Value(NamedTuple):
    """A printed number, with its unit and the mean that follows it in parentheses."""

    number: float
    unit: str = ""
    mean: float | None = None
    precision: int = 0  # the characters after the decimal point


class Count(NamedTuple):
    """A step or a batch number, as in `iter 10/500`."""

    name: str
    number: int
    total: int | None


@dataclass
class Line:
    """What one line says."""

    values: dict[str, Value] = field(default_factory=dict)
    unclear: list[str] = field(default_factory=list)  # names whose number has no certain meaning
    count: Count | None = None
    has_counter: bool = False  # whether it has an unnamed n/N, perhaps beside its step
    epoch: float | None = None  # an int if it was printed as one
    split: str = ""  # "val" or "test", if the line is marked so
    rank: int = 0
    time: float = math.nan
    is_bar: bool = False

    @property
    def has_position(self) -> bool:
        return self.count is not None or self.epoch is not None

    @property
    def is_validation(self) -> bool:
        """Whether the line reports an evaluation and no training loss."""
        losses = list(filter(is_loss, self.values))
        if losses or not self.values:
            return all(map(is_validation, losses)) and bool(losses or self.split)
        return is_validation(next(iter(self.values)))


class _Label(NamedTuple):
    """The meaning of the text before a number."""

    name: str = ""
    axis: str = ""  # one of the names of a step or an epoch
    split: str | None = None  # set by a word outside the name, as in "Test: loss"
    own_split: str | None = None  # set by a word of the name, as in "val loss"


def parse_line(text: str) -> Line:
    """Return what a line says. Source code says nothing."""
    line = Line()
    if _CODE.match(text) or text.endswith(("},", "),")):
        return line
    task = _TASK.match(text)
    text = _remove_decoration(text[task.end() :] if task else text, line)
    split = ""
    last_own_split = None
    end = 0
    for match in _NUMBER.finditer(text):
        label = _label_of(text[max(end, match.start() - 300) : match.start()])
        end = match.end()
        if label.split is not None:
            split = label.split
        if label.axis or not label.name:
            _add_position(line, label.axis, match)
            line.split = line.split or split
            continue
        name = label.name
        if label.own_split is not None:
            last_own_split = label.own_split
            if not line.values or not label.own_split:
                split = label.own_split
        elif not is_validation(name) and "train" not in words_of(name):
            # In "train loss 1 acc 2 val loss 3 acc 4", the second "acc" is the validation's.
            prefix = last_own_split if name in line.values else split
            name = f"{prefix}/{name}" if prefix else name
        if name in line.values or (value := _value_of(name, match)) is None:
            line.unclear.append(name)
        else:
            line.values[name] = value
    for name in line.unclear:
        line.values.pop(name, None)
    if task and line.has_position:  # or else the number may be a step
        line.rank = line.rank or int(task[1])
    if not end and len(text.split()) <= _MAX_WORDS:  # a heading
        line.split = _split_of(text) or ""
    return line


def _remove_decoration(text: str, line: Line) -> str:
    """Note the time, the rank and a progress bar in `line`, and return the text without them."""
    if date := _DATE.search(text):
        line.time = cells.parse_time(date[0].replace(",", "."))
        text = _DATE.sub("|", text)
    if (rank := _RANK.search(text)) is not None:
        line.rank = int(rank[1])
        text = f"{text[: rank.start()]}|{text[rank.end() :]}"
    text, bars = _BAR.subn(" || ", text)
    line.is_bar = bars > 0
    text = _LEVEL.sub("|", _CLOCK.sub("|", text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _add_position(line: Line, axis: str, match: re.Match[str]) -> None:
    text = match["number"].replace(",", "")
    number = float(text)
    if match["unit"] or not 0 <= number < _MAX_STEP:
        return
    if axis in _EPOCH_NAMES:
        if line.epoch is None:
            line.epoch = int(number) if text.rstrip(".").isdigit() else number
    elif number.is_integer() and (axis or match["total"]):
        total = min(int(match["total"].replace(",", "")), _MAX_STEP) if match["total"] else None
        line.has_counter |= not axis
        count = Count(axis or COUNTER, int(number), total)
        if line.count is None or _STEP_NAMES.index(count.name) < _STEP_NAMES.index(line.count.name):
            line.count = count


def _value_of(name: str, match: re.Match[str]) -> Value | None:
    text = match["number"]
    unit = match["unit"].strip()
    may_be_decimal_comma = "," in text and "." not in text and is_loss(name)
    line = match.string
    is_in_list = line[match.start() - 1] == "[" and not line.startswith("]", match.end())
    has_more = match["total"] or is_in_list or _MORE_NUMBERS.match(line, match.end())
    if has_more or may_be_decimal_comma or not _UNIT.fullmatch(unit):
        return None
    mean = float(match["mean"]) if match["mean"] else None
    return Value(float(text.replace(",", "")), unit, mean, len(text.partition(".")[2]))


@functools.lru_cache(maxsize=4096)
def _label_of(gap: str) -> _Label:
    """Interpret the text between a number and the one before it."""
    name, rest = _last_name(gap)
    if " " in name:  # its first word may be the value of a secret setting
        name, rest = _last_name(redact_text(f"{gap}0")[:-1])
    name = name.removesuffix(" is")
    words = name.lower().split()
    axis = _AXIS_PREFIX.sub("", words[-1]) if words else ""
    if words[-2:] == ["global", "step"] or axis.startswith("global_step/"):
        axis = "global_step"
    if axis in (*_STEP_NAMES, *_EPOCH_NAMES) and _NOT_CURRENT.isdisjoint(words[-2:-1]):
        return _Label(name, axis, _split_of(gap))
    is_name = 0 < len(words) <= _MAX_WORDS and len(name) <= _MAX_NAME and name[0].isalpha()
    is_name = is_name and not name.endswith((".py", ".cc", ".cpp"))  # before a line number
    if not is_name or not _PROSE.isdisjoint(words) or words[-1] in _NO_METRICS:
        return _Label(split=_split_of(gap))
    if _SPLIT_WORD.fullmatch(name) and gap.rstrip().endswith("["):  # as in "Test: [3/50]"
        return _Label(split=_split_of(gap))
    return _Label(name.removesuffix(" value"), "", _split_of(rest), _split_of(name))


def _last_name(gap: str) -> tuple[str, str]:
    """Return the name that a text ends with, and the text before it."""
    match = _REVERSED_NAME.match(gap.rstrip(" ")[::-1])
    if match is None or match["sign"] == "|":
        return "", gap
    name = match["name"][::-1]
    if match["before"] == "=":  # as in "mode=train loss=2"
        name = name.partition(" ")[2]
    return name.strip(" .-"), gap[: gap.rfind(name)] if name else gap


def _split_of(text: str) -> str | None:
    """Return "val", "test", or "" for training, by the last word that says so."""
    found = [match.lastgroup or "" for match in _SPLIT_WORD.finditer(text)]
    return found[-1].replace("train", "") if found else None
