"""Applies a variant to each op of a call, and records what the ops and modules return."""

import contextlib
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.debugging.audit.samples import Samples
from tensorvitals.debugging.audit.variant import (
    HALF_TYPES,
    Event,
    Randomness,
    Result,
    Select,
    Variant,
)
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.op_tracer import OpTracer, named_operands, op_name
from tensorvitals.torch_internals.pytree import tensor_leaves, tree_map

_MAX_FEATURES = 1024  # kept of each logit vector
_LAST_LAYERS = 4
_MAX_INTEGERS = 32
_CHOOSING_OPS = {
    *("topk", "sort", "max", "min", "kthvalue", "argmax", "argmin", "multinomial"),
    *("gt", "ge", "lt", "le", "eq", "ne"),
}


class VariantTracer(OpTracer):
    """Applies a variant to each op, and fills in the `Result`."""

    def __init__(
        self,
        model_copy: ModelCopy,
        samples: Samples,
        variant: Variant,
        select: Select | None,
        check_deadline: Callable[[], None],
    ) -> None:
        super().__init__(model_copy)
        self._check_deadline = check_deadline
        self._variant = variant
        self._select = select
        self._head = samples.supervision.head if samples.supervision else None
        self._classes = samples.supervision.classes if samples.supervision else None
        self._flattened: tuple[int, ...] = ()  # the rows and positions that were last made one
        self._sizes = set(samples.main.tensor.shape) if samples.main else set()
        self._token_shape = samples.roles.tokens.tensor.shape if samples.roles.tokens else None
        self._result = Result()
        self._last_layers: deque[Tensor] = deque(maxlen=_LAST_LAYERS)
        self._returns: Counter[str] = Counter()
        self._counts: Counter[tuple[str, int, str | None]] = Counter()

    def finish(self, output: Any) -> Result:
        result = self._result
        for slot, tensor in enumerate(tensor_leaves(output)):
            result.outputs.append(self._narrowed(tensor))
            if _is_plain_float(tensor) and tensor.ndim > 1 and tensor.size(-1) == self._classes:
                result.logit_slots.append(slot)
        result.layers += reversed(self._last_layers)
        return result

    def module_returns(self, name: str, output: Any) -> None:
        with torch_internals.unobserved():
            floats = [tensor for tensor in tensor_leaves(output) if tensor.is_floating_point()]
            first = next((tensor for tensor in floats if tensor.ndim), None)
            self._record(name, None, first)
            self._returns[name] += 1
            if first is not None and name == self._head and self._result.head_calls < _LAST_LAYERS:
                self._add_head_call(first)
            elif first is not None and _has_weights(self._model_copy.modules[name]):
                self._last_layers.append(self._narrowed(first))

    def run_op(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        written: list[Tensor],
    ) -> Any:
        self._check_deadline()
        name = op_name(op)
        if name == "embedding":
            args = (args[0], self._ids_to_look_up(args[1]), *args[2:])
        if self._variant.in_float32 and not op.is_view and not written:
            args, kwargs = tree_map((args, kwargs), _widened)
            kwargs |= {"dtype": torch.float32} if kwargs.get("dtype") in HALF_TYPES else {}
        if torch.Tag.nondeterministic_seeded in op.tags:
            returned, randomness = _without_dropout(op, name, args, kwargs)
        else:
            returned, randomness = op(*args, **kwargs), None
        if name in _CHOOSING_OPS and self._select and args[0].is_floating_point() and not written:
            returned = self._with_choice(op, name, args, kwargs, returned)
        elif randomness == "other" and self._select and isinstance(returned, Tensor):
            drawn = self._given_for(name, returned)  # one seed gives other numbers in another dtype
            if drawn is not None:
                returned.copy_(drawn)
        outputs = tensor_leaves(returned)
        self.claim_outputs(op, inputs, outputs)
        if outputs and outputs[0].dtype in HALF_TYPES:
            self._result.half_type = outputs[0].dtype
        first = next(iter(outputs), None)
        if first is not None and first.dtype in (torch.long, torch.int):
            integers = self._result.integers
            if first.shape == self._token_shape and len(integers) < _MAX_INTEGERS:
                integers.append(first.clone())
        if self._head is None and first is not None:
            self._follow_tied_head(name, args, first)
        number = next((arg for arg in args if type(arg) in (int, float)), None)
        self._record(self.current_module, name, first, randomness, op.is_view, number)
        return returned

    def _add_head_call(self, logits: Tensor) -> None:
        self._result.layers.append(self._narrowed(logits))
        self._result.head_calls += 1

    def _follow_tied_head(self, name: str, args: tuple[Any, ...], result: Tensor) -> None:
        """Count a product with the embedding's matrix, as by `F.linear`, as a call of the head."""
        if name in ("view", "unsafe_view") and (args[0].ndim, result.ndim) == (3, 2):
            self._flattened = args[0].shape[:2]
        if name not in ("mm", "addmm") or result.size(1) != self._classes:
            return
        modules = self._model_copy.modules
        is_tied = any(
            (one.embedding_dim, one.num_embeddings) == args[-1].shape
            for one in modules.values()
            if isinstance(one, nn.Embedding)
        )
        is_layer = isinstance(modules.get(self.current_module), nn.Linear)
        if is_tied and not is_layer and self._result.head_calls < _LAST_LAYERS:
            is_flat = math.prod(self._flattened) == len(result) > 1
            self._add_head_call(result.unflatten(0, self._flattened) if is_flat else result)

    def _with_choice(
        self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], returned: Any
    ) -> Any:
        """Record what an op chose, and return its result for the choice that the variant gives."""
        choice = returned if isinstance(returned, Tensor) else returned[1]
        if choice.is_floating_point() or (given := self._given_for(name, choice)) is None:
            return returned
        if isinstance(returned, Tensor):
            return given.clone()
        dim = named_operands(op, args, kwargs).get("dim", -1)
        index = given if given.ndim == args[0].ndim else given.unsqueeze(dim)
        return args[0].gather(dim, index).reshape(given.shape), given.clone()

    def _given_for(self, name: str, choice: Tensor) -> Tensor | None:
        """Record what the running op chose or drew, and return what the variant has instead."""
        place = self.current_module, self._returns[self.current_module], name
        key = (*place, self._counts[place] + 1)
        self._result.choices[key] = choice.clone()
        given = self._variant.choices.get(key)
        return given if given is not None and given.shape == choice.shape else None

    def _ids_to_look_up(self, ids: Tensor) -> Tensor:
        swap = self._variant.embedded
        is_due = len(self._result.embedded) >= self._variant.first_lookup
        if swap and is_due and ids.numel() == swap[0].numel():
            for old, new in (swap, (swap[0].T, swap[1].T)):
                if torch.equal(ids.flatten(), old.flatten().to(ids)):
                    ids = new.reshape(ids.shape).to(ids)
                    break
        self._result.embedded.append(ids)
        return ids

    def _record(
        self,
        module: str,
        op: str | None,
        tensor: Tensor | None,
        randomness: Randomness = None,
        is_view: bool = False,
        number: float | None = None,
    ) -> None:
        place = module, self._returns[module], op
        self._counts[place] += 1
        values = None
        if self._select is not None and tensor is not None and _is_plain_float(tensor):
            # `empty` holds whatever was in memory.
            values = None if op and "empty" in op else self._select(tensor.detach(), is_view)
        source = self.current_source() if op and (self._select or randomness) else None
        key = (*place, self._counts[place])
        is_float = tensor is not None and tensor.is_floating_point()
        shape = () if tensor is None or tensor.is_nested else tensor.shape
        event = Event(key, module, op, source, values, shape, randomness, is_view, is_float, number)
        self._result.events.append(event)

    def _narrowed(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        width = tensor.size(-1) if _is_plain_float(tensor) and tensor.ndim > 1 else 0
        if width < 4 * _MAX_FEATURES or width in self._sizes:
            return tensor
        return tensor[..., :: width // _MAX_FEATURES].clone()


def _without_dropout(
    op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Randomness]:
    """Run an op that may be random, and return its result and how random it would have been.

    Dropout gives its expected value. The same seed would not do: masks shift when a router sends
    an expert another number of tokens.
    """
    if op is torch.ops.aten.bernoulli_.float and args[0].is_floating_point():
        return args[0].fill_(args[1] if len(args) > 1 else kwargs.get("p", 0.5)), "dropout"
    if name == "dropout":
        kept = torch.ones_like(args[0], dtype=torch.bool)
        return (args[0].clone(), kept), "dropout" if args[1] else None
    names = [argument.name for argument in torch_internals.arguments_of(op)]
    for rate in ("dropout_p", "dropout"):  # of fused attention and of RNNs
        if rate in names:
            at = names.index(rate)
            is_random = bool(args[at] if at < len(args) else kwargs.get(rate))
            if is_random:
                args = (*args[:at], 0.0, *args[at + 1 :]) if at < len(args) else args
                kwargs = kwargs | {rate: 0.0} if rate in kwargs else kwargs
            return op(*args, **kwargs), "dropout" if is_random else None
    return op(*args, **kwargs), "other"


@contextlib.contextmanager
def biases_widened(model_copy: ModelCopy) -> Iterator[None]:
    """A convolution checks the type of its bias before the tracer can widen it."""
    biases = [(weight, weight.data) for weight in model_copy.weights.values() if weight.ndim == 1]
    for weight, data in biases:
        weight.data = _widened(data)
    try:
        yield
    finally:
        for weight, data in biases:
            weight.data = data


def _has_weights(module: nn.Module) -> bool:
    weights = torch_internals.own_parameters(module)
    return bool(weights) and next(module.children(), None) is None


def _is_plain_float(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
    return is_dense and tensor.is_floating_point() and tensor.numel() > 0


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_TYPES else tensor
