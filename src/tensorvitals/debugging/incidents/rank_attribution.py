"""Decides, without communication, whether a NaN originated on this rank or came from another.

The claim is "own", "received" or "unsure". Together with the position in the step at which each
rank first saw the NaN, the claims let a reader of all ranks name the rank of origin.
"""

import math
import re
from typing import Any

import numpy as np
from torch import nn

from tensorvitals.capture import parallel
from tensorvitals.capture.config import WatchConfig
from tensorvitals.core.module_names import is_within
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.records import ROW
from tensorvitals.debugging.incidents.local_gradients import LocalGradientCheck, LocalGradientReport
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.stats.measure import measure_all

_GATHERS = re.compile(r"all_?(gather|reduce)|all_?to_?all|reduce_?scatter|Redistribute", re.I)
_PHASES = ("input", "forward", "backward", "optimizer", None)


class RankAttribution:
    """Adds this rank's claim, and its position in the step, to each NaN or Inf event."""

    def __init__(
        self, config: WatchConfig, dispatcher: RecordDispatcher, checks_every_step: bool
    ) -> None:
        self._model_index = config.model_index
        self._dispatcher = dispatcher
        self._gradient_check = LocalGradientCheck(config.model_index.parameters)
        self._checks_every_step = checks_every_step
        self._reads_gradients = "weight_grad" in config.settings.signals
        self._knows_loss = False
        self._loss_gathers = False
        self._may_be_scaled = False
        self._last_harmful_step: int | None = None  # None once gradients are finite again

    def backward_begins(
        self, loss_nodes: list[Any], loss: float | None, scale: Any, is_recorded: bool
    ) -> None:
        """Start this step's check of the local gradients, which is as costly as reading layers.

        On an accelerator `loss` is None, since it is not known yet, and `scale` may be a tensor.
        """
        is_finite = loss is None or math.isfinite(loss)
        step = self._dispatcher.step
        self._knows_loss = loss is not None
        self._may_be_scaled = loss is None or scale != 1
        if not is_finite:
            self._loss_gathers = any(_GATHERS.search(node.name()) for node in loss_nodes)
        if self._checks_every_step or (is_recorded and self._reads_gradients):
            self._gradient_check.backward_begins(step, is_finite)
        else:
            self._gradient_check.remove_hooks()

    def step_ends(self) -> None:
        self._gradient_check.step_ends()
        step = self._dispatcher.step
        report = self._gradient_check.steps.get(step)
        if report is not None and not report.bad_gradients and self._last_harmful_step != step:
            self._last_harmful_step = None

    def close(self) -> None:
        self._gradient_check.remove_hooks()

    def with_unnoticed_event(
        self, events: list[tuple[int, NonFiniteEvent]]
    ) -> list[tuple[int, NonFiniteEvent]]:
        """Return the events, each with its step, and perhaps one more.

        A non-finite local gradient may end up only in other ranks' shards, where this rank's
        statistics do not show it.
        """
        step = self._dispatcher.step
        report = self._gradient_check.steps.get(step)
        if events and step == self._dispatcher.writer.first_step and self._stage() != (0, 1):
            # A pipeline begins by finding its shapes, with a forward on uninitialised memory.
            events = [(at, event) for at, event in events if event.reached is not None]
        if any(event.reached not in (None, "output") for _, event in events):
            self._last_harmful_step = step
        if report is None or not report.bad_gradients or self._may_be_scaled:
            return events
        if self._last_harmful_step is not None or not self._dispatcher.is_sharded:
            return events
        self._last_harmful_step = step
        harmless = [(at, event) for at, event in events if event.phase == "backward" and at == step]
        index, moments = next(iter(report.bad_gradients.items()))
        place = self._model_index.parameters.refs[index]
        own = NonFiniteEvent(
            phase="backward",
            where=place.layer.name,
            flags=moments.flags,
            seen_in=place.name,
            signal="weight_grad",
        )
        harmful = (harmless[0][1] if harmless else own).replace(reached="gradient")
        return [*(item for item in events if item not in harmless), (step, harmful)]

    def before_replay(self, step: int, event: NonFiniteEvent) -> NonFiniteEvent:
        """Return the event with its claim, judged from what was captured."""
        report = self._gradient_check.steps.get(step, LocalGradientReport())
        event = event.replace(rank=self._dispatcher.rank)
        nonfinite_indices = report.nonfinite_indices()
        if event.signal == "weight_grad" and nonfinite_indices and not event.layers_compiled:
            event = self._with_gradient_origin(event, nonfinite_indices[0], report)
        if (arrival := self._arrival(event, report, bool(nonfinite_indices))) is not None:
            return NonFiniteEvent(
                phase="backward" if event.reached == "gradient" else event.phase,
                where="",
                flags=event.flags,
                mode=event.mode,
                count=event.count,
                size=event.size,
                reached=event.reached,
                rank=event.rank,
                claim="received",
                arrival=arrival,
            )
        claim = "unsure" if self._may_be_received(event, report) else "own"
        return event.replace(claim=claim, position=self._position(event))

    def after_replay(self, event: NonFiniteEvent) -> NonFiniteEvent:
        """Claim a NaN that recurs on this rank alone, and doubt one that follows a collective."""
        if event.claim == "unsure" and event.reproduced and not event.nonfinite_state:
            return event.replace(claim="own")
        if event.claim != "own" or event.collective_in is None or event.position is None:
            return event
        collective = NonFiniteEvent(phase="forward", where=event.collective_in, flags=0)
        is_sooner = event.position < self._position(collective)
        return event if is_sooner else event.replace(claim="unsure")

    def _with_gradient_origin(
        self, event: NonFiniteEvent, index: int, report: LocalGradientReport
    ) -> NonFiniteEvent:
        """Attribute the event to the first non-finite local gradient.

        Reduced gradients are read after backward, too late to show where the NaN originated.
        """
        place = self._model_index.parameters.refs[index]
        event = event.replace(where=place.layer.name, seen_in=place.name, in_loss=False)
        if (moments := report.bad_gradients.get(index)) is None:
            return event
        return event.replace(count=moments.nans + moments.infs, size=moments.size)

    def _arrival(
        self, event: NonFiniteEvent, report: LocalGradientReport, has_bad_gradient: bool
    ) -> str | None:
        """Return how the NaN arrived from another rank, if it certainly did."""
        if event.reached is None:
            return None
        if event.reached == "gradient" and report.saw_gradients and not has_bad_gradient:
            return "in the reduced gradients"
        if event.phase == "forward" and report.bad_gathered:
            shards = self._model_index.parameters.tensors()
            if not measure_all(tuple(shards[index] for index in report.bad_gathered)).flags:
                return "in a shard of the weights"
        index, stages = self._stage()
        if event.phase == "input" and index > 0:
            return "from the stage before"
        if event.phase == "backward" and event.in_loss and index < stages - 1:
            return "in the gradient from the next stage"
        return None

    def _may_be_received(self, event: NonFiniteEvent, report: LocalGradientReport) -> bool:
        phase = event.phase
        signal = event.signal
        if phase in ("input", "optimizer") or event.nonfinite_state:
            return False
        if phase is None or signal == "weight_grad":
            return not report.saw_gradients
        split = parallel.split_layers(self._model_index)
        if phase == "backward":
            # Whether backward went through a split layer since the last finite gradient.
            order = self._order("output_grad")
            since = order.get(event.where, 0)
            until = order.get(event.seen_in or "", len(order))
            return any(name not in order or since <= order[name] < until for name in split)
        if event.in_loss:
            return self._loss_gathers or (event.layers_unrecorded and bool(split))
        if signal == "buffer":  # DDP broadcasts rank 0's buffers
            return self._dispatcher.rank > 0 and bool(parallel.ddps(self._model_index))
        name = event.seen_in or ""
        order = self._order("output")
        module = next((one.module for one in self._model_index.layers if one.name == name), None)
        if name in split:  # only a linear layer that is split by columns takes nothing from others
            is_by_columns = isinstance(module, nn.Linear) and split[name].placements[-1].is_shard(0)
            return not (is_by_columns and signal == "output")
        if signal == "output" and self._dispatcher.is_sharded and not self._knows_loss:
            # The weights that were gathered for this module were not checked.
            return module is not None and any(True for _ in module.parameters(recurse=False))
        hides_one = any(is_within(one, event.where) and one not in order for one in split)
        return hides_one or (signal == "output" and isinstance(module, nn.SyncBatchNorm))

    def _stage(self) -> tuple[int, int]:
        return parallel.stage_of(self._model_index) or (0, 1)

    def _position(self, event: NonFiniteEvent) -> list[int]:
        """Return a sort key for when the event occurred, comparable across ranks."""
        signal = event.signal
        order = self._order("output_grad" if event.phase == "backward" else "output")
        name = event.where if signal in (None, "buffer") else event.seen_in or ""
        at = order.get(name, len(order))
        if event.in_loss:
            at = -1 if event.phase == "backward" else len(order)
        # What enters a module is there before its output.
        return [event.micro_batch or 0, _PHASES.index(event.phase), at, signal != "input"]

    def _order(self, signal: str) -> dict[str, int]:
        """Return the place of each module among those that have shown `signal` in this step."""
        rows = np.frombuffer(self._dispatcher.open_rows(), ROW)["series"].tolist()
        series = (self._dispatcher.series[index] for index in rows)
        names = dict.fromkeys(
            one.name for one in series if (one.signal, one.mode) == (signal, "train")
        )
        return {name: place for place, name in enumerate(names)}
