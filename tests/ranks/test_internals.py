"""Pins the private parts of torch.distributed that we use, and how DeepSpeed is recognised."""

from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import tensorvitals as vitals
from tensorvitals.capture.model_index import ModelIndex
from tensorvitals.capture.settings import check_settings
from tensorvitals.torch_internals import distributed


@pytest.fixture
def store():
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield store
    dist.destroy_process_group()


def test_job_store_is_the_one_under_every_prefix(store):
    store.set("key", "value")
    assert distributed.job_store().get("key") == b"value"


def test_collectives_are_counted_and_a_private_group_is_not_torchs(store):
    before, groups = distributed.collectives_so_far(), dist.get_pg_count()
    distributed.private_group(store, "ours", 0, 1, 10).allreduce([torch.ones(1)]).wait()
    dist.all_reduce(torch.ones(1))
    assert (distributed.collectives_so_far(), dist.get_pg_count()) == (before + 1, groups)


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize(
    ("setting", "chosen"), [("absent,l", ["lo"]), ("=lo", ["lo"]), ("=l", []), ("^eth", [])]
)
def test_a_private_group_uses_the_interface_of_nccl(monkeypatch, setting, chosen):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting)
    create_device = Mock(wraps=dist.ProcessGroupGloo.create_device)
    monkeypatch.setattr(dist.ProcessGroupGloo, "create_device", create_device)
    group = distributed.private_group(dist.HashStore(), "votes", 0, 1, 7.0)
    group.allreduce([torch.ones(1)]).wait()
    assert group.options._timeout.total_seconds() == 7
    assert [call.kwargs["interface"] for call in create_device.call_args_list] == chosen


@pytest.mark.usefixtures("store")
def test_fsdp2_keeps_both_forms_of_a_tied_parameter():
    model, mesh = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), init_device_mesh("cpu", (1,))
    model[1].weight = model[0].weight
    fully_shard(model, mesh=mesh)
    records, shard = distributed.fsdp_parameters(model.modules()), model[0].weight
    record = records[id(model[0]), "weight"]
    assert records[id(model[1]), "weight"] is record
    assert distributed.unsharded(record) is None
    model.unshard()
    assert isinstance(shard, DTensor)
    assert distributed.sharded(record) is shard
    assert distributed.unsharded(record) is model[0].weight
    assert distributed.data_mesh(record) == mesh


@pytest.mark.usefixtures("store")
@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("keeps_parameters", [False, True])
def test_fsdp1_parameters_have_a_flat_shard(keeps_parameters):
    module = nn.Linear(2, 2)
    assert distributed.flat_shard(module.weight) is None
    model = FullyShardedDataParallel(module, device_id="cpu", use_orig_params=keeps_parameters)
    assert sum(distributed.flat_shard(weight).numel() for weight in model.parameters()) == 6


@pytest.mark.usefixtures("store")
def test_local_sgd_shows_in_ddps_hooks():
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    assert not distributed.uses_local_sgd(model)
    model.register_comm_hook(
        local_sgd.PostLocalSGDState(None, None, 1), local_sgd.post_localSGD_hook
    )
    assert distributed.uses_local_sgd(model)


@pytest.mark.usefixtures("store")
def test_deepspeeds_wrappers_are_looked_through_and_their_limits_told(tmp_path, capsys):
    class DeepSpeedEngine(nn.Module):
        __module__ = "deepspeed.runtime.engine"

        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, x):
            return self.module(x)

    class DeepSpeedOptimizer:
        __module__ = "deepspeed.runtime.base_optimizer"

    engine = DeepSpeedEngine(nn.Sequential(nn.Linear(2, 2)))
    with vitals.watch(engine, DeepSpeedOptimizer(), dir=tmp_path):
        for _ in range(3):
            engine(torch.ones(1, 2)).sum().backward()
    recording = vitals.load(tmp_path)
    assert recording.stats("0", signal="output")["step"].to_pylist() == [0, 1, 2]
    assert capsys.readouterr().err.count("DeepSpeed") == 1
    assert any("DeepSpeed" in gap["reason"] for gap in recording.coverage)


@pytest.mark.parametrize(("rank", "expected"), [(0, 2), (2, 1), (3, 0)])
def test_the_padding_of_a_zero_3_shard_is_not_measured(rank, expected, monkeypatch):
    """Five values over four ranks make partitions of two."""
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(dist, "get_rank", lambda group=None: rank)
    model = nn.Linear(5, 1, bias=False)
    model.weight.ds_numel = 5
    model.weight.ds_tensor = torch.ones(2)
    options = {"layers": None, "exclude": None, "signals": None, "attributes": (), "every": 1}
    settings = check_settings(
        **options, budget=0.02, batch_dim=0, inside_compiled=False, defer=False
    )
    shard, _ = ModelIndex(model, settings).parameters.tensors()
    assert shard.numel() == expected
