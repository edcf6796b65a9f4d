"""Faults are still found, and healthy runs stay quiet, when layers are read in one step of 16."""

import contextlib

import pytest
from faults import kit, sampled
from faults.test_cases import CASES, SCRIPTS, matches

import tensorvitals as vitals
from tensorvitals.analysis.check import check

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("one_step_in_16"),
    pytest.mark.filterwarnings("ignore:Using a target size", "ignore:Sparse invariant"),
]

LONGER = 460  # steps, in which a rule sees 20 that are read
# These begin too late to be found in the first steps, which "auto" reads.
LATE = ("unfrozen_but_never_added", "functional_relu_dies_midway", "normalisation_lost_from_midway")


class _FoundError(Exception):
    """Ends a lengthened run."""


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def is_expected(finding, case):
    """A rate of 0 is recorded at every step, so its rule speaks before the one on updates."""
    is_same_cause = (case.name, finding.kind) == ("learning_rate_stuck_at_zero", "bad_schedule")
    # Rounding decides whether the logits or the projections cross their limit first.
    is_same_cause |= (case.name, finding.kind) == ("attention_logit_growth", "attention_logits")
    return is_same_cause or matches(finding, case.expect)


def assert_judged_rightly(case, path):
    findings = vitals.load(path).findings
    alarms = [finding for finding in findings if finding.is_alarm]
    if case.expect is None:
        assert alarms == []
    else:
        candidates = findings if case.name == "same_batch_every_step" else alarms[:2]
        assert any(is_expected(finding, case) for finding in candidates), findings


def train(case, folder, monkeypatch, **options):
    """Train a faulty case until its fault is found, for at most `LONGER` steps."""

    def log(**values):
        run.log(**values)
        if case.expect and any(f.is_alarm and is_expected(f, case) for f in run.findings):
            raise _FoundError

    def longer(*bounds):
        is_of_steps = len(bounds) == 1 and bounds[0] >= 20
        return range(max(bounds[0], LONGER)) if is_of_steps else range(*bounds)

    model, optimizer = case.build()
    for names in (case.train.__globals__, vars(kit)) if case.expect else ():
        monkeypatch.setitem(names, "range", longer)
    with vitals.watch(model, optimizer, dir=folder, audit=False, **options) as run:  # noqa: SIM117
        with contextlib.suppress(_FoundError):
            case.train(model, optimizer, log)
    return run.path


@each([*SCRIPTS, *(case for case in CASES if case.name in LATE)])
def test_the_cases_under_auto(case, tmp_path, monkeypatch):
    assert_judged_rightly(case, train(case, tmp_path, monkeypatch))


# With a whole number, a NaN that does not reach the loss is seen only in a later step.
@each([case for case in SCRIPTS if (case.expect or {}).get("kind") != "nonfinite"])
def test_the_cases_under_every_16(case, tmp_path, monkeypatch):
    assert_judged_rightly(case, train(case, tmp_path, monkeypatch, every=16))


@each(sampled.CASES)
def test_late_faults_and_cycles_are_told_apart(case, tmp_path, monkeypatch):
    path = train(case, tmp_path, monkeypatch)
    assert_judged_rightly(case, path)
    assert check(path) == vitals.load(path).findings
