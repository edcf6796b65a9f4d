"""Judges, with no word from the others, whether this rank made a NaN or was sent it.

The claim is "own", "received" or "unsure". With the position in the step at which each rank first
saw it, that lets a reader of all ranks name one.
"""

import math
import re
from typing import Any

import numpy as np
from torch import nn

from tensorvitals.capture import parallel
from tensorvitals.capture.plan import Plan
from tensorvitals.incidents.tracer import COMMUNICATES
from tensorvitals.incidents.witness import Testimony, Witness
from tensorvitals.journal import Journal
from tensorvitals.names import is_within
from tensorvitals.records import ROW, Fact
from tensorvitals.stats.measure import measure_all

Seen = dict[str, Any]

_GATHERS = re.compile(r"all_?(gather|reduce)|all_?to_?all|reduce_?scatter|Redistribute", re.I)
_PHASES = ("input", "forward", "backward", "optimizer", None)


class Blame:
    def __init__(self, plan: Plan, journal: Journal, checks_every_step: bool) -> None:
        self._inventory, self._journal = plan.inventory, journal
        self._witness = Witness(plan.inventory.parameters)
        reads_gradients = checks_every_step or "weight_grad" in plan.settings.signals
        self._every = 1 if checks_every_step else plan.settings.every if reads_gradients else 0
        self._knows_loss = self._loss_gathers = self._may_be_scaled = False
        self._last_harm: int | None = None  # the step, until gradients are sound again

    def backward_begins(self, loss_nodes: list[Any], loss: float | None, scale: Any) -> None:
        """On a device the loss is not known yet, and the scale may be a tensor."""
        is_finite, step = loss is None or math.isfinite(loss), self._journal.step
        self._knows_loss = loss is not None
        self._may_be_scaled = loss is None or scale != 1
        if not is_finite:
            self._loss_gathers = any(_GATHERS.search(node.name()) for node in loss_nodes)
        if self._every and step % self._every == 0:
            self._witness.backward_begins(step, is_finite)

    def step_ends(self) -> None:
        self._witness.step_ends()
        step = self._journal.step
        testimony = self._witness.steps.get(step)
        if testimony is not None and not testimony.bad_gradients and self._last_harm != step:
            self._last_harm = None

    def close(self) -> None:
        self._witness.close()

    def unnoticed(self, outbreaks: list[Fact]) -> list[Fact]:
        """Return `outbreaks`, and one that did its harm only in other ranks' shards."""
        step = self._journal.step
        testimony = self._witness.steps.get(step)
        if outbreaks and step == self._journal.writer.first_step and self._stage() != (0, 1):
            # A pipeline begins by finding its shapes, with a forward on uninitialised memory.
            outbreaks = [fact for fact in outbreaks if fact.data["harm"] is not None]
        if any(fact.data["harm"] not in (None, "output") for fact in outbreaks):
            self._last_harm = step
        if testimony is None or not testimony.bad_gradients or self._may_be_scaled:
            return outbreaks
        if self._last_harm is not None or not self._journal.is_sharded:
            return outbreaks
        self._last_harm = step
        harmless = [f for f in outbreaks if f.data["phase"] == "backward" and f.step == step]
        index, moments = next(iter(testimony.bad_gradients.items()))
        place = self._inventory.parameters.places[index]
        own = {"phase": "backward", "where": place.layer.name, "micro_batch": None}
        own |= {"mode": "train", "seen_in": place.name, "signal": "weight_grad"}
        seen = harmless[0].data if harmless else own | {"flags": moments.flags}
        rest = [fact for fact in outbreaks if fact not in harmless]
        return [*rest, Fact("nonfinite", step, seen | {"harm": "gradient"})]

    def before_replay(self, fact: Fact) -> Seen:
        testimony = self._witness.steps.get(fact.step, Testimony())
        seen = fact.data | {"rank": self._journal.rank}
        culprits = testimony.culprits()
        if seen.get("signal") == "weight_grad" and culprits and not seen.get("opaque"):
            seen |= self._born_in_gradient(culprits[0], testimony)
        if (way := self._way_in(seen, testimony, bool(culprits))) is not None:
            about = {key: seen[key] for key in ("flags", "harm", "mode", "rank", "bad", "size")}
            phase = "backward" if seen["harm"] == "gradient" else seen["phase"]
            return about | {"claim": "received", "way": way, "phase": phase, "where": ""}
        is_unsure = self._may_have_come(seen, testimony)
        return seen | {"claim": "unsure" if is_unsure else "own", "position": self._position(seen)}

    def after_replay(self, seen: Seen) -> Seen:
        """A replay that was refused shows where the model's own code calls a collective."""
        refusal = seen.get("not_replayed", "")
        if seen["claim"] != "own" or not refusal.startswith(COMMUNICATES):
            return seen
        layer = refusal.removeprefix(COMMUNICATES).removeprefix(", in ")
        is_sooner = seen["position"] < self._position({"phase": "forward", "where": layer})
        return seen if is_sooner else seen | {"claim": "unsure"}

    def _born_in_gradient(self, index: int, testimony: Testimony) -> Seen:
        """Reduced gradients are read when backward is over, too late to tell where it was."""
        place = self._inventory.parameters.places[index]
        found: Seen = {"where": place.layer.name, "seen_in": place.name, "outside": False}
        if (moments := testimony.bad_gradients.get(index)) is not None:
            found |= {"bad": moments.nans + moments.infs, "size": moments.size}
        return found

    def _way_in(self, seen: Seen, testimony: Testimony, has_culprit: bool) -> str | None:
        """Return how it came from another rank, if it surely did."""
        if seen["harm"] is None:
            return None
        if seen["harm"] == "gradient" and testimony.saw_gradients and not has_culprit:
            return "in the reduced gradients"
        if seen["phase"] == "forward" and testimony.bad_gathered:
            shards = self._inventory.parameters.tensors()
            if not measure_all(tuple(shards[index] for index in testimony.bad_gathered)).flags:
                return "in a shard of the weights"
        index, stages = self._stage()
        if seen["phase"] == "input" and index > 0:
            return "from the stage before"
        if seen["phase"] == "backward" and seen.get("outside") and index < stages - 1:
            return "in the gradient from the next stage"
        return None

    def _may_have_come(self, seen: Seen, testimony: Testimony) -> bool:
        phase, signal = seen["phase"], seen.get("signal")
        if phase in ("input", "optimizer") or seen.get("bad_state"):
            return False
        if phase is None or signal == "weight_grad":
            return not testimony.saw_gradients
        split = parallel.split_layers(self._inventory)
        if phase == "backward":
            # Whether backward went through a split layer since the last gradient known to be sound.
            order = self._order("output_grad")
            since = order.get(seen["where"], 0)
            until = order.get(seen["seen_in"], len(order))
            return any(name not in order or since <= order[name] < until for name in split)
        if seen.get("outside"):
            return self._loss_gathers
        if signal == "buffer":  # DDP hands out the first rank's
            return self._journal.rank > 0 and bool(parallel.ddps(self._inventory))
        name, order = seen.get("seen_in"), self._order("output")
        module = next((one.module for one in self._inventory.layers if one.name == name), None)
        if name in split:  # only a linear layer that is split by columns takes nothing from others
            is_by_columns = isinstance(module, nn.Linear) and split[name].placements[-1].is_shard(0)
            return not (is_by_columns and signal == "output")
        if signal == "output" and self._journal.is_sharded and not self._knows_loss:
            # Nobody looked at the weights that were gathered for it.
            return module is not None and any(True for _ in module.parameters(recurse=False))
        hides_one = any(is_within(one, seen["where"]) and one not in order for one in split)
        return hides_one or (signal == "output" and isinstance(module, nn.SyncBatchNorm))

    def _stage(self) -> tuple[int, int]:
        return parallel.stage_of(self._inventory) or (0, 1)

    def _position(self, seen: Seen) -> list[int]:
        """Ranks that run the same model in step can compare these."""
        signal = seen.get("signal")
        order = self._order("output_grad" if seen["phase"] == "backward" else "output")
        name = seen["where"] if signal in (None, "buffer") else seen["seen_in"]
        at = order.get(name, len(order))
        if seen.get("outside"):
            at = -1 if seen["phase"] == "backward" else len(order)
        # What enters a module is there before its output.
        return [seen.get("micro_batch") or 0, _PHASES.index(seen["phase"]), at, signal != "input"]

    def _order(self, signal: str) -> dict[str, int]:
        """Return the place of each module among those that have shown `signal` in this step."""
        rows = np.frombuffer(self._journal.open_rows(), ROW)["series"].tolist()
        series = (self._journal.series[index] for index in rows)
        names = dict.fromkeys(
            one.name for one in series if (one.signal, one.mode) == (signal, "train")
        )
        return {name: place for place, name in enumerate(names)}
