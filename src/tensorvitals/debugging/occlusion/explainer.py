"""`vitals.explain`, which validates its arguments and searches each image."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from tensorvitals.core.errors import UsageError
from tensorvitals.core.validation import whole_number
from tensorvitals.debugging.occlusion import images as pictures
from tensorvitals.debugging.occlusion import saving
from tensorvitals.debugging.occlusion.boxes import plan_windows
from tensorvitals.debugging.occlusion.classifier import ACTIVATIONS, Classifier
from tensorvitals.debugging.occlusion.labels import chosen_labels, names_of, require_known
from tensorvitals.debugging.occlusion.model_context import evaluating, unwrapped_model
from tensorvitals.debugging.occlusion.occlusion import Occlusion
from tensorvitals.debugging.occlusion.progress import reporting
from tensorvitals.debugging.occlusion.result import Explanation

if TYPE_CHECKING:
    from tensorvitals.session.run import Run


def explain(
    model: nn.Module,
    images: Any,
    *,
    labels: Any = None,
    mode: Literal["keep", "remove"] = "keep",
    threshold: float = 0.5,
    mask: Any = None,
    windows: int | Sequence[int] | None = None,
    strides: int | Sequence[int] | None = None,
    activation: Literal["auto", "softmax", "sigmoid", "none"] = "auto",
    preprocess: Callable[[Tensor], Any] | None = None,
    label_names: Sequence[str] | Mapping[int, str] | None = None,
    batch_size: int = 64,
    max_evaluations: int = 5000,
    progress: bool = True,
    run: "Run | None" = None,
    name: str = "explanations",
    fields: Mapping[str, Any] | None = None,
) -> list[Explanation]:
    """Find the image regions that are enough for a classifier's prediction, or that it needs.

    The search slides ever smaller windows over a masked image. It only calls the model, in eval
    mode and without gradients, so it works with any architecture. The model's modes, buffers and
    attributes and the random streams are restored afterwards, and a run that watches the model
    records nothing of the search.

    Args:
        model: A module that returns `(N, labels)` scores: as a tensor, as `.logits`, or first in a
            tuple. Its weights must not be sharded.
        images: A `(C, H, W)` or `(N, C, H, W)` tensor or array with 1, 3 or 4 channels, a PIL
            image, or a list of images of any sizes. PIL and uint8 images are scaled to 0 to 1.
        labels: Numbers or names: one label for all images, or for each image a label or a list.
            For a single image, a list is its labels. By default, all labels above `threshold`.
        mode: "keep" uncovers a masked image until the probability is at least `threshold`.
            "remove" masks the image until the probability is at most `threshold`.
        threshold: A probability between 0 and 1. The whole image's probability must be above it.
        mask: What hides a region: `"gaussian:R"`, a grey value, a value for each channel, or an
            image, in the image's units (0 to 255 for PIL and uint8). By default, a blur whose
            sigma is 1/25 of the short side, and at least 2.
        windows: The side of the boxes in each layer, in pixels, decreasing. By default 1/2, 1/4
            and 1/8 of the short side, leaving out those under 2.
        strides: The stride of each window in pixels, by default a fifth of it. Larger is faster.
        activation: "softmax" for one label per image, "sigmoid" for several, or "none" if the
            model returns probabilities. "auto" picks "none" if the model ends in a sigmoid or
            softmax, "sigmoid" for a single logit or a transformers multi-label model, and
            otherwise "softmax". Pass it for any other multi-label model, and for TorchScript.
        preprocess: Converts a masked `(N, C, H, W)` batch, on the model's device, to a tensor or
            a dict of the model's arguments. It may normalize and resize, but must not be random.
        label_names: A list or dict of the labels' names. By default, `model.config.id2label`.
        batch_size: The most images in one forward. Lower it if memory runs out.
        max_evaluations: The most images that one label's search passes through the model. A
            search usually takes a few hundred.
        progress: Whether to show a progress bar on stderr, if that is a terminal.
        run: A run in which to save each explanation as a sample, with its image.
        name: The name of those samples.
        fields: More columns to save with them, each with one value per image.

    Returns:
        One `Explanation` for each image and label, in the order of the images. If no regions were
        found, its `reason` says why.

    Raises:
        Error: An argument is wrong, or the model fails on these images.

    Example:
        ```python
        (cat,) = vitals.explain(model, photo, preprocess=normalize)
        cat.draw().save("cat.png")
        ```
    """
    model = unwrapped_model(model)
    _check_options(mode, threshold, activation, preprocess)
    batch_size = whole_number("batch_size", batch_size, 1)
    max_evaluations = whole_number("max_evaluations", max_evaluations, 1)
    threshold = float(threshold)
    checked = pictures.checked_images(images)
    plans = [plan_windows(image.shape[1], image.shape[2], windows, strides) for image in checked]
    pictures.check_mask(checked, mask)
    names = names_of(model, label_names)
    chosen = chosen_labels(labels, len(checked), pictures.is_one_image(images), names)
    rows = saving.checked_fields(run, name, {} if fields is None else fields, len(checked))
    classifier = Classifier(model, preprocess, activation)

    explanations = []
    with reporting(len(checked), progress) as report:
        for sample, image in enumerate(checked):
            picture = pictures.prepare(image, mask)
            found = []
            evaluated = functools.partial(report, sample)
            occlusion = Occlusion(
                classifier, picture, plans[sample], batch_size, max_evaluations, evaluated
            )
            with evaluating(model):
                odds = classifier.all_log_odds(torch.stack([picture.image, picture.mask]))
                if sample == 0:
                    require_known(chosen, odds.shape[1])
                whole, masked = odds.sigmoid()
                for label in _labels(chosen[sample], whole, threshold):
                    unexplained = Explanation(
                        sample,
                        label,
                        names.get(label),
                        whole[label].item(),
                        mode,
                        threshold,
                        picture,
                    )
                    found.append(occlusion.explain(unexplained, masked[label].item()))
            # Image by image, so that an interrupt keeps the finished ones.
            if run is not None and rows is not None and found:
                saving.save(run, name, picture, found, rows)
            explanations += found
            report(sample + 1, 0)
    return explanations


def _labels(chosen: list[int] | None, probabilities: Tensor, threshold: float) -> list[int]:
    """Return the chosen labels, else those above the threshold, else the likeliest one."""
    if chosen is not None:
        return chosen
    ranked = probabilities.nan_to_num(-1).argsort(descending=True, stable=True)
    return ranked[: max(1, int((probabilities > threshold).sum()))].tolist()


def _check_options(mode: str, threshold: Any, activation: str, preprocess: Any) -> None:
    for name, value, choices in (
        ("mode", mode, ("keep", "remove")),
        ("activation", activation, ACTIVATIONS),
    ):
        if value not in choices:
            raise UsageError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")
    if not (isinstance(threshold, numbers.Real) and 0 < float(threshold) < 1):
        raise UsageError(f"threshold={threshold!r} must be a probability above 0 and below 1.")
    if preprocess is not None and not callable(preprocess):
        raise UsageError(f"preprocess takes a function of a batch, but got {preprocess!r}.")
