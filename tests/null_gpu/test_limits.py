"""What watching adds to a step on a GPU, in exact counts. `make test-cuda-sim` runs these."""

import functools
import gc

import pytest
import torch
from torch import nn

if not (torch.cuda.is_available() and torch.cuda.get_device_name() == "Null H100"):
    pytest.skip("needs the null GPU", allow_module_level=True)

from null_gpu import counts, workloads

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _free_the_device():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def square_layers(width=1024):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(4))).cuda()
    x = torch.empty(4096, width, device="cuda", dtype=torch.bfloat16)
    return workloads.Workload(model, lambda: model(x).sum())


def test_the_counts_agree_with_a_hand_count():
    training = counts.Training(square_layers())
    bare = [training.step() for _ in range(2)][-1]
    with training.watched(every=1, signals=["output"], incidents=False) as run:
        watched = [training.step(run) for _ in range(8)][-1]
    assert (bare.waits, watched.waits) == (0, 1)
    activations = 6 * 4096 * 1024 * 2  # the input, and the outputs of four layers and the model
    assert watched.bytes_read - bare.bytes_read == pytest.approx(activations, abs=1024)
    assert 5 <= watched.launches - bare.launches <= 15


# A quarter of the 8B model's layers has the same mix of work, in a quarter of the time.
@pytest.mark.parametrize(
    ("workload", "gigabytes"),
    [
        pytest.param(workloads.gpt2, 1.2, id="gpt2"),
        pytest.param(workloads.resnet50, 3, id="resnet50"),
        pytest.param(functools.partial(workloads.llama, 8), 7.5, id="llama"),
        pytest.param(functools.partial(workloads.lora, 8), 1, id="lora"),
        pytest.param(functools.partial(workloads.qlora, 8), 1, id="qlora"),
    ],
)
def test_default_watching_stays_within_its_limits(workload, gigabytes, capsys):
    result = counts.compare(workload())
    assert "tensorvitals" not in capsys.readouterr().err
    assert result.added.launches <= 0.05 * result.bare.launches
    assert result.added.waits <= 1.1
    assert result.added.bytes_read <= gigabytes * 1e9
    assert result.added_peak_bytes <= 256 * MIB
    assert result.period <= 64


def test_weights_offloaded_by_fsdp2_cost_one_wait():
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        workload = square_layers()
        mesh = init_device_mesh("cuda", (2,))
        for module in (*workload.model, workload.model):
            fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
        training = counts.Training(workload)
        bare = [training.step() for _ in range(2)][-1]
        with training.watched(every=1) as run:
            watched = [training.step(run) for _ in range(8)][-1]
    finally:
        dist.destroy_process_group()
    assert watched.waits - bare.waits <= 1
    assert watched.launches - bare.launches <= 40
