"""Real training, on a disk that the kernel itself makes full or read-only."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STEPS, NAN = list(range(15)), [["nonfinite", 11]]
# A process in a user namespace of its own may mount there, and elsewhere root's rights are gone.
MAY_MOUNT = ("unshare", "--map-root-user", "--mount")
NO_RIGHTS = ("unshare", "--user") if os.geteuid() == 0 else ()

QUICK = {MAY_MOUNT: ["full recovers", "mounted_read_only", "deleted", "stalled recovers"]}
SLOW = {
    MAY_MOUNT: ["full", "full early", "full early recovers", "mounted_read_only early recovers"],
    NO_RIGHTS: ["not_permitted", "not_permitted early", "not_permitted recovers", "stalled"],
}
CASES = [
    pytest.param(launcher, tuple(cases), case, id=case, marks=marks)
    for batches, marks in ((QUICK, ()), (SLOW, pytest.mark.slow))
    for launcher, cases in batches.items()
    for case in cases
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Cases share a process, since torch takes longer to import than they take to run."""

    @functools.cache
    def run(launcher, cases):
        if launcher and not (shutil.which("unshare") and subprocess.call([*launcher, "true"]) == 0):
            pytest.skip("This system gives a process no user namespace.")
        script = [sys.executable, HERE / "bad_disk.py", tmp_path_factory.mktemp("disks"), *cases]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [*launcher, *script], env=environment, capture_output=True, text=True, timeout=600
        )
        assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
        return json.loads(done.stdout)

    return run


@pytest.mark.one_in(4)
@pytest.mark.parametrize(("launcher", "cases", "case"), CASES)
def test_training_goes_on_bit_identically_with_one_warning(outcomes, launcher, cases, case):
    outcome = outcomes(launcher, cases)[case]
    assert outcome["changed"] == []
    assert len(outcome["warnings"]) == 1, outcome["warnings"]
    assert "Training continues" in outcome["warnings"][0]
    assert outcome["findings"] == NAN
    if "recovers" in case:
        assert (outcome["stats"], outcome["metrics"]) == (STEPS, STEPS)
    elif case == "deleted":
        assert outcome["stats"][-11:] == outcome["metrics"][-11:] == STEPS[4:]
    elif "early" in case:
        return
    else:
        assert (outcome["stats"][:3], outcome["metrics"][:4]) == (STEPS[:3], STEPS[:4])
    assert outcome["damaged"] == {}
    if "recovers" in case or case == "deleted":
        assert outcome["kept_findings"] == NAN
