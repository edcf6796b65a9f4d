import numpy as np
import pytest
from ranks.lagging import SLEEP
from ranks.launching import HERE, finish, start_torchrun

import tensorvitals as vitals

PHASES = {"between": "input", "backward": "backward"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lagging")
    finish(start_torchrun(2, HERE / "lagging.py", folder, *PHASES))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("part", PHASES)
def test_the_slow_rank_is_named_and_the_other_waits_in_its_tail(folder, part):
    recording = vitals.load(folder / part)
    waiting, slow = (recording.timings(ranks=rank) for rank in range(2))
    assert np.median(slow[part]) >= SLEEP
    assert np.median(waiting[part]) < SLEEP / 2 < np.median(waiting["tail"])
    for findings in (recording.findings, vitals.check(recording.path)):
        alarms = [(f.kind, f.rank, f.phase) for f in findings if f.is_alarm]
        assert alarms == [("straggler", 1, PHASES[part])]
