"""torch.compile, in each way that people apply it."""

import sys
from pathlib import Path

import forked
import pytest
import torch
from crossing import cross, slow
from exact import assert_stats_match
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from training import (
    Training,
    Witness,
    assert_rows_match,
    assert_same_outcome,
    assert_untouched,
    column,
    loss_of,
    rows_of,
)

import tensorvitals as vitals

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")

BLOCKS = ["blocks.0", "blocks.1", "blocks.2", "blocks.3"]
BAD_STEP, BAD_SAMPLE = 2, 1


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.fc, self.act, self.breaks = nn.Linear(4, 4), nn.ReLU(inplace=True), breaks

    def forward(self, x):
        hidden = self.act(self.fc(x))
        if self.breaks:
            torch._dynamo.graph_break()
        return x + hidden


class UnitLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.out = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.fc(x)
        return self.out(hidden / hidden.norm(dim=-1, keepdim=True))


class Model(nn.Module):
    def __init__(self, breaks=False, checkpointed=False):
        super().__init__()
        self.stem, self.checkpointed = UnitLength(), checkpointed
        self.blocks = nn.ModuleList(Block(breaks) for _ in BLOCKS)
        self.norm = nn.LayerNorm(4)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return {"features": self.norm(x) + x}


def wrapped(t, **options):
    return torch.compile(t.model, **options)


def in_place(t, **options):
    t.model.compile(**options)
    return t.model


def each_block(t, **options):
    for block in (t.model.stem, *t.model.blocks):
        block.compile(**options)
    return t.model


def each_block_wrapped(t, **options):
    for index, block in enumerate(t.model.blocks):
        t.model.blocks[index] = torch.compile(block, **options)
    return t.model


def each_forward(t, **options):
    for block in t.model.blocks:
        block.forward = torch.compile(block.forward, **options)
    return t.model


def whole_forward(t, **options):
    t.model.forward = torch.compile(t.model.forward, **options)
    return t.model


def as_function(t, **options):
    return torch.compile(lambda x: t.model(x), **options)


# With the layers whose outputs are seen.
WAYS = {
    wrapped: [""],
    in_place: [""],
    each_block: ["", "stem", *BLOCKS, "norm"],
    each_block_wrapped: ["", "stem", "stem.fc", "stem.out", *BLOCKS, "norm"],
    each_forward: ["", "stem", "stem.fc", "stem.out", *BLOCKS, "norm"],
    as_function: [],
}


def healthy(t):
    return torch.randn(3, 5, 4)


def with_silent_sample(t):
    x = healthy(t)
    x[BAD_SAMPLE] *= t.index != BAD_STEP
    return x


def skip_if_too_old(inside):
    if inside and torch.__version__ < "2.13":
        pytest.skip("inside_compiled needs a newer torch")


def train(
    way, watch=None, *, first="watch", data=healthy, backend="aot_eager", half=False, **model
):
    """Return the outcome, the number of graphs compiled, and the recording."""
    skip_if_too_old(inside=watch and watch.get("inside_compiled"))
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    t = Training(lambda: Model(**model), data=data)
    run = t.watch(**watch) if watch is not None and first == "watch" else None
    call = way(t, backend=counter, fullgraph=not model.get("breaks"))

    def loss():
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            return loss_of(call(t.batch()))

    t.loss = loss
    if watch is not None and first == "compile":
        run = t.watch(**watch)
    t.run(4)
    if run is not None:
        run.close()
    return t.outcome(), counter.frame_count, run and vitals.load(run.path)


def eager_rows(**model):
    def build():
        built = Model(**model)
        for block in built.blocks:
            block.act.inplace = False  # which plain hooks cannot see past
        return built

    return Witness(Training(build, data=healthy), 4).rows


@pytest.mark.one_in(9)
@cross(way=WAYS, first=["watch", "compile"])
def test_the_same_graphs_are_compiled_and_the_boundary_is_recorded(way, first):
    bare, graphs, _ = train(way)
    watched, watched_graphs, recording = train(way, {}, first=first)
    assert_same_outcome(watched, bare)
    assert watched_graphs == graphs

    seen = WAYS[way]
    state = ("weight", "weight_grad", "update")
    rows = {k: row for k, row in eager_rows().items() if k[3] in state or k[2] in seen}
    assert_rows_match(recording, rows)
    gaps = {gap["name"] for gap in recording.coverage if "compile" in gap["reason"]}
    assert "blocks.0.fc" in gaps
    assert gaps.isdisjoint(seen)


@pytest.mark.slow
@pytest.mark.parametrize("way", [wrapped, slow(in_place), slow(each_block), slow(as_function)])
def test_a_model_whose_graph_breaks_is_cut_where_it_was(way):
    bare, graphs, _ = train(way, breaks=True)
    watched, watched_graphs, recording = train(way, {}, breaks=True)
    assert_same_outcome(watched, bare)
    assert watched_graphs == graphs
    assert column(recording.stats("", signal="output"), "calls") == [1] * 4


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("way", [wrapped, each_block, as_function])
def test_on_request_every_layer_is_recorded_inside_the_graph(way, checkpointed):
    _, graphs, _ = train(way, checkpointed=checkpointed)
    _, watched_graphs, recording = train(way, {"inside_compiled": True}, checkpointed=checkpointed)
    assert watched_graphs == graphs
    assert_rows_match(recording, eager_rows())
    assert recording.coverage == []


@pytest.mark.parametrize("inside", [False, slow(True)])
def test_a_model_that_has_run_compiled_already_can_be_watched(inside):
    skip_if_too_old(inside)
    torch.compiler.reset()
    t = Training(Model, data=healthy)
    t.model = torch.compile(t.model, backend="aot_eager", fullgraph=True)
    recording = t.run().record(inside_compiled=inside)
    name = "blocks.0.fc" if inside else ""
    assert column(recording.stats(name, signal="output_grad"), "step") == [0, 1, 2]


def test_a_torch_that_cannot_record_inside_the_graph_is_refused_at_the_call(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__version__", "2.7.0+cpu")
    with pytest.raises(vitals.Error, match=r"inside_compiled=True needs torch 2\.13"):
        vitals.watch(Model(), dir=tmp_path / "runs", inside_compiled=True)
    assert not (tmp_path / "runs").exists()


def assert_blames_the_division(recording):
    [finding] = recording.findings
    assert (finding.step, finding.where, finding.op) == (BAD_STEP, "stem", "div")
    assert finding.samples == [BAD_SAMPLE]
    assert "hidden / hidden.norm" in finding.message


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("way", [wrapped, in_place, each_block, each_forward, whole_forward])
def test_eager_replay_finds_the_layer_and_op_inside_the_graph(way, inside):
    _, graphs, _ = train(way)
    _, watched_graphs, recording = train(way, {"inside_compiled": inside}, data=with_silent_sample)
    assert_blames_the_division(recording)
    assert watched_graphs == graphs


def test_inside_the_graph_the_layer_is_known_without_a_replay():
    watch = {"inside_compiled": True, "incidents": False}
    [finding] = train(wrapped, watch, data=with_silent_sample)[2].findings
    assert (finding.step, finding.where, finding.op) == (BAD_STEP, "stem", None)


@pytest.mark.slow
def test_a_nan_inside_a_compiled_function_is_not_laid_on_the_loss():
    [finding] = train(as_function, {}, data=with_silent_sample)[2].findings
    assert (finding.step, finding.op) == (BAD_STEP, None)
    assert "somewhere in the model or its loss" in finding.message


@pytest.mark.slow
@pytest.mark.parametrize(("way", "where"), [(wrapped, "the model"), (each_block, "stem")])
def test_with_no_replay_a_finding_says_that_it_cannot_see_inside(way, where):
    [finding] = train(way, {"defer": True}, data=with_silent_sample)[2].findings
    assert f"somewhere inside {where} (forward)" in finding.message
    assert "inside_compiled=True" in finding.advice


@pytest.mark.slow
def test_compiled_autograd_traces_nothing_of_ours():
    def step(t):
        t.optimizer.zero_grad()
        loss = t.loss().sqrt()
        with torch._dynamo.compiled_autograd._enable(
            torch.compile(backend="eager", fullgraph=True)
        ):
            loss.backward()
        t.optimizer.step()
        return loss

    torch.compiler.reset()
    recording = assert_untouched(model=Model, data=healthy, step=step)
    assert column(recording.stats("norm.bias", signal="weight_grad"), "step") == [0, 1, 2]
    assert "output_grad" in {gap["signal"] for gap in recording.coverage}


@pytest.mark.slow
def test_a_compiled_optimizer_still_ends_each_step():
    def compiled_step(t, **options):
        t.optimizer.step = torch.compile(t.optimizer.step, backend=options["backend"])
        return t.model

    bare, graphs, _ = train(compiled_step)
    watched, watched_graphs, recording = train(compiled_step, {})
    assert_same_outcome(watched, bare)
    assert watched_graphs == graphs
    assert column(recording.stats("norm.bias", signal="update"), "step") == [0, 1, 2, 3]


def test_closing_leaves_the_compiled_call_as_it_was():
    t = Training(Model, data=healthy)
    t.model.compile(backend="eager")
    before = t.model._compiled_call_impl, nn.Module.compile, torch._dynamo.OptimizedModule.__call__
    t.record()
    after = t.model._compiled_call_impl, nn.Module.compile, torch._dynamo.OptimizedModule.__call__
    assert after == before
    assert not any(module._forward_hooks for module in t.model.modules())


def test_an_exception_in_compiled_code_leaves_the_layers_watched():
    t = Training(Model, data=healthy)
    with t.watch() as run:
        with pytest.raises(RuntimeError):
            torch.compile(t.model, backend="eager")(torch.zeros(3, 5, 7))
        t.run(2)
    assert column(vitals.load(run.path).stats("stem.fc", signal="output"), "step") == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("way", [wrapped, each_block])
def test_inductor_gives_the_same_bits(way, half):
    bare, graphs, _ = train(way, backend="inductor", half=half)
    watched, watched_graphs, _ = train(way, {}, backend="inductor", half=half)
    assert_same_outcome(watched, bare)
    assert watched_graphs == graphs
    assert_blames_the_division(
        train(way, {}, backend="inductor", half=half, data=with_silent_sample)[2]
    )


@pytest.mark.slow
def test_inductor_keeps_every_tap_inside_the_graph():
    rows = rows_of(train(wrapped, {"inside_compiled": True}, backend="inductor")[2])
    expected = eager_rows()
    assert rows.keys() == expected.keys()
    for key, stats in expected.items():
        if key[3] == "weight" and not key[0]:
            assert_stats_match(rows[key], stats, key)
        assert rows[key]["rms"] == pytest.approx(stats["rms"], rel=1e-3), key


@pytest.mark.slow
def test_the_example_finds_its_sample():
    example = Path(__file__).parents[2] / "examples" / "compiled.py"
    forked.output_of([sys.executable, example])
    [finding] = [finding for finding in vitals.load().findings if finding.is_alarm]
    assert (finding.step, finding.where, finding.samples) == (12, "blocks.0", [7])
