import pytest
import torch
from crossing import slow
from exact import assert_stats_match, exact_stats, same_bits

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report

_CASES = [(2, "ddp"), slow((2, "ddp-2")), (2, "fsdp"), (2, "tp")]
_CASES += [slow((4, stack)) for stack in ("ddp", "ddp-2", "fsdp", "tp", "hsdp", "fsdp_tp")]


@pytest.fixture(params=_CASES, ids=str)
def healthy(jobs, request):
    size, stack = request.param
    return jobs(size)[f"healthy-{stack}"]


def test_results_are_bit_identical_to_the_unwatched_run(healthy):
    for rank in healthy.ranks:
        (losses, weights), (watched_losses, watched_weights) = rank["results"]
        assert watched_losses == losses
        assert all(same_bits(weights[name], watched_weights[name]) for name in weights)


def test_a_healthy_job_is_one_quiet_run_that_leaves_nothing_behind(healthy):
    assert len(list(healthy.folder.iterdir())) == 1
    assert (healthy.recording.state, healthy.recording.findings) == ("finished", [])
    assert vitals.check(healthy.folder) == []
    assert [(rank["said"], rank["left"]) for rank in healthy.ranks] == [("", ([], 0))] * len(
        healthy.ranks
    )


def merged_rows(outcome):
    rows = outcome.recording.stats(steps=[0, 1, 29], merge_ranks=True).to_pylist()
    return {(row["step"], row["name"], row["signal"]): row for row in rows}


def check_merged(outcome, names):
    rows = merged_rows(outcome)
    # Tensor-parallel peers share a batch, and split only what lies between `up` and `down`.
    one_a_batch = {rank["stream"]: rank for rank in outcome.ranks}.values()
    keys = [key for key in outcome.ranks[0]["seen"] if names(key[1])]
    for key in keys:
        _, name, signal = key
        ranks = outcome.ranks[:1]
        if signal.startswith("output"):
            ranks = outcome.ranks if name.endswith(("up", "root")) else one_a_batch
        tensors = [tensor for rank in ranks for tensor in rank["seen"][key]]
        assert_stats_match(rows[key], exact_stats(*tensors), key)
    assert keys


def test_merged_rows_are_those_of_the_whole_tensors(healthy):
    check_merged(healthy, lambda name: not name.endswith("down"))


def test_an_output_whose_all_reduce_is_under_way_is_recorded(healthy):
    assert [rank["warned"] for rank in healthy.ranks] == [[]] * len(healthy.ranks)
    check_merged(healthy, lambda name: name.endswith("down"))


def test_the_gradient_norm_is_the_whole_models(healthy):
    seen, recording = healthy.ranks[0]["seen"], healthy.recording
    gradients = [t[0].double().flatten() for k, t in seen.items() if k[::2] == (29, "weight_grad")]
    expected = [pytest.approx(torch.cat(gradients).norm().item(), rel=1e-4)] * len(healthy.ranks)
    rows = recording.metrics("optimizer/grad_norm").to_pylist()
    assert [row["value"] for row in rows if row["step"] == 29] == expected
    query = "select value from metrics where name = 'optimizer/grad_norm' and step = 29"
    assert recording.sql(query)["value"].to_pylist() == expected


@pytest.mark.parametrize(("size", "stack"), [(2, "tp"), slow(4, "fsdp_tp")])
def test_the_gradient_norm_does_not_depend_on_which_layers_are_recorded(jobs, size, stack):
    outcome = jobs(size)[f"partly_recorded-{stack}"]
    norm = torch.cat([g.flatten() for g in outcome.ranks[0]["gradients"]]).norm().item()
    found = outcome.recording.metrics("optimizer/grad_norm")["value"].to_pylist()
    assert found == [pytest.approx(norm, rel=1e-4)] * size


def test_the_gradient_norm_of_a_pipeline_is_that_of_all_stages(jobs):
    outcome = jobs(2)["pipeline-none"]
    norm = sum(rank["squares"] for rank in outcome.ranks) ** 0.5
    rows = outcome.recording.metrics("optimizer/grad_norm").to_pylist()
    assert [r["value"] for r in rows if r["step"] == 7] == [pytest.approx(norm, rel=1e-4)] * 2


def test_the_report_gives_the_mean_loss_of_all_ranks(healthy):
    report = build_report(healthy.folder)
    losses = [rank["results"][0][0][-1] for rank in healthy.ranks]
    assert report.losses[0].last == pytest.approx(sum(losses) / len(losses))
    assert (report.layers_rank, report.casualties, report.unrecorded_ranks) == (None, [], [])


def test_each_ranks_rows_are_of_its_own_shard_which_may_be_empty(jobs):
    recording = jobs(2)["healthy-fsdp"].recording
    for name, counts in [("embed.weight", [17 * 16, 16 * 16]), ("head.weight", [16, 0])]:
        for signal in ("weight", "weight_grad", "update"):
            rows = recording.stats(name, signal=signal, steps=[0, 5])
            assert rows["count"].to_pylist() == counts * 2


@pytest.mark.slow
@pytest.mark.parametrize("parameters", ["flat", "original"])
def test_fsdp1_records_its_shards_and_says_what_it_cannot(jobs, parameters):
    outcome = jobs(2)[f"fsdp1-{parameters}"]
    assert all(rank["losses"][0] == rank["losses"][1] for rank in outcome.ranks)
    assert outcome.said.count("FSDP1") == 1
    assert any("FSDP1" in gap["reason"] for gap in outcome.recording.coverage)
    assert [(f.kind, f.rank, f.where) for f in outcome.alarms] == [
        ("nonfinite", 1, "blocks.1.root")
    ]
    rows = outcome.recording.stats(signal="weight", steps=0, merge_ranks=True).to_pylist()
    squares = sum(weight.double().square().sum().item() for weight in outcome.ranks[0]["initial"])
    assert sum(row["rms"] ** 2 * row["count"] for row in rows) == pytest.approx(squares, rel=1e-4)


def test_pipeline_stages_are_recorded_apart_and_say_so(jobs):
    outcome = jobs(2)["pipeline-none"]
    assert all(same_bits(*rank["weights"]) for rank in outcome.ranks)
    assert outcome.said.count("pipeline parallelism") == 1
    assert any("pipeline" in gap["reason"] for gap in outcome.recording.coverage)
    assert outcome.alarms == []
    rows = outcome.recording.stats("up", signal="output", steps=5).to_pylist()
    assert [(row["rank"], row["calls"]) for row in rows] == [(0, 2), (1, 2)]


def test_a_name_that_pipeline_stages_share_has_no_merged_row(jobs):
    recording = jobs(2)["pipeline-none"].recording
    assert recording.stats("up*", merge_ranks=True).num_rows == 0
    assert recording.stats("up", signal="output", ranks=1, merge_ranks=True).num_rows == 8


def test_the_forward_that_finds_a_pipelines_shapes_is_not_recorded(jobs):
    rows = jobs(2)["pipeline-none"].recording.stats("up", steps=0, mode=None)
    assert rows["calls"].to_pylist() == [2] * 4  # micro-batches, for two signals on two ranks


def has_gap(recording, words):
    return any(words in gap["reason"] for gap in recording.coverage)


@pytest.mark.parametrize("scenario", ["reduced_by_hand", "sequence_parallel"])
def test_gradients_that_are_terms_of_a_sum_have_no_merged_row(jobs, scenario):
    recording = jobs(2)[scenario].recording
    assert recording.stats("*.weight", signal="weight_grad").num_rows > 0
    assert recording.stats("*.weight", signal="weight_grad", merge_ranks=True).num_rows == 0
    assert recording.stats("*.weight", signal="weight", merge_ranks=True).num_rows > 0
    assert has_gap(recording, "no merged row")


def test_partial_gradients_give_no_norm(jobs):
    recording = jobs(2)["sequence_parallel"].recording
    assert recording.metrics("optimizer/*grad_norm").num_rows == 0
    assert has_gap(recording, "partial sum")


def test_a_constant_activation_under_tensor_parallelism_is_not_given_half_its_size(jobs):
    recording = jobs(2)["constant_shard"].recording
    rows = recording.stats("blocks.0.up", signal="output", merge_ranks=True).to_pylist()
    assert [(row["step"], row["count"]) for row in rows] == [(1, 6 * 5 * 32)]
    assert has_gap(recording, "constant activation")


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["fsdp", "tp"])
def test_a_sharded_block_that_is_added_later_is_followed(jobs, stack):
    outcome = jobs(2)[f"growing-{stack}"]
    gradients, recording = outcome.ranks[0]["gradients"], outcome.recording
    rows = recording.stats(signal="weight_grad", steps=1, merge_ranks=True).to_pylist()
    assert {row["name"] for row in rows} == gradients.keys()
    for row in rows:
        assert_stats_match(row, exact_stats(gradients[row["name"]]), row["name"])
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    assert recording.metrics("optimizer/grad_norm")["value"][-1].as_py() == pytest.approx(
        norm, 1e-4
    )


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="inside_compiled needs a newer torch")
def test_layers_inside_a_compiled_ddp_model_can_be_recorded(job):
    outcome = job["compiled_inside"]
    assert outcome.recording.stats("1", signal="output_grad").num_rows == 3 * job.size
    assert all(rank["optimize_ddp"] is True for rank in outcome.ranks)
