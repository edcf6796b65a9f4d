"""Validates the user's images and masks, and converts them to (C, H, W) tensors."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from torch import Tensor

from tensorvitals.core import interrupts
from tensorvitals.core.errors import UsageError
from tensorvitals.core.media.images import Image, to_pil

_CHANNELS = (1, 3, 4)
_EXPECTED = (
    "Expected a tensor of shape (C, H, W) or (N, C, H, W) with C of 1, 3 or 4, "
    "a PIL image, or a list of images."
)


@dataclass(frozen=True)
class MaskedImage:
    """An image and the mask that hides it, as floats on the CPU."""

    image: Tensor
    mask: Tensor
    mask_name: str


def is_one_image(images: Any) -> bool:
    return isinstance(images, PIL.Image.Image) or getattr(images, "ndim", None) == 3


def checked_images(images: Any) -> list[Tensor]:
    """Return (C, H, W) tensors in their own dtypes, so that a large batch is not copied."""
    if isinstance(images, list | tuple):
        if not images:
            raise UsageError(f"There are no images to explain. {_EXPECTED}")
        return [_checked(image, f"images[{i}]", (3,)) for i, image in enumerate(images)]
    whole = _checked(images, "images", (3, 4))
    return [whole] if whole.ndim == 3 else list(whole)


def prepare(image: Tensor, mask: Any) -> MaskedImage:
    """Convert an image to floats, and build its mask: a blur, a colour or another image."""
    pixels = _floats(image)
    if mask is None:
        mask = f"gaussian:{max(2, round(min(image.shape[1:]) / 25))}"
    if isinstance(mask, str):
        sigma = _sigma(mask, max(image.shape[1:]))
        return MaskedImage(pixels, _blurred(pixels, sigma), f"gaussian:{sigma:g}")
    if isinstance(mask, PIL.Image.Image) or getattr(mask, "ndim", 0) > 1:
        given = _checked(mask, "mask", (3,))
        if given.shape[1:] != image.shape[1:] or len(given) not in (1, len(image)):
            raise UsageError(
                f"mask has shape {tuple(given.shape)}. Expected the image's, {tuple(image.shape)}."
            )
        return MaskedImage(pixels, _floats(given).to(pixels).expand_as(pixels), "image")
    colour = _colour(mask, image)
    filled = (colour / _white(image)).to(pixels)[:, None, None].expand_as(pixels)
    return MaskedImage(
        pixels, filled, "colour:" + ",".join(f"{part:g}" for part in colour.tolist())
    )


def check_mask(images: list[Tensor], mask: Any) -> None:
    """Raise now if the mask does not fit some image, and not after searching the others."""
    if mask is not None:
        for image in {image.shape: image for image in images}.values():
            prepare(image, mask)


def viewable(image: Tensor, like: Tensor) -> PIL.Image.Image:
    """Return the image in 8 bits. If `like` is not within 0 to 1, its own range is used."""
    finite = like[like.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
    limits = (0, 1) if low >= 0 and high <= 1 else (low if low < high else low - 1, high)
    return to_pil(Image(image, layout="CHW", range=limits).to_data()["pixels"][0])


def _checked(image: Any, what: str, dimensions: tuple[int, ...]) -> Tensor:
    if isinstance(image, PIL.Image.Image):
        if 0 in image.size:
            raise UsageError(f"{what} is empty, with size {image.size}. {_EXPECTED}")
        image = Image(image).to_data()["pixels"][0, ..., :3].transpose(2, 0, 1)
    if isinstance(image, np.ndarray) and image.dtype.kind in "biuf":
        image = torch.from_numpy(np.array(image, order="C"))
    if not isinstance(image, Tensor):
        raise UsageError(f"{what} is a {type(image).__name__}. {_EXPECTED}")
    shape = tuple(image.shape)
    if not image.numel():
        raise UsageError(f"{what} is empty, with shape {shape}. {_EXPECTED}")
    if image.ndim not in dimensions or shape[-3] not in _CHANNELS:
        is_last = image.ndim in dimensions and shape[-1] in _CHANNELS
        hint = " Channels come first: use torch.as_tensor(x).movedim(-1, -3)." if is_last else ""
        raise UsageError(f"{what} has shape {shape}. {_EXPECTED}{hint}")
    if not (image.is_floating_point() or image.dtype == torch.uint8):
        raise UsageError(f"{what} holds {image.dtype}. Pass floats, or uint8 from 0 to 255.")
    return image.detach()


def _white(image: Tensor) -> int:
    return 255 if image.dtype == torch.uint8 else 1


def _floats(image: Tensor) -> Tensor:
    dtype = torch.promote_types(image.dtype, torch.float32)
    return image.to("cpu", dtype).contiguous() / _white(image)


def _sigma(mask: str, longest: int) -> float:
    kind, _, number = mask.partition(":")
    with interrupts.suppress(ValueError):
        if kind == "gaussian" and 0 < float(number) <= max(2, longest):
            return float(number)
    raise UsageError(
        f'mask={mask!r} is no blur. Pass "gaussian:R" with R above 0 and at most {longest} '
        "pixels, a grey value, a colour or an image."
    )


def _colour(mask: Any, image: Tensor) -> Tensor:
    with interrupts.suppress(TypeError, ValueError, RuntimeError):
        colour = torch.as_tensor(mask, dtype=torch.float64, device="cpu").detach().reshape(-1)
        if len(colour) in (1, len(image)) and colour.isfinite().all():
            return colour
    raise UsageError(
        f'mask={mask!r} must be "gaussian:R", a grey value, a value for each of the '
        f"{len(image)} channels, or an image of shape {tuple(image.shape)}."
    )


def _blurred(image: Tensor, sigma: float) -> Tensor:
    """Return a Gaussian blur. The kernel ends at four sigmas, and edges are repeated."""
    radius = math.floor(4 * sigma + 0.5)
    offsets = torch.arange(-radius, radius + 1, dtype=torch.float64, device="cpu")
    kernel = (-0.5 * (offsets / sigma) ** 2).softmax(0)
    planes = F.pad(image.double()[:, None], [radius] * 4, mode="replicate")
    for axis in (-1, -2):
        # Shifted sums, since a float64 convolution would unfold the image once for each tap.
        length = planes.shape[axis] - 2 * radius
        total = torch.zeros_like(planes.narrow(axis, 0, length))
        for shift, weight in enumerate(kernel.tolist()):
            total.add_(planes.narrow(axis, shift, length), alpha=weight)
        planes = total
    return planes[:, 0].to(image.dtype)
