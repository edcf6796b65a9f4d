"""`vitals.explain`: checks the arguments, and goes through the images."""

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
    """Find the regions that are enough for a prediction, or with `mode="remove"`, that it needs.

    `images` is a (C, H, W) or (N, C, H, W) tensor, a PIL image or a list of images. PIL and uint8
    images are scaled to 0 to 1; `preprocess` turns each batch into the model's input. There is an
    `Explanation` for each label above `threshold`, or for each of `labels`: one for all images, or
    an entry for each. Where there is no answer, its `reason` says why.

    Each takes up to `max_evaluations` images through the model, and usually some hundreds. With
    `run`, they are saved as the samples `name`, with `fields`, which have a value for each image.
    The model is left as it was found, and a run that watches it records nothing of the search.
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
                odds = classifier.first_look(torch.stack([picture.image, picture.mask]))
                if sample == 0:
                    require_known(chosen, odds.shape[1])
                whole, masked = odds.sigmoid()
                for label in _labels(chosen[sample], whole, threshold):
                    question = Explanation(
                        sample,
                        label,
                        names.get(label),
                        whole[label].item(),
                        mode,
                        threshold,
                        picture,
                    )
                    found.append(occlusion.answer(question, masked[label].item()))
            # Image by image, so that an interrupt keeps what is done.
            if run is not None and rows is not None and found:
                saving.save(run, name, picture, found, rows)
            explanations += found
            report(sample + 1, 0)
    return explanations


def _labels(chosen: list[int] | None, probabilities: Tensor, threshold: float) -> list[int]:
    """If none is above the threshold, the likeliest stands in, to say so."""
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
