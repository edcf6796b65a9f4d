"""Attributes a timeline's time and allocations to a phase, a module and an op."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from tensorvitals.profiling import events as names
from tensorvitals.profiling.annotations import EVALUATION, MODULE, OPTIMIZER, OWN, STEP
from tensorvitals.profiling.events import Event

FORWARD = "forward"
BACKWARD = "backward"
OTHER = "other"
_NODE = "autograd::engine::evaluate_function: "
_ROUNDING = 0.0005  # of a microsecond


class AttributionKey(NamedTuple):
    """The phase, module and op that some time or memory is attributed to."""

    phase: str
    module: str | None = None
    op: str | None = None


Amounts = dict[AttributionKey, float]


class TimeAttribution:
    """Sums each span's self time, which excludes nested spans, by `AttributionKey`.

    The events must be sorted by time.
    """

    def __init__(self, events: list[Event]) -> None:
        self.host: list[Amounts] = []  # seconds, in each step
        self.device: list[Amounts] = []
        self.allocated: list[Amounts] = [defaultdict(float), defaultdict(float)]  # host, device
        self.executions: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()
        self.streams: set[tuple[int, int]] = set()
        # Each thread's open spans, with their end times.
        self._open: dict[int, list[tuple[float, AttributionKey]]] = defaultdict(list)
        self._launchers: dict[int, tuple[int, AttributionKey]] = {}  # with their steps
        self._node_modules: dict[tuple[int, int], str | None] = {}  # by thread and number
        self._last_node: str | None = None
        self._numbers = _numbers_of_nodes(events)
        for event in events:
            if event["cat"] != names.KERNEL:
                self._add(event)
        for event in events:
            if event["cat"] == names.KERNEL:
                self._add_kernel(event)

    def _add(self, event: Event) -> None:
        spans = self._open[event["tid"]]
        while spans and spans[-1][0] <= event["ts"] + _ROUNDING:
            spans.pop()
        if event["cat"] == STEP:
            self.host.append(defaultdict(float))
            self.device.append(defaultdict(float))
            spans.clear()
        limit, outer = spans[-1] if spans else (math.inf, None)
        if event["name"] == names.MEMORY:
            if outer is not None and (size := event["args"]["Bytes"]) > 0:
                self.allocated[event["args"]["Device Type"]][outer] += size
            return
        # On a GPU, backward has a thread of its own, for which the training thread waits.
        if outer is None and event["name"].startswith(_NODE) and self.host:
            outer = AttributionKey(OTHER)
        if outer is None and event["cat"] != STEP:
            return  # outside the training, such as a collective on its own thread
        key = self._key_of(event, outer or AttributionKey(OTHER))
        end = min(event["ts"] + event["dur"], limit)
        spans.append((end, key))
        self.host[-1][key] += (seconds := (end - event["ts"]) / 1e6)
        if outer is not None:
            self.host[-1][outer] -= seconds
        self._index_event(event, key)

    def _add_kernel(self, event: Event) -> None:
        step, key = self._launchers.get(event["args"][names.ID], (-1, AttributionKey(OTHER)))
        self.device[step][key] += event["dur"] / 1e6
        self.streams.add((event["pid"], event["tid"]))

    def _key_of(self, event: Event, outer: AttributionKey) -> AttributionKey:
        category = event["cat"]
        name = event["name"]
        if category in (OWN, EVALUATION, OPTIMIZER):
            return AttributionKey(category)
        if outer.phase in (OWN, EVALUATION):
            return outer
        if category == MODULE:  # inside backward, checkpointing is running it again
            return AttributionKey(
                BACKWARD if outer.phase == BACKWARD else FORWARD, event["args"]["name"]
            )
        if name.startswith(_NODE):
            # AccumulateGrad has no number, and runs right after the node that made its gradient.
            if (number := self._numbers.get(id(event))) is not None:
                self._last_node = self._node_modules.get(number)
            return AttributionKey(BACKWARD, self._last_node)
        if name.startswith("Optimizer."):  # also zero_grad, and optimizers that are not watched
            return AttributionKey(OPTIMIZER)
        return outer._replace(op=name) if category == names.OP else outer

    def _index_event(self, event: Event, key: AttributionKey) -> None:
        args = event["args"]
        if names.ID in args:
            self._launchers[args[names.ID]] = len(self.host) - 1, key
        if event["cat"] == MODULE and key.phase == FORWARD:
            self.calls[args["name"]] += 1
        if key.op == event["name"]:
            self.executions[event["name"]] += 1
            # An op carries the next node's number, so the last op with a number made that node.
            if names.SEQUENCE in args and not args[names.FORWARD_THREAD]:
                self._node_modules[args[names.THREAD], args[names.SEQUENCE]] = key.module


def _numbers_of_nodes(events: list[Event]) -> dict[int, tuple[int, int]]:
    """Return the forward thread and sequence number for each autograd engine span.

    The engine's span gets no number if a hook runs in it first, so the node's own span supplies it.
    """
    numbers = {}
    running = {}
    for event in events:
        name = event["name"]
        args = event["args"]
        if name.startswith(_NODE):
            running[event["tid"], name.removeprefix(_NODE)] = event
        elif args.get(names.FORWARD_THREAD) and (span := running.pop((event["tid"], name), None)):
            numbers[id(span)] = args[names.FORWARD_THREAD], args[names.SEQUENCE]
    return numbers
