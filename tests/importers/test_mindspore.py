"""MindSpore dumps: small ones that are built here, and real ones where they are at hand."""

import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorvitals as vitals
from tensorvitals.analysis.importers.mindspore import arrays
from tensorvitals.cli import main
from tensorvitals.stats import reference

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the samples are not here")

SQRT, MUL = "Default/body-Cell/Sqrt-op0", "Default/head.0-Dense/Mul-op1"
IR = f"""
%para1_head.w: <Ref[Tensor[Float32]], (2)>  :  IsWeight: true
%para2_x: <Tensor[Float32], (2)>  :  IsWeight: false
subgraph @kernel_graph0() {{
  %0(a) = PrimFunc_Sqrt(%para2_x) primitive_attrs: {{list: (0)}}
      # Fullname with scope: ({SQRT})
      # In file train.py:3, 4~9/    y = ops.sqrt(x)/
      # In file /lib/site-packages/mindspore/ops/f.py:70, 1~2/    return op(x)/
  %1(b) = Load(%para1_head.w, UMonad[U])
      # Fullname with scope: (Default/Load-op0)
  %2(c) = UpdateState(UMonad[U], %1)
  %3(d) = Depend(%0, %2)
  %4(e) = Mul(%3, %1)
      # Fullname with scope: ({MUL})
      # In file train.py:31, 4~9/    return y * self.w/
  Return(%4)
      # Fullname with scope: (Default/Return-op0)
}}
"""
HEAD = "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,"
OLD = (
    f"{HEAD}Max Value,Min Value,Avg Value,Count,Negative Zero Count,Positive Zero Count,"
    "NaN Count,Negative Inf Count,Positive Inf Count,Zero Count\n"
    'Div,Default_Div-op0,0,0,5,output,0,24,float32,"(2,3)",2.5,-1,0.5,6,1,2,2,0,0,1\n'
)
NEW = (
    f"{HEAD}Max Value,Min Value,L2Norm Value\n"
    'Add,Default_Add-op0,0,0,4,output,0,16,float32,"(2,2)",2.5,-1,6,\n'
    'Div,Default_Div-op0,0,0,5,output,0,4,float32,"()",nan,nan,nan,\n'
)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def save(folder, op, name, time, values, io="output"):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{op}.{name}.0.0.{time}.{io}.0.DefaultFormat.npy"
    np.save(path, np.array(values, np.float32))
    return path


def dump(root, batches, rank=0, weights=None):
    home = root / f"rank_{rank}"
    write(home / "graphs/ms_output_trace_code_graph_0.ir", IR)
    for step, x in enumerate(batches):
        folder, y = home / f"Net/0/{step}", [math.sqrt(v) if v >= 0 else math.nan for v in x]
        save(folder, "Sqrt", "Default_body-Cell_Sqrt-op0", 1, y)
        save(folder, "Mul", "Mul-op1", 2, y)
        save(folder, "Parameter", "head_w", 3, weights[step] if weights else [1, 1])
        save(folder, "Parameter", "x", 4, x)
    return root


def test_tensors_have_full_names_in_the_order_of_execution(tmp_path):
    dump(tmp_path, [[1, 4], [9, 16]])
    dump(tmp_path, [[0, 0]], rank=1)
    save(tmp_path / "rank_0/Net/0/constants", "Parameter", "data-1", 0, 7)
    save(tmp_path / "rank_0/Net/1/1", "Neg", "Default--Neg-op9", 8, [-1])
    recording = vitals.load(tmp_path)
    assert [(t.name, t.signal) for t in recording.tensors(steps=1)] == [
        *[("data-1", "output"), ("x", "input"), (SQRT, "output"), (MUL, "output")],
        *[("Default/Neg-op9", "output"), ("head.w", "weight")],
    ]
    found = [(t.step, t.rank, t.shape, t.value().tolist()) for t in recording.tensors("Sqrt")]
    assert found == [(0, 0, (2,), [1, 2]), (0, 1, (2,), [0, 0]), (1, 0, (2,), [3, 4])]
    assert recording.stats(SQRT)["mean"].to_pylist() == [1.5, 0, 3.5]
    assert recording.sql("select max(max) as m from stats")["m"].to_pylist() == [16]
    assert [t.step for t in vitals.load(tmp_path / "rank_0/Net/0/1").tensors("Sqrt")] == [1]
    assert recording.findings == []
    save(tmp_path / "rank_0/Net/0/2", "Mul", "Mul-op1", 2, [1])
    assert recording.dumped_steps == [0, 1, 2]


def test_the_graph_skips_plumbing_and_has_the_users_lines(tmp_path):
    recording = vitals.load(dump(tmp_path, [[1, 4]]))
    (tensor,) = recording.tensors(source="train.py:3")
    assert (tensor.node.name, tensor.node.op, tensor.node.source) == (SQRT, "Sqrt", "train.py:3")
    assert [node.name for node in recording.graph[MUL].inputs] == [SQRT, "head.w"]
    assert [node.name for node in recording.graph["x"].downstream] == [SQRT, MUL]


def test_nan_is_blamed_once_on_its_producer_and_its_rank(tmp_path):
    dump(tmp_path, [[1, 4]] * 3)
    dump(tmp_path, [[1, 4], [1, -4], [-1, 4]], 1, [[1, 1], [1, math.nan], [1, math.nan]])
    (finding,) = vitals.check(tmp_path)
    assert (finding.kind, finding.step, finding.rank) == ("nonfinite", 1, 1)
    assert (finding.where, finding.source, finding.severity) == (SQRT, "train.py:3", "error")
    assert vitals.load(tmp_path).findings == [finding]


def test_nan_in_the_data_is_not_blamed_on_an_op_and_a_mask_on_nothing(tmp_path):
    (finding,) = vitals.check(dump(tmp_path / "a", [[math.nan, 1]]))
    assert (finding.phase, finding.op) == ("input", None)
    save(tmp_path / "b/rank_0/Net/0/0", "MaskedFill", "MaskedFill-op0", 1, [0, -math.inf])
    assert vitals.check(tmp_path / "b") == []


def test_old_bin_files_and_shortened_names(tmp_path):
    folder = tmp_path / "old/Net/device_2/iteration_3"
    folder.mkdir(parents=True)
    np.arange(6, dtype="f2").tofile(
        folder / "Default--a.b--Cast-op7_output_1_shape_2_3_kNumberTypeFloat16_FRACTAL_NZ.bin"
    )
    np.int32(5).tofile(folder / "global_step_output_0_shape_0_Int32_DefaultFormat.bin")
    cast, step = vitals.load(tmp_path / "old").tensors()
    assert (cast.name, cast.step, cast.rank, cast.slot) == ("Default/a.b/Cast-op7", 3, 2, 1)
    assert cast.value().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (step.name, step.signal, step.value().tolist()) == ("global_step", "weight", 5)

    file = save(tmp_path / "new/rank_0/Net/0/0", "Add", "Add-op3", 1, [1])
    write(file.with_name("mapping.csv"), f"8127.npy,{file.name}\n")
    file.rename(file.with_name("8127.npy"))
    assert [t.name for t in vitals.load(tmp_path / "new").tensors()] == ["Add-op3"]


@pytest.mark.parametrize(
    "change", [lambda data: data[:-1], lambda data: data + b"0", lambda _: b""]
)
def test_a_file_of_the_wrong_size_is_an_error_only_where_it_is_read(tmp_path, change):
    file = next(dump(tmp_path, [[1, 4]]).rglob("Mul.*"))
    file.write_bytes(change(file.read_bytes()))
    recording = vitals.load(tmp_path)
    (tensor,) = recording.tensors("Mul")
    assert recording.stats(SQRT).num_rows == 1
    for read in (tensor.value, recording.stats):
        with pytest.raises(vitals.Error, match=file.name):
            read()


def test_nothing_is_unpickled_and_selecting_opens_no_other_array(tmp_path, monkeypatch):
    np.save(next(dump(tmp_path, [[1, 4]]).rglob("Mul.*")), np.array([{}], object))
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, pytest.fail)
    opened, real = [], Path.open
    monkeypatch.setattr(Path, "open", lambda p, *a, **k: opened.append(p) or real(p, *a, **k))
    (tensor,) = vitals.load(tmp_path).tensors("Mul")
    assert [path.name[:3] for path in opened if path.suffix == ".npy"] == ["Mul"]
    with pytest.raises(vitals.Error, match="never loaded"):
        tensor.value()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8", "?"])
@pytest.mark.parametrize("size", [0, 3, 300_001])
def test_statistics_and_fingerprints_are_those_of_a_watched_tensor(dtype, size):
    values = (np.random.default_rng(0).normal(size=size) * 9).astype(dtype)
    if dtype[0] == "f" and size:
        values[:2] = math.nan, -math.inf
    ours, theirs = arrays.measure(values), reference.measure(torch.from_numpy(values))
    assert ours.fingerprint == theirs.fingerprint
    assert ours == pytest.approx(theirs)


@pytest.mark.parametrize("saved", [str, lambda text: text.replace("\n", "\r\n"), "Title\n".__add__])
def test_statistics_alone_in_both_layouts(tmp_path, saved):
    (old,) = vitals.load(write(tmp_path / "a/statistic.csv", saved(OLD))).stats().to_pylist()
    assert [old[k] for k in ("count", "min", "mean", "nans", "zeros")] == [6, -1, 0.5, 2, 1]
    recording = vitals.load(write(tmp_path / "b/statistic.csv", saved(NEW)).parent)
    assert recording.stats("*Add*")["rms"].to_pylist() == [3]
    assert [(t.shape, t.value()) for t in recording.tensors()] == [((2, 2), None), ((), None)]
    assert [finding.where for finding in recording.findings] == ["Default_Div-op0"]
    with pytest.raises(vitals.Error, match="no graph"):
        recording.graph  # noqa: B018


def not_covered(recording):
    return "\n".join(gap["reason"] for gap in recording.coverage)


def test_counts_that_statistics_lack_are_given_as_lower_bounds(tmp_path):
    assert "lower bounds" not in not_covered(vitals.load(write(tmp_path / "a/statistic.csv", OLD)))
    bad_input = NEW.replace('output,0,4,float32,"()"', 'input,0,24,float32,"(6,)"')
    recording = vitals.load(write(tmp_path / "b/statistic.csv", bad_input))
    assert "infs, nans, zeros, so the counts given are lower bounds" in not_covered(recording)
    assert "at least 1 of 6 values" in recording.findings[0].message


def test_a_statistic_that_may_be_cut_off_is_left_out(tmp_path):
    cut = NEW.replace("6,\n", "6.125\n").replace("nan,nan,nan,\n", "2.5,-1,6.1")
    recording = vitals.load(write(tmp_path / "statistic.csv", cut))
    assert np.isnan(recording.stats("*Div*")["rms"][0].as_py())
    assert "may be cut off" in not_covered(recording)


@pytest.mark.parametrize("change", [("2.5", "high"), ("Default_Add-op0", ""), ("Op Name", "")])
def test_a_bad_cell_is_an_error_with_its_line(tmp_path, change):
    with pytest.raises(vitals.Error, match=r"statistic\.csv, line [12]"):
        vitals.load(write(tmp_path / "statistic.csv", NEW.replace(*change))).stats()


def test_a_dump_is_one_run_to_ls_and_needs_no_torch(tmp_path, capsys):
    dump(dump(tmp_path / "dump", [[1, 4], [-1, 4]]), [[1, 4]], rank=1)
    with pytest.raises(SystemExit):
        main(["ls", str(tmp_path), "--json"])
    (run,) = json.loads(capsys.readouterr().out)
    assert (run["name"], run["last_step"], run["alarms"]) == ("dump", 1, 1)
    code = (
        "import sys; sys.modules['torch'] = None; from tensorvitals.cli import main\n"
        "import tensorvitals as v; v.load(sys.argv[1]).graph.to_csv()\n"
        "main(['report', sys.argv[1]])"
    )
    assert "born in" in subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)


@needs_samples
def test_the_nan_that_relu_hides_in_a_real_dump():
    (finding,) = vitals.check(SAMPLES / "mindspore_dump")
    assert (finding.kind, finding.step, finding.where) == ("nonfinite", 2, "Default/Log-op0")
    assert (finding.is_alarm, finding.source) == (True, "net.py:8")
    recording = vitals.load(SAMPLES / "mindspore_dump")
    (row,) = recording.stats("*/Conv2D-op0", signal="output", steps=2).to_pylist()
    assert (row["nans"], row["count"], round(row["max"], 6)) == (18, 64, 0.534885)
    assert len(recording.graph["Default/Log-op0"].downstream) == 5


@needs_samples
def test_a_real_file_of_statistics():
    recording = vitals.load(SAMPLES / "mindspore_statistic")
    assert len(recording.tensors()) == 15
    assert recording.stats("Default_Div-op0", signal="output")["max"].to_pylist() == [0.5]
