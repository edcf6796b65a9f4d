import pytest
from ranks.launching import HERE, finish, start_torchrun

import tensorvitals as vitals


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_example_records_a_healthy_run(tmp_path, name):
    finish(start_torchrun(2, HERE.parents[1] / "examples" / f"{name}.py", cwd=tmp_path))
    recording = vitals.load(tmp_path / "vitals")
    assert (recording.state, recording.findings) == ("finished", [])
    assert (
        recording.stats("0.weight", signal="weight", merge_ranks=True)["count"].to_pylist()
        == [64 * 16] * 100
    )
