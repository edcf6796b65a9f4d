import pytest
import torch
from exact import same_bits
from ranks.launching import HERE, finish, start_torchrun

import tensorvitals as vitals

pytestmark = pytest.mark.slow
OWN_RULES = {"replica_drift", "state_not_loaded", "bad_schedule", "not_updating"}


def play(folder, stack, *faults):
    output = finish(start_torchrun(2, HERE / "recovering.py", folder, stack, *faults))
    assert "VitalsWarning" not in output
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    for fault in faults:
        assert ranks[0][fault, True]["actions"] == ranks[1][fault, True]["actions"] != []
    return ranks


def alarm_kinds(path):
    return {finding.kind for finding in vitals.load(path).findings if finding.is_alarm}


def test_a_llama_under_fsdp2_comes_back_from_one_ranks_bad_data(tmp_path):
    first, _ = play(tmp_path, "fsdp", "data")
    assert first["data", True]["actions"] == [(127, "restore")]  # the bad data ends at step 124
    assert first["data", True]["loss"] < 0.2 * first["data", False]["loss"]
    alarms = [(f.kind, f.step) for f in vitals.load(tmp_path / "data").findings if f.is_alarm]
    assert {("loss_spike", 100), ("recovery", 127)} <= set(alarms)
    assert {kind for kind, _ in alarms} == {"loss_spike", "recovery"}


def test_a_llama_under_fsdp2_comes_back_from_too_high_a_rate(tmp_path):
    first, _ = play(tmp_path, "fsdp", "rate")
    assert "restore" in dict(first["rate", True]["actions"]).values()
    assert first["rate", True]["loss"] < 0.2 * first["rate", False]["loss"]
    assert not alarm_kinds(tmp_path / "rate") & OWN_RULES


def test_under_fsdp2_a_trial_finds_damage_and_no_validation_sees_it(tmp_path):
    first, _ = (rank["weights", True] for rank in play(tmp_path, "fsdp", "weights"))
    assert first["actions"] == [(100, "skip"), (104, "restore")]
    assert min(first["validations"][:4]) > 10 * first["validations"][4]


def test_ddp_ranks_restore_together_after_one_ranks_weights_are_damaged(tmp_path):
    first, second = (rank["weights", True] for rank in play(tmp_path, "ddp", "weights"))
    assert first["actions"] == [(100, "skip"), (104, "restore")]
    assert all(map(same_bits, first["weights"], second["weights"]))
    assert second["loss"] < 0.2
