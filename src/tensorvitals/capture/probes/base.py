"""The base class of probes, and the object through which they record."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tensorvitals import torch_internals
from tensorvitals.capture.backends import Backend, DeferredResult
from tensorvitals.capture.model_index import ModelIndex, TensorRefs
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step_cost import ProbeCost
from tensorvitals.core.errors import UsageError
from tensorvitals.stats.moments import MomentsBatch

MAX_SLOTS = 4096  # each is a stored row in every step
_OPS_PER_RECORD = 4  # as costly as measuring a vector and merging its rows


class Probe:
    """Computes a derived signal. Set `signal`, and override one or more of the events.

    Attributes:
        signal: The name under which the values are stored: lower-case letters, digits and
            underscores, and unlike any built-in signal. A probe that gets several signals from
            one computation gives a tuple of names.
        every: The probe runs in one step of this many, and costs nothing in the others. If such a
            step is not recorded, it runs in the next one that is.

    Example:
        ```python
        class RouterEntropy(vitals.probes.Probe):
            signal = "router_entropy"

            def wants(self, name, module):
                return name.endswith(".router")

            def on_forward(self, step, name, module, inputs, output):
                p = output.float().softmax(-1)
                step.record(name, torch.special.entr(p).sum(-1).mean())
        ```
    """

    signal: str | tuple[str, ...]
    every: int = 1

    def wants(self, name: str, module: nn.Module) -> bool:
        """Choose the modules for `on_forward`, among those that `layers` and `exclude` select.

        It is called once for each module, including those that are added during training.

        Args:
            name: The module's name, as in `named_modules()`. The model itself is "".
            module: The module.

        Returns:
            Whether to call `on_forward` for this module. By default, True.
        """
        return True

    def on_forward(
        self, step: "ProbeStep", name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any
    ) -> None:
        """Observe one call of a wanted module, just after it has returned.

        Calls in validation are included, and their values are stored with the mode "eval".

        Args:
            step: Records the values.
            name: The module's name.
            module: The module.
            inputs: The call's positional arguments. `step.kwargs` has the keyword arguments.
            output: What the call returned.
        """

    def before_update(self, step: "ProbeStep", optimizer: Optimizer) -> None:
        """Observe the final gradients, before the optimizer changes its state or the weights.

        It is called after each closure if the optimizer has one, and not at all in a step that
        a `GradScaler` skips without calling the optimizer.

        Args:
            step: Records the values.
            optimizer: The optimizer that is about to step.
        """

    def after_update(self, step: "ProbeStep", optimizer: Optimizer) -> None:
        """Observe the weights and the optimizer's state just after its step.

        Nothing is stored for a step that was skipped.

        Args:
            step: Records the values.
            optimizer: The optimizer that has stepped.
        """


class ProbeContext(NamedTuple):
    """The parts of a run that a built-in probe may use."""

    model_index: ModelIndex
    recorder: Recorder
    gradients: DeferredResult[MomentsBatch | None]  # of the latest backward, after the sync


class BuiltInProbe(Probe):
    """A probe that is on by default, and so must fit the overhead budget.

    It runs in the first three recorded steps, and then in one step of `every`, which is a power of
    two. The period is longer if the cost that the probe reports with `step.add_cost` would pass
    0.5% of the training on a CPU, or 0.2% under a GPU's budget, up to `longest_period`.

    It does not see validation. If it records nothing in its first steps it does not apply to the
    model, and is not run again until the model's structure changes. That is no gap in the coverage:
    it reports those with `step.add_gap`.
    """

    every = 8
    longest_period = 1024
    context: ProbeContext  # each run has its own copy of the probe

    def before_forward(self, step: "ProbeStep") -> None:
        """Note that the script calls the model, or a part of it, to train it."""

    def before_backward(self, step: "ProbeStep", roots: list[Any]) -> None:
        """Observe the autograd graph of a loss, from the nodes that backward is called on."""

    def after_backward(self, step: "ProbeStep") -> None:
        """Observe the gradients of each backward, before they are clipped or unscaled."""

    def record_later(self, step: "ProbeStep", compute: Callable[[], float | None]) -> None:
        """Record a value for the whole model, which needs readings that are still on a device."""
        step._record_later("", compute)


class Measurement(NamedTuple):
    """What one call of `record` or `record_stats` measured: a row for each slot."""

    names: tuple[str, ...]
    signal: str
    first_slot: int
    slots: int  # of each name
    read: DeferredResult[MomentsBatch | None]


class ProbeStep:
    """The current step, as a probe's methods receive it. It is valid only during that call.

    Attributes:
        kwargs: In `on_forward`, the keyword arguments of the module's call. Otherwise empty.
    """

    def __init__(
        self,
        signals: tuple[str, ...],
        backend: Backend,
        measured: list[Measurement],
        parameters: TensorRefs,
        kwargs: dict[str, Any],
        grad_scale: Tensor | float,
        cost: ProbeCost,
        gaps: dict[tuple[str, str | None], str],
    ) -> None:
        self.kwargs = kwargs
        self._signals = signals
        self._backend = backend
        self._measured = measured
        self._parameters = parameters
        self._grad_scale = grad_scale
        self._cost = cost
        self._gaps = gaps

    def record(
        self,
        name: str,
        value: Tensor | float | Sequence[float],
        *,
        signal: str | None = None,
        count: int = 1,
    ) -> None:
        """Record a scalar, or one value for each head or expert.

        Args:
            name: What the value belongs to, usually the name of a module or a parameter.
            value: A number, or a tensor or list of at most one dimension and 4,096 values. The
                value at index i is stored under slot i. Of a DTensor, the local shard is stored.
            signal: Which of the probe's signals it is, if the probe has several.
            count: How many items, such as tokens, each value is the mean of. It is stored as the
                row's `count`, and weighs the value when micro-batches or ranks are merged.

        Raises:
            UsageError: If the value has another shape, or the signal is not the probe's.
        """
        signal = self._checked_signal(name, signal)
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=torch.float64, device="cpu")
        value = self.local(value)
        if value.dim() > 1 or value.numel() > MAX_SLOTS or value.is_complex():
            raise UsageError(
                f"record takes a real scalar or a vector of at most {MAX_SLOTS} values, but got "
                f"{value.dtype} of shape {tuple(value.shape)}. Reduce it, or use record_stats."
            )
        if not isinstance(count, int) or count < 1:
            raise UsageError(f"count takes a whole number from 1, but got {count!r}.")
        if value.numel():
            self.add_cost(_OPS_PER_RECORD)
            read = self._backend.measure_elements(value)
            weighted = read if count == 1 else lambda: read().repeated(count)
            self._measured.append(Measurement((name,), signal, 0, value.numel(), weighted))

    def record_each(
        self, names: Sequence[str], values: Tensor, *, signal: str | None = None
    ) -> None:
        """Record one value for each of several names, for the cost of one `record`.

        Args:
            names: What each value belongs to.
            values: A vector with a value for each name.
            signal: Which of the probe's signals it is, if the probe has several.

        Raises:
            UsageError: If the lengths differ, or the signal is not the probe's.
        """
        if not isinstance(values, Tensor) or not names or values.shape != (len(names),):
            raise UsageError(f"record_each takes a vector with a value for each of {names!r}.")
        signal = [self._checked_signal(name, signal) for name in names][-1]
        self.add_cost(_OPS_PER_RECORD)
        read = self._backend.measure_elements(self.local(values))
        self._measured.append(Measurement(tuple(names), signal, 0, 1, read))

    def _record_later(self, name: str, compute: Callable[[], float | None]) -> None:
        """Record what `compute` returns once the step's readings are on the host, unless None."""

        def read() -> MomentsBatch | None:
            value = compute()
            return None if value is None else MomentsBatch.of_elements(np.array([value]))

        self.add_cost(_OPS_PER_RECORD)
        self._measured.append(Measurement((name,), self._checked_signal(name, None), 0, 1, read))

    def record_stats(
        self, name: str, tensor: Tensor, *, slot: int = 0, signal: str | None = None
    ) -> None:
        """Record the statistics of a whole tensor in one row, as for a layer's output.

        Args:
            name: What the tensor belongs to, usually the name of a module or a parameter.
            tensor: A tensor of any shape.
            slot: The index to store the row under, from 0 to 4,095.
            signal: Which of the probe's signals it is, if the probe has several.

        Raises:
            UsageError: If an argument has the wrong type, or the signal is not the probe's.
        """
        signal = self._checked_signal(name, signal)
        if not isinstance(tensor, Tensor):
            raise UsageError(f"record_stats takes a tensor, but got a {type(tensor).__name__}.")
        if not isinstance(slot, int) or not 0 <= slot < MAX_SLOTS:
            raise UsageError(f"slot takes a whole number below {MAX_SLOTS}, but got {slot!r}.")
        self.add_cost(_OPS_PER_RECORD, tensor.numel())
        read = self._backend.measure((tensor,))
        self._measured.append(Measurement((name,), signal, slot, 1, read))

    def add_cost(self, ops: int, values: int = 0) -> None:
        """Count the probe's work, so that a budget can allow for it. Recording counts itself.

        Args:
            ops: How many torch ops it ran.
            values: How many values those ops read, in all.
        """
        self._cost.ops += ops
        self._cost.values += values

    def add_gap(self, name: str, reason: str, *, signal: str | None = None) -> None:
        """List something that the probe cannot see in the run's coverage.

        Args:
            name: The name of the module or parameter.
            reason: Why it is not recorded.
            signal: Which of the probe's signals it is, if the probe has several.
        """
        self._gaps[name, self._checked_signal(name, signal)] = reason

    def parameters(self, optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
        """Iterate over the watched parameters that an optimizer holds.

        Args:
            optimizer: The optimizer that the probe was given.

        Yields:
            Each parameter's name, and the parameter, which is a key of `optimizer.state`.
        """
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        parameters = self._parameters
        for ref, weight in zip(parameters.refs, parameters.tensors(), strict=True):
            if ref.selected and weight is not None and id(weight) in held:
                yield ref.name, weight

    def grad(self, weight: Tensor) -> Tensor | None:
        """Return a parameter's gradient in `before_update`, without any loss scale.

        A fused optimizer under a `GradScaler` gets a `weight.grad` that is still scaled.

        Args:
            weight: The parameter.

        Returns:
            This rank's shard of the gradient, or None if there is no gradient.
        """
        if weight.grad is None:
            return None
        grad = self.local(weight.grad)
        scale = self._grad_scale
        return grad / scale.to(grad.device) if isinstance(scale, Tensor) else grad

    def local(self, tensor: Tensor) -> Tensor:
        """Return this rank's shard of a DTensor, so that ops on it need no communication.

        Args:
            tensor: A DTensor, or an ordinary tensor.

        Returns:
            The local shard, or the ordinary tensor itself.
        """
        return torch_internals.local_shard(tensor)

    def _checked_signal(self, name: str, signal: str | None) -> str:
        if not isinstance(name, str):
            raise UsageError(f"A recorded value's name must be a string, not {name!r}.")
        if signal is None and len(self._signals) == 1:
            return self._signals[0]
        if signal is None or signal not in self._signals:
            choices = ", ".join(self._signals)
            raise UsageError(f"signal takes one of this probe's ({choices}), but got {signal!r}.")
        return signal
