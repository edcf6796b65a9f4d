"""Copies the chosen tensors of a step to the host, and hands them to the store."""

import shutil
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from tensorvitals.capture.config import WatchConfig
from tensorvitals.core import interrupts
from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import TensorDump
from tensorvitals.core.utils.console import info, warn
from tensorvitals.debugging.dumps.graph_capture import GraphCapture
from tensorvitals.debugging.dumps.options import (
    DEFAULT_MAX_BYTES,
    Dump,
    has_steps_from,
    takes,
    takes_step,
)
from tensorvitals.debugging.dumps.validation import check_dump_of
from tensorvitals.debugging.tracing.step_buffer import StepSnapshotBuffer
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.stats.dense import UnreadableError, plain
from tensorvitals.store.format import dumps
from tensorvitals.torch_internals import unobserved

# A dump must not take the room that the next checkpoint needs.
_SPARE_BYTES = 2 * 2**30
_OVER_BUDGET = "it did not fit in max_bytes, or would have filled the disk"


class Dumper:
    def __init__(
        self,
        plan: WatchConfig,
        dispatcher: RecordDispatcher,
        dump: Dump | None,
        step_buffer: StepSnapshotBuffer,
    ) -> None:
        self._plan = plan
        self._dispatcher = dispatcher
        self._standing = [] if dump is None else [dump]
        self._next: list[Dump] = []
        self._active: list[Dump] = []
        self._max_bytes = (dump and dump.max_bytes) or DEFAULT_MAX_BYTES
        self._used = 0
        self._has_counted_files = False
        self._room = 0
        self._is_full = False
        self._is_disk_full = False
        self._calls: Counter[int] = Counter()
        self._gradients: dict[int, TensorDump] = {}
        self._weights: dict[int, Tensor] = {}
        self._graph = GraphCapture(plan.model_index.model, step_buffer, dispatcher)

    def ask(self, dump: Any) -> None:
        """Save the next step, or the steps that `dump` names."""
        if (checked := check_dump_of(self._plan, dump)) is None:
            return
        if not has_steps_from(checked, step := self._dispatcher.step):
            raise UsageError(f"The steps to dump have passed: the run is at step {step}.")
        if checked.max_bytes is not None:
            self._max_bytes = checked.max_bytes
            self._is_full = False
        (self._standing if checked.has_steps else self._next).append(checked)

    def step_begins(self) -> bool:
        """Return whether anything of this step is to be saved. Asked again, it adds what is new."""
        requests = self._dispatcher.writer.requests["dump"]
        if not (self._standing or self._next or requests):
            return bool(self._active)
        while requests:
            self._take_request(requests.popleft())
        step = self._dispatcher.step
        asked = self._next
        self._next = []
        # Once the budget is spent, an endless dump would only list what it cannot save.
        standing = (dump for dump in self._standing if dump.has_steps or not self._is_full)
        due = asked + [dump for dump in standing if takes_step(dump, step)]
        if fresh := [dump for dump in due if dump not in self._active]:
            self._active += fresh
            self._room = self._measure_room()
        return bool(self._active)

    def step_ends(self) -> None:
        self.release_gradients(list(self._gradients))
        self._active = []
        self._weights = {}
        self._calls.clear()

    def model_called(self, layer: str, inputs: Any) -> None:
        self._graph.saw_call(layer, inputs)

    def close(self) -> None:
        self._graph.close()

    def save(self, series: int, tensor: Tensor, scale: Tensor | float = 1.0) -> None:
        if self._takes(series):
            self._send(series, self._copy(series, tensor, scale))

    def hold_gradients(
        self, series: list[int], gradients: tuple[Tensor | None, ...], scale: Tensor | float
    ) -> None:
        """Nobody knows which backward is the step's last, so each replaces the one before."""
        self._gradients = {}
        for own, gradient in zip(series, gradients, strict=True):
            if gradient is not None and not self._calls[own] and self._takes(own):
                self._gradients[own] = self._copy(own, gradient, scale)

    def release_gradients(self, series: list[int]) -> None:
        for own in series:
            if own in self._gradients:
                self._send(own, self._gradients.pop(own))

    def before_update(self, series: list[int], weights: tuple[Tensor | None, ...]) -> None:
        self._weights, room = {}, self._room
        for own, weight in zip(series, weights, strict=True):
            if weight is not None and self._takes(own):
                with unobserved():
                    shard = plain(weight)
                    room -= shard.numel() * max(shard.element_size(), 4)
                    if room >= 0:
                        self._weights[own] = shard.to("cpu", copy=True)

    def after_update(self, series: list[int], weights: tuple[Tensor | None, ...]) -> None:
        for own, weight in zip(series, weights, strict=True):
            if weight is None or not self._takes(own):
                continue
            if (before := self._weights.pop(own, None)) is None:
                self._send(own, self._describe(own, weight)._replace(missing=_OVER_BUDGET))
                continue
            with unobserved():
                dtype = torch.promote_types(before.dtype, torch.float32)
                self.save(own, plain(weight).to("cpu", dtype) - before.to(dtype))

    def _takes(self, series: int) -> bool:
        return series >= 0 and any(takes(d, self._dispatcher.series[series]) for d in self._active)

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

    def _measure_room(self) -> int:
        path = self._dispatcher.writer.path
        if not self._dispatcher.writer.is_disk_healthy:
            return min(self._max_bytes - self._used, self._room or self._max_bytes)
        try:
            if not self._has_counted_files:
                self._used += dumps.bytes_used(path, self._dispatcher.rank)
                self._has_counted_files = True
            disk = shutil.disk_usage(path)
            free = disk.free - min(_SPARE_BYTES, disk.total // 10)
            self._is_disk_full = not disk.free
        except OSError as error:
            interrupts.reraise_interrupt(error)
            free = self._max_bytes  # the writer tells of a folder that has gone
        return min(self._max_bytes - self._used, free)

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
            if tensor.numel() * tensor.element_size() > self._room - held:
                return self._describe(series, tensor)._replace(missing=_OVER_BUDGET)
            values = tensor.to_dense().resolve_conj().resolve_neg()
            values = values.to("cpu", memory_format=torch.contiguous_format, copy=True)
            if (divisor := float(scale)) not in (0, 1):
                values = values.to(torch.promote_types(values.dtype, torch.float32)) / divisor
            data = values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data
        return self._describe(series, values)._replace(data=data)

    def _send(self, series: int, item: TensorDump) -> None:
        if item.data is not None and item.data.nbytes > self._room:
            item = item._replace(data=None, missing=_OVER_BUDGET)
        size = 0 if item.data is None else item.data.nbytes
        self._room, self._used = self._room - size, self._used + size
        self._dispatcher.add_tensor(item._replace(call=self._calls[series]))
        self._calls[series] += 1
        if item.missing == _OVER_BUDGET and not self._is_full:
            self._is_full = True
            self._warn_of_no_room(item.step)

    def _warn_of_no_room(self, step: int) -> None:
        if self._is_disk_full:
            self._dispatcher.writer.warn_disk_error(
                f"The disk under {self._dispatcher.writer.path} is full at step {step}. Training "
                "goes on, without dumps, and recording resumes if the disk recovers."
            )
        else:
            warn(
                f"from step {step}, some tensors are not dumped: they do not fit in "
                f"max_bytes={self._max_bytes:,}, or would fill the disk. All else is recorded."
            )


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
