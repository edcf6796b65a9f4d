import random

import pytest
import torch
import torch.distributed as dist
from ranks.launching import HERE, finish, start_torchrun
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.performance import all_reduces, buckets
from tensorvitals.analysis.performance.profiles import latest
from tensorvitals.profiling import allreduce
from tensorvitals.store import RunReader


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchange")
    finish(start_torchrun(2, HERE / "exchanging.py", folder))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"), [("both", [0, 1]), ("alone", [1]), ("apart", [0, 1]), ("unused", [0, 1])]
)
def test_any_ranks_may_profile_at_any_steps_and_train_as_before(folder, name, ranks):
    for rank in range(2):
        profiled, bare = (torch.load(folder / f"{one}.{rank}.pt") for one in (name, "neither"))
        assert all(map(torch.equal, profiled, bare))

    profiles = RunReader(folder / name).profiles()
    assert sorted(profile.rank for profile in profiles) == ranks
    seen = all_reduces.read([(one.first_step, one.section("exchange")) for one in profiles])
    reordered, as_defined = [[9, 8], [7, 6, 5, 4, 3, 2, 1, 0]], [[*range(1, 10)], [0]]
    assert seen.present == (as_defined if name == "unused" else reordered)
    assert seen.exchanges_per_step == 1
    steps = {step for one in profiles for step in range(one.first_step, one.last_step + 1)}
    assert sum(burst.bytes for burst in seen.bursts) == len(steps) * 5 * 513 * 512 * 4
    summary = buckets.summarize(profiles, latency_ms=0.01)
    assert (summary.ranks, summary.backend) == (2, "gloo")
    assert summary.plan.present.exposed_seconds > 0


class Shuffled(nn.Module):
    """Uses its parameters in another order than it defines them."""

    def __init__(self, dtypes):
        super().__init__()
        rng = random.Random(0)
        self.weights = nn.ParameterList(
            torch.ones(rng.choice([10, 2**15, 2**17, 2**18]), dtype=rng.choice(dtypes))
            for _ in range(24)
        )
        self.weights[3].requires_grad_(False)
        self.order = rng.sample(range(24), 24)

    def forward(self, x):
        for index in self.order:
            x = x + self.weights[index].mean()
        return x


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # threads that wait for each other are slow on a busy machine
    yield
    torch.set_num_threads(threads)
    dist.destroy_process_group()


def probed(model, batch, events=list):
    probe = allreduce.AllReduceSection(model, [])
    probe.step_begins()
    probe.model_called(model, (), {})
    model(batch).sum().backward()
    probe.step_ends()
    section = probe.result(events())
    probe.close()
    return section


@pytest.mark.parametrize("cap", [None, 0.1, 1, 2.5, 25])
@pytest.mark.parametrize("dtypes", [[torch.float32], [torch.float32, torch.float64]])
@pytest.mark.parametrize("option", ["broadcast_buffers", "find_unused_parameters", "static_graph"])
def test_buckets_are_assigned_as_the_real_reducer_does(group, cap, dtypes, option):
    options = {} if option == "broadcast_buffers" else {option: True}
    model = nn.parallel.DistributedDataParallel(Shuffled(dtypes), bucket_cap_mb=cap, **options)
    trained = [id(one) for one in model.parameters() if one.requires_grad]
    real = []

    def note(_, bucket):
        real.append([trained.index(id(one)) for one in bucket.parameters()])
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    model.register_comm_hook(None, note)
    for _ in range(3):
        model(torch.ones(1)).sum().backward()
    real.clear()
    section = probed(model, torch.ones(1))

    seen = all_reduces.read([(0, section)])
    ours = seen.buckets(section["caps"])
    assert seen.present == real
    # Each dtype's last, unfilled bucket comes out of a hash table, in no set order.
    assert ours[: -len(dtypes)] == real[: -len(dtypes)]
    assert sorted(ours) == sorted(real)
    assert not any(one._post_accumulate_grad_hooks for one in model.parameters())


def test_on_cuda_events_time_the_gradients_and_kernels_the_all_reduces(group, monkeypatch):
    class Event:
        clock = iter(range(0, 100, 5))

        def __init__(self, enable_timing):
            self.at = None

        def record(self):
            self.at = next(self.clock)

        def synchronize(self):
            pass

        def elapsed_time(self, other):
            return other.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(nn.Parameter, "is_cuda", True, raising=False)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    kernel = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
    events = [
        {"name": name, "cat": cat, "ts": ts, "dur": dur, "args": {"External id": link}}
        for name, cat, ts, dur, link in [
            ("clock", "tensorvitals", 1000, 0, 1),
            ("nccl:all_reduce", "user_annotation", 1100, 5, 2),  # the user's own
            (allreduce._ACCUMULATION, "cpu_op", 1200, 50, 3),
            ("nccl:all_reduce", "user_annotation", 1210, 5, 4),
            (kernel, "kernel", 1220, 10, 2),
            (kernel, "kernel", 3000, 250, 4),
        ]
    ]
    (one,) = probed(model, torch.ones(2), lambda: events)["passes"]
    assert sorted(one["ready"]) == [0, 0.005]
    assert one["all_reduces"] == [pytest.approx({"start": 0.002, "seconds": 0.00025})]


CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_one_process_is_projected_from_a_given_link(tmp_path, device):
    model = nn.Sequential(nn.Linear(500, 500, bias=False), nn.Linear(500, 500, bias=False))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1)
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        run.profile(steps=2)
        for _ in range(5):
            model(torch.ones(500, device=device)).sum().backward()
            optimizer.step()
    profiles = latest(RunReader(run.path))

    assert buckets.summarize(profiles) is None
    assert "both a latency and a bandwidth" in buckets.summarize(profiles, ranks=4).why_unknown
    plan = buckets.summarize(profiles, ranks=4, latency_ms=1, bandwidth_gb_s=1).plan
    assert (plan.ranks, plan.is_projection) == (4, True)
    assert plan.present.exposed_seconds == pytest.approx(0.003 + 1.5 * 0.002)


def test_sparse_gradients_are_left_alone():
    assert probed(nn.Embedding(4, 2, sparse=True), torch.tensor([1])) is None
