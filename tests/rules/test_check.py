"""`tensorvitals check`."""

import json
import subprocess
import sys

import pytest

import tensorvitals as vitals
from tensorvitals.analysis.check import check, rules_of
from tensorvitals.cli import main
from tensorvitals.rules import defaults
from tensorvitals.rules.engine.runner import describe_rules


def log_a_spike(folder, **options):
    with vitals.start(dir=folder, name="run", **options) as run:
        for step in range(run.step, run.step + 60):
            run.log({"loss": 9 if step % 60 == 40 else 1 + 0.01 * (step % 3)}, step=step)
    return run.path


@pytest.fixture
def command(tmp_path, capsys):
    path = log_a_spike(tmp_path)

    def command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(["check", str(path), *arguments])
        return exit.value.code, *capsys.readouterr()

    return command


def test_an_alarm_is_printed_and_exits_with_1(command):
    status, out, _ = command()
    assert status == 1
    assert "warning (loss_spike): Loss spike at step 40" in out
    assert out.endswith("run: 1 alarm, 0 notes\n")


def test_json_holds_the_findings(command):
    status, out, _ = command("--json")
    result = json.loads(out)
    assert (status, result["alarms"], result["findings"][0]["step"]) == (1, 1, 40)


@pytest.mark.parametrize("flags", [("--off", "loss_spike"), ("--set", "loss_spike.rise=20")])
def test_a_rule_can_be_switched_off_or_changed(command, flags):
    assert command(*flags)[0] == 0


@pytest.mark.parametrize(
    "flags",
    [
        ("--off", "spike"),
        ("--off", "loss"),
        ("--set", "sigmas"),
        ("--set", "loss_spike.sigmas=many"),
        ("--set", "nonfinite.sigmas=3"),
    ],
)
def test_a_wrong_call_exits_with_2(command, flags):
    status, out, err = command(*flags)
    assert (status, out) == (2, "")
    assert err.startswith("tensorvitals: ")


def test_the_settings_of_the_run_are_used_again():
    recorded = describe_rules(defaults(plateau=False, loss_spike={"rise": 20}))

    class Reader:
        def manifest(self):
            return {"rules": json.loads(json.dumps(recorded))}

    assert describe_rules(rules_of(Reader())) == recorded
    changed = describe_rules(rules_of(Reader(), {"loss_spike": {"sigmas": 3}}))["loss_spike"]
    assert (changed["rise"], changed["sigmas"]) == (20, 3)


def test_a_resumed_run_is_judged_as_it_was_live(tmp_path):
    log_a_spike(tmp_path)
    path = log_a_spike(tmp_path, resume=True)
    assert [finding.step for finding in check(path)] == [40, 100]
    assert check(path) == vitals.load(path).findings


def test_checking_imports_no_torch(tmp_path):
    code = (
        "import sys; from tensorvitals.analysis.check import check; "
        "assert check(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, str(log_a_spike(tmp_path))], check=True)
