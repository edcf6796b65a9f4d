"""Detects checkpoints that were not loaded, tensors never filled, and resumes that lost state."""

import re
from collections.abc import Iterator
from typing import Any

from tensorvitals.core.findings import Finding
from tensorvitals.core.metric_roles import words_of
from tensorvitals.core.module_names import owner
from tensorvitals.core.records import FIRST_STEPS, Fact
from tensorvitals.core.utils.formatting import counted, first_few, module_label
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.loss_trend import SLOW, STALLED
from tensorvitals.rules.engine.rule import Rule, ignores_losses
from tensorvitals.rules.lost_state import Lost, lost_before_start, lost_in_resume

# Zeros are never right in a table that multiplies. In one that is added, they may switch it off.
_FACTORS = re.compile(r"(^|_)(inv_freqs?|freqs_cis|cos|sin|rope|rotary|cumprod)(_|$)")
_TABLE = re.compile(
    r"(^|_)(freqs|alibi|pe|causal|tril|position_ids|pos(ition(al)?)?_?(emb|enc)[a-z]*)(_|$)"
)
_WRITTEN_LATER = re.compile(
    r"cache|buffer|state|count|sum|mean|bias|running|queue|memory|ema|usage|load|mask|hist|offset"
    r"|delta|expert|class|token|workspace|scratch|dummy|te?mp|pad|zero"
)
_RANDOM = {"fixed", "fourier", "prior", "rand", "random", "reservoir", "target"}
_MIN_RENAMED = 4
_FROZEN_STEPS = 100
_MAX_BACKBONES = 2
_INIT_ADVICE = (
    "if it should be pretrained, print what load_state_dict returned, or load with strict=True. "
    "Under `tensorvitals run`, the load itself is checked."
)


class StateNotLoaded(Rule):
    """Reports state that should have been loaded or computed, and was not.

    That is a `load_state_dict` that matched little or nothing, a buffer that was never filled, a
    frozen part with its random initial values, or a resume that lost the weights, the optimizer's
    state, the schedule or its place in the data. A random frozen part is a warning only if it is a
    whole backbone of several layers, the script has a load that may have been meant for it, and the
    loss has fallen little after 100 steps.
    """

    kind = "state_not_loaded"

    def prepare(self) -> None:
        self._reported: set[object] = set()
        self._has_failed_load = False  # which explains any frozen part with initial values
        self._frozen: dict[str, Any] | None = None

    @ignores_losses
    def notice(self, fact: Fact) -> list[Finding]:
        if fact.kind == "state_loaded":
            found = [self._judge_load(fact.step, load) for load in fact.data["incomplete"]]
        elif fact.kind == "unfilled_buffers":
            found = [self._judge_buffers(fact.data)]
        elif fact.kind == "resume":
            step = fact.data["after"]["step"]
            found = [self._judge_resume(step, lost_in_resume(**fact.data))]
        elif fact.kind == FIRST_STEPS:
            found = [self._judge_resume(fact.data["step"], lost_before_start(fact.data))]
        else:
            return []
        new = []
        for finding in filter(None, found):
            if (key := (fact.kind, finding.where, finding.severity)) not in self._reported:
                self._reported.add(key)
                new.append(finding)
        self._has_failed_load |= fact.kind == "state_loaded" and any(f.is_alarm for f in new)
        return new

    def check(self, block: Block) -> Iterator[Finding]:
        for fact in block.facts:
            if fact.kind == "frozen_initial":
                self._frozen = fact.data
        frozen = self._frozen
        if frozen is not None and (block.is_last or frozen["steps"] >= _FROZEN_STEPS):
            self._frozen = None
            if not self._has_failed_load and (finding := self._judge_frozen(frozen, block)):
                yield finding

    def _judge_load(self, step: int, load: dict[str, Any]) -> Finding | None:
        matched = load["matched"]
        given = matched + load["unexpected"]
        if load["matched_later"] > matched:
            return None  # the script tried again, as with other names
        is_renamed = load["renamed"] >= max(_MIN_RENAMED, 3 * matched)
        # A checkpoint's last shard may hold only the head that the model no longer has.
        is_fault = is_renamed or not (matched or load["matched_earlier"])
        is_minor = (
            matched < min(load["unexpected"], load["missing"]) and not load["matched_earlier"]
        )
        if not (is_fault or is_minor or load["renamed"] >= max(_MIN_RENAMED, matched / 2)):
            return None
        example = f"The model has {load['first_missing']!r}"
        if load["first_unexpected"] is None:
            example += ", and the checkpoint is empty."
        else:
            example += f", and the checkpoint has {load['first_unexpected']!r}."
        # A checkpoint may be offered to each part in turn. But a wrapped copy was meant to take it.
        elsewhere = load.get("matched_elsewhere", 0)
        if elsewhere > load["unexpected"] / 2:
            is_fault = is_fault and not load["matched_earlier"] and load["differs_by_prefix"]
            example += f" Other modules took {counted(elsewhere, 'key')} of it."
        return self.finding(
            severity="warning" if is_fault else "note",
            step=step,
            where=load["where"],
            source=load["source"],
            message=f"load_state_dict matched {matched or 'none'} of {counted(given, 'key')}, in "
            f"{module_label(load['where'])}\n{counted(load['missing'], 'tensor')} kept the values "
            f"from before the call at {load['source']}. {example}",
            advice="rename the checkpoint's keys, as by removing 'module.' or '_orig_mod.', or "
            "load it into the right submodule. Check the missing_keys that the call returns.",
        )

    def _judge_buffers(self, data: dict[str, Any]) -> Finding | None:
        certain = []
        possible = []
        for buffer in data["buffers"]:
            name = buffer["name"].rpartition(".")[2].lower()
            # No checkpoint holds it, and nothing suggests that the model writes it.
            is_computed = not (buffer["is_persistent"] or _WRITTEN_LATER.search(name))
            collects = re.search("count|sum|delta|offset", name)
            is_factor = not collects and buffer["is_float"] and _FACTORS.search(name)
            is_table = is_factor or (not collects and _TABLE.search(name))
            is_garbage = buffer["peak"] and (is_computed or is_table)
            if is_garbage or (is_factor and not buffer["is_persistent"]):
                certain.append(buffer)
            elif is_table or (is_computed and buffer["is_float"]):
                possible.append(buffer)
        if not (buffers := certain or possible):
            return None
        first = buffers[0]
        holds = "are all zero"
        if first["peak"]:
            holds = f"look like uninitialized memory, the largest being {first['peak']:.2g}"
        others = first_few([buffer["name"] for buffer in buffers[1:]], 3)
        return self.finding(
            severity="warning" if certain else "note",
            step=data["since"],
            where=first["name"],
            message=f"The buffer {first['name']} was never filled\n"
            f"Its {first['values']:,} values {holds}, and the first steps did not write to it."
            + (
                ""
                if first["is_persistent"]
                else " It is not persistent, so no checkpoint holds it."
            )
            + (f" The same holds for {others}." if others else ""),
            advice="after to_empty() or building the model on the meta device, compute it again in "
            f"{module_label(owner(first['name']))}.",
        )

    def _judge_frozen(self, data: dict[str, Any], block: Block) -> Finding | None:
        parts = [part for part in data["parts"] if self.covers(part["where"])]
        # One random layer is a usual feature map. A network beside a trained one is its target.
        deep = [part for part in parts if part["layers"] > 1 and not part["has_peer"]]
        is_scattered = sum(part["matrices"] == 1 for part in parts) > 1 and not data["learned"]
        embeddings = [part for part in parts if part["is_embedding"] and not part["has_peer"]]
        if not (suspects := deep or (parts if is_scattered else embeddings)):
            return None
        part = suspects[0]
        loss = block.progress.loss
        is_slow = data["steps"] >= _FROZEN_STEPS and block.progress.state in (STALLED, SLOW)
        # Random features look just like a backbone that was not loaded, but nothing loads them.
        load = None if words_of(part["first"]) & _RANDOM else part.get("load")
        # Adapters divide their base into many parts, and are often tried on a random one.
        is_whole = len(data["parts"]) <= _MAX_BACKBONES
        is_fault = bool(deep) and part["may_feed"] and is_slow and bool(load) and is_whole
        matrices = part["matrices"] if deep else data["matrices"]
        evidence = f"{part['first']} is {part['initializer']}, as an initializer leaves it" + (
            f"; {matrices} frozen weight matrices look untrained." if matrices > 1 else "."
        )
        if is_fault:
            evidence += (
                f" The script loads weights at {load}, and the loss has only gone from "
                f"{loss.first:.3g} to {loss.level:.3g}."
            )
        return self.finding(
            severity="warning" if is_fault else "note",
            step=data["since"],
            where=part["where"],
            message=f"The frozen weights of {module_label(part['where'])} still have random "
            f"initial values\n{evidence}",
            advice=_INIT_ADVICE,
        )

    def _judge_resume(self, step: int, lost: list[Lost]) -> Finding | None:
        if not lost:
            return None
        is_certain = any(part.is_certain for part in lost)
        verb = "lost" if is_certain else "may have lost"
        headline = f"The resume at step {step} {verb} {_listed([part.what for part in lost])}"
        return self.finding(
            severity="warning" if is_certain else "note",
            step=step,
            where="",
            message="\n".join([headline, *(part.evidence for part in lost)]),
            advice=f"save and restore {_listed([part.advice for part in lost])}.",
        )


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
