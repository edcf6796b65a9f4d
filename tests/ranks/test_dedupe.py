"""Findings of several ranks are told apart by their fields, whatever their wording."""

from dataclasses import replace

import pytest

from tensorvitals.core.findings import Finding, of_rank
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.records import NAN
from tensorvitals.distributed.dedupe_findings import dedupe_key, not_yet_stored
from tensorvitals.rules.nonfinite import finding_of

EVENT = NonFiniteEvent(phase="forward", where="low.rank", flags=NAN, count=1, size=4)
DRIFT = Finding(kind="replica_drift", severity="warning", step=7, where="", message="", advice="")
SHARDS = replace(DRIFT, step=0, where="fc.weight", cause="identical_shards")


@pytest.mark.parametrize("rank_in_event", [None, 1])
def test_the_headline_names_the_rank_once_even_if_a_layer_is_called_rank(rank_in_event):
    finding = finding_of(3, "error", EVENT.replace(rank=rank_in_event))
    twice = of_rank(of_rank(finding, 1, True), 1, True)
    assert twice.message.split("\n")[0].count("rank 1") == 1


def test_a_rank_that_received_a_nan_does_not_silence_the_one_that_made_it():
    own, received = (finding_of(3, "error", EVENT.replace(claim=c)) for c in ("own", "received"))
    assert dedupe_key(own) != dedupe_key(received)
    assert dedupe_key(own) == dedupe_key(replace(own, rank=1, message="other", advice="words"))


def test_a_fault_that_was_found_live_is_not_added_again():
    assert not_yet_stored([SHARDS, DRIFT], [replace(DRIFT, step=9, advice="other")]) == [SHARDS]
    assert not_yet_stored([SHARDS, DRIFT], [SHARDS]) == [DRIFT]


def test_a_finding_that_was_stored_without_its_cause_hides_only_itself():
    assert not_yet_stored([SHARDS, DRIFT], [replace(SHARDS, cause=None)]) == [DRIFT]
