import dataclasses
import json
import sys
from collections import defaultdict
from types import SimpleNamespace

import forked
import pytest
from torch.autograd import DeviceType

from tensorvitals.analysis.performance import profiles
from tensorvitals.analysis.performance.timeline import merged_timeline
from tensorvitals.profiling import events, perfetto, times
from tensorvitals.store import RunReader

SCRIPT = """
import sys, time, torch, tensorvitals
from torch import distributed, nn
rank = int(sys.argv[1])
distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
layers[1].register_forward_hook(lambda *_: time.sleep(0.1 * rank))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with tensorvitals.watch(model, optimizer, name="job", rules=[]) as run:
    run.profile("2-4")
    if rank == 0:
        run.profile("7-7")
    for step in range(9):
        with torch.profiler.record_function('a "quoted" span'):
            model(torch.ones(2, 8)).sum().backward()
        optimizer.step()
distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    ranks = [
        forked.Popen([sys.executable, "-c", SCRIPT, rank, f"file://{folder}/store"], cwd=folder)
        for rank in "01"
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return RunReader(folder / "vitals" / "job")


def spans_of(timeline):
    return [event for event in json.loads(timeline)["traceEvents"] if event["ph"] == "X"]


def test_the_latest_leaves_out_a_rank_whose_profile_is_older(reader):
    summary = profiles.summarize(reader)
    assert [(one.rank, one.first_step) for one in summary.ranks] == [(0, 7)]
    assert (summary.missing_ranks, summary.steps_since) == ([1], 1)


def test_a_layer_that_is_slow_on_one_rank_is_named_with_it(reader, monkeypatch):
    both = reader.profiles()[:2]
    monkeypatch.setattr(reader, "profiles", lambda: both)
    slow = profiles.summarize(reader).slow_layer
    assert (slow.name, slow.rank) == ("1", 1)


def test_ranks_are_aligned_by_their_collectives_whatever_their_clocks_say(reader):
    first, second, alone = reader.profiles()
    merged = merged_timeline([first, dataclasses.replace(second, started=second.started + 60)])
    ends = defaultdict(list)
    for span in spans_of(merged):
        if span["name"] == "gloo:all_reduce":
            ends[span["pid"]].append(span["ts"] + span["dur"])
    assert min(abs(a - b) for a, b in zip(ends[1], ends[2], strict=True)) < 50_000
    assert b"rank 1 (aligned by collectives)" in merged
    apart = merged_timeline([alone, dataclasses.replace(second, started=alone.started + 60)])
    assert b"rank 1 (aligned by wall clock)" in apart
    assert 60e6 <= min(span["ts"] for span in spans_of(apart) if span["pid"] == 2) < 70e6


def test_spans_nest_on_each_track_as_the_format_demands(reader):
    spans = spans_of(merged_timeline(reader.profiles()[:2]))
    assert {"step 2", "(model)", "1", 'a "quoted" span'} <= {span["name"] for span in spans}
    tracks = defaultdict(list)
    for span in spans:
        start, ends = round(span["ts"] * 1000), tracks[span["pid"], span["tid"]]
        while ends and ends[-1] <= start:
            ends.pop()
        ends.append(start + round(span["dur"] * 1000))
        assert ends == sorted(ends, reverse=True)
        assert start >= 0


def kineto(name, start, duration, **given):
    values = {"device_type": DeviceType.CPU, "device_resource_id": 1, "device_index": 0}
    values |= {"correlation_id": start, "linked_correlation_id": 0, "is_user_annotation": False}
    values |= {"sequence_nr": -1, "start_thread_id": 1, "fwd_thread_id": 0, "name": name}
    values |= {"start_ns": start * 10**9, "duration_ns": duration * 10**9, **given}
    return SimpleNamespace(**{key: lambda value=value: value for key, value in values.items()})


def test_kernels_are_charged_to_the_module_that_launched_them_from_either_thread():
    gpu = {"device_type": DeviceType.CUDA, "device_resource_id": 7}
    autograd = {"device_resource_id": 2, "start_thread_id": 2}
    recorded = [
        kineto("tensorvitals/step/step 0", 1, 99),
        kineto("tensorvitals/module/fc", 2, 5),
        kineto("aten::mm", 3, 3, sequence_nr=5),
        kineto("cudaLaunchKernel", 4, 1, linked_correlation_id=3),
        kineto("[memory]", 5, 0, nbytes=512, device_type=DeviceType.CUDA),
        kineto("gemm", 8, 20, linked_correlation_id=3, **gpu),
        kineto("autograd::engine::evaluate_function: MmBackward0", 10, 8, **autograd),
        kineto("MmBackward0", 11, 6, sequence_nr=5, fwd_thread_id=1, **autograd),
        kineto("aten::mm", 12, 2, **autograd),
        kineto("gemm", 28, 40, linked_correlation_id=12, **gpu),
    ]
    timeline = events.convert(recorded, 0, 1)
    section = times.times(timeline, [{"name": "fc"}])
    (fc,) = section["modules"]
    assert (fc["forward_seconds"], fc["backward_seconds"], fc["forward_bytes"]) == (20, 40, 512)
    assert section["clock"] == "device"
    summary = {"total_seconds": 60, "streams": 1, "distinct_ops": 2, "executions": 3}
    assert section["summary"] == summary
    assert "cuda:0 stream 7" in json.dumps(perfetto.for_viewing(timeline))
