"""Decompresses gzip data and images, after checking the size that they claim against the limits."""

import io
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core import interrupts, read_limits

if TYPE_CHECKING:
    import PIL.Image

# For some other formats, Pillow would start a program.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP")
_PIXEL_BYTES = 4
_GZIP = 16 + zlib.MAX_WBITS


def gunzip(data: bytes) -> bytes:
    """Decompress gzip data. Raise ValueError if it is damaged or too large."""
    read_limits.UNPACKED.check(claimed := int.from_bytes(data[-4:], "little"))
    stream = zlib.decompressobj(_GZIP)
    try:
        contents = stream.decompress(data, claimed + 1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if not stream.eof:
        raise ValueError(f"it does not have the {claimed:,} bytes that it claims")
    return contents


def pictures(files: Sequence[bytes]) -> "list[PIL.Image.Image]":
    """Decode image files. Raise ValueError if one is damaged, or if they are too large."""
    import PIL.Image

    try:
        found = [PIL.Image.open(io.BytesIO(file), formats=_FORMATS) for file in files]
        sizes = [picture.width * picture.height for picture in found]
        read_limits.PICTURE.check(max(sizes))
        read_limits.UNPACKED.check(sum(sizes) * _PIXEL_BYTES)
        return [picture.copy() for picture in found]
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise read_limits.LimitError(read_limits.PICTURE.excess) from None
    except PIL.UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has its own exception types
        interrupts.reraise_interrupt(error)
        raise ValueError(str(error)) from error


def pixels(files: Sequence[bytes]) -> NDArray[np.uint8]:
    """Return images of one size as NHWC, with 1, 3 or 4 channels."""
    found = pictures(files)
    converted = (one if one.mode in ("L", "RGB", "RGBA") else one.convert("RGBA") for one in found)
    return np.stack([np.atleast_3d(np.array(one)) for one in converted])
