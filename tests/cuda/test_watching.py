"""Watching a model on a real GPU."""

import gc

import faulty
import pytest
import torch
from torch import nn
from training import (
    Training,
    Witness,
    assert_rows_match,
    assert_same_outcome,
    column,
    nan_backward,
    nan_forward,
    with_culprit,
    zero_at,
)

import tensorvitals as vitals

AUDITS = True

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(model, data=lambda t: torch.randn(6, 4), **arguments):
    return Training(lambda: model().cuda(), data=lambda t: data(t).cuda(), **arguments)


def normalised():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


@pytest.mark.parametrize("defer", [False, True])
def test_every_row_matches_float64_and_training_is_bit_identical(tmp_path, defer):
    bare = on_gpu(normalised).run(3).outcome()
    t = on_gpu(normalised)
    recording = t.record(dir=tmp_path, defer=defer)
    assert_same_outcome(t.outcome(), bare)
    assert_rows_match(recording, Witness(on_gpu(normalised)).rows)


@pytest.mark.parametrize(("defer", "op"), [(False, "div"), (True, None)])
def test_a_nan_is_blamed_on_its_module(tmp_path, defer, op):
    t = on_gpu(lambda: with_culprit(nan_forward), zero_at(2))
    [finding] = t.record(5, dir=tmp_path, defer=defer).findings
    assert (finding.step, finding.where, finding.op) == (2, "culprit", op)


def test_a_nan_in_a_routine_steps_backward_is_traced_before_the_update(tmp_path):
    t = on_gpu(lambda: with_culprit(nan_backward), zero_at(11))
    [finding] = t.record(12, dir=tmp_path, audit=False).findings
    assert (finding.step, finding.where) == (11, "culprit")
    assert finding.op is not None


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_only_the_one_copy_is_waited_for(tmp_path):
    """That wait is on an event of ours, which torch's debug mode lets pass."""
    model, x = normalised().cuda(), torch.randn(6, 4, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler()

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.log(loss=loss)

    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        step()  # compiles the kernels
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(20):
                step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert column(vitals.load(run.path).metrics("loss"), "step") == list(range(21))


def test_a_cuda_graph_can_be_captured_and_replayed_under_watch(tmp_path):
    model, x = nn.Linear(4, 4).cuda(), torch.randn(6, 4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with vitals.watch(model, dir=tmp_path), torch.no_grad():
        expected = model(x)
        with torch.cuda.graph(graph):
            result = model(x)
        graph.replay()
        assert torch.equal(result, expected)


@pytest.mark.parametrize("middle", [faulty.unit_length, lambda _, x: x.abs().sqrt()])
def test_a_replay_adds_at_most_a_quarter_to_the_peak_and_frees_it_all(middle, tmp_path):
    wide = nn.Linear(2, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 2)
    model = nn.Sequential(faulty.network(middle), *wide).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    memory = []
    gc.collect()
    gc.disable()
    torch.cuda.reset_peak_memory_stats()
    try:
        with faulty.watch(model, optimizer, dir=tmp_path, signals=["output", "weight_grad"]) as run:
            for step in range(faulty.BAD_STEP + 1):
                for batch in (faulty.batch(0), faulty.batch(step)):
                    model(batch.cuda()).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                memory.append((torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()))
    finally:
        gc.enable()
    (held_before, peak_before), (held, peak) = memory[-2:]
    assert (run.findings[0].micro_batch, run.findings[0].samples) == (1, [faulty.BAD_SAMPLE])
    assert held - held_before < 1 << 20
    assert peak <= 1.25 * peak_before
