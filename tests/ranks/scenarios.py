"""What the ranks run: `scenarios.py FOLDER NAME[-ARGUMENT...]...`, under torchrun."""

import contextlib
import gc
import io
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from heap_tuning import freeze_heap
from mixtures import Mixture
from stacks import Block, Net, Training, fragile_net, whole
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import tensorvitals as vitals
from tensorvitals.capture import watcher
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.debugging.incidents import rank_vote

FAULT_STEP = 3


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def watch(folder, training, **options):
    return vitals.watch(training.model, training.optimizer, dir=folder, **options)


def healthy(folder, stack, micro_batches="1"):
    bare, watched = (Training(stack, micro_batches=int(micro_batches)) for _ in range(2))
    bare.keep_tensors()
    with watch(folder, watched) as run:
        for step in range(30):
            bare.step(step)
            run.log(loss=watched.step(step))
            with torch.no_grad():  # the same validation set on every rank
                watched.model(torch.arange(10).view(2, 5), torch.ones(5, 1))
    results = [(training.losses, training.weights()) for training in (bare, watched)]
    threads = [thread.name for thread in threading.enumerate() if "tensorvitals" in thread.name]
    hooks = sum(len(weight._backward_hooks or ()) for weight in watched.net.parameters())
    seen = {key: tensors for key, tensors in bare.seen.items() if key[0] in (0, 1, 29)}
    return {"results": results, "seen": seen, "stream": bare.stream, "left": (threads, hooks)}


def plant(training, fault, step):
    is_due = is_last() and step == FAULT_STEP
    if fault == "weight_grad":
        training.net.gain.fault = is_due
    elif fault == "shard" and is_due:
        with torch.no_grad():
            training.net.blocks[1].up.weight.to_local()[0, 0] = torch.nan
    elif fault != "shard":
        training.net.blocks[1].root.fault = fault if is_due else None


def nan(folder, stack, fault, how="all"):
    training = Training(stack)
    watches = how != "first" or dist.get_rank() == 0
    options = {"defer": True} if how == "deferred" else {}  # which is how a GPU is read
    with watch(folder, training, **options) if watches else contextlib.nullcontext() as run:
        for step in range(7):
            plant(training, fault, step)
            loss = torch.tensor(training.step(step))
            dist.all_reduce(loss)
            if watches:
                run.log(loss=loss)


def sharded_replay(folder, phase, *options):
    """Sample 2 of the last rank fails in a block that FSDP2 gathers."""

    def train(is_watched):
        model = fragile_net(phase)
        policy = MixedPrecisionPolicy(torch.bfloat16 if "mixed" in options else None)
        for module in (model[1], model):
            fully_shard(module, mp_policy=policy)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        settings = {"every": 16, "on_fault": "skip"} if "unread" in options else {}
        with contextlib.ExitStack() as stack:
            if is_watched:
                stack.enter_context(vitals.watch(model, optimizer, dir=folder, **settings))
            for step in range(FAULT_STEP + 1):
                before = [whole(weight) for weight in model.parameters()]
                x = torch.randn(6, 4, generator=torch.Generator().manual_seed(step))
                x[2] *= not (is_last() and step == FAULT_STEP)
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
        return before, [len(module._forward_hooks) for module in model.modules()]

    with mock.patch.object(watcher, "is_remote", return_value="device" in options):
        return {"bare": train(False), "watched": train(is_last() or "alone" not in options)}


class EndlessInReplay(nn.Module):
    def forward(self, x):
        while is_replaying():
            x = x.clone()
        return x / x.norm(dim=-1, keepdim=True)


def endless_replay(folder):
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=10))
    net = nn.Sequential(EndlessInReplay(), nn.Linear(4, 1))
    model = nn.parallel.DistributedDataParallel(net, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with vitals.watch(model, optimizer, dir=folder):
        for step in range(FAULT_STEP + 2):
            x = (torch.rand(2, 4) + dist.get_rank()) * (not is_last() or step != FAULT_STEP)
            model(x).sum().backward()
            optimizer.step()
    dist.destroy_process_group(group)


class Mixer(nn.Module):
    def forward(self, x):
        return x + all_reduce(x.mean(0, keepdim=True)) / 8


def nan_through_collective(folder):
    training = Training("ddp")
    training.net.blocks.append(Mixer())
    with watch(folder, training), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed.nn")
        for step in range(6):
            plant(training, "forward", step)
            training.step(step)


def acting(folder, stack, action, fault):
    def callback(finding):
        return "skip" if finding.where else "warn"

    training, raised = Training(stack), None
    with watch(folder, training, on_fault=callback if action == "callback" else action):
        for step in range(7):
            plant(training, fault, step)
            try:
                training.step(step)
            except vitals.FaultError as error:
                raised = step, str(error)
                break
    bare = Training(stack)
    for step in range(FAULT_STEP if raised else 7):
        if step != FAULT_STEP:
            bare.step(step)
    return {"raised": raised, "weights": [bare.weights(), training.weights()]}


def acting_alone(folder, how):
    """Only the first rank watches, or the last one stops watching."""
    rank_vote.MEETING_SECONDS = 0.5 if how == "absent" else 5.0
    training = Training("ddp")
    watches = how != "absent" or dist.get_rank() == 0
    run = watch(folder, training, on_fault="skip") if watches else None
    for step in range(6):
        training.step(step)
        if watches and (step == 5 or (step == 2 and is_last())):
            run.close()
    rank_vote.MEETING_SECONDS = 5.0
    return {"steps": len(training.losses)}


def collectives(folder, stack):
    """Gloo numbers every collective of a group, whoever starts it and from whichever thread."""
    counts, groups = {}, []
    make_group = dist.ProcessGroupGloo
    dist.ProcessGroupGloo = lambda *given: groups.append(make_group(*given)) or groups[-1]
    for how in ("bare", "warn", "skip"):
        training = Training(stack)
        known = list(dist.distributed_c10d._world.pg_map)
        before = sum(group._get_sequence_number_for_group() for group in known)
        with watch(folder, training, on_fault=how) if how != "bare" else contextlib.nullcontext():
            for step in range(6):
                plant(training, "forward", step)
                training.step(step)
        counts[how] = (
            sum(group._get_sequence_number_for_group() for group in known) - before,
            len(dist.distributed_c10d._world.pg_map) - len(known),
            [group._get_sequence_number_for_group() for group in groups],
        )
    dist.ProcessGroupGloo = make_group
    return {"counts": counts}


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor.data)
        tensor.data /= dist.get_world_size()


def drift(folder, how):
    """Ranks write to folders of their own, as hosts with no shared disk do."""
    stack = dict.fromkeys(["seeds", "unwrapped", "averaged", "ensemble"], "plain")
    stack |= {"shards": "fsdp", "tp_seeds": "tp"}
    training = Training(
        stack.get(how, "ddp"), seed=dist.get_rank() * (how in ("seeds", "ensemble"))
    )
    net = training.net
    if how == "shards":
        torch.manual_seed(0)
        nn.init.normal_(net.blocks[0].up.weight.to_local().detach(), std=0.1)
    elif how == "tp_seeds":
        net.embed.weight.data += dist.get_rank() / 10
    elif how == "duplicate":
        training.stream = 0
    # The model is given without its wrapper, which must be found all the same.
    host = folder / f"host-{dist.get_rank()}"
    with vitals.watch(net, training.optimizer, dir=host):
        for step in range(14):
            if how == "edit" and step == 6 and is_last():
                net.blocks[0].up.weight.data[3, 3] += 1e-6
            training.step(
                step,
                is_synchronised=how != "local_sgd",
                before_update=lambda: how == "seeds" and average(w.grad for w in net.parameters()),
            )
            if how in ("local_sgd", "averaged") and step % 5 == 4:
                average(net.parameters())


def batch_norm(folder):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    model, optimizer = nn.parallel.DistributedDataParallel(net), torch.optim.SGD(net.parameters())
    torch.manual_seed(dist.get_rank())
    with vitals.watch(model, optimizer, dir=folder):
        for _ in range(12):
            optimizer.zero_grad()
            model(torch.randn(16, 8)).square().mean().backward()
            optimizer.step()
    return {"mean": net[1].running_mean}


def compiled(folder):
    training = Training("ddp")
    training.model = torch.compile(training.model, backend="eager")
    with watch(folder, training):
        for step in range(6):
            plant(training, "forward", step)
            training.step(step)


def compiled_inside(folder):
    """With buckets so small that DDP would have the graph cut."""
    net = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    ddp = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.01)
    model, optimizer = torch.compile(ddp, backend="aot_eager"), torch.optim.SGD(net.parameters())
    with vitals.watch(model, optimizer, dir=folder, inside_compiled=True):
        for _ in range(3):
            model(torch.randn(4, 64) + dist.get_rank()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return {"optimize_ddp": torch._dynamo.config.optimize_ddp}


def uneven(folder):
    training = Training("ddp")
    with watch(folder, training, on_fault="skip"):
        for epoch in range(3):
            with training.model.join():
                for step in range(6 + is_last()):
                    training.step(10 * epoch + step)


def unrecorded(folder, fault):
    training = Training("ddp")
    with watch(folder, training, every=FAULT_STEP + 2):
        for step in range(8):
            plant(training, fault, step)
            training.step(step)


def scaled(folder):
    """The scale starts so high that the first steps overflow, which is routine."""
    training, scaler = Training("ddp"), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    torch.manual_seed(dist.get_rank())
    with watch(folder, training, on_fault="raise"):
        for _ in range(16):
            training.optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = training.model(torch.randint(8, (6, 5)), torch.ones(5, 1)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(training.optimizer)
            scaler.update()
    return {"scale": scaler.get_scale()}


def stuck(folder):
    training = Training("fsdp")
    training.optimizer.param_groups[0]["lr"] = 0
    with watch(folder, training):
        for step in range(25):
            training.step(step)


def live(folder):
    """Train until the first rank has been told, which stops them all."""
    training = Training("ddp")
    training.stream = 0
    with watch(folder, training, on_fault={"duplicate_data": "raise"}):
        try:
            for step in range(3000):
                training.step(step)
                time.sleep(0.02)
        except vitals.FaultError:
            return {"stopped_at": step}
    return {"stopped_at": None}


def folders(folder):
    def record(steps, **options):
        with vitals.start(dir=folder, **options) as run:
            first_step = run.step
            for _ in range(steps):
                run.log(loss=1.0)
        return run.path.name, first_step

    time.sleep(0.1 * dist.get_rank())
    runs = [record(2), record(2), record(2, name="x"), record(3 + dist.get_rank(), name="y")]
    dist.barrier()
    runs += [
        record(2, name="x"),
        record(2, name="y", resume=True),
        record(2, name="z", resume=True),
    ]
    if is_last():
        runs.append(record(2, name="alone"))
    return {"runs": runs}


def pipeline(folder, fault):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank = dist.get_rank()
    squares = []

    def train(watches):
        torch.manual_seed(0)
        part = Net().blocks[rank]
        stage = PipelineStage(part, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        optimizer = torch.optim.Adam(part.parameters(), lr=1e-2)
        with vitals.watch(part, optimizer, dir=folder) if watches else contextlib.nullcontext():
            for step in range(8):
                is_due = step == FAULT_STEP and rank == (fault == "backward")
                part.root.fault = fault if is_due and fault != "none" else None
                x = torch.randn(4, 16)
                optimizer.zero_grad()
                schedule.step(target=x) if rank else schedule.step(x)
                optimizer.step()
        squares.append(sum(weight.grad.square().sum().item() for weight in part.parameters()))
        return whole(part.up.weight)

    return {"weights": [train(False), train(True)], "squares": squares[-1]}


def tokens(folder, divisor):
    """Each rank has its own number of labels, unless they are "even"."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(dist.get_rank())
    with vitals.watch(model, optimizer, dir=folder, audit=False):
        for step in range(6):
            ids = torch.randint(12, (2, 33))
            length = 30 if divisor == "even" or (dist.get_rank() + step) % 2 else 4
            labels = ids[:, 1:].masked_fill(torch.arange(32) >= length, -100)
            count = torch.tensor(2.0 * length)
            if divisor == "global":
                dist.all_reduce(count)
            total = nn.functional.cross_entropy(model(ids[:, :-1]).mT, labels, reduction="sum")
            optimizer.zero_grad()
            (total / count).backward()
            optimizer.step()
        dist.barrier()


def reduced_by_hand(folder):
    training = Training("plain")

    def reduce():
        for weight in training.net.parameters():
            dist.all_reduce(weight.grad)

    with watch(folder, training):
        for step in range(2):
            training.step(step, before_update=reduce)


def sequence_parallel(folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(4))
    mesh = init_device_mesh("cpu", (2,))
    parallelize_module(model, mesh, {"0": SequenceParallel(use_local_output=True)})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with vitals.watch(model, optimizer, dir=folder):
        for _ in range(2):
            model(torch.randn(2, 3, 4) ** (1 + dist.get_rank())).exp().sum().backward()
            optimizer.step()
            optimizer.zero_grad()


def partly_recorded(folder, stack):
    """The gradients that the ranks hold copies of have no rows."""
    training = Training(stack)
    with watch(folder, training, layers="blocks.0.up"):
        training.step(0)
    return {"gradients": [whole(weight.grad) for weight in training.net.parameters()]}


def constant_shard(folder):
    training = Training("tp")
    for weight in training.net.blocks[0].up.parameters():
        nn.init.zeros_(weight)
    with watch(folder, training):
        for step in range(2):
            training.step(step)


def growing(folder, stack):
    training = Training(stack)
    with watch(folder, training):
        training.step(0)
        added = Block()
        if stack == "fsdp":
            fully_shard(added, mesh=training.net.head.weight.device_mesh)
        else:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(added, training.net.blocks[0].up.weight.device_mesh, plan)
        training.net.blocks.append(added)
        training.optimizer.add_param_group({"params": added.parameters()})
        training.step(1)
    return {"gradients": {n: whole(w.grad) for n, w in training.net.named_parameters()}}


def fsdp1(folder, keeps_parameters):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    def train(watches):
        training = Training("plain")
        training.model = FullyShardedDataParallel(
            training.net,
            auto_wrap_policy=ModuleWrapPolicy([type(training.net.blocks[0])]),
            device_id=torch.device("cpu"),
            use_orig_params=keeps_parameters == "original",
        )
        training.optimizer = torch.optim.Adam(training.model.parameters(), lr=1e-2)
        with watch(folder, training) if watches else contextlib.nullcontext():
            for step in range(30):
                plant(training, "forward", FAULT_STEP + step - 26)
                training.step(step)
        return training.losses[:26]

    initial = [weight.detach() for weight in Training("plain").net.parameters()]
    return {"losses": [train(False), train(True)], "initial": initial}


def experts(folder, how):
    """Each rank's tokens go to one expert. If they are "apart", the ranks use half in all."""
    torch.manual_seed(0)
    mixture = Mixture(experts=4, layout="stacked")
    with torch.no_grad():
        mixture.w.bias[dist.get_rank() * (how == "apart")] = 20
    model = nn.parallel.DistributedDataParallel(mixture, init_sync=False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    torch.manual_seed(dist.get_rank())
    rules = [vitals.rules.ExpertCollapse(steps=2)]
    with vitals.watch(model, optimizer, dir=folder, rules=rules):
        for _ in range(6):
            model(torch.randn(100 + 200 * dist.get_rank(), 12)).square().mean().backward()
            optimizer.step()


def noise(folder):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2048, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    torch.manual_seed(dist.get_rank())
    with vitals.watch(model, optimizer, dir=folder, rules=[]):
        for _ in range(4):
            optimizer.zero_grad()
            for context in (model.no_sync, contextlib.nullcontext):
                with context():  # a sample's gradient has a mean of 1 and a variance of 64
                    model(1 + 8 * torch.randn(8, 2048)).mean().backward()
            optimizer.step()


def main(folder, *scenarios):
    dist.init_process_group("gloo")
    for scenario in scenarios:
        freeze_heap()
        name, *arguments = scenario.split("-")
        with (
            contextlib.redirect_stderr(io.StringIO()) as said,
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            result = globals()[name](Path(folder, scenario), *arguments) or {}
        warned = [str(w.message) for w in caught if "tensorvitals" in str(w.message)]
        result |= {"said": said.getvalue(), "warned": warned}
        torch.save(result, Path(folder, f"{scenario}.{dist.get_rank()}.pt"))
        dist.barrier()
    dist.destroy_process_group()
    gc.unfreeze()


if __name__ == "__main__":
    main(*sys.argv[1:])
