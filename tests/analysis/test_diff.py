"""Two small runs that differ in one known way: diff names the step, the tensor and the cause."""

import math
from collections import OrderedDict

import numpy as np
import pytest
import torch
from recorded import SERIES, output_of, quick_rows, record, rows_of, start, tensor
from torch import nn

import tensorvitals as vitals
from tensorvitals.core.records import ROW, SIGNALS, MetricsRecord, SeriesKey
from tensorvitals.store import RunReader


def network(names=("embed", "hidden", "act", "drop", "head")):
    layers = nn.Embedding(5000, 4), nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.25), nn.Linear(8, 3)
    return nn.Sequential(OrderedDict(zip(names, layers, strict=True)))


@pytest.fixture
def train(tmp_path):
    def run(edit=None, *, at=0, steps=5, build=network, lr=0.1, bf16=False, scale=None, **options):
        """`edit(model, optimizer, x, y)` runs once, before step `at`."""
        torch.manual_seed(0)
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=bool(scale))
        with vitals.watch(model, optimizer, dir=tmp_path, rules=[], **options) as watched:
            for step in range(steps):
                torch.manual_seed(step)
                x, y = torch.randperm(1000)[:16] + 1000, torch.randint(3, (16,))
                if edit and step == at:
                    with torch.no_grad():
                        edit(model, optimizer, x, y)
                with torch.autocast("cpu", enabled=bf16):
                    loss = nn.functional.cross_entropy(model(x), y)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                watched.log(loss=loss, step_time=np.random.default_rng().random())
        return watched.path

    return run


def place(diff):
    return diff.first.step, diff.first.name, diff.first.signal, diff.cause


def flip_a_bit(model, *_):
    model.embed.weight.view(torch.int32)[7, 1] ^= 1


def next_token(model, optimizer, x, y):
    x[3] += 1


def swap_tokens(model, optimizer, x, y):
    x.copy_(x.flip(0))


def other_target(model, optimizer, x, y):
    y[0] = (y[0] + 1) % 3


def other_seed(*_):
    torch.manual_seed(99)


def other_rate(model, optimizer, *_):
    optimizer.param_groups[0]["lr"] = 0.2


def other_backward(model, *_):
    model.hidden.weight.register_hook(lambda gradient: gradient * 2)


def other_forward(model, *_):
    model.act.forward = torch.sigmoid


@pytest.mark.parametrize(
    ("change", "signal", "cause", "words"),
    [
        ({"batch": 1}, "metric", "data", "different input at step 1"),
        ({"batch": 1, "factor": 3}, "weight_grad", "data", "different input at step 1"),
        ({"mask": 1}, "weight_grad", "unknown", "1 output differs at step 1"),
        ({"factor": 3}, "weight_grad", "backward", "in backward"),
    ],
)
def test_a_tolerance_does_not_shift_the_blame_to_backward(tmp_path, change, signal, cause, words):
    def run(batch=0, mask=0, factor=1):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5), nn.Tanh(), nn.Linear(16, 1))
        model[0].weight.register_hook(lambda gradient: gradient * factor**step)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        with vitals.watch(model, optimizer, dir=tmp_path, rules=[], audit=False) as watched:
            for step in range(2):
                torch.manual_seed(batch * step)
                x = torch.rand(4096, 16) - 0.5
                torch.manual_seed(7 + mask * step)
                # The signs cancel, so the weights' gradients depend on the very batch.
                (model(x)[:, 0] * (-1) ** torch.arange(4096)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return watched.path

    diff = vitals.diff(run(), run(**change), rtol=0.3)
    assert (diff.first.step, diff.first.signal, diff.cause) == (1, signal, cause)
    assert words in diff.explanation[0]


def test_equal_runs_are_identical_and_say_in_how_much(train):
    a = train()
    diff = vitals.diff(a, vitals.load(train()))
    assert (diff.first, diff.verdict, diff.growth, diff.settings) == (None, "identical", [], [])
    assert diff.compared.tensors == vitals.load(a).stats(signal=SIGNALS).num_rows
    assert f"{diff.compared.tensors} tensors" in diff.summary
    assert [one.name for one in diff.metrics] == ["step_time"]


@pytest.mark.parametrize(
    ("edit", "at", "expected", "words"),
    [
        (flip_a_bit, 0, ("embed.weight", "weight", "weights"), "initial weights"),
        (flip_a_bit, 3, ("embed.weight", "weight", "optimizer"), "at step 2, or in code"),
        (next_token, 2, ("", "input", "data"), "a different input"),
        (swap_tokens, 2, ("", "input", "data"), "another order"),
        (other_target, 2, ("head", "output_grad", "data"), "targets"),
        (other_seed, 1, ("drop", "output", "forward"), "seed"),
        (other_forward, 1, ("act", "output", "forward"), "in forward"),
        (other_backward, 4, ("hidden.weight", "weight_grad", "backward"), "in backward"),
        (other_rate, 3, ("embed.weight", "update", "optimizer"), "optimizer/lr/0 is 0.1 and 0.2"),
    ],
)
def test_names_the_step_the_tensor_and_the_cause(train, edit, at, expected, words):
    diff = vitals.diff(train(), train(edit, at=at))
    assert (place(diff), diff.first.rank) == ((at, *expected), 0)
    assert words in str(diff)
    assert [point.step for point in diff.growth] == list(range(at, 5))


@pytest.mark.parametrize("edit", [next_token, swap_tokens])
def test_integers_compare_by_bits_under_any_tolerance(train, edit):
    assert place(vitals.diff(train(), train(edit, at=2), rtol=0.5)) == (2, "", "input", "data")


@pytest.mark.parametrize("dump", [None, True])
def test_autocast_shows_in_the_first_bfloat16_tensor_and_passes_a_tolerance(train, dump):
    a, b = train(dump=dump), train(bf16=True, dump=dump)
    diff = vitals.diff(a, b)
    assert place(diff) == (0, "hidden", "output", "forward")
    assert "float32 in A, bfloat16 in B" in str(diff)
    assert vitals.diff(a, b, rtol=0.5).verdict == "close"
    assert vitals.diff(a, b, atol=0.1).first is None
    assert place(vitals.diff(a, b, rtol=1e-5)) == place(diff)


def test_weights_of_another_dtype_are_said_to_be(train):
    diff = vitals.diff(train(), train(build=lambda: network().bfloat16()))
    assert place(diff) == (0, "embed.weight", "weight", "weights")
    assert "float32 in A, bfloat16 in B" in str(diff)


def test_dumps_give_the_number_of_values_that_differ_and_the_largest_gap(train):
    diff = vitals.diff(train(dump="0"), train(flip_a_bit, dump="0"))
    found = diff.first.elements
    assert (found.differing, found.count, found.index) == (1, 20000, (7, 1))
    assert 0 < found.largest == abs(found.a - found.b) < 1e-6


def test_another_memory_layout_is_not_called_other_values(train):
    def transpose(model, *_):
        model.embed.weight.data = model.embed.weight.t().contiguous().t()

    options = {"signals": ["weight", "output"]}
    diff = vitals.diff(train(**options), train(transpose, **options))
    assert (diff.first.evidence, diff.first_in_values) == ("fingerprint", None)
    assert "memory layout" in str(diff)
    diff = vitals.diff(train(dump=True, **options), train(transpose, dump=True, **options))
    assert diff.first is None
    assert "memory layout" in str(diff)


def test_another_loss_scale_is_no_divergence_and_hides_none(train):
    a = train(scale=4.0)
    for b in (train(scale=1024.0), train()):
        diff = vitals.diff(a, b)
        assert (diff.first, diff.verdict) == (None, "close")
        assert "loss scales" in str(diff)
    diff = vitals.diff(a, train(other_backward, at=2, scale=2.0))
    assert place(diff) == (2, "hidden.weight", "weight_grad", "backward")


def test_other_lengths_and_intervals_compare_the_steps_in_both(train):
    diff = vitals.diff(train(steps=9, every=2), train(steps=7, every=3))
    assert diff.first is None
    assert "A has steps 0–8 and B has steps 0–6" in str(diff)


def test_a_loss_that_parts_between_recorded_steps_comes_first(train):
    diff = vitals.diff(train(every=4), train(next_token, at=2, every=4))
    assert (diff.first.step, diff.first.signal, diff.cause) == (2, "metric", "unknown")
    assert diff.first_in_values.step == 4


def test_renamed_layers_match_by_position_type_and_shape(train):
    def renamed():
        return network(["e", "h", "a", "d", "out"])

    diff = vitals.diff(train(), train(other_seed, at=1, build=renamed))
    assert place(diff) == (1, "drop", "output", "forward")
    assert diff.renamed == {"embed": "e", "hidden": "h", "act": "a", "drop": "d", "head": "out"}
    assert diff.only_in_a == diff.only_in_b == []


def test_an_inserted_layer_shifts_no_partner_and_is_listed(train):
    def longer():
        layers = list(network())
        return nn.Sequential(layers[0], nn.Identity(), *layers[1:])

    diff = vitals.diff(train(build=lambda: nn.Sequential(*network())), train(build=longer))
    assert diff.first is None
    assert (diff.only_in_a, diff.only_in_b) == ([], ["1 output", "1 output_grad"])


def test_rename_matches_what_position_cannot(train):
    class Other(nn.Linear):
        pass

    def other():
        model = network(["embed", "hidden", "act", "drop", "out"])
        model.out.__class__ = Other
        return model

    a, b = train(), train(build=other)
    assert "head.weight weight" in vitals.diff(a, b).only_in_a
    diff = vitals.diff(a, b, rename={"head": "out"})
    assert (diff.verdict, diff.only_in_a, diff.renamed) == ("identical", [], {"head": "out"})
    with pytest.raises(vitals.Error, match="'out', which is not a layer"):
        vitals.diff(a, b, rename={"out": "head"})


def test_settings_that_differ_are_listed(train):
    a = train(config={"data": {"seed": 1}, "nan": math.nan})
    b = train(config={"data": {"seed": 2}, "nan": math.nan, "new": True}, lr=0.2)
    assert [(one.name, one.a, one.b) for one in vitals.diff(a, b).settings] == [
        ("config.data.seed", 1, 2),
        ("config.new", None, True),
        ("optimizer.lr", 0.1, 0.2),
    ]


def written(folder, name, steps, *, changes=(), rank=0, world_size=1, **options):
    """A run without torch, in which the tensors at `changes` (step, series) are doubled."""
    writer = start(folder, name, rank=rank, world_size=world_size, **options)
    for step in steps:
        values = [tensor(step, i) * (1 + ((step, i) in changes)) for i in range(len(SERIES))]
        writer.add_rows(rows_of(step, values))
        if step % 50 == 0:
            writer.flush()
    writer.close("finished", last_step=step)
    return writer.path


def test_the_first_rank_is_the_one_that_differs_earliest_in_the_step(tmp_path):
    for rank, changes in enumerate([[(2, 3)], [(2, 1), (2, 3)]]):
        a = written(tmp_path, "a", range(4), rank=rank, world_size=2, job="a")
        b = written(tmp_path, "b", range(4), rank=rank, world_size=2, job="b", changes=changes)
    assert RunReader(b).ranks() == [0, 1]
    first = vitals.diff(a, b).first
    assert (first.step, first.rank, first.name) == (2, 1, "stem")


def test_other_numbers_of_ranks_are_merged(tmp_path):
    def run(name, ranks, factor=1):
        for rank in range(ranks):
            series = [SeriesKey("stem", "output", 0, "train")]
            writer = start(tmp_path, name, series=series, rank=rank, world_size=ranks, job=name)
            for step in range(3):
                values = tensor(step, 0) * (factor if step == 2 else 1)
                writer.add_rows(rows_of(step, [np.split(values, ranks)[rank]]))
            writer.close("finished", last_step=2)
        return writer.path

    a = run("a", 1)
    assert vitals.diff(a, run("b", 2)).verdict == "close"
    first = vitals.diff(a, run("c", 4, factor=2)).first
    assert (first.step, first.rank, first.name) == (2, None, "stem")


def test_a_resumed_run_counts_as_it_went_on(tmp_path):
    a = written(tmp_path, "a", range(8))
    written(tmp_path, "b", range(6), changes=[(5, 1)])
    b = written(tmp_path, "b", range(4, 8), resume=True, step=4)
    assert vitals.diff(a, b).verdict == "identical"
    written(tmp_path, "b", range(6, 8), resume=True, step=6, changes=[(6, 0)])
    assert "B was resumed at this step" in str(vitals.diff(a, b))


@pytest.mark.slow
def test_merged_steps_compare_with_whole_ones_a_stretch_at_a_time(tmp_path, monkeypatch):
    steps = range(1500)
    a = written(tmp_path, "a", steps)
    b = written(tmp_path, "b", steps, disk_budget=200_000)
    c = written(tmp_path, "c", steps, disk_budget=200_000, changes=[(21, 1)])
    sizes, rows = [], RunReader.rows
    monkeypatch.setattr(
        RunReader, "rows", lambda *given: sizes.append(len(found := rows(*given))) or found
    )
    diff = vitals.diff(a, b)
    assert (diff.first, diff.compared.last_step) == (None, 1499)
    assert max(sizes) < len(steps) * len(SERIES)
    diff = vitals.diff(c, a)
    assert diff.first.step < 21 < diff.first.last_step
    assert (diff.first.name, diff.cause) == ("stem", "unknown")
    assert len(diff.growth) < 50


def test_the_step_that_a_crash_cut_short_is_no_difference(tmp_path):
    def run(name, calls, state):
        writer = start(tmp_path, name, world_size=1)
        record(writer, range(3))
        rows = np.frombuffer(rows_of(3, [np.arange(4.0 * calls)]), ROW).copy()
        rows["calls"] = calls
        writer.add_rows(rows.tobytes())
        writer.close(state, last_step=3)
        return writer.path

    assert vitals.diff(run("a", 2, "finished"), run("b", 1, "failed")).first is None


def test_rows_without_fingerprints_are_never_identical(tmp_path):
    writer = start(tmp_path, "a", world_size=1)
    writer.add_rows(quick_rows(0))
    writer.close("finished", last_step=0)
    assert vitals.diff(writer.path, writer.path).verdict == "close"


def logged(folder, name, **curves):
    writer = start(folder, name, world_size=1)
    for step, values in enumerate(zip(*curves.values(), strict=True)):
        writer.add_metrics(MetricsRecord(step, 0.0, tuple(curves), values))
    writer.close("finished", last_step=step)
    return writer.path


def test_metrics_alone_are_compared_with_another_tools_log(tmp_path):
    a = logged(tmp_path, "a", loss=[0.3, math.nan, 0.1], acc=[0.5, 0.6, 0.7])
    (tmp_path / "b.csv").write_text("step,loss,top1\n0,0.3,0.5\n1,nan,0.6\n2,0.1,0.71\n")
    diff = vitals.diff(a, tmp_path / "b.csv")
    assert (diff.verdict, diff.only_in_a, diff.only_in_b) == ("identical", ["acc"], ["top1"])
    assert "Only metrics" in str(diff)
    diff = vitals.diff(a, tmp_path / "b.csv", rename={"acc": "top1"})
    assert place(diff) == (2, "acc", "metric", "unknown")
    assert vitals.diff(a, tmp_path / "b.csv", rename={"acc": "top1"}, rtol=0.1).first is None


def test_runs_with_nothing_in_common_are_never_identical(tmp_path):
    a = logged(tmp_path, "a", **{"loss": [1.0], "system/cpu": [5.0]})
    b = logged(tmp_path, "b", **{"error": [1.0], "system/cpu": [5.0]})
    early, late = written(tmp_path, "c", range(3)), written(tmp_path, "d", range(5, 8), step=5)
    for diff in (vitals.diff(a, b), vitals.diff(early, late), vitals.diff(a, late)):
        assert (diff.first, diff.verdict) == (None, "incomparable")
        assert "identical" not in str(diff).lower()


@pytest.mark.parametrize(
    "options",
    [{"rtol": -1}, {"atol": math.nan}, {"rtol": "1"}, {"rename": ["a"]}, {"rename": {"a": 1}}],
)
def test_a_wrong_argument_is_refused(tmp_path, options):
    a = written(tmp_path, "a", range(2))
    with pytest.raises(vitals.Error, match=next(iter(options))):
        vitals.diff(a, a, **options)


def test_comparing_imports_no_torch(tmp_path):
    a, b = written(tmp_path, "a", range(3)), written(tmp_path, "b", range(3), changes=[(1, 1)])
    code = "import tensorvitals as v; print(v.diff(*sys.argv[1:]).cause, 'torch' in sys.modules)"
    assert output_of(code, a, b).split() == ["forward", "False"]
