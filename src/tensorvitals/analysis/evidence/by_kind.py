"""Lists the sources of evidence for each kind of finding.

Messages may be reworded, so the faults of one kind are told apart by a finding's other fields.
"""

from tensorvitals.analysis.evidence.derived import (
    expert_loads,
    gradient_ratio,
    quoted_gradient,
    slope,
    total_gradient,
    update_ratio,
)
from tensorvitals.analysis.evidence.result import Evidence, Source
from tensorvitals.analysis.evidence.rows import FAR
from tensorvitals.analysis.evidence.sources import (
    all_weights,
    if_cause,
    leak_map,
    losses,
    metrics,
    nonfinite_tensor,
    own_tensor,
    progress_measure,
    tensor,
    timings,
    together,
    with_roles,
)
from tensorvitals.core import metric_roles as roles
from tensorvitals.core import records
from tensorvitals.core.findings import Finding
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.rules.dead_units import FEEDS_DEAD_UNITS
from tensorvitals.rules.memory_growth import HOST_MEMORY
from tensorvitals.rules.not_updating import ROUNDED_AWAY, UNDONE
from tensorvitals.rules.underflow import BELOW_FLOAT16
from tensorvitals.store import RunSource

_LOSS = metrics(losses)
_LOSS_NEARBY = metrics(losses, is_near=True)
_GRADIENT = tensor("weight_grad", "rms")
_GRADIENT_NORM = metrics(with_roles(roles.gradient_norm), is_near=True)
_RATE = with_roles(roles.learning_rate)
_MEMORY = timings("device_memory", "memory")
_OUTPUT_GRAD_ZEROS = tensor("output_grad", "zeros", slot=0)
_WEIGHT = (all_weights("weight"), tensor("weight", "rms"))
_UPDATE = (all_weights("update"), tensor("update", "rms"))
# Each kind's sources, in order. A kind with none is judged on something that no series shows, such
# as an experiment or fingerprints, and its message gives that evidence.
SOURCES: dict[str, tuple[Source, ...]] = {
    "nonfinite": (
        nonfinite_tensor,
        metrics(losses, with_roles(roles.gradient_norm), is_near=True),
    ),
    "replica_drift": (),
    "duplicate_data": (),
    "state_not_loaded": (tensor("weight", "rms"), _LOSS_NEARBY),
    "bad_schedule": (metrics(_RATE),),
    "repeated_samples": (),
    "input_scale": (together(*(tensor("input", one) for one in ("rms", "min", "max"))),),
    "loss_misuse": (_LOSS,),
    "label_shift": (),  # these two point to the audit's example
    "unlearnable_token": (),
    "future_leak": (leak_map,),
    "sample_leak": (leak_map,),
    "padding_leak": (leak_map,),
    "stale_state": (),
    "precision_loss": (),
    "eval_mismatch": (),
    "stale_gradient": (_GRADIENT_NORM,),
    "gradient_misscaled": (_GRADIENT_NORM,),
    "not_optimized": (tensor("weight", "rms"),),
    "wrong_mode": (),
    "repeated_batch": (tensor("input", "mean"),),
    "expert_collapse": (expert_loads,),
    "embedding_collapse": (
        together(
            tensor(records.EMBEDDING_SIMILARITY, "mean", FAR),
            tensor(records.EMBEDDING_RANK, "mean", FAR),
        ),
    ),
    "attention_logits": (tensor(records.ATTENTION_MAX_LOGIT, "max", FAR),),
    "dead_units": (
        if_cause(FEEDS_DEAD_UNITS, together(_OUTPUT_GRAD_ZEROS, tensor("output", "mean", slot=0))),
        tensor("output", "zeros", slot=0),
    ),
    "saturated": (slope,),
    "exploding_gradient": (together(total_gradient, _GRADIENT), _GRADIENT_NORM),
    "update_size": (update_ratio, *_UPDATE),
    "activation_growth": (tensor("output", "rms", FAR),),
    "vanishing_gradient": (gradient_ratio, _GRADIENT),
    "underflow": (
        if_cause(BELOW_FLOAT16, _OUTPUT_GRAD_ZEROS),
        quoted_gradient,
        _GRADIENT,
        all_weights("weight_grad"),
    ),
    "kl_runaway": (metrics(with_roles(roles.update_kl, roles.reference_kl, roles.clip_fraction)),),
    "entropy_collapse": (metrics(with_roles(roles.policy_entropy, roles.reward)),),
    "reward_collapse": (metrics(progress_measure),),
    "zero_advantage": (metrics(with_roles(roles.zero_advantage_fraction, roles.reward)),),
    "no_gradient": (_GRADIENT, tensor("weight", "rms"), _GRADIENT_NORM, _LOSS),
    "not_updating": (
        if_cause(ROUNDED_AWAY, tensor("update", "zeros")),
        *(if_cause(UNDONE, source) for source in _WEIGHT),
        *_UPDATE,
        *_WEIGHT,
    ),
    "loss_spike": (_LOSS_NEARBY,),
    "divergence": (_LOSS,),
    "stall": (timings("total"),),
    "memory_growth": (if_cause(HOST_MEMORY, timings("memory")), _MEMORY),
    "out_of_memory": (_MEMORY,),
    "overfitting": (metrics(losses, with_roles(roles.validation_metric)),),
    "plateau": (metrics(progress_measure, _RATE),),
    "straggler": (timings(),),
    "data_bound": (timings("data", "between", "total"),),
    "slowdown": (together(timings("total"), timings()),),
    records.RECOVERY: (metrics(losses, lambda _: [records.RATE_FACTOR], is_near=True),),
}


@ignore_float_errors
def evidence_for(reader: RunSource, finding: Finding) -> Evidence:
    """Return the evidence from the first of its kind's sources that has any."""
    if finding.where in reader.compared_runs():  # its metrics lie among those of other runs
        return Evidence()
    found = (source(reader, finding) for source in SOURCES.get(finding.kind, (own_tensor,)))
    return next(filter(None, found), Evidence())
