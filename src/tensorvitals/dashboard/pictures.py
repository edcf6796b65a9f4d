"""Encodes images as data URLs for the page."""

import base64
import io

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.media.images import to_pil


def data_url(pixels: NDArray[np.uint8], longest_side: int) -> str:
    image = to_pil(pixels)
    image.thumbnail((longest_side, longest_side))
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
