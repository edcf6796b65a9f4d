"""Pixels as Pillow takes them."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import PIL.Image


def to_pil(pixels: NDArray[np.uint8]) -> "PIL.Image.Image":
    """`pixels` is HWC, with 1, 3 or 4 channels."""
    import PIL.Image

    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
