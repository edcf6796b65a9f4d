"""Counts the samples, tokens and FLOPs of the inspected steps, for the report's throughput."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tensorvitals.capture.autograd.loss_divisors import AccumulationScale
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.flops import count_flops
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.supervision.batch import named_tensors
from tensorvitals.core.records import ROW, WORKLOAD, Fact
from tensorvitals.torch_internals import version_of

_MAX_FACTS = 256


class WorkloadCounter(StepListener):
    """Emits the `workload` fact. A count that is in doubt is None."""

    only_inspects = True

    def __init__(
        self, config: WatchConfig, recorder: Recorder, accumulation: AccumulationScale
    ) -> None:
        self.batch_sizes: set[int] = set()  # the first dimensions of the training's inputs
        self._model_index = config.model_index
        self._batch_dim = config.settings.batch_dim
        self._recorder = recorder
        self._accumulation = accumulation
        self._facts = 0
        self._reset()

    def _reset(self) -> None:
        self._samples = 0
        self._tokens = 0
        self._repeats_calls = False  # as siamese and unrolled models do, on unknown samples
        self._has_several_updates = False
        self._has_updated = False
        self._called: dict[str, int] = {}  # the backwards before each layer's latest call
        # The latest counted input, with the backwards before it and its version.
        self._counted: tuple[int, weakref.ref[Tensor], int] | None = None

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if not step.inspects_loss:
            return
        # The Trainer passes this to a model whose loss it does not divide itself.
        self._accumulation.is_known_total |= inputs[1].get("num_items_in_batch") is not None
        arguments = [one for one in named_tensors(layer.module, inputs) if one.tensor.ndim]
        if not arguments:
            return
        tensor = next((a for a in arguments if a.name == "input_ids"), arguments[0]).tensor
        self.batch_sizes.add(len(tensor))
        self._has_several_updates |= self._has_updated
        is_repeat = self._called.get(layer.name) == step.backwards
        self._repeats_calls |= is_repeat
        self._called[layer.name] = step.backwards
        version = 0 if tensor.is_inference() else version_of(tensor)
        if self._counted is not None and not is_repeat:
            backwards, counted, counted_version = self._counted
            # A later part of the model, or the same batch again, as under SAM or L-BFGS.
            if backwards == step.backwards or (counted() is tensor and counted_version == version):
                return
        self._counted = step.backwards, weakref.ref(tensor), version
        is_ids = tensor.dtype in (torch.int32, torch.int64)
        if tensor.ndim > max(self._batch_dim, not is_ids):
            self._samples += tensor.shape[self._batch_dim]
        if is_ids and tensor.ndim == 2:
            self._tokens += tensor.numel()

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        self._has_updated = step.inspects_loss

    def on_step_end(self, step: Step) -> None:
        if self._called and step.is_complete and self._facts < _MAX_FACTS:
            self._facts += 1
            is_clear = not self._has_several_updates
            samples = self._samples if is_clear and not self._repeats_calls else 0
            self._recorder.after_sync(self._emit, step.number, samples, self._tokens * is_clear)
        self._reset()

    def _emit(self, step: int, samples: int, tokens: int) -> None:
        layers = self._model_index.layers
        tokens *= any(isinstance(layer.module, nn.Embedding) for layer in layers)
        data = {
            "samples": samples or None,
            "tokens": tokens or None,
            "flops": self._flops(tokens) or None,
            "device": self._device_name(),
        }
        self._recorder.sink.add_fact(Fact(WORKLOAD, step, data))

    def _flops(self, tokens: int) -> int:
        """Count the products with weights, or return 0 if some weight's use is unknown."""
        rows = np.frombuffer(self._recorder.accumulator.rows(), ROW)
        series = self._recorder.sink.series
        keys = map(series.__getitem__, rows["series"].tolist())
        values = dict(zip(keys, rows["count"].tolist(), strict=True))
        flops = count_flops(self._model_index.layers, values, tokens)
        return flops.total if flops.is_exact else 0

    def _device_name(self) -> str | None:
        devices = {w.device for w in self._model_index.parameters.tensors() if w is not None}
        is_parallel = any(isinstance(x.module, nn.DataParallel) for x in self._model_index.layers)
        if len(devices) > 1 or is_parallel or not any(one.type == "cuda" for one in devices):
            return None
        return torch.cuda.get_device_name(devices.pop())
