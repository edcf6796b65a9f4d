"""Calls the model, and converts its outputs to log-odds, which do not saturate at 1."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tensorvitals.core.errors import UsageError
from tensorvitals.core.interrupts import reraise_interrupt

ACTIVATIONS = ("auto", "softmax", "sigmoid", "none")


class Classifier:
    """Wraps the user's model, its preprocessing and its final activation."""

    def __init__(
        self, model: nn.Module, preprocess: Callable[[Tensor], Any] | None, activation: str
    ) -> None:
        self._model = model
        self._preprocess = preprocess
        self._activation = activation
        tensors = itertools.chain(model.parameters(), model.buffers())
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        self.device = torch.device("cpu") if first is None else first.device
        self._dtype = None if first is None else first.dtype

    def all_log_odds(self, batch: Tensor) -> Tensor:
        """Return every label's log-odds, as (N, labels), and resolve "auto"."""
        detector = _FinalActivationDetector()
        try:
            with detector if self._activation == "auto" else contextlib.nullcontext():
                outputs = self._outputs(batch.to(self.device))
        except (UsageError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, ValueError, AssertionError) as error:
            reraise_interrupt(error)
            raise UsageError(
                f"The model failed on a batch of shape {tuple(batch.shape)}, as (N, C, H, W): "
                f"{error}\nPass images of the shape that it takes, or convert them in preprocess=."
            ) from error
        if self._activation == "auto":
            valid = outputs[~outputs.isnan().any(1)]
            if not len(valid):
                return torch.full_like(outputs, torch.nan, device="cpu")
            self._activation = (
                "none" if detector.produced(outputs) else self._guess_activation(valid)
            )
        outputs = outputs.cpu().double()
        if self._activation != "softmax":
            return self._independent_log_odds(outputs)
        # The odds of any label but the likeliest follow from its probability without rounding.
        odds = outputs.log_softmax(1) - (-outputs.softmax(1)).log1p()
        for row, label in enumerate(outputs.argmax(1).tolist()):
            odds[row, label] = _one_vs_rest(outputs[row : row + 1], label)[0]
        return odds

    def log_odds(self, batch: Tensor, label: int) -> Tensor:
        """Return one label's log-odds for each image of the batch."""
        outputs = self._outputs(batch).cpu().double()
        if self._activation == "softmax":
            return _one_vs_rest(outputs, label)
        return self._independent_log_odds(outputs[:, label])

    def _independent_log_odds(self, outputs: Tensor) -> Tensor:
        if self._activation == "sigmoid":
            return outputs
        if (outside := outputs[(outputs < 0) | (outputs > 1)]).numel():
            raise UsageError(
                f"The model gave {float(outside[0]):g}, which is no probability. "
                'For logits, pass activation="softmax" or "sigmoid".'
            )
        return outputs.logit()

    def _outputs(self, batch: Tensor) -> Tensor:
        inputs = batch if self._preprocess is None else self._preprocess(batch)
        if isinstance(inputs, Mapping):
            output = self._model(**{name: self._moved(value) for name, value in inputs.items()})
        elif isinstance(inputs, Tensor):
            output = self._model(self._moved(inputs))
        else:
            raise UsageError(
                f"preprocess returned a {type(inputs).__name__}. "
                "It must return a tensor, or a dict of the model's arguments."
            )
        return _scores_in(output, len(batch))

    def _moved(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self.device, self._dtype if value.is_floating_point() else None)

    def _guess_activation(self, outputs: Tensor) -> str:
        problem = getattr(getattr(self._model, "config", None), "problem_type", None)
        if outputs.shape[1] == 1 or problem == "multi_label_classification":
            return "sigmoid"
        error = (outputs.cpu().double().sum(1) - 1).abs().max()
        is_distribution = outputs.min() >= 0 and error <= max(1e-5, torch.finfo(outputs.dtype).eps)
        return "none" if is_distribution else "softmax"


class _FinalActivationDetector(TorchFunctionMode):
    """Detects whether a model ends in a sigmoid or softmax, which its outputs cannot show."""

    _last: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) in ("sigmoid", "sigmoid_", "softmax"):
            self._last = result.clone()  # the model may later write to it
        return result

    def produced(self, outputs: Tensor) -> bool:
        if self._last is None or self._last.numel() != outputs.numel():
            return False
        return self._last.reshape_as(outputs).to(outputs).allclose(outputs, 0, 0, equal_nan=True)


def _one_vs_rest(logits: Tensor, label: int) -> Tensor:
    rest = logits.clone()
    rest[:, label] = -torch.inf
    return logits[:, label] - rest.logsumexp(1)


def _scores_in(output: Any, count: int) -> Tensor:
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list) and output:
        output = output[0]
    if count == 1 and isinstance(output, Tensor) and output.ndim < 2:  # after a `squeeze()`
        output = output.reshape(1, output.numel())
    if not isinstance(output, Tensor):
        found = f"a {type(output).__name__}"
    elif not output.is_floating_point():
        found = f"a tensor of {output.dtype}"
    elif output.shape[:1] != (count,) or not output.numel() or output.shape[2:].numel() != 1:
        found = f"shape {tuple(output.shape)}"
    else:
        return output.reshape(count, -1)
    raise UsageError(
        f"For {count} images the model gave {found}. "
        f"Expected floats of shape ({count}, labels), or an object with them as .logits."
    )
