import shutil

import numpy as np
import pytest
from crossing import slow
from recorded import rows_of, start, tensor

import tensorvitals as vitals
from tensorvitals.core.records import ROW, SeriesKey
from tensorvitals.rules import defaults


def copied_together(outcome, folder):
    for host in outcome.folder.iterdir():
        shutil.copytree(host, folder, dirs_exist_ok=True)
    (run,) = folder.iterdir()
    return run


@pytest.mark.parametrize(
    ("how", "kind", "step", "where", "words"),
    [
        ("edit", "replica_drift", 6, "blocks.0.up.weight", "from step 6"),
        ("seeds", "replica_drift", 0, "", "from the start"),
        slow("tp_seeds", "replica_drift", 0, "embed.weight", "from the start"),
        ("unwrapped", "replica_drift", 1, "", "so do the gradients"),
        ("shards", "replica_drift", 0, "blocks.0.up.weight", "initialised alike"),
        ("duplicate", "duplicate_data", 0, "", "same batches"),
    ],
)
def test_hosts_copied_together_show_what_none_saw(job, tmp_path, how, kind, step, where, words):
    outcome = job[f"drift-{how}"]
    run = copied_together(outcome, tmp_path)
    recording = vitals.load(run)
    assert set(recording.stats(steps=13)["rank"].to_pylist()) == set(range(job.size))
    for findings in (recording.findings, vitals.check(run)):
        assert [(f.kind, f.severity, f.step, f.where) for f in findings] == [
            (kind, "warning", step, where)
        ]
        assert words in findings[0].message
    assert vitals.check(run, defaults(**{kind: False})) == []


def test_drift_names_the_odd_rank_and_keeps_to_its_settings(job, tmp_path):
    run = copied_together(job["drift-edit"], tmp_path)
    assert vitals.check(run)[0].rank == job.size - 1
    assert vitals.check(run, defaults(replica_drift={"steps": 9})) == []
    assert vitals.check(run, defaults(replica_drift={"exclude": "blocks.0"})) == []


@pytest.mark.parametrize("how", ["local_sgd", slow("averaged"), "ensemble"])
def test_replicas_that_are_meant_to_differ_raise_no_alarm(job, tmp_path, how):
    run = copied_together(job[f"drift-{how}"], tmp_path)
    last = vitals.load(run).stats("head.weight", signal="weight", steps=13)
    assert len(set(last["fingerprint"].to_pylist())) == job.size
    assert vitals.load(run).findings == vitals.check(run) == []


def test_running_statistics_may_differ_and_are_read_as_the_first_ranks(job):
    outcome = job["batch_norm"]
    assert outcome.ranks[0]["mean"].tolist() != outcome.ranks[1]["mean"].tolist()
    assert outcome.alarms == []
    (row,) = outcome.recording.stats("1.running_mean", steps=11, merge_ranks=True).to_pylist()
    assert (row["count"], row["max"]) == (8, outcome.ranks[0]["mean"].max().item())


def test_it_is_announced_once_while_training_and_can_stop_every_rank(job):
    outcome = job["live"]
    assert outcome.said.count("The same batches go to") == 1
    (step,) = {rank["stopped_at"] for rank in outcome.ranks}
    assert step is not None
    # The loop sleeps between steps, so if the news is slow it is rightly found to wait for data.
    # On a busy machine one rank may also be the slower.
    kinds = [one.kind for one in outcome.alarms if one.kind not in ("data_bound", "straggler")]
    assert kinds == ["duplicate_data"]


def test_a_fault_of_every_rank_is_told_and_listed_once(job):
    outcome = job["stuck"]
    assert outcome.said.count("The weights have stopped moving") == 1
    for findings in (outcome.alarms, vitals.check(outcome.folder)):
        assert [(finding.kind, finding.rank) for finding in findings] == [("not_updating", 0)]
        assert "It also shows on rank" in findings[0].message


@pytest.mark.parametrize("onset", [1, 2047, 7001, 11_990])
def test_a_long_run_is_read_in_part_and_the_onset_still_found(tmp_path, onset):
    weight = [SeriesKey("w", "weight", 0, "train")]
    rows = [np.frombuffer(rows_of(0, [tensor(0, 0, rank)]), ROW).copy() for rank in (0, 1)]
    for rank in (0, 1):
        writer = start(tmp_path, series=weight, resume=True, rank=rank, world_size=2)
        placement = {"rank": rank, "batch": rank, "replicas": 0}
        writer.add_event("fact", {"kind": "placement", "step": 0, "data": placement})
        for step in range(12_000):
            is_apart = rank == 1 and step >= onset
            row = rows[is_apart]
            row["step"], row["fingerprint"] = step, 2 * step + is_apart
            writer.add_rows(row.tobytes())
        writer.close(last_step=11_999)
    findings = vitals.load(tmp_path).findings
    assert [(f.kind, f.step, f.rank, f.where) for f in findings] == [
        ("replica_drift", onset, 1, "w")
    ]


def test_ranks_with_uneven_inputs_are_neither_compared_nor_waited_for(job):
    outcome = job["uneven"]
    assert outcome.alarms == vitals.check(outcome.recording.path) == []
    assert any("Join" in gap["reason"] for gap in outcome.recording.coverage)
    assert not any(rank["warned"] for rank in outcome.ranks)


@pytest.mark.parametrize(
    ("divisor", "is_faulty"), [("own", True), ("global", False), ("even", False)]
)
def test_ranks_must_be_weighted_by_their_tokens(jobs, divisor, is_faulty):
    alarms = jobs(2)[f"tokens-{divisor}"].alarms
    assert [finding.kind for finding in alarms] == ["gradient_misscaled"] * is_faulty
    assert all("7.5 times" in finding.message for finding in alarms)
