"""What a search found for one label of one image."""

from dataclasses import dataclass, field

import PIL.Image
from torch import Tensor

from tensorvitals.core.errors import UsageError
from tensorvitals.core.media.images import png_bytes
from tensorvitals.core.utils import strict_json
from tensorvitals.debugging.occlusion import drawing
from tensorvitals.debugging.occlusion.boxes import Box, BoxLayer, Region, paste
from tensorvitals.debugging.occlusion.images import MaskedImage, viewable


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The regions of one image that are enough for one label, or that the label needs.

    `vitals.explain` returns these. A notebook shows one as the picture that `draw` returns.

    Attributes:
        sample: The image's index among the images.
        label: The label's number.
        label_name: The label's name, if it is known.
        probability: The label's probability for the whole image.
        mode: "keep" or "remove", as given to `explain`.
        threshold: The probability that every layer reaches.
        layers: From coarse to fine. Each has a `probability`, and all the `boxes` that give it.
        tree: The first layer's regions, each with a `box` and the `children` that replace it.
        reason: None, or why no regions were found. `layers` and `tree` are then empty.
        evaluations: How many images the search passed through the model.
        is_cut_short: Whether `max_evaluations` ended the search.
    """

    sample: int
    label: int
    label_name: str | None
    probability: float
    mode: str
    threshold: float
    _picture: MaskedImage
    layers: list[BoxLayer] = field(default_factory=list)
    tree: list[Region] = field(default_factory=list)
    reason: str | None = None
    evaluations: int = 0
    is_cut_short: bool = False

    @property
    def mask(self) -> str:
        """The mask that was used, such as "gaussian:9", "colour:0" or "image"."""
        return self._picture.mask_name

    @property
    def boxes(self) -> tuple[Box, ...]:
        """The finest layer's boxes, as `(x, y, width, height)` in the image's pixels."""
        return self.layers[-1].boxes if self.layers else ()

    def apply(self, layer: int = -1) -> Tensor:
        """Return the masked image that got a layer's probability.

        Args:
            layer: An index into `layers`. The default is the finest.

        Returns:
            A `(C, H, W)` float tensor, before `preprocess`.

        Raises:
            Error: There is no such layer.
        """
        if not -len(self.layers) <= layer < len(self.layers):
            why = self.reason or f"There are {len(self.layers)}, counted from 0."
            raise UsageError(f"There is no layer {layer} to apply. {why}")
        source, start = source_and_start(self._picture, self.mode)
        return paste(self.layers[layer].boxes, source, start.clone())

    def draw(self) -> PIL.Image.Image:
        """Draw the image with its finest boxes, next to each layer's masked image.

        Returns:
            A PIL image.
        """
        image = self._picture.image
        whole = f"whole image: {self.probability:.3f}"
        panels = [drawing.Panel(viewable(image, image), self.boxes, whole)]
        for index, layer in enumerate(self.layers):
            applied = viewable(self.apply(index), image)
            panels.append(drawing.Panel(applied, layer.boxes, self._describe(layer)))
        return drawing.draw(self._name(), panels, self.reason)

    def to_json(self) -> str:
        """Serialize the label, settings, probability, layers and reason.

        Returns:
            A JSON string.
        """
        names = "label", "label_name", "mode", "threshold", "mask", "probability", "layers"
        return strict_json.dumps({name: getattr(self, name) for name in (*names, "reason")})

    def __repr__(self) -> str:
        lines = [f"Image {self.sample}, {self._name()}: {self.probability:.3f}"]
        lines += [f"  {self._describe(layer)}" for layer in self.layers]
        if self.reason:
            lines.append(f"  No answer. {self.reason}")
        elif self.is_cut_short:
            lines.append("  Raise max_evaluations to refine it further.")
        return "\n".join(lines)

    def _repr_png_(self) -> bytes:
        return png_bytes(self.draw())

    def _name(self) -> str:
        return f"label {self.label}" + ("" if self.label_name is None else f" {self.label_name!r}")

    def _describe(self, layer: BoxLayer) -> str:
        covered = self._picture.image.new_zeros(self._picture.image.shape[1:])
        for box in layer.boxes:
            covered[box.slices] = 1
        boxes = f"{len(layer.boxes)} box{'' if len(layer.boxes) == 1 else 'es'}"
        word = "only" if self.mode == "keep" else "without"
        return f"{word} {boxes} ({100 * float(covered.mean()):.3g}%): {layer.probability:.3f}"


def source_and_start(picture: MaskedImage, mode: str) -> tuple[Tensor, Tensor]:
    """Return what boxes are copied from, and what they are copied into."""
    return (picture.image, picture.mask) if mode == "keep" else (picture.mask, picture.image)
