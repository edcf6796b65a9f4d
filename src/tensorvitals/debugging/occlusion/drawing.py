"""Draws images side by side, with their boxes and captions."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from tensorvitals.debugging.occlusion.boxes import Box

_SIDE = 224
_GAP = 8
_LINE = 18
_BOX_COLOUR = "#ffd60a"


class Panel(NamedTuple):
    """One image of the drawing, with its boxes and caption."""

    image: Image.Image
    boxes: Sequence[Box]
    caption: str


def draw(title: str, panels: Sequence[Panel], note: str | None) -> Image.Image:
    scale = _SIDE / max(panels[0].image.size)
    images = [_with_boxes(panel, scale) for panel in panels]
    notes = textwrap.wrap(note or "", 36)
    # A note takes the place of a panel.
    width = _GAP + (len(panels) + bool(notes)) * (_SIDE + _GAP)
    top = _GAP + _LINE
    bottom = top + max(images[0].height + _GAP // 2 + _LINE, len(notes) * _LINE)
    sheet = Image.new("RGB", (width, bottom + _GAP // 2), "white")
    pen = ImageDraw.Draw(sheet)
    font = _font()

    def write(x: int, y: int, text: str) -> None:
        # Pillow's bitmap font knows Latin-1 only.
        pen.text((x, y), text.encode("latin-1", "replace").decode("latin-1"), "black", font)

    write(_GAP, _GAP // 2, title)
    for place, (panel, image) in enumerate(zip(panels, images, strict=True)):
        left = _GAP + place * (_SIDE + _GAP)
        sheet.paste(image, (left, top))
        write(left, top + image.height + _GAP // 2, panel.caption)
    for number, line in enumerate(notes):
        write(width - _GAP - _SIDE, top + number * _LINE, line)
    return sheet


def _with_boxes(panel: Panel, scale: float) -> Image.Image:
    width, height = (max(1, round(side * scale)) for side in panel.image.size)
    method = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.LANCZOS
    image = panel.image.convert("RGB").resize((width, height), method)
    pen = ImageDraw.Draw(image)
    for box in panel.boxes:
        left = round(box.x * scale)
        top = round(box.y * scale)
        right = max(left, round((box.x + box.width) * scale) - 1)
        bottom = max(top, round((box.y + box.height) * scale) - 1)
        pen.rectangle((left, top, right, bottom), outline=_BOX_COLOUR, width=2)
    return image


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.load_default(13)
    except (TypeError, ImportError):  # Pillow 10.0, or built without FreeType
        return ImageFont.load_default()
