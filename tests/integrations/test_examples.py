import sys
from pathlib import Path

import forked
import pytest
from training import alarms

import tensorvitals as vitals

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["transformers_trainer", "lightning_trainer", "accelerate_loop", "peft_lora", "unmodified"],
)
def test_example_records_a_healthy_run(name):
    launcher = ["-m", "tensorvitals", "run"] if name == "unmodified" else []
    command = [sys.executable, *launcher, EXAMPLES / f"{name}.py"]
    process = forked.run(command, timeout=600)
    assert process.returncode == 0, process.stderr
    recording = vitals.load("vitals")
    assert (recording.state, alarms(recording)) == ("finished", [])
    assert len(set(recording.stats(signal="update")["step"].to_pylist())) >= 60
