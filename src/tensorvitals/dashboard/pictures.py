"""Encodes images as data URLs for the page."""

import base64

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.media.images import png_bytes, to_pil


def data_url(pixels: NDArray[np.uint8], longest_side: int) -> str:
    image = to_pil(pixels)
    image.thumbnail((longest_side, longest_side))
    return f"data:image/png;base64,{base64.b64encode(png_bytes(image)).decode()}"
