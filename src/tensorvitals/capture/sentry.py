"""Notices NaN and Inf as a step runs, and states where they began and what they harmed.

Whether that deserves an alarm is for the `nonfinite` rule to say.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.inventory import Layer, Place, join
from tensorvitals.capture.origin import BadOutput, Call, Origin, Taint, trace_back
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.trees import tensors_in
from tensorvitals.records import NAN, NEGATIVE_INF, Fact, flags_of_number
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import Moments

# A recurrent net can make a bad call at each of very many time steps; the first ones suffice.
_MAX_BAD_OUTPUTS = 4096
_MAX_REPEATS = 16  # facts about one origin


@dataclass
class _Evidence:
    """What one step has shown so far."""

    flags: dict[int, int] = field(default_factory=dict)  # by series
    habitual: int = 0  # flags seen in series that usually have them
    outputs: dict[str, list[BadOutput]] = field(default_factory=lambda: {"train": [], "eval": []})
    bad_input: dict[str, Any] | None = None
    bad_gradient: dict[str, Any] | None = None
    harmed: bool = False
    overflowed: bool = False  # under a loss scale
    told: set[str] = field(default_factory=set)  # modes


class Sentry:
    def __init__(self, recorder: Recorder) -> None:
        self.entered_in_backward: str | None = None
        self.micro_batch = 0
        # Once NaN is in the weights it is everywhere, and there is nothing more to learn.
        self.damaged = False
        self._recorder = recorder
        self._habits: dict[int, int] = {}  # by series: flags seen in steps that came to no harm
        self._evidence: _Evidence | None = None
        self._repeats: Counter[tuple[object, ...]] = Counter()

    def saw_activation(self, series: int, tensor: Tensor, flags: int, stack: list[Any]) -> None:
        evidence = self._news(series, flags)
        if evidence is None or (taint := _taint(tensor)) is None or taint.is_mask:
            return
        name, signal, slot, mode = self._recorder.sink.series[series]
        if signal == "output":
            if len(evidence.outputs[mode]) < _MAX_BAD_OUTPUTS:
                call = self._call(stack, len(stack) - 1)
                evidence.outputs[mode].append(BadOutput(call, taint, self.micro_batch))
        elif len(stack) == 1 and mode == "train" and evidence.bad_input is None:
            evidence.bad_input = self._born("input", name, taint) | {"slot": slot}

    def saw_gradient(self, series: int, tensor: Tensor, flags: int) -> None:
        evidence = self._news(series, flags)
        if evidence is not None and evidence.bad_gradient is None and (taint := _taint(tensor)):
            name, signal, _, _ = self._recorder.sink.series[series]
            evidence.bad_gradient = self._born_in_backward(name, signal, taint)

    def saw_loss(self, value: float) -> None:
        """The loss given to backward is not finite."""
        outside = self._born("forward", "", Taint(flags_of_number(value), 1, 1, False))
        origin = self._forward_origin() or self._gather().bad_input or outside | {"outside": True}
        self._harm("loss", origin)

    def saw_weight_gradient(self, place: Place, moments: Moments, scaled: bool) -> None:
        """With a loss scale, an overflow is routine and the scaler will skip the step."""
        evidence = self._gather()
        own = self._born_in_backward(place.name, "weight_grad", _taint_of(moments))
        if scaled:
            evidence.overflowed = True
            evidence.bad_gradient = evidence.bad_gradient or own
        else:
            earlier = self._forward_origin() or evidence.bad_gradient or evidence.bad_input
            self._harm("gradient", earlier or own)

    def weights_updated(self) -> None:
        evidence = self._evidence
        self.damaged |= evidence is not None and evidence.harmed

    def saw_weight(self, place: Place, moments: Moments, step: int) -> None:
        """A weight has more NaN or Inf than it had before the update of `step`."""
        if not self.damaged and (self._evidence is None or not self._evidence.harmed):
            origin = self._born("optimizer", place.name, _taint_of(moments))
            self._tell(origin | {"micro_batch": None}, "train", "weight", step=step)
        self.damaged = True

    def saw_buffer(self, place: Place, moments: Moments) -> None:
        own = self._born("forward", place.layer.name, _taint_of(moments))
        origin = self._forward_origin() or own | {"seen_in": place.name, "signal": "buffer"}
        self._harm("buffer", origin, victim=place.name)

    def eval_ends(self) -> None:
        evidence = self._evidence
        if evidence is None or not (outputs := evidence.outputs["eval"]):
            return
        last = outputs[-1]
        if last.call.caller is None and last.taint.flags & NAN and "eval" not in evidence.told:
            evidence.told.add("eval")
            self._tell(_describe(trace_back(outputs)), "eval", "output")
        outputs.clear()

    def step_ends(self) -> None:
        evidence = self._evidence
        if evidence is not None and not evidence.harmed and not self.damaged:
            if origin := self._forward_origin() or evidence.bad_gradient:
                self._tell(origin, "train", None, overflowed=evidence.overflowed)
            self._learn_habits(evidence)
        self._evidence = None

    def _learn_habits(self, evidence: _Evidence) -> None:
        for series, flags in evidence.flags.items():
            signal = self._recorder.sink.series[series].signal
            if signal == "output":
                flags &= ~NAN  # a NaN that was discarded once may not be the next time
            if not (evidence.overflowed and signal.endswith("_grad")):
                self._habits[series] = self._habits.get(series, 0) | flags

    def _gather(self) -> _Evidence:
        if self._evidence is None:
            self._evidence = _Evidence()
        return self._evidence

    def _news(self, series: int, flags: int) -> _Evidence | None:
        """Return where to put a sighting, unless it tells nothing new."""
        if self.damaged:
            return None
        evidence = self._gather()
        if not flags & ~self._habits.get(series, 0):
            evidence.habitual |= flags
            return None
        evidence.flags[series] = evidence.flags.get(series, 0) | flags
        return None if self._recorder.sink.series[series].mode in evidence.told else evidence

    def _harm(self, harm: str, origin: dict[str, Any], **more: Any) -> None:
        evidence = self._gather()
        evidence.harmed = True
        if "train" not in evidence.told and not self.damaged:
            evidence.told.add("train")
            self._tell(origin, "train", harm, **more)

    def _tell(self, origin: dict[str, Any], mode: str, harm: str | None, **more: Any) -> None:
        key = origin["phase"], origin["where"], mode, harm
        self._repeats[key] += 1
        if self._repeats[key] <= _MAX_REPEATS:
            sink = self._recorder.sink
            step = more.pop("step", sink.step)
            sink.add_fact(Fact("nonfinite", step, origin | {"mode": mode, "harm": harm} | more))

    def _forward_origin(self) -> dict[str, Any] | None:
        outputs = self._gather().outputs["train"]
        return _describe(trace_back(outputs)) if outputs else None

    def _born(self, phase: str, where: str, taint: Taint) -> dict[str, Any]:
        return _sighting(phase, where, taint, self.micro_batch)

    def _born_in_backward(self, name: str, signal: str, taint: Taint) -> dict[str, Any]:
        """Blame the last module of the user's own that backward entered with a clean gradient.

        torch's layers hardly ever turn a finite gradient into NaN. Replay says for sure.
        """
        entered = self.entered_in_backward
        facts = {"seen_in": name, "signal": signal, "outside": entered is None}
        return self._born("backward", entered or "", taint) | facts

    def _call(self, stack: list[Any], depth: int) -> Call:
        layer, args, kwargs, call = stack[depth]
        if call is None:
            caller = self._call(stack, depth - 1) if depth else None
            call = stack[depth][3] = Call(layer, caller, *self._bad_input((args, kwargs)))
        return call  # type: ignore[no-any-return]

    def _bad_input(self, inputs: Any) -> tuple[Taint | None, int]:
        """Return the first input whose NaN or Inf looks like an accident, and its slot."""
        habitual, is_main = self._gather().habitual, True
        for slot, tensor in enumerate(tensors_in(inputs)):
            if not tensor.is_floating_point():
                continue
            if (taint := _taint(tensor)) and not taint.is_mask:
                # Beside the main input come masks with biases in them, and labels with holes.
                excused = NEGATIVE_INF | (0 if tensor.requires_grad else habitual)
                if is_main or taint.flags & ~excused:
                    return taint, slot
            is_main = False
        return None, 0


def _describe(origin: Origin) -> dict[str, Any]:
    call, seen = origin.call, origin.first_seen
    if origin.in_input:
        assert call.bad_input is not None
        found = _sighting("input", call.layer.name, call.bad_input, seen.micro_batch)
        return found | {"slot": call.input_slot}
    child = origin.seen_entering
    taint = child.bad_input if child and child.bad_input else seen.taint
    return _sighting("forward", call.layer.name, taint, seen.micro_batch) | {
        "type": type(call.layer.module).__name__,
        "seen_in": child.layer.name if child else call.layer.name,
        "signal": "input" if child else "output",
        "bad_state": None if child else _bad_state(call.layer),
        "builtin": call.layer.is_builtin and not child,
        "fed_mask": call.bad_input is not None,
    }


def _sighting(phase: str, where: str, taint: Taint, micro_batch: int) -> dict[str, Any]:
    counts = {"flags": taint.flags, "bad": taint.bad, "size": taint.size}
    return {"phase": phase, "where": where, "micro_batch": micro_batch} | counts


def _bad_state(layer: Layer) -> str | None:
    """Return the name of a parameter or buffer of the layer's own that is to blame, if any."""
    module = layer.module
    state = [*torch_internals.own_parameters(module).items()]
    if not module.training:  # in training, running statistics are written and not read
        state += torch_internals.own_buffers(module).items()
    for key, tensor in state:
        if tensor is not None and (taint := _taint(tensor)) and taint.flags != NEGATIVE_INF:
            return join(layer.name, key)
    return None


def _taint(tensor: Tensor) -> Taint | None:
    moments = measure_all((tensor,))[0]
    return _taint_of(moments) if moments.flags else None


def _taint_of(moments: Moments) -> Taint:
    is_mask = moments.flags == NEGATIVE_INF and moments.min == moments.max
    return Taint(moments.flags, moments.nans + moments.infs, moments.size, is_mask)
