"""Tests what a fault depends on, by running the forward again with one thing changed."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorvitals.core.errors import ReplayError
from tensorvitals.debugging.incidents.replay_step import Replay
from tensorvitals.debugging.tracing.limits import ResourceLimitError
from tensorvitals.debugging.tracing.sandbox import Sandbox
from tensorvitals.debugging.tracing.snapshot import ForwardCall, StepSnapshot
from tensorvitals.torch_internals.pytree import tensor_leaves, tree_map

T = TypeVar("T")

_SEARCH = "the search for samples"
_PREVIOUS = "the previous batch"
_MAX_RUNS = 48  # for the search


@dataclasses.dataclass
class AblationResults:
    """What the experiments showed. The fields are those of `NonFiniteEvent`."""

    passes_in: str | None = None
    previous_passes: bool | None = None
    samples: list[int] | None = None
    may_be_more: bool = False
    skipped: dict[str, str] | None = None


class Ablations:
    """Runs the experiments on the fault in `forward`: other data, and a higher precision.

    `trial` runs a replay, and returns whether the fault occurs in it.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        trial: Callable[[Replay], bool],
        snapshot: StepSnapshot,
        forward: ForwardCall,
        backward: bool,
    ) -> None:
        self._sandbox = sandbox
        self._trial = trial
        self._snapshot = snapshot
        self._forward = forward
        self._backward = backward
        self._skipped: dict[str, str] = {}  # the reason, by the experiment's name

    def run(self, module_call: ForwardCall | None, has_16_bits: bool) -> AblationResults:
        """Return what each experiment showed, and which were skipped for lack of time or memory."""
        forward = self._forward
        calls = [
            call for call in self._snapshot.forwards if call.micro_batch == forward.micro_batch
        ]
        results = AblationResults()
        # The samples come first, since they are worth more if time runs out.
        if len(calls) == 1 or self._fails(_SEARCH, [forward]):
            calls = [forward]
            results = self._in_one_child(_SEARCH, self._try_other_data) or results
        precision = torch.float32 if has_16_bits or forward.autocast else torch.float64
        name = _name_of(precision)
        if self._in_one_child(
            f"a run in {name}", lambda: self._passes_in(precision, module_call, calls)
        ):
            results.passes_in = name
        results.skipped = self._skipped or None
        return results

    def _in_one_child(self, name: str, function: Callable[[], T]) -> T | None:
        """Run several trials in one child. Return None if that child did not finish."""
        try:
            result, self._skipped = self._sandbox.run_together(lambda: (function(), self._skipped))
        except ReplayError as error:
            self._skipped[name] = str(error)
            return None
        return result

    def _passes_in(
        self, precision: torch.dtype, module_call: ForwardCall | None, calls: list[ForwardCall]
    ) -> bool:
        """Return whether the fault disappears in `precision`.

        The suspect module is tried first, since widening the whole model takes far more memory.
        """
        if module_call is not None and module_call.layer != self._forward.layer:
            name = f"the module {module_call.layer} in {_name_of(precision)}"
            alone = {"within": module_call.layer}
            is_fixed = self._fails(name, [module_call], precision=precision, **alone) is False
            if is_fixed and self._fails(name, [module_call], **alone):
                return True
        name = f"the whole model in {_name_of(precision)}"
        return self._fails(name, calls, precision=precision) is False

    def _try_other_data(self) -> AblationResults:
        """Try the previous batch, then bisect this batch for failing samples."""
        forward = self._forward
        results = AblationResults()
        previous = reversed(self._snapshot.previous)
        earlier = next((call for call in previous if call.layer == forward.layer), None)
        if earlier is not None:
            with_earlier_inputs = dataclasses.replace(forward, inputs=earlier.inputs)
            failed = self._fails(_PREVIOUS, [with_earlier_inputs])
            if failed and self._backward and tensor_leaves(forward.gradients):
                # The gradient is still this batch's, and may carry the fault, as from a target.
                constant = dict.fromkeys(forward.gradients)
                with_constant = dataclasses.replace(with_earlier_inputs, gradients=constant)
                failed = self._fails(_PREVIOUS, [with_constant]) or None
            if failed is not None:
                results.previous_passes = not failed
            if failed:
                return results
        fill = earlier if results.previous_passes else None
        batch = _Batch(forward, fill, self._snapshot.batch_dim)

        def subset_fails(rows: list[int]) -> bool | None:
            failed = self._fails(_SEARCH, [batch.only(rows)])
            # Batch norm refuses a batch of one.
            is_refused = failed is None and len(rows) == 1
            return self._fails(_SEARCH, [batch.only(rows * 2)]) if is_refused else failed

        results.samples, results.may_be_more = _search(
            subset_fails, batch.size, lambda: _SEARCH in self._skipped
        )
        # If the whole batch now passes too, the trials passed because some global state changed.
        return AblationResults() if self._fails(_SEARCH, [forward]) is False else results

    def _fails(self, name: str, forwards: list[ForwardCall], **options: Any) -> bool | None:
        """Return whether the fault is there, or None if the experiment could not be run."""
        if name in self._skipped:
            return None
        try:
            return self._trial(Replay(forwards, self._backward, **options))
        except ResourceLimitError as error:
            self._skipped[name] = str(error)
        except ReplayError:
            pass
        return None


def nonfinite_rows(tensor: Tensor, batch_dim: int) -> list[int] | None:
    """Return the indices along `batch_dim` with NaN or Inf, or None if it is out of range."""
    if not -tensor.dim() <= batch_dim < tensor.dim():
        return None
    rows = tensor.detach().movedim(batch_dim, 0).unsqueeze(-1).flatten(1)
    found: list[int] = (~rows.isfinite()).any(dim=1).nonzero().flatten().tolist()
    return found


def batch_size(forward: ForwardCall, dim: int) -> int:
    """Return the size along `dim` of the first input that has that dimension, or 0."""
    return next(
        (t.size(dim) for t in tensor_leaves(forward.inputs) if -t.dim() <= dim < t.dim()), 0
    )


class _Batch:
    """Reduces a batch to some of its samples, filling the other rows from a passing batch."""

    def __init__(self, forward: ForwardCall, passing: ForwardCall | None, dim: int) -> None:
        self._forward = forward
        self._dim = dim
        tensors = tensor_leaves(forward.inputs)
        self.size = batch_size(forward, dim)
        others = tensor_leaves(passing.inputs) if passing else []
        same_shapes = [t.shape for t in tensors] == [t.shape for t in others]
        # Filling up with passing samples keeps every shape, and with that the dropout masks.
        self._fill = {id(a): b for a, b in zip(tensors, others, strict=True)} if same_shapes else {}

    def only(self, rows: list[int]) -> ForwardCall:
        def cut(tensor: Tensor) -> Tensor:
            dim = self._dim
            if not -tensor.dim() <= dim < tensor.dim() or tensor.size(dim) != self.size:
                return tensor
            index = torch.tensor(rows, device=tensor.device)
            part = tensor.detach().index_select(dim, index)
            if self._fill:
                part = self._fill[id(tensor)].detach().index_copy(dim, index, part)
            return part.requires_grad_(tensor.requires_grad)

        forward = self._forward
        gradients = forward.gradients if self._fill else tree_map(forward.gradients, cut)
        return dataclasses.replace(
            forward, inputs=tree_map(forward.inputs, cut), gradients=gradients
        )


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _search(
    fails: Callable[[list[int]], bool | None], size: int, was_stopped: Callable[[], bool]
) -> tuple[list[int] | None, bool]:
    """Bisect the batch until single samples fail. Return them, and whether there may be more.

    The result is inconclusive, and None, unless some subset passes.
    """
    bad_samples: list[int] = []
    failing = [list(range(size))] if size > 1 else []
    some_pass = False
    runs = 0
    while failing and runs < _MAX_RUNS:
        rows = failing.pop()
        halves = [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
        verdicts = [fails(half) for half in halves]
        if was_stopped():
            failing.append(rows)
            break
        runs += 2
        some_pass |= False in verdicts
        if not any(verdicts):
            # The fault needs samples of both halves, or the model cannot run on so few.
            bad_samples += rows if len(rows) <= 4 else []
        for half in (half for half, failed in zip(halves, verdicts, strict=True) if failed):
            if len(half) == 1:
                bad_samples += half
            else:
                failing.append(half)
    return (sorted(bad_samples), bool(failing)) if bad_samples and some_pass else (None, False)
