"""Follows the copies of the weights: an optimizer's master weights, and EMA or target networks."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tensorvitals.capture.backends import DeferredResult, Number
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import ModelIndex, TensorRef, inner_module, join
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.module_names import differing_prefixes
from tensorvitals.core.records import Fact
from tensorvitals.stats.dense import address_of, is_ready
from tensorvitals.stats.moments import MomentsBatch
from tensorvitals.torch_internals import member_tables, unobserved

_SAMPLE_VALUES = 4096
_MAX_COPIES = 8
_MAX_REPORTED_STEPS = 2048  # after which only the end of the run is
_MIN_CHANGED_FRACTION = 0.01


class MasterWeights(StepListener):
    """Emits a fact once tensors that an optimizer trains in place of the model's have moved."""

    only_inspects = True

    def __init__(self, model_index: ModelIndex, recorder: Recorder) -> None:
        self._parameters = model_index.parameters
        self._recorder = recorder
        self._samples: dict[OptimizerHook, tuple[int, Tensor]] = {}  # with the master's id
        self._is_reported = False

    def before_update(self, step: Step, optimizer: OptimizerHook) -> None:
        if self._recorder.details is None or self._is_reported:
            return
        weights = {id(w): w for w in self._parameters.tensors() if w is not None}
        held = optimizer.held()
        masters = [w for w in held if id(w) not in weights and w.grad is not None and is_ready(w)]
        if not masters:
            return
        held_ids = set(map(id, held))
        left_out = [w for key, w in weights.items() if w.requires_grad and key not in held_ids]
        # Other tensors, such as a loss's own parameters, do not add up to the same size.
        size = sum(weight.numel() for weight in left_out)
        if not 0.9 * size <= sum(master.numel() for master in masters) <= 1.1 * size:
            return
        master = max(masters, key=Tensor.numel)
        with unobserved():
            # A change counts only if it survives the cast to the model's dtype.
            now = _sample(master).to(max(left_out, key=Tensor.numel).dtype)
            known, before = self._samples.setdefault(optimizer, (id(master), now))
            if known == id(master) and before.shape == now.shape:
                changed = self._recorder.backend.number(_changed(before, now))
                self._recorder.after_sync(self._report, step.number, len(masters), changed)

    def _report(self, step: int, count: int, changed: Number) -> None:
        if float(changed) >= _MIN_CHANGED_FRACTION and not self._is_reported:
            self._is_reported = True
            self._recorder.sink.add_fact(Fact("master_weights", step, {"count": count}))


@dataclass(eq=False)
class _Copy:
    """An untrained tensor that began equal to a trained weight."""

    own: TensorRef
    source: TensorRef
    first: Tensor  # a sample of the values that both began with
    since: int
    changed: float = 0.0  # the fraction of the sample, when it was last compared
    moves: int = 0  # the comparisons at which that fraction was new


class WeightCopies(StepListener):
    """Emits facts on how the untrained copies of trained weights follow their sources."""

    only_inspects = True

    def __init__(self, model_index: ModelIndex, recorder: Recorder) -> None:
        self._model_index = model_index
        self._recorder = recorder
        self._is_search_due = True
        self._copies: list[_Copy] = []

    def on_model_change(self) -> None:
        self._copies = []
        self._is_search_due = True

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        if self._recorder.details is None or self._model_index.is_flattened:
            return
        if self._is_search_due:
            self._is_search_due = False
            self._find_shared_modules(step.number)
            self._find_copies(step.number)
        elif is_last:
            self._compare(step.number, is_final=False)

    def before_close(self, step: Step, error: BaseException | None) -> None:
        if error is None:
            self._compare(step.number, is_final=True)

    def _find_shared_modules(self, step: int) -> None:
        layers = self._model_index.layers
        names = {id(layer.module): layer.name for layer in layers}
        pairs: dict[tuple[str, str], None] = {}
        for layer in layers:
            for key, child in member_tables(layer.module)[0].items():
                if child is None or inner_module(child) is not None:
                    continue
                name = join(layer.name, key)
                first = names.get(id(child), name)
                if first != name and any(weight.requires_grad for weight in child.parameters()):
                    pairs[differing_prefixes(name, first)] = None
        if pairs:
            self._add("shared_modules", step, {"pairs": list(map(list, pairs))[:_MAX_COPIES]})

    def _find_copies(self, step: int) -> None:
        refs = [*self._model_index.parameters.refs, *self._model_index.buffers.refs]
        matrices = [(ref, t) for ref in refs if (t := _matrix(ref)) is not None]
        trained = {t.shape for _, t in matrices if t.grad is not None}
        shapes = trained & {t.shape for _, t in matrices if t.grad is None}
        matrices = [(ref, t) for ref, t in matrices if t.shape in shapes]
        if not matrices:
            return
        matrices.sort(key=lambda pair: -pair[1].numel())
        sources = {address_of(t): ref for ref, t in matrices if t.grad is not None}
        for ref, tensor in matrices:
            if tensor.grad is None and (source := sources.get(address_of(tensor))):
                self._add("weight_alias", step, {"name": ref.name, "source": source.name})
                return
        read = self._recorder.backend.measure(tuple(tensor for _, tensor in matrices))
        with unobserved():
            samples = [None if t.grad is not None else _sample(t) for _, t in matrices]
        self._recorder.after_sync(self._pair, step, [ref for ref, _ in matrices], samples, read)

    def _pair(
        self,
        step: int,
        refs: list[TensorRef],
        samples: list[Tensor | None],
        read: DeferredResult[MomentsBatch],
    ) -> None:
        """Keep the largest matrix of each copied part. The trained weights have no sample."""
        batch = read()
        varied = [at for at in range(len(refs)) if batch[at].min < batch[at].max]
        sources = {batch[at].fingerprint: refs[at] for at in varied if samples[at] is None}
        copies: dict[str, _Copy] = {}
        for at in varied:
            source = sources.get(batch[at].fingerprint)
            if source is not None and (sample := samples[at]) is not None:
                part, _ = differing_prefixes(refs[at].name, source.name)
                copies.setdefault(part, _Copy(refs[at], source, sample, step))
        self._copies = list(copies.values())[:_MAX_COPIES]

    def _compare(self, step: int, is_final: bool) -> None:
        number = self._recorder.backend.number
        for copy in self._copies.copy():
            own = _matrix(copy.own)
            source = _matrix(copy.source)
            if own is None or source is None or own.grad is not None:
                self._copies.remove(copy)  # it is trained after all, like a rarely used expert
                continue
            with unobserved():
                moved = [number(_changed(copy.first, _sample(t))) for t in (own, source)]
            data = {
                "name": copy.own.name,
                "source": copy.source.name,
                "since": copy.since,
                "dtype": str(own.dtype).removeprefix("torch."),
                "is_final": is_final,
            }
            self._recorder.after_sync(self._report, step, copy, data, *moved)

    def _report(
        self, step: int, copy: _Copy, data: dict[str, Any], own: Number, source: Number
    ) -> None:
        copy.moves += float(own) != copy.changed
        copy.changed = float(own)
        if float(own) >= float(source) / 2 > 0 and copy in self._copies:
            self._copies.remove(copy)  # it follows
        elif float(source) and (step <= copy.since + _MAX_REPORTED_STEPS or data["is_final"]):
            changed = {"changed": float(own), "source_changed": float(source), "moves": copy.moves}
            self._add("weight_copy", step, data | changed)

    def _add(self, kind: str, step: int, data: dict[str, Any]) -> None:
        self._recorder.sink.add_fact(Fact(kind, step, data))


def _matrix(ref: TensorRef) -> Tensor | None:
    tensor = ref.table.get(ref.key)
    if tensor is None or not (is_ready(tensor) and tensor.is_leaf):
        return None
    return tensor if tensor.dim() > 1 and tensor.is_floating_point() else None


def _sample(tensor: Tensor) -> Tensor:
    stride = tensor.numel() // _SAMPLE_VALUES | 1
    return tensor.detach().as_strided([tensor.numel()], [1])[::stride][:_SAMPLE_VALUES].clone()


def _changed(before: Tensor, now: Tensor) -> Tensor | float:
    """Return the fraction of the values that differ."""
    if before.shape != now.shape:
        return 1.0
    return (before.to(now) != now).float().mean()
