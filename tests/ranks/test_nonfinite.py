import shutil

import pytest
from crossing import slow
from exact import same_bits
from ranks.launching import Job
from ranks.stacks import fragile_net

import tensorvitals as vitals

STEP = 3
BIRTHS = {
    "forward": ("blocks.1.root", "forward"),
    "backward": ("blocks.1.root", "backward"),
    "weight_grad": ("gain", "backward"),
}


def assert_blamed(outcome, step, rank, where, phase):
    for findings in (outcome.recording.findings, vitals.check(outcome.folder)):
        assert [(f.kind, f.step, f.rank, f.where, f.phase) for f in findings] == [
            ("nonfinite", step, rank, where, phase)
        ]
        assert f"rank {rank})" in findings[0].message.split("\n")[0]
    accusers = [at for at, one in enumerate(outcome.ranks) if "born in" in one["said"]]
    assert accusers == [rank]


@pytest.mark.parametrize(
    ("stack", "fault"),
    [
        *(("ddp", fault) for fault in BIRTHS),
        ("fsdp", "forward"),
        slow("fsdp", "backward"),
        slow("fsdp", "weight_grad"),
        ("tp", "forward"),
        slow("tp", "backward"),
        slow("tp", "weight_grad"),
    ],
)
def test_nan_is_blamed_on_the_rank_and_module_that_made_it(job, stack, fault):
    assert_blamed(job[f"nan-{stack}-{fault}"], STEP, job.size - 1, *BIRTHS[fault])


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["hsdp", "fsdp_tp"])
def test_nan_is_blamed_in_two_dimensions(jobs, stack):
    assert_blamed(jobs(4)[f"nan-{stack}-forward"], STEP, 3, *BIRTHS["forward"])


@pytest.mark.parametrize("stack", ["fsdp", slow("tp")])
def test_nan_in_one_shard_is_not_blamed_on_the_ranks_that_use_it(job, stack):
    outcome = job[f"nan-{stack}-shard"]
    assert_blamed(outcome, STEP - 1, job.size - 1, "blocks.1.up.weight", "optimizer")


@pytest.mark.parametrize(("fault", "rank"), [("forward", 0), slow("backward", 1)])
def test_nan_is_blamed_on_its_pipeline_stage(jobs, fault, rank):
    assert_blamed(jobs(2)[f"pipeline-{fault}"], STEP, rank, "root", fault)


def test_nan_under_fsdp_gets_its_op(job):
    assert job["nan-fsdp-forward"].alarms[0].op == "sqrt"


def test_replay_under_ddp_finds_the_op_live_and_from_the_incident(job):
    outcome = job["nan-ddp-forward"]
    (finding,) = outcome.alarms
    (incident,) = (outcome.recording.path / "incidents").iterdir()
    assert (finding.op, finding.incident) == ("sqrt", str(incident))
    assert vitals.replay(incident).op == "sqrt"


def test_replay_that_needs_a_collective_is_refused_and_the_module_still_named(job):
    assert_blamed(job["nan_through_collective"], STEP, job.size - 1, *BIRTHS["forward"])
    assert "communicates with other ranks" in job["nan_through_collective"].alarms[0].message


@pytest.mark.slow
def test_nan_under_fsdp_gets_its_op_from_the_module_alone_or_from_every_ranks_shards(tmp_path):
    at_once = ["forward", "backward", "forward-unread", "backward-unread-mixed", "forward-alone"]
    later = ["forward-device-mixed", "backward-device-unread"]
    job = Job(tmp_path, 2, [[f"sharded_replay-{case}" for case in at_once + later]])
    for case in at_once + later:
        outcome = job[f"sharded_replay-{case}"]
        phase = case.partition("-")[0]
        expected = "1.1", phase, {"forward": "div", "backward": "sqrt"}[phase], [2]
        for rank in outcome.ranks:
            assert all(map(same_bits, rank["bare"][0], rank["watched"][0])), case
            assert (rank["bare"][1], rank["warned"]) == (rank["watched"][1], []), case
        [finding] = outcome.alarms
        assert (finding.step, finding.rank) == (STEP, 1), case
        if case in at_once:
            assert (finding.where, finding.phase, finding.op, finding.samples) == expected, case
            assert "stacks.py" in finding.source, case
        else:
            assert "its weights are sharded" in finding.message, case
            assert "--model MODULE:FACTORY" in outcome.ranks[1]["said"], case
        replayed = vitals.replay(finding.incident, fragile_net(phase))
        assert (replayed.where, replayed.phase, replayed.op, replayed.samples) == expected, case
        mended = fragile_net(phase)
        mended[1][1].forward = lambda x: x * 1
        assert vitals.replay(finding.incident, mended) is None, case
    shutil.rmtree(outcome.recording.path / "incidents" / str(STEP))
    with pytest.raises(vitals.ReplayError, match="every rank's incident"):
        vitals.replay(finding.incident, fragile_net(phase))


def test_a_rank_watched_alone_says_that_nan_came_from_another(job):
    outcome = job["nan-ddp-forward-first"]
    (finding,) = outcome.alarms
    assert (finding.step, finding.where) == (STEP, "")
    assert "came from another rank" in finding.message
    assert "came from another rank" in outcome.said


@pytest.mark.parametrize("stack", ["ddp", slow("fsdp")])
def test_every_rank_raises_in_the_same_step_with_sound_weights(job, stack):
    for rank in job[f"acting-{stack}-raise-forward"].ranks:
        step, message = rank["raised"]
        assert step == STEP
        assert f"rank {job.size - 1}" in message
        expected, weights = rank["weights"]
        assert all(same_bits(expected[name], weights[name]) for name in expected)


@pytest.mark.parametrize(
    "scenario",
    [
        "ddp-skip-forward",
        slow("ddp-callback-forward"),
        *(slow(f"fsdp-{how}-forward") for how in ("skip", "callback")),
        "fsdp-skip-weight_grad",  # only one rank's shard is spoiled
    ],
)
def test_skipping_equals_a_run_without_that_batch_on_every_rank(job, scenario):
    for rank in job[f"acting-{scenario}"].ranks:
        expected, weights = rank["weights"]
        assert all(same_bits(expected[name], weights[name]) for name in expected)
        assert (rank["raised"], rank["warned"]) == (None, [])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["absent", "leaves"])
def test_on_fault_does_not_wait_for_a_rank_that_does_not_watch(job, how):
    ranks = job[f"acting_alone-{how}"].ranks
    assert [rank["steps"] for rank in ranks] == [6] * job.size
    (warning,) = ranks[0]["warned"]
    assert "acts on what it sees itself" in warning


@pytest.mark.parametrize("stack", ["ddp", slow("fsdp")])
def test_only_on_fault_starts_collectives_one_a_step_on_its_own_group(job, stack):
    for rank in job[f"collectives-{stack}"].ranks:
        trainings_own = rank["counts"]["bare"][0]
        assert trainings_own >= 6
        assert rank["counts"]["warn"] == (trainings_own, 0, [])
        assert rank["counts"]["skip"] == (trainings_own, 0, [6])


@pytest.mark.slow
def test_nan_in_a_compiled_model_is_blamed_on_its_rank_and_module(job):
    assert_blamed(job["compiled"], STEP, job.size - 1, *BIRTHS["forward"])


def test_overflow_under_a_loss_scale_is_nobodys_fault(job):
    outcome = job["scaled"]
    assert outcome.ranks[0]["scale"] < 2.0**22
    assert (outcome.alarms, outcome.said, outcome.ranks[0]["warned"]) == ([], "", [])


@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
def test_blame_holds_when_statistics_are_read_a_step_late(job, stack):
    assert_blamed(job[f"nan-{stack}-forward-deferred"], STEP, job.size - 1, *BIRTHS["forward"])
    outcome = job["nan-fsdp-shard-deferred"]
    assert_blamed(outcome, STEP - 1, job.size - 1, "blocks.1.up.weight", "optimizer")


def test_a_forward_nan_in_a_step_that_is_not_recorded_is_one_finding_of_its_rank(job):
    [finding] = job["unrecorded-forward"].alarms
    assert (finding.step, finding.rank, finding.phase) == (3, job.size - 1, "forward")


def test_a_backward_nan_in_a_step_that_is_not_recorded_is_not_laid_on_the_initial_weights(job):
    [finding] = job["unrecorded-backward"].alarms
    assert "a step or signal that was not recorded" in finding.message
    assert finding.phase is None


@pytest.mark.slow
def test_a_replay_ends_before_the_other_ranks_time_out(job):
    outcome = job["endless_replay"]
    assert_blamed(outcome, STEP, job.size - 1, "0", "forward")
    assert "time limit of 2.5 s" in outcome.recording.findings[0].message
