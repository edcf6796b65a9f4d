"""The files of a MindSpore dump and of its profiler."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from mutation import folder_of, mutants, on_disk, only_our_complaints, read_all, texts_like

import tensorvitals as vitals
from tensorvitals.analysis.importers.mindspore import ir, profiler

STEP = "rank_0/Net/0/0"
ARRAY = "Sqrt.Default_Sqrt-op0.0.0.17.output.0.DefaultFormat.npy"
RAW = "Default--Mul-op1_output_0_shape_2_1_Float32_DefaultFormat.bin"
TRACE = "step_trace_raw_0_detail_time.csv"
PARTS = ["iteration_interval", "fp_and_bp", "tail"]


def as_npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def as_csv(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


shapes = arrays.array_shapes(min_dims=0, min_side=0)
kinds = arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.boolean_dtypes()


@on_disk
@given(arrays.arrays(kinds, shapes), st.sampled_from("CF"))
def test_an_array_that_numpy_saved_comes_back(values, order):
    with folder_of({f"{STEP}/{ARRAY}": as_npy(values.copy(order))}) as folder:
        [tensor] = vitals.load(folder).tensors()
        assert (tensor.shape, tensor.dtype) == (values.shape, values.dtype.name)
        np.testing.assert_array_equal(tensor.value(), values)


@on_disk
@given(arrays.arrays("f4", arrays.array_shapes(min_dims=0), elements=st.integers(-999, 999)))
def test_statistics_are_those_of_the_array_that_they_describe(values):
    values = values.astype("f8")
    told = [values.max(), values.min(), values.mean(), np.sqrt((values**2).sum())]
    names = ["Op Type", "Op Name", "IO", "Slot", "Shape"]
    names += ["Max Value", "Min Value", "Avg Value", "L2Norm Value"]
    table = as_csv(names, ["Add", "Add-op0", "output", 0, values.shape, *map(float, told)])
    with folder_of({f"{STEP}/statistic.csv": table}) as folder:
        [row] = vitals.load(folder).stats().to_pylist()
    expected = [values.size, values.max(), values.min(), values.mean(), values.std()]
    found = [row[name] for name in ("count", "max", "min", "mean", "std")]
    assert found == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.tuples(st.lists(st.integers(0, 99), max_size=3), st.booleans()), max_size=9))
def test_a_graph_has_the_edges_that_were_written(calls):
    lines, names, expected = ["%para1_x: <Tensor>"], {"%para1_x": "x"}, {"x": []}
    for number, (choices, is_handed_on) in enumerate(calls):
        operands = [list(names)[choice % len(names)] for choice in choices]
        name = f"Default/Add-op{number}"
        lines += [f"%{number}(a) = Add({', '.join(operands)}) {{axis: (0)}}", f"  : ({name})"]
        expected[name], names[f"%{number}"] = [names[one] for one in operands], name
        if is_handed_on:
            lines.append(f"%{100 + number}(b) = Depend(%{number}, %para1_x)")
            names[f"%{100 + number}"] = name
    ops = ir.parse("\n".join(lines))
    assert {op.name: [one.name for one in op.inputs] for op in ops} == expected


@on_disk
@given(st.dictionaries(st.integers(0, 10**9), st.tuples(*[st.integers(0, 10**12)] * 3), min_size=1))
def test_a_step_trace_comes_back_in_seconds(steps):
    rows = [[step, sum(ticks), *ticks] for step, ticks in steps.items()]
    with folder_of({TRACE: as_csv(["step_num", "total", *PARTS], *rows)}) as folder:
        found = profiler.read(folder)[0][0]
    assert found["step"].tolist() == sorted(steps)
    for place, part in enumerate(["data", "forward", "tail"]):
        assert found[part] == pytest.approx([steps[step][place] / 1e8 for step in sorted(steps)])


DUMP = {
    f"{STEP}/{ARRAY}": as_npy(np.array([[1, np.nan]], "f4")),
    f"{STEP}/{RAW}": bytes(8),
    f"{STEP}/123.npy": as_npy(np.ones(2)),
    f"{STEP}/mapping.csv": b"123.npy,Neg.Default_Neg-op2.0.0.19.input.0.DefaultFormat.npy\n",
    f"{STEP}/statistic.csv": (
        b"Op Type,Op Name,Timestamp,IO,Slot,Data Type,Shape,Max Value,Min Value,Avg Value,Count,"
        b"NaN Count,Positive Inf Count,Zero Count,L2Norm Value\n"
        + 2
        * b'Div,Default_Div-op3,50,output,0,float32,"(2,3)",2.5,-1,0.5,6,2,0,1,4\n'
    ),
    "rank_0/graphs/ms_output_trace_code_graph_0.ir": (
        b"%para1_x: <Tensor[Float32], (2)>  :  IsWeight: false\n"
        b"%0(a) = PrimFunc_Sqrt(%para1_x)\n# Fullname with scope: (Default/Sqrt-op0)\n"
        b"# In file train.py:3, 4~9/  y = ops.sqrt(x)/\n%1(b) = MakeTuple(%0, %para1_x)\n"
        b"%2(c) = Mul(%1, %0)\n: (Default/Mul-op1)\n# In file net.py(7)/  y * y/\nReturn(%2)\n"
    ),
    "rank_0/execution_order/ms_execution_order_graph_0.csv": b"Order\nDefault/Sqrt-op0\n",
    "rank_0/execution_order/ms_global_execution_order_graph_0.csv": b"0\n1\n",
}


def read_dump(files):
    with folder_of(files) as folder:
        with only_our_complaints():
            read_all(folder)
        with only_our_complaints():
            vitals.load(folder).graph.to_dot()


def test_the_dump_that_is_spoilt_is_good_to_begin_with():
    with folder_of(DUMP) as folder:
        assert [finding.where for finding in read_all(folder)] == ["Default/Sqrt-op0"]
        assert len(vitals.load(folder).tensors()) == 5


@pytest.mark.parametrize("endings", [(ARRAY,), ("statistic.csv",), (".ir", "0.csv", "ing.csv")])
@on_disk
@given(data=st.data())
def test_a_dump_with_a_spoilt_file_is_read_or_refused(endings, data):
    name = data.draw(st.sampled_from([name for name in DUMP if name.endswith(endings)]))
    read_dump(DUMP | {name: data.draw(mutants(DUMP[name]))})


@on_disk
@given(st.sampled_from([ARRAY, RAW]), st.data())
def test_a_dump_with_a_spoilt_name_is_read_or_refused(name, data):
    spoilt = data.draw(texts_like(name)).replace("/", "").replace("\0", "").strip(".")[:80]
    contents = data.draw(st.sampled_from([DUMP[f"{STEP}/{name}"], b""]))
    read_dump(DUMP | {f"{STEP}/x{spoilt}": contents})


SUMMARY = {"total_time": 2.5, "num_of_streams": 1, "num_of_ops": 9, "op_exe_times": 90}
PROFILE = {
    TRACE: as_csv(["step_num", *PARTS], [1, 10, 200, 3], [2, 11, 201, 4], ["-", 10, 200, 3]),
    "timeline_summary_0.json": json.dumps(SUMMARY).encode(),
}


@on_disk
@given(st.sampled_from(list(PROFILE)), st.data())
def test_a_spoilt_profile_is_read_or_refused(name, data):
    with folder_of({name: data.draw(mutants(PROFILE[name]))}) as folder, only_our_complaints():
        profiler.read(folder)
