"""Changing the rules, writing one, and watching in ways that give them less to go on."""

import json

import numpy as np
import pytest
import torch
from faults import faulty, kit, look_alikes

import tensorvitals as vitals
from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding, ranked
from tensorvitals.rules import DeadUnits, Rule, Stall, defaults
from tensorvitals.rules.engine.layer_rule import StreakCounter
from tensorvitals.rules.engine.root_cause import RootCauseFilter
from tensorvitals.rules.engine.runner import describe_rules

CASES = {case.name: case for case in faulty.CASES + look_alikes.CASES}


@pytest.fixture
def findings_of(tmp_path):
    def findings_of(name, with_optimizer=True, **options):
        model, optimizer = CASES[name].build()
        watched = optimizer if with_optimizer else None
        with vitals.watch(model, watched, dir=tmp_path, **options) as run:
            CASES[name].train(model, optimizer, run.log)
        return run.findings

    return findings_of


def kinds(findings):
    return [finding.kind for finding in findings if finding.is_alarm]


def finding(kind, step, severity="warning"):
    return Finding(kind=kind, severity=severity, step=step, where="", message=kind, advice="")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"plato": False}, "no rule 'plato'"),
        ({"plateau": 3}, "False or a dict"),
        ({"plateau": {"step": 3}}, "no setting 'step'"),
        ({"plateau": {"steps": 2.5}}, "whole number"),
        ({"loss_spike": {"sigmas": "8"}}, "finite number"),
        ({"loss_spike": {"sigmas": -1}}, "above 0"),
        ({"dead_units": {"share": 90}}, "at most 1"),
        ({"dead_units": {"layers": torch.nn.ReLU}}, "list of names"),
        ({"loss": 3}, "list of names"),
    ],
)
def test_a_wrong_setting_raises_at_once(changes, complaint):
    with pytest.raises(UsageError, match=complaint):
        defaults(**changes)


def test_the_description_of_the_rules_is_json_and_holds_the_changes():
    rules = defaults(plateau=False, dead_units={"steps": np.int64(7), "exclude": "head"})
    described = json.loads(json.dumps(describe_rules(rules)))
    assert "plateau" not in described
    assert described["dead_units"] == {
        "share": 0.9,
        "steps": 7,
        "layers": None,
        "exclude": ["head"],
    }


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"layers": "fc*"}, 1), ({"layers": "head"}, 0), ({"exclude": "fc*"}, 0), ({"steps": 50}, 0)],
)
def test_a_rule_can_be_narrowed(findings_of, settings, expected):
    assert (
        len(findings_of("functional_relu_dies_midway", rules=[DeadUnits(**settings)])) == expected
    )


def test_a_symptom_is_folded_into_its_cause_and_stands_alone_without_it(findings_of):
    cause, *_ = findings = findings_of("functional_relu_dies_midway")
    assert kinds(findings) == ["dead_units"]
    assert "It also explains no_gradient in fc1" in cause.message
    alone = findings_of("functional_relu_dies_midway", rules=defaults(dead_units=False))
    assert kinds(alone) == ["no_gradient"]


def test_a_spike_is_known_before_the_optimizer_steps(tmp_path):
    model, optimizer = CASES["batch_with_shuffled_labels"].build()
    known = []
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        optimizer.register_step_pre_hook(lambda *_: known.append(len(run.findings)))
        CASES["batch_with_shuffled_labels"].train(model, optimizer, run.log)
    assert known.index(1) == 45
    assert "points to the targets" in run.findings[0].message


def test_a_spike_names_what_moved_first(findings_of):
    assert "first to move was the input" in findings_of("batch_with_huge_inputs")[0].message


def test_a_users_rule_takes_a_few_lines(findings_of):
    class LargeWeights(Rule):
        kind = "large_weights"
        limit: float = 100.0

        def check(self, block):
            weights = block.stats("weight")
            for row, column in np.argwhere(weights.max > self.limit)[:1]:
                step, where = int(weights.steps[row]), weights.names[column]
                yield self.finding(step=step, where=where, message=f"{where} is large")

    name = "functional_tanh_with_large_weights"
    assert findings_of(name, rules=[LargeWeights()]) == []
    assert findings_of(name, rules=[LargeWeights(limit=5)])[0].where == "fc1.weight"


def test_a_users_notice_gets_the_losses_that_its_base_class_ignores(tmp_path):
    seen = []

    class Noting(Stall):
        def notice(self, fact):
            seen.extend([fact.data["value"]] if fact.kind == "loss" else [])
            return []

    with vitals.start(dir=tmp_path, rules=[Noting()]) as run:
        run.log(loss=2.0)
        run.log(loss=1.0)
    assert seen == [2.0, 1.0]


def test_a_rule_that_raises_is_switched_off_alone(findings_of):
    class Broken(Rule):
        kind = "broken"

        def check(self, block):
            return block.stats("outputs")

    with pytest.warns(UserWarning, match="'broken' raised") as caught:
        findings = findings_of("most_channels_dead", rules=[Broken(), *defaults()])
    assert len(caught) == 1
    assert kinds(findings) == ["dead_units"]


def test_an_optimizer_that_never_steps_is_reported(tmp_path):
    model = kit.mlp()
    with vitals.watch(model, kit.adam(model), dir=tmp_path) as run:
        kit.loop(steps=25)(model, kit.sgd(kit.mlp()), run.log)
    assert kinds(run.findings) == ["not_updating"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"every": 3},
        {"with_optimizer": False},
        {"layers": "head"},
        {"signals": ["output"]},
        {"signals": ["weight", "update"]},
        {"signals": ["input", "weight_grad"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["unused_heads", "closed_gate"])
def test_seeing_less_raises_no_alarm(findings_of, name, options):
    assert kinds(findings_of(name, **options)) == []


def test_a_streak_spans_blocks_and_steps_unseen_and_hits_once():
    streaks = StreakCounter(3)

    def update(first, marks):
        sign, seen = (np.array([mark in chosen for mark in marks]) for chosen in ("x", "x."))
        return streaks.update_one(np.arange(first, first + len(marks)), sign, seen)

    assert update(0, "xx.x") is None
    hits = update(4, " xx.")
    assert (hits.since.tolist(), hits.rows.tolist()) == ([3], [2])
    assert update(8, "xxxx") is None


def test_what_follows_a_nan_is_noise_until_the_run_recovers():
    reported = []
    causes = RootCauseFilter(reported.append)
    causes.submit([finding("nonfinite", 10, "error")])
    causes.extend_nonfinite_range(100)
    causes.submit([finding("dead_units", 90), finding("saturated", 500)])
    assert kinds(reported) == ["nonfinite", "saturated"]


def test_a_symptom_seen_before_its_cause_becomes_a_note():
    latest = {}
    causes = RootCauseFilter(lambda found: latest.update({found.kind: found}))
    causes.submit([finding("loss_spike", 48)])
    causes.submit([finding("exploding_gradient", 42)])
    assert kinds(latest.values()) == ["exploding_gradient"]
    assert "effect of exploding_gradient at step 42" in latest["loss_spike"].message


def test_ranking_puts_the_cause_first_and_never_buries_an_error():
    expected = [
        finding("input_scale", 3),
        finding("nonfinite", 30, "error"),
        finding("loss_spike", 3),
        finding("plateau", 0),
        finding("repeated_batch", 0, "note"),
    ]
    assert ranked(reversed(expected)) == expected
