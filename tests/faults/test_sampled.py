"""Faults are still found, and healthy runs stay quiet, when layers are read in one step of 16."""

import pytest
import torch
from faults import sampled
from faults.test_cases import matches

import tensorvitals as vitals
from tensorvitals.analysis.check import check

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_step_in_16")]


@pytest.mark.parametrize("case", sampled.CASES, ids=lambda case: case.name)
def test_late_faults_and_cycles_are_told_apart(case, tmp_path):
    torch.set_num_threads(1)
    model, optimizer = case.build()
    with vitals.watch(model, optimizer, dir=tmp_path, audit=False) as run:
        case.train(model, optimizer, run.log)
    findings = vitals.load(run.path).findings
    alarms = [finding for finding in findings if finding.is_alarm]
    assert (
        [matches(alarm, case.expect) for alarm in alarms] == [True] if case.expect else not alarms
    ), findings
    assert check(run.path) == findings
