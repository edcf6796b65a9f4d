"""The demo's data: lines of real text, as padded rows of character numbers."""

import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils.encoding import decode_text
from tensorvitals.demo.model import PAD

ALPHABET = 128  # padding, one number for all rare characters, and the commonest ones
LENGTH = 48
BATCH = 24
_RARE = 1
_MIN_LINES = 2 * BATCH


def read_lines(path: Path | None) -> list[str]:
    if path is None:
        from pydoc_data.topics import topics

        return [line.strip() for topic in topics.values() for line in topic.splitlines()]
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise ReadError(f"Cannot read {path}: {error.strerror}. Give a text file.") from None
    if "\0" in text:
        raise ReadError(f"{path} is not text. Give a text file.")
    lines = [line.strip() for line in text.splitlines()]
    if (count := sum(map(bool, lines))) < _MIN_LINES:
        raise ReadError(f"{path} has {count} lines of text. Give one with {_MIN_LINES} or more.")
    return lines


def alphabet(lines: list[str]) -> list[str]:
    """Return the text of each character number."""
    common = Counter("".join(lines)).most_common(ALPHABET - 2)
    return ["<pad>", "<rare>", *(character for character, _ in common)]


def batches(lines: list[str], steps: int) -> Iterator[tuple[list[int], Tensor]]:
    """Yield line numbers and their characters: long lines first, then ever shorter ones too.

    With this curriculum, the first empty line appears only late in the run.
    """
    number_of = {character: number for number, character in enumerate(alphabet(lines))}
    by_length = sorted(range(len(lines)), key=lambda index: -len(lines[index]))
    chooser = random.Random(0)
    for step in range(steps):
        fraction = 0.3 + 0.7 * (step + 1) / steps
        chosen = chooser.sample(by_length[: max(BATCH, round(fraction * len(lines)))], BATCH)
        rows = [[number_of.get(c, _RARE) for c in lines[index][: LENGTH + 1]] for index in chosen]
        padded = [row + [PAD] * (LENGTH + 1 - len(row)) for row in rows]
        yield [index + 1 for index in chosen], torch.tensor(padded)
