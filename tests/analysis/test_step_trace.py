import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from recorded import start

import tensorvitals as vitals
from tensorvitals.analysis.performance import steps
from tensorvitals.analysis.report import build_report
from tensorvitals.cli.render.profile.steps import in_one_line, render
from tensorvitals.core.errors import ReadError
from tensorvitals.core.records import TIMING, pack_timing
from tensorvitals.core.utils import strict_json
from tensorvitals.store import RunReader

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "mindspore_profiler"
TRACE = """step_num,total,iteration_interval,fp_and_bp,tail
1,500000,0,300000,200000
2,1500000,1000000,300000,200000
3,3500000,3000000,300000,200000
-,2500000,2000000,300000,200000
"""
SUMMARY = {"total_time": 1500.0, "num_of_streams": 2, "num_of_ops": 7, "op_exe_times": 21}


def packed(parts, count=1000):
    return [
        pack_timing(step, 5, [parts[0], 0, 0, *parts[1:], 0], [np.nan, 7]) for step in range(count)
    ]


def trace(*ranks, count=1000):
    timings = (np.frombuffer(b"".join(packed(parts, count)), TIMING) for parts in ranks)
    return steps.StepTrace(dict(enumerate(timings)))


def advised(*ranks, **options):
    found = steps.advice(steps.summarize(trace(*ranks, **options)))
    return {one.kind: one.gain and round(one.gain, 2) for one in found}


def test_a_run_is_summed_up_without_its_first_step(tmp_path):
    writer = start(tmp_path, world_size=1)
    assert steps.summarize(steps.trace_of(RunReader(writer.path))) is None
    for timing in [*packed([0, 90, 0, 0], 1), *packed([0.1, 0.2, 0.3, 0.4])[1:]]:
        writer.add_timing(timing)
    writer.close(last_step=999)
    summary = steps.summarize(steps.trace_of(RunReader(writer.path)))
    (split,) = summary.ranks
    assert list(split.parts.values()) == pytest.approx([0.1, 0.2, 0.3, 0.4])
    assert [split.mean, split.median, split.p95] == pytest.approx([1, 1, 1])
    assert json.loads(strict_json.dumps(summary))["ranks"][0]["steps"] == 999
    assert build_report(writer.path).step_time == split
    assert "data 10% · forward 20% · backward 30% · tail 40%" in in_one_line(split).plain
    assert "400 ms  40%" in render(summary)[1].plain


def test_advice_comes_below_the_alarm_and_not_for_nothing():
    assert advised([0.001, 0.03, 0.06, 0.009]) == {}
    assert advised([0.015, 0.03, 0.05, 0.005]) == {"data_bound": 0.15}
    assert advised([0.015, 0.03, 0.05, 0.005], count=5) == {}
    assert advised([0, 0.02, 0.03, 0.05]) == {"heavy_tail": None}
    assert advised([0, 0.02, 0.02, 0.06], [0.05, 0.02, 0.02, 0.01]) == {"straggler": 0.5}


@pytest.mark.parametrize(("every", "gain"), [(16, [0.5]), (100, []), (400, [])])
def test_rare_long_waits_are_advised_on_if_they_recur_and_cost_much(every, gain):
    wait = 90 if every == 400 else 1.6
    rows = (packed([wait * (step % every == 1), 0.04, 0.05, 0.01], 1)[0] for step in range(1000))
    summary = steps.summarize(steps.StepTrace({0: np.frombuffer(b"".join(rows), TIMING)}))
    assert [round(one.gain, 2) for one in steps.advice(summary)] == gain


def test_the_csv_has_each_step_of_each_rank():
    file = io.StringIO()
    steps.write_csv(trace([1, 2, 3, 4], [1e-7, 2, 3, 5], count=2), file)
    rows = list(csv.DictReader(io.StringIO(file.getvalue())))
    assert [row["step"] + row["rank"] for row in rows] == ["00", "01", "10", "11"]
    assert [rows[1][name] for name in ("data", "memory", "device_memory")] == ["0.0000001", "", "7"]


@pytest.mark.parametrize(
    "saved",
    [
        TRACE.encode(),
        TRACE.replace(",", ";").replace("1000000", "1.000.000").encode("utf-16"),
        ("My run\n\n" + TRACE.upper()).replace("\n", "\r\n").encode(),
        (TRACE + "4,15").encode(),
    ],
)
def test_mindspores_folder_gives_the_same_summary(tmp_path, saved):
    (tmp_path / "step_trace_raw_3_detail_time.csv").write_bytes(saved)
    (tmp_path / "ascend_timeline_summary_3.json").write_text(json.dumps(SUMMARY))
    assert all(map(steps.is_mindspore, [tmp_path, *tmp_path.iterdir()]))
    summary = steps.summarize(steps.trace_of_mindspore(tmp_path))
    (split,) = summary.ranks
    assert split.rank == 3
    assert split.parts == pytest.approx({"data": 0.02, steps.JOINED: 0.003, "tail": 0.002})
    assert "1.5 s in ops · 2 streams · 7 distinct ops · 21 executions" in render(summary)[-1].plain


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("step_trace_raw_0.csv", "", "needs the columns"),
        ("step_trace_raw_0.csv", TRACE.replace("3000000", "soon"), "line 4: iteration_interval"),
        ("step_trace_raw_0.csv", TRACE.replace("3500000", "9"), "not the sum"),
        ("step_trace_raw_0.csv", TRACE.replace("\n3,", "\n2,"), "comes twice"),
        ("timeline_summary_0.json", "{", "not JSON"),
        ("timeline_summary_0.json", "[]", "needs total_time"),
        ("notes.txt", "", "has no step trace"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(ReadError, match=words):
        steps.trace_of_mindspore(tmp_path)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the samples")
def test_our_means_are_mindspores_own_averages():
    (file,) = SAMPLES.glob("*.csv")
    *_, averages = csv.DictReader(io.StringIO(file.read_text()))
    theirs = [int(averages[name]) / 1e8 for name in ("iteration_interval", "fp_and_bp", "tail")]
    summary = steps.summarize(steps.trace_of_mindspore(SAMPLES))
    assert list(summary.ranks[0].parts.values()) == pytest.approx(theirs, abs=1e-8)
    assert [one.kind for one in steps.advice(summary)] == ["data_bound"]


def test_a_run_from_before_rollouts_were_timed_has_its_four_parts():
    folder = Path(__file__).parents[1] / "fixtures" / "format-1"
    timings = vitals.load(folder).timings()
    assert timings.num_rows
    assert np.isnan(timings["rollout"]).all()
    split = steps.latest_breakdown(RunReader(folder), 0)
    assert list(split.parts) == ["data", "forward", "backward", "tail"]
    assert sum(split.parts.values()) == pytest.approx(split.mean)
