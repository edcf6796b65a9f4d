"""Runs every experiment on one held call, inside the sandbox, and returns the facts."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tensorvitals.capture.hooks.hidden import count_users_pre_hooks
from tensorvitals.capture.model_index import named_layers
from tensorvitals.capture.supervision.targets import Supervision
from tensorvitals.core.checks import LEAK_MAP, checked, not_applicable, not_run
from tensorvitals.core.errors import ReplayError
from tensorvitals.core.records import Fact
from tensorvitals.debugging.audit import eval_mismatch, label_pairing, padding_leak, sample_leak
from tensorvitals.debugging.audit.future_leak import check_future
from tensorvitals.debugging.audit.precision_loss import check_precision
from tensorvitals.debugging.audit.samples import Samples
from tensorvitals.debugging.audit.stale_cache import check_caches
from tensorvitals.debugging.audit.stale_counter import check_counters
from tensorvitals.debugging.audit.stale_state import check_carried_state
from tensorvitals.debugging.audit.trial import (
    Deadline,
    NotApplicableError,
    Outcome,
    OutOfTimeError,
    Trial,
)
from tensorvitals.debugging.audit.variant import Variant
from tensorvitals.debugging.tracing.limits import ResourceLimitError
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.sandbox import Isolation, ModelError
from tensorvitals.debugging.tracing.snapshot import ForwardCall
from tensorvitals.torch_internals.distributed import copy_fsdp_casts

FAILED = "the experiment failed with"
OUT_OF_TIME = "the time for experiments was used up"
# The most forwards for a leak's map. A note may be of a healthy model, so it gets fewer.
_ALARM_GROUPS = 48
_NOTE_GROUPS = 8


@dataclass(frozen=True)
class HeldCall:
    """A real training call, and what its loss was given.

    Attributes:
        call: The call.
        supervision: Its targets, under a classification loss.
        regression_offset: How many places ahead in its input the targets of a regression lie.
    """

    call: ForwardCall
    supervision: Supervision | None = None
    regression_offset: int | None = None

    def samples(self, model: nn.Module, batch_dim: int) -> Samples:
        module = dict(named_layers(model))[self.call.layer]
        return Samples.of_call(module, self.call, self.supervision, batch_dim)


@dataclass(frozen=True)
class _Setup:
    trial: Trial
    batch: Samples
    previous: Samples | None
    regression_offset: int | None
    lacks_hooks: bool


# Each experiment, by the kind that it checks and its method. The likeliest faults come first.
EXPERIMENTS: dict[tuple[str, str], Callable[[_Setup], Outcome]] = {
    ("future_leak", "positions"): lambda s: check_future(s.trial, s.batch, s.regression_offset),
    ("sample_leak", "documents"): lambda s: sample_leak.check_documents(s.trial),
    ("sample_leak", "rows"): lambda s: sample_leak.check_rows(s.trial, s.batch),
    ("padding_leak", "inputs"): lambda s: padding_leak.check_padding(s.trial, s.batch, s.previous),
    ("eval_mismatch", "dropout"): lambda s: eval_mismatch.check_dropout(s.trial),
    ("stale_state", "carried"): lambda s: check_carried_state(s.trial, s.batch, s.previous),
    ("stale_state", "cached"): lambda s: check_caches(s.trial, s.previous),
    ("stale_state", "counters"): lambda s: check_counters(s.trial, s.batch, s.previous),
    ("precision_loss", "float32"): lambda s: check_precision(s.trial),
    ("eval_mismatch", "mode"): lambda s: eval_mismatch.check_eval_mode(s.trial),
    ("eval_mismatch", "no_grad"): lambda s: eval_mismatch.check_no_grad(s.trial),
}


def run_experiments(
    model: nn.Module,
    held: HeldCall,
    weights: Mapping[str, Tensor],
    previous: HeldCall | None,
    chosen: Collection[tuple[str, str]],
    batch_dim: int,
    step: int,
    seconds: float,
    isolation: Isolation,
) -> list[Fact]:
    """Run the `chosen` experiments. Those that did not fit in time or memory say so.

    They stop once they have used `seconds` of CPU time. `weights` replace the model's sharded ones.

    Raises:
        OutOfTimeError: That was before the first of them began.
    """
    deadline = Deadline(time.thread_time() + seconds)
    with ModelCopy(model, isolation, weights) as model_copy, torch.no_grad():
        for name, module in named_layers(model) if weights else ():
            copy_fsdp_casts(module, model_copy.modules[name])
        batch = held.samples(model, batch_dim)
        trial = Trial(model_copy, batch.few(), deadline)
        try:
            trial.baseline(Variant())
        except ModelError:  # an argument or the model's state depends on the number of rows
            trial = trial.on(batch)
        if not all(output.isfinite().all() for output in trial.baseline(Variant()).layers[:1]):
            raise ReplayError("its output is not finite")
        facts = []
        if (shift := label_pairing.find_shift(trial)) is not None:
            batch = label_pairing.paired(batch, shift)
            trial.samples = label_pairing.paired(trial.samples, shift)
            facts = label_pairing.offset_facts(batch.supervision, step)
        facts += label_pairing.copy_facts(trial, batch, step)
        before = previous.samples(model, batch_dim) if previous else None
        setup = _Setup(
            trial, batch, before, held.regression_offset, _lacks_hooks(model, model_copy)
        )
        outcomes: list[Outcome] = []
        for kind, method in chosen:
            deadline.has_grace = False
            facts += _run_one((kind, method), setup, step, outcomes)
        deadline.has_grace = False
        # Last, so that a map takes no time from an experiment.
        return [*facts, *_leak_maps(outcomes, step)]


def _run_one(
    key: tuple[str, str], setup: _Setup, step: int, outcomes: list[Outcome]
) -> Iterator[Fact]:
    kind, method = key
    try:
        outcome = EXPERIMENTS[key](setup)
    except NotApplicableError as error:
        yield not_applicable(kind, step, method, str(error))
    except OutOfTimeError:
        yield not_run(kind, step, method, OUT_OF_TIME)
    except (ModelError, ResourceLimitError) as error:
        yield not_applicable(kind, step, method, f"the experiment could not finish: {error}")
    except (ReplayError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the other experiments still run
        yield not_applicable(kind, step, method, f"{FAILED} {type(error).__name__}: {error}")
    else:
        outcomes.append(outcome)
        yield checked(kind, step, method, outcome.detail)
        if (deviation := outcome.deviation) and setup.lacks_hooks:
            evidence = (
                f"{deviation.evidence} Your forward pre-hooks did not run in this experiment."
            )
            deviation = replace(deviation, evidence=evidence, is_certain=False)
        if deviation:
            yield deviation.to_fact(step)


def _leak_maps(outcomes: list[Outcome], step: int) -> Iterator[Fact]:
    for _, deviation, measure in outcomes:
        if deviation is None or measure is None:
            continue
        try:
            data = measure(_ALARM_GROUPS if deviation.is_certain else _NOTE_GROUPS)
        except OutOfTimeError:
            data = {"reason": OUT_OF_TIME}
        except Exception as error:  # the leak is still reported
            data = {"reason": f"{FAILED} {type(error).__name__}: {error}"}
        yield Fact(LEAK_MAP, step, {"kind": deviation.kind, "where": deviation.where, **data})


def _lacks_hooks(model: nn.Module, model_copy: ModelCopy) -> bool:
    """Return whether the copy is without a pre-hook, which may be what supplies a mask."""
    return any(
        count_users_pre_hooks(module) > count_users_pre_hooks(model_copy.modules[name])
        for name, module in named_layers(model)
    )
