import pytest

import tensorvitals as vitals


def test_the_load_that_is_judged_is_that_of_all_ranks(jobs):
    alike, apart = (jobs(2)[f"experts-{how}"].recording for how in ("alike", "apart"))
    for findings in (alike.findings, vitals.check(alike.path)):
        assert [(f.kind, f.severity) for f in findings] == [("expert_collapse", "warning")]
    assert apart.findings == vitals.check(apart.path) == []
    merged = apart.stats(signal="expert_load", steps=0, merge_ranks=True)
    assert merged["mean"].to_pylist() == pytest.approx([0.25, 0.75, 0, 0])


def test_the_noise_scale_counts_the_ranks_that_the_last_backward_averages(jobs):
    found = jobs(2)["noise"].recording.stats(signal="noise_scale")["mean"].to_pylist()
    assert found == pytest.approx([64 / 32] * 2, rel=0.2)
