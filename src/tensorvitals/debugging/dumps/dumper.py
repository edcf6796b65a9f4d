"""Copies the chosen tensors of a step to the host, and hands them to the store."""

import shutil
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core import interrupts
from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import TensorDump
from tensorvitals.core.utils.console import info, warn
from tensorvitals.debugging.dumps.graph_capture import GraphCapture
from tensorvitals.debugging.dumps.options import (
    DEFAULT_MAX_BYTES,
    Dump,
    has_steps_from,
    selects_series,
    selects_step,
)
from tensorvitals.debugging.dumps.validation import check_dump_of
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.stats.dense import UnreadableError, plain
from tensorvitals.store.format import dumps
from tensorvitals.torch_internals import unobserved

# A dump must not take the disk space that the next checkpoint needs.
_SPARE_BYTES = 2 * 2**30
_OVER_BUDGET = "it did not fit in max_bytes, or would have filled the disk"


class Dumper(StepListener):
    """Saves the tensors that `Dump` requests select, within `max_bytes` and the free disk space."""

    only_inspects = True

    def __init__(
        self,
        config: WatchConfig,
        dispatcher: RecordDispatcher,
        dump: Dump | None,
        step_buffer: StepSnapshotBuffer,
        recorder: Recorder,
    ) -> None:
        self._recorder = recorder
        self._config = config
        self._dispatcher = dispatcher
        self._scheduled = [] if dump is None else [dump]
        self._next: list[Dump] = []
        self._active: list[Dump] = []
        self._max_bytes = (dump and dump.max_bytes) or DEFAULT_MAX_BYTES
        self._used_bytes = 0
        self._has_counted_files = False
        self._free_bytes = 0
        self._is_full = False
        self._is_disk_full = False
        self._calls: Counter[int] = Counter()
        self._gradients: dict[int, TensorDump] = {}
        self._weights: dict[int, Tensor] = {}
        self._graph = GraphCapture(config.model_index.model, step_buffer, dispatcher)

    def ask(self, dump: Any) -> None:
        """Save the next step, or the steps that `dump` names."""
        if (checked := check_dump_of(self._config, dump)) is None:
            return
        if not has_steps_from(checked, step := self._dispatcher.step):
            raise UsageError(f"The steps to dump have passed: the run is at step {step}.")
        if checked.max_bytes is not None:
            self._max_bytes = checked.max_bytes
            self._is_full = False
        (self._scheduled if checked.has_steps else self._next).append(checked)

    def before_step(self, step: Step) -> None:
        if self._activate():
            step.record()
            self._recorder.dumper = self

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if self._recorder.dumper is not None:
            self._graph.model_called(layer.name, inputs)

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if not step.begun:  # a model that is only ever evaluated can be dumped too
            self.before_step(step)
        self.on_forward_begin(step, layer, inputs)

    def on_step_end(self, step: Step) -> None:
        if self._recorder.dumper is None:
            return
        self.release_gradients(list(self._gradients))
        self._active = []
        self._weights = {}
        self._calls.clear()

    def on_close(self) -> None:
        self._graph.close()

    def save(self, series: int, tensor: Tensor, scale: Tensor | float = 1.0) -> None:
        if self._is_selected(series):
            self._send(series, self._copy(series, tensor, scale))

    def hold_gradients(
        self, series: list[int], gradients: tuple[Tensor | None, ...], scale: Tensor | float
    ) -> None:
        """Copy the gradients, replacing those of an earlier backward in this step.

        Which backward is the step's last is not known until the update.
        """
        self._gradients = {}
        for index, gradient in zip(series, gradients, strict=True):
            if gradient is not None and not self._calls[index] and self._is_selected(index):
                self._gradients[index] = self._copy(index, gradient, scale)

    def release_gradients(self, series: list[int]) -> None:
        for index in series:
            if index in self._gradients:
                self._send(index, self._gradients.pop(index))

    def hold_weights(self, series: list[int], weights: tuple[Tensor | None, ...]) -> None:
        """Copy the weights whose update is to be dumped, as far as they fit."""
        self._weights = {}
        free_bytes = self._free_bytes
        for index, weight in zip(series, weights, strict=True):
            if weight is not None and self._is_selected(index):
                with unobserved():
                    shard = plain(weight)
                    free_bytes -= shard.numel() * max(shard.element_size(), 4)
                    if free_bytes >= 0:
                        self._weights[index] = shard.to("cpu", copy=True)

    def save_updates(self, series: list[int], weights: tuple[Tensor | None, ...]) -> None:
        for index, weight in zip(series, weights, strict=True):
            if weight is None or not self._is_selected(index):
                continue
            if (before := self._weights.pop(index, None)) is None:
                self._send(index, self._describe(index, weight)._replace(missing=_OVER_BUDGET))
                continue
            with unobserved():
                dtype = torch.promote_types(before.dtype, torch.float32)
                self.save(index, plain(weight).to("cpu", dtype) - before.to(dtype))

    def _activate(self) -> bool:
        """Return whether this step is dumped. A repeated call picks up new requests."""
        requests = self._dispatcher.writer.requests["dump"]
        if not (self._scheduled or self._next or requests):
            return bool(self._active)
        while requests:
            self._take_request(requests.popleft())
        step = self._dispatcher.step
        asked = self._next
        self._next = []
        # Once the budget is spent, an endless dump would only list what it cannot save.
        scheduled = (dump for dump in self._scheduled if dump.has_steps or not self._is_full)
        due = asked + [dump for dump in scheduled if selects_step(dump, step)]
        if fresh := [dump for dump in due if dump not in self._active]:
            self._active += fresh
            self._free_bytes = self._measure_free_bytes()
        return bool(self._active)

    def _is_selected(self, series: int) -> bool:
        return series >= 0 and any(
            selects_series(d, self._dispatcher.series[series]) for d in self._active
        )

    def _take_request(self, request: dict[str, Any]) -> None:
        answer = {"request": request.get("id"), "step": self._dispatcher.step, "refusal": None}
        try:
            if self._is_full and not request["payload"].get("max_bytes"):
                raise UsageError(
                    f"Dumps have used max_bytes={self._max_bytes:,}. Give a larger one."
                )
            self.ask(request["payload"])
        except UsageError as error:
            info(f"A dump was asked for from outside, and is refused. {error}")
            answer["refusal"] = str(error)
        self._dispatcher.writer.add_event("answer", answer)

    def _measure_free_bytes(self) -> int:
        path = self._dispatcher.writer.path
        if not self._dispatcher.writer.is_disk_healthy:
            return min(self._max_bytes - self._used_bytes, self._free_bytes or self._max_bytes)
        try:
            if not self._has_counted_files:
                self._used_bytes += dumps.bytes_used(path, self._dispatcher.rank)
                self._has_counted_files = True
            disk = shutil.disk_usage(path)
            free = disk.free - min(_SPARE_BYTES, disk.total // 10)
            self._is_disk_full = not disk.free
        except OSError as error:
            interrupts.reraise_interrupt(error)
            free = self._max_bytes  # the writer reports a missing folder
        return min(self._max_bytes - self._used_bytes, free)

    def _describe(self, series: int, tensor: Tensor) -> TensorDump:
        dtype = _dtype_name(tensor)
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return TensorDump(
            self._dispatcher.step, self._dispatcher.series[series], 0, dtype, shape, None
        )

    def _copy(self, series: int, tensor: Tensor, scale: Tensor | float) -> TensorDump:
        held = sum(item.data.nbytes for item in self._gradients.values() if item.data)
        with unobserved():
            try:
                tensor = plain(tensor)
                if tensor.is_nested or _dtype_name(tensor) not in dumps.DTYPES:
                    raise UnreadableError("nested, or of a dtype that safetensors does not have")
            except UnreadableError as error:
                return self._describe(series, tensor)._replace(missing=f"it is {error}")
            if tensor.numel() * tensor.element_size() > self._free_bytes - held:
                return self._describe(series, tensor)._replace(missing=_OVER_BUDGET)
            values = tensor.to_dense().resolve_conj().resolve_neg()
            values = values.to("cpu", memory_format=torch.contiguous_format, copy=True)
            if (divisor := float(scale)) not in (0, 1):
                values = values.to(torch.promote_types(values.dtype, torch.float32)) / divisor
            data = values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data
        return self._describe(series, values)._replace(data=data)

    def _send(self, series: int, item: TensorDump) -> None:
        if item.data is not None and item.data.nbytes > self._free_bytes:
            item = item._replace(data=None, missing=_OVER_BUDGET)
        size = 0 if item.data is None else item.data.nbytes
        self._free_bytes -= size
        self._used_bytes += size
        self._dispatcher.add_tensor(item._replace(call=self._calls[series]))
        self._calls[series] += 1
        if item.missing == _OVER_BUDGET and not self._is_full:
            self._is_full = True
            self._warn_of_no_space(item.step)

    def _warn_of_no_space(self, step: int) -> None:
        if self._is_disk_full:
            self._dispatcher.writer.warn_disk_error(
                f"The disk under {self._dispatcher.writer.path} is full at step {step}. Training "
                "continues without dumps, and recording resumes if the disk recovers."
            )
        else:
            warn(
                f"from step {step}, some tensors are not dumped: they do not fit in "
                f"max_bytes={self._max_bytes:,}, or would fill the disk. All else is recorded."
            )


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
