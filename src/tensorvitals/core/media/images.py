"""Converts images of any layout and range, and matplotlib figures, to 8-bit pixels."""

import io
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core import interrupts
from tensorvitals.core.media.base import Data, Loggable, as_array
from tensorvitals.core.utils.float_errors import ignore_float_errors

if TYPE_CHECKING:
    import PIL.Image

_LAYOUTS = ("HW", "HWC", "CHW", "NHW", "NHWC", "NCHW")
_CHANNELS = (1, 3, 4)
# A model's output often overshoots 0 to 1 a little, which does not mean another scale.
_OVERSHOOT = 0.25
# Below this, values that are not bytes are more likely normalised, counts or labels than 0 to 255.
_DARKEST_PEAK = 64
# Below this, an image on the scale of 0 to 1 would be black.
_FAINTEST_PEAK = 1 / 64


class Image(Loggable):
    """An image or a batch of images for `run.log` or `run.log_samples`, stored as 8-bit PNGs.

    One scale serves all images of an `Image`, so pass a batch as one. NaN is black.

    Args:
        image: A tensor or array with 1, 3 or 4 channels, a PIL image, a matplotlib figure, or a
            list of those.
        layout: "HW", "HWC", "CHW", "NHW", "NHWC" or "NCHW". It is needed only where the shape fits
            two layouts, such as (3, 32, 3).
        range: The values of black and white. By default uint8 is kept as it is. Other values are
            taken as 0 to 1 if they are within a quarter of that range and reach 1/64, as 0 to 255
            if they are within a quarter of that range and reach 64, and are otherwise scaled from
            their minimum to their maximum.
        caption: Text to show with the image.

    Example:
        ```python
        run.log(generated=vitals.Image(batch, range=(-1, 1), caption="fixed noise"))
        ```
    """

    kind = "image"

    def __init__(
        self,
        image: Any,
        *,
        layout: str | None = None,
        range: tuple[float, float] | None = None,
        caption: str | None = None,
    ) -> None:
        self._image = image
        self._layout = layout
        self._range = range
        self._caption = caption

    def to_data(self) -> Data:
        """Convert the image to 8-bit pixels. `run.log` calls this.

        Returns:
            `pixels`, a uint8 array of shape (N, H, W, C), and `caption`.

        Raises:
            ValueError: The shape, `layout` or `range` is invalid, or the layout is ambiguous.
        """
        if is_pil_or_figure(self._image):
            values = _values_of_picture(self._image)[None]
        elif (
            isinstance(self._image, list | tuple)
            and self._image
            and is_pil_or_figure(self._image[0])
        ):
            values = as_array([_values_of_picture(one) for one in self._image], "the images")
        else:
            values = _to_nhwc(as_array(self._image, "an image"), self._layout)
        pixels = _to_bytes(values, self._range)
        caption = None if self._caption is None else str(self._caption)
        return {"pixels": np.ascontiguousarray(pixels), "caption": caption}


def as_batch(image: Image, count: int | None) -> Image | list[Image]:
    """Interpret `image` as a batch of `count` images.

    An empty batch is then no error, and three grey images are not taken for one in colour.
    """
    values = image._image
    shape = (len(values),) if isinstance(values, list | tuple) else getattr(values, "shape", ())
    if shape[:1] == (0,):
        return []
    if image._layout is None and len(shape) == 3 and shape[:1] == (count,):
        return Image(values, layout="NHW", range=image._range, caption=image._caption)
    return image


def is_pil_or_figure(value: object) -> bool:
    kinds = (("PIL.Image", "Image"), ("matplotlib.figure", "Figure"))
    return any(isinstance(value, getattr(sys.modules.get(home), name, ())) for home, name in kinds)


def _values_of_picture(picture: Any) -> NDArray[Any]:
    if hasattr(picture, "savefig"):
        import PIL.Image

        # Drawing on a new canvas would detach the figure from its window.
        picture.savefig(file := io.BytesIO(), format="png", pil_kwargs={"compress_level": 0})
        picture = PIL.Image.open(file)
    if picture.mode.startswith(("I", "F")):  # more than 8 bits
        return np.array(picture)[..., None]
    if picture.mode not in ("L", "RGB", "RGBA"):
        has_alpha = "A" in picture.getbands() or "transparency" in picture.info
        picture = picture.convert("RGBA" if has_alpha else "RGB")
    return np.atleast_3d(np.array(picture))


def _to_nhwc(values: NDArray[Any], layout: str | None) -> NDArray[Any]:
    if not values.size:
        raise ValueError(f"an image of shape {values.shape} is empty")
    if layout is None:
        layout = _guess_layout(values.shape)
    elif not isinstance(layout, str) or layout.upper() not in _LAYOUTS:
        raise ValueError(f"layout={layout!r} is not one of {', '.join(_LAYOUTS)}")
    elif not _fits(layout := layout.upper(), values.shape):
        raise ValueError(f"shape {values.shape} is not {layout} with 1, 3 or 4 channels")
    order = [layout.index(axis) for axis in "NHWC" if axis in layout]
    missing = [place for place, axis in enumerate("NHWC") if axis not in layout]
    return np.expand_dims(values.transpose(order), missing)


def _fits(layout: str, shape: tuple[int, ...]) -> bool:
    return len(layout) == len(shape) and (
        "C" not in layout or shape[layout.index("C")] in _CHANNELS
    )


def _guess_layout(shape: tuple[int, ...]) -> str:
    fitting = [layout for layout in _LAYOUTS if _fits(layout, shape)]
    # Any three axes could be a batch of grey images, so that is taken only if nothing else fits.
    likely = [layout for layout in fitting if layout != "NHW"] or fitting
    if not likely:
        raise ValueError(
            f"shape {shape} is no image. Pass HW, HWC, CHW or a batch of them, "
            "with 1, 3 or 4 channels"
        )
    if len(likely) > 1:
        raise ValueError(
            f"shape {shape} could be {' or '.join(likely)}. "
            f'Say which, as in Image(x, layout="{likely[-1]}")'
        )
    return likely[0]


@ignore_float_errors
def _to_bytes(values: NDArray[Any], limits: Any) -> NDArray[np.uint8]:
    """Scale values to uint8. No value raises, since a model's output must not end its training."""
    if values.dtype == np.uint8 and limits is None:
        return values
    floats: NDArray[Any] = values.astype(np.float64 if values.dtype.itemsize > 4 else np.float32)
    black, white = _guess_range(floats) if limits is None else _checked_range(limits)
    scaled = (floats - black) * (255 / (white - black))
    pixels: NDArray[np.uint8] = np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
    return pixels


def _guess_range(values: NDArray[Any]) -> tuple[float, float]:
    """Return the values of black and white, for a whole batch."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0.0, 1.0
    low = float(finite.min())
    high = float(finite.max())
    if 0 < high < _FAINTEST_PEAK and low < high:
        return low, high
    if _fits_range(low, high, 1.0):
        return 0.0, 1.0
    if high >= _DARKEST_PEAK and _fits_range(low, high, 255.0):
        return 0.0, 255.0
    if low == high:
        return min(low, 0.0), max(high, 0.0)
    return low, high


def _fits_range(low: float, high: float, white: float) -> bool:
    return -_OVERSHOOT * min(white, high) <= low <= white and high <= (1 + _OVERSHOOT) * white


def _checked_range(limits: Any) -> tuple[float, float]:
    try:
        black, white = map(float, limits)
        if black < white:
            return black, white
    except (TypeError, ValueError) as error:
        interrupts.reraise_interrupt(error)
    raise ValueError(f"range={limits!r} must be the values of black and white, as in (-1, 1)")


def png_bytes(image: "PIL.Image.Image") -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def to_pil(pixels: NDArray[np.uint8]) -> "PIL.Image.Image":
    """Convert HWC pixels with 1, 3 or 4 channels to a PIL image."""
    import PIL.Image

    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
