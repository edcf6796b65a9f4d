"""Spoils good input in small ways, and reads all that there is in what then opens."""

import contextlib
import json
import math
import os
import re
import tempfile
import warnings
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st

import tensorvitals as vitals
from tensorvitals.core.utils import strict_json
from tensorvitals.core.utils.console import VitalsWarning

NUMBERS = ["0", "-1", "0.5", "1e308", "-1e308", "1e999", "1e-320", "nan", "inf", "-inf", "1,234"]
NUMBERS += ["9" * 10, "9" * 15, "9" * 19, "9" * 400, "9" * 5000, "٣", "²", "5%", "3/10"]
MARKS = [*",;\t| \n\r\"'\\/#%()[]{}:.-_=\0", "", "null", "true", "[]", "{}", "\\ud800", "é", "..."]
MARKS += ["step", "epoch", "time", "rank", "name", "value", "loss", "batch", "sep="]
VALUES = [None, True, 0, -1, 0.5, 2**31, 2**63, 10**400, math.nan, math.inf, "", "x", "\ud800"]
VALUES += [[], [1], [[]], ["a", "b"], {}, {"a": 1}]

# For tests that write files. Ask for thousands after a change to a parser.
on_disk = settings(max_examples=int(os.environ.get("EXAMPLES", 35)))

_WORD = re.compile(rb"[-\d.]+|[A-Za-z_]+|.", re.DOTALL)


def mutants(*originals, change=None):
    """A strategy. The places are drawn evenly, where Hypothesis would favour the first few."""

    def mutant(data, random):
        for _ in range(random.randint(1, 3)):
            data = (change or spoil_bytes)(data, random)
        return data

    return st.builds(mutant, st.sampled_from(originals), st.randoms(use_true_random=True))


def texts_like(*originals):
    return mutants(*map(str.encode, originals)).map(lambda data: data.decode(errors="replace"))


def spoil_bytes(data, random):
    words = _WORD.findall(data) or [b""]
    at = random.randrange(len(words))
    numbers = [place for place, word in enumerate(words) if word[-1:].isdigit()]
    match random.randrange(9):
        case 0:
            del words[at:]
        case 1:
            words[at] = random.randbytes(len(words[at]))
        case 2:
            words[at:at] = words[random.randrange(len(words)) :][: random.randint(1, 20)]
        case 3:
            del words[at : at + random.randint(1, 5)]
        case 4 | 5:
            words[at : at + random.randint(0, 1)] = [random.choice(MARKS).encode()]
        case _:
            words[random.choice(numbers or [at])] = random.choice(NUMBERS).encode()
    return b"".join(words)


def spoil_json(data, random):
    """Keep it JSON, with one value left out or of another sort."""
    places = list(_places(document := json.loads(data)))
    if places:
        holder, key = random.choice(places)
        if random.random() < 0.2:
            del holder[key]
        else:
            holder[key] = random.choice(VALUES)
    return json.dumps(document).encode()


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@contextlib.contextmanager
def only_our_complaints():
    with warnings.catch_warnings(), contextlib.suppress(vitals.Error):
        warnings.simplefilter("ignore", VitalsWarning)
        yield


@contextlib.contextmanager
def folder_of(files):
    """Each example needs its own, which a fixture cannot give."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        yield Path(folder)


def read_all(path):
    recording = vitals.load(path)
    strict_json.dumps([recording.manifest, recording.coverage, recording.epochs])
    for table in (recording.metrics(), recording.stats()):
        table.validate(full=True)
    for item in recording.media():
        dict(item.data)
    for tensor in recording.tensors():
        tensor.value()
    return recording.findings
