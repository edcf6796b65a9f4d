import functools

import pytest
import torch
from ranks.launching import Job

FAULTS = ("forward", "backward", "weight_grad")
STACKS = ("ddp", "fsdp", "tp")
OF_ANY_SIZE = [
    *(f"healthy-{stack}" for stack in (*STACKS, "ddp-2")),
    *(f"nan-{stack}-{fault}" for stack in STACKS for fault in FAULTS),
    *(f"nan-{stack}-shard" for stack in ("fsdp", "tp")),
    "nan-ddp-forward-first",  # the next scenario must not join this one's run
    "nan_through_collective",
    *(f"acting-{s}-{a}-forward" for s in ("ddp", "fsdp") for a in ("raise", "skip", "callback")),
    "acting-fsdp-skip-weight_grad",
    *(f"acting_alone-{how}" for how in ("absent", "leaves")),
    *(f"collectives-{stack}" for stack in ("ddp", "fsdp")),
    *(f"drift-{how}" for how in ("edit", "seeds", "unwrapped", "shards", "tp_seeds", "duplicate")),
    *(f"drift-{how}" for how in ("local_sgd", "averaged", "ensemble")),
    "batch_norm",
    *(f"nan-{play}-deferred" for play in ("ddp-forward", "fsdp-forward", "fsdp-shard")),
    "compiled",
    *(["compiled_inside"] if torch.__version__ >= "2.13" else []),
    "uneven",
    *(f"unrecorded-{fault}" for fault in ("forward", "backward")),
    "scaled",
    "stuck",
    "endless_replay",
    "live",
    "folders",
]
OF_SIZE = {
    2: [
        *(f"pipeline-{fault}" for fault in ("none", "forward", "backward")),
        "reduced_by_hand",
        *("experts-alike", "experts-apart", "noise"),
        *(f"tokens-{divisor}" for divisor in ("own", "global", "even")),
        "sequence_parallel",
        "constant_shard",
        "partly_recorded-tp",
        *(f"growing-{stack}" for stack in ("fsdp", "tp")),
        *(f"fsdp1-{parameters}" for parameters in ("flat", "original")),
    ],
    4: [
        *(play for s in ("hsdp", "fsdp_tp") for play in (f"healthy-{s}", f"nan-{s}-forward")),
        "partly_recorded-fsdp_tp",
    ],
}
# On two ranks these are a batch of their own, which only slow tests should read.
SLOW = {
    "healthy-ddp-2",
    *(f"nan-{stack}-backward" for stack in ("fsdp", "tp")),
    *(f"nan-tp-{fault}" for fault in ("weight_grad", "shard")),
    *(f"acting-fsdp-{action}-forward" for action in ("raise", "skip", "callback")),
    "collectives-fsdp",
    *(f"fsdp1-{parameters}" for parameters in ("flat", "original")),
    *(f"acting_alone-{how}" for how in ("absent", "leaves")),
    *(f"growing-{stack}" for stack in ("fsdp", "tp")),
    "compiled",
    "compiled_inside",
    "endless_replay",
    "nan-fsdp-weight_grad",
    "acting-ddp-callback-forward",
    "drift-tp_seeds",
    "drift-averaged",
    "pipeline-backward",
}


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    @functools.cache
    def job_of(size):
        names = OF_ANY_SIZE + OF_SIZE[size]
        slow = [name for name in names if size == 2 and name in SLOW]
        batches = [[name for name in names if name not in slow], slow]
        return Job(tmp_path_factory.mktemp("job"), size, batches)

    return job_of


@pytest.fixture(params=[2, pytest.param(4, marks=pytest.mark.slow)])
def job(jobs, request):
    return jobs(request.param)
