"""Boxes, the tree that they form, and the positions of a sliding window."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from tensorvitals.core.errors import UsageError


class Box(NamedTuple):
    """A rectangle in pixels, measured from the image's top left corner."""

    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)


@dataclass
class Region:
    """A box, and the smaller ones that replace it in the next layer, if any do."""

    box: Box
    children: list["Region"] = field(default_factory=list)


@dataclass(frozen=True)
class BoxLayer:
    """One level of an explanation: its boxes, and the probability that they give together."""

    probability: float
    boxes: tuple[Box, ...]


class SlidingWindow(NamedTuple):
    """A square of side `size` that moves by `stride` pixels."""

    size: int
    stride: int

    def positions(self, area: Box) -> list[Box]:
        xs = self._starts(area.width)
        ys = self._starts(area.height)
        return [Box(area.x + x, area.y + y, self.size, self.size) for y in ys for x in xs]

    def _starts(self, length: int) -> list[int]:
        room = length - self.size
        starts = [*range(0, room, self.stride), room]
        # Skip a position that nearly repeats the last one, unless that would leave a gap.
        if starts[2:] and 2 * (room - starts[-2]) < self.stride and room - starts[-3] <= self.size:
            del starts[-2]
        return starts


def paste(boxes: Iterable[Box], source: Tensor, target: Tensor) -> Tensor:
    """Copy the boxes of one (C, H, W) image into another, in place."""
    for box in boxes:
        rows, columns = box.slices
        target[:, rows, columns] = source[:, rows, columns]
    return target


def plan_windows(height: int, width: int, sizes: Any, strides: Any) -> list[SlidingWindow]:
    """Validate or choose the window of each layer, from coarse to fine."""
    short = min(height, width)
    if sizes is None:
        sizes = [size for size in (short // 2, short // 4, short // 8) if size >= 2] or [1]
    sizes = _whole_numbers("windows", sizes)
    if sizes[0] > short or any(map(operator.le, sizes, sizes[1:])):
        raise UsageError(
            f"windows={sizes} must each be smaller than the one before, and fit in an image of "
            f"height {height} and width {width}. Omit it to have them chosen."
        )
    if strides is None:
        strides = [max(1, size // 5) for size in sizes]
    strides = _whole_numbers("strides", strides)
    if len(strides) != len(sizes) or any(map(operator.gt, strides, sizes)):
        raise UsageError(
            f"strides={strides} must have one stride for each of the windows {sizes}, "
            "and none larger than its window. Omit it to have them chosen."
        )
    return list(map(SlidingWindow, sizes, strides))


def _whole_numbers(argument: str, values: Any) -> Sequence[int]:
    try:
        numbers = list(map(operator.index, values if isinstance(values, Iterable) else [values]))
    except TypeError:
        numbers = []
    if not numbers or min(numbers) < 1:
        raise UsageError(f"{argument}={values!r} must be whole numbers of pixels, as in (16, 8).")
    return numbers
