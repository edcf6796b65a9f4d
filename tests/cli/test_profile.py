import csv
import json
import shutil
from pathlib import Path

import profiled
import pytest

import tensorvitals as vitals

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "mindspore_profiler"


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return profiled.record(tmp_path_factory.mktemp("profiled"))


def test_both_planted_causes_lead_the_screen(cli, slow):
    advice, rest = cli("profile", slow).split("\nSteps\n")
    assert profiled.SLOW_LAYER in advice
    assert "the code between steps" in advice
    assert "aten::addmm" in rest


def test_json_has_the_best_advice_first_and_each_part(cli, slow):
    found = json.loads(cli("profile", slow, "--json"), parse_constant=pytest.fail)
    gains = [one["gain"] for one in found["advice"] if one["gain"] is not None]
    assert len(gains) >= 2
    assert gains == sorted(gains, reverse=True)
    assert found["steps"]["ranks"][0]["parts"]["between"] >= profiled.WAIT
    assert found["costs"]["modules"][0]["forward_flops"] == 4 * 2 * 64 * 32 * 32
    assert found["problems"] == []


def test_files_are_written_and_replaced_only_by_force(cli, slow):
    cli("profile", slow, "--csv", "steps.csv", "--timeline", "trace.json")
    with Path("steps.csv").open() as file:
        totals = [float(row["total"]) for row in csv.DictReader(file)]
    assert totals == pytest.approx(vitals.load(slow).timings()["total"].to_pylist(), rel=1e-4)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::addmm" for event in events) == 3 * 4
    assert "--force" in cli("profile", slow, "--csv", "trace.json", status=2)
    assert "traceEvents" in Path("trace.json").read_text()
    cli("profile", slow, "--csv", "trace.json", "--force")
    assert Path("trace.json").read_text() == Path("steps.csv").read_text()


def test_a_refused_command_writes_neither_file(cli, slow):
    Path("old.csv").touch()
    assert "--force" in cli("profile", slow, "--csv", "old.csv", "--timeline", "new", status=2)
    assert "another" in cli("profile", slow, "--csv", "new", "--timeline", "new", status=2)
    assert not Path("new").exists()


@pytest.mark.parametrize("given", [".", "step_trace_raw_0.csv"])
def test_even_force_spares_the_file_that_is_read(cli, given):
    trace, text = (
        Path("step_trace_raw_0.csv"),
        "step_num,iteration_interval,fp_and_bp,tail\n1,2,3,4\n",
    )
    trace.write_text(text)
    cli("profile", given, "--csv", trace, "--force", status=2)
    assert trace.read_text() == text


@pytest.mark.parametrize("flags", [["--verify"], ["--timeline", "t.json"]])
def test_what_needs_a_deep_profile_says_how_to_take_one(cli, flags):
    profiled.record("vitals", is_profiled=False)
    assert "run.profile()" in cli("profile")
    assert "run.profile()" in cli("profile", *flags, status=2)


def test_a_run_with_no_model_has_nothing_to_show(cli):
    with vitals.start() as run:
        run.log(loss=1.0)
    assert "no timed steps" in cli("profile")
    assert "No step was timed" in cli("profile", "--csv", "steps.csv", status=2)


def test_a_damaged_profile_is_named_and_the_steps_are_still_shown(cli, slow):
    copy = shutil.copytree(slow, Path("copy"))
    (file,) = copy.glob("rank-0/*/profiles/*[0-9].json")
    file.write_bytes(file.read_bytes()[:-50])
    found = json.loads(cli("profile", copy, "--json"))
    assert file.name in found["problems"][0]
    assert found["steps"]["ranks"][0]["steps"] == profiled.STEPS - 1


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the shared samples")
def test_mindspores_folder_is_shown(cli):
    assert "forward and backward" in cli("profile", SAMPLES).replace("_", " ")
    assert "only the step trace" in cli("profile", SAMPLES, "--verify", status=2)


@pytest.mark.parametrize("steps", [0, -1, 101])
def test_a_wrong_request_is_answered_in_the_commands_own_terms(cli, steps):
    error = cli("profile", "--request", steps, status=2)
    assert "--request 3" in error
    assert "steps=" not in error
