"""The experiments name each silent fault, pass its look-alikes, and leave the training alone."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from audit import experiment_cases as cases
from audit import further_cases, reported_cases
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.checklist import checklist
from tensorvitals.core.checks import CHECK
from tensorvitals.debugging.audit import auditor, experiments, trial
from tensorvitals.debugging.tracing import sandbox
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.store import RunReader

KINDS = {kind for kind, _ in experiments.EXPERIMENTS} | {"label_shift"}
QUICK = (
    "spikes_with_time_first",
    "mask_marks_the_answer",
    "embeddings_get_mixup",
    "no_mask_between_the_last_layer_and_a_tied_head",
    "transposed_weight_is_cached_once",
    "signal_is_lost_after_a_router",
    "positions_restart_in_the_model_and_attention_does_not",
    "router_reads_the_mean_of_the_sequence",
    "position_offset_is_never_reset",
    "branch_fades_in_by_the_token",
    "frequencies_are_cast_with_the_model",
    "random_frequencies_are_as_good_when_rounded",
)


@pytest.fixture(autouse=True)
def checks(tmp_path, monkeypatch):
    """Give the data of the checks' facts, with their steps."""
    monkeypatch.chdir(tmp_path)
    seen = []
    add_fact = RecordDispatcher.add_fact

    def keep(dispatcher, fact):
        if (
            fact.kind == CHECK
            and (fact.data["kind"], fact.data["method"]) in experiments.EXPERIMENTS
        ):
            seen.append(fact.data | {"step": fact.step})
        return add_fact(dispatcher, fact)

    monkeypatch.setattr(RecordDispatcher, "add_fact", keep)
    monkeypatch.setattr(auditor, "_BUDGET_SECONDS", 3600)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield seen
    torch.set_num_threads(threads)
    assert not [check for check in seen if experiments.FAILED in check["detail"]]


def train(build, steps=3, between=lambda model, run, step: None, watches=True, **options):
    """Return the run, and the bytes of everything that the training has changed."""
    torch.manual_seed(0)
    rng = torch.Generator().manual_seed(1)
    model, loss = build()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    run = vitals.watch(model, optimizer, **options) if watches else None
    for step in range(steps):
        loss(rng).backward()
        optimizer.step()
        optimizer.zero_grad()
        between(model, run, step)
    if run is not None:
        run.close()
    state = [*model.state_dict().values(), torch.get_rng_state()]
    return run, [tensor.flatten().view(torch.uint8).tolist() for tensor in state]


def alarms(run):
    return [finding for finding in run.findings if finding.is_alarm and finding.kind in KINDS]


def assert_as_expected(case, run):
    found = alarms(run)
    assert [(f.kind, f.where) for f in found] == [(case.kind, case.where)] * bool(case.kind), [
        str(finding) for finding in run.findings
    ]
    if case.code:
        assert case.code in found[0].message.split("\n")[1]
        assert "_cases.py:" in found[0].source


@pytest.mark.one_in(4)
@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_each_case_gets_its_alarm_or_none_and_trains_as_if_unwatched(case, without_fork):
    run, state = train(case.build, audit=True)
    assert_as_expected(case, run)
    assert state == train(case.build, watches=False)[1]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[pytest.mark.slow] * bool(index % 12))
        for index, case in enumerate(cases.CASES, -2)
    ],
)
def test_by_default_a_child_finds_the_same_and_so_does_check(case):
    run, state = train(case.build)
    assert_as_expected(case, run)
    assert state == train(case.build, watches=False)[1]
    assert vitals.check(run.path) == vitals.load(run.path).findings


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[pytest.mark.slow] * (case.name not in QUICK))
        for case in further_cases.CASES + reported_cases.CASES
    ],
)
def test_less_common_designs_get_their_alarm_or_none(case, without_fork):
    assert_as_expected(case, train(case.build, audit=True)[0])


def test_a_leak_that_another_explains_is_not_listed_as_passed(without_fork):
    def build():
        return cases.next_token(cases.Mix(lambda m, x, _: cases.attend(x)), documents=2)

    run, _ = train(build, audit=True)
    assert [(f.kind, f.explains) for f in alarms(run)] == [("future_leak", ["sample_leak"])]
    listed = checklist(RunReader(run.path), vitals.load(run.path).findings)
    statuses = {check.kind: check.status for check in listed}
    assert (statuses["future_leak"], statuses["sample_leak"]) == ("failed", "note")


def test_a_leak_is_reported_just_after_a_skipped_nan(without_fork):
    def build():
        model, loss = cases.no_causal_mask()
        factors = iter([torch.nan, 1, 1, 1])
        return model, lambda rng: next(factors) * loss(rng)

    run, _ = train(build, steps=4, audit=True, on_fault="skip")
    assert [f.kind for f in run.findings if f.is_alarm] == ["nonfinite", "future_leak"]


def test_the_quoted_movement_is_what_the_model_does(without_fork):
    """The model adds the next token's embedding, so the logits move by a known amount."""

    class Peek(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding.from_pretrained(torch.eye(cases.WORDS))
            self.head = nn.Linear(cases.WORDS, cases.WORDS, bias=False)
            self.head.weight.data = 7 * torch.eye(cases.WORDS)

        def forward(self, ids):
            return self.head(self.embed(ids).roll(-1, 1))

    def build():
        model = Peek()

        def loss(rng):
            ids = torch.randint(cases.WORDS, (1, 11), generator=rng)
            return F.cross_entropy(model(ids)[0, :-1], ids[0, 1:])

        return model, loss

    (finding,) = alarms(train(build, audit=True)[0])
    assert "Changing tokens 6-10 moved the logits at position 5 by 7." in finding.message


def test_custom_code_is_not_run_in_a_process_that_cannot_fork(without_fork, checks):
    run, _ = train(cases.no_causal_mask)
    assert not alarms(run)
    assert {(check["needs_command"], check["applies"]) for check in checks} == {(True, False)}


@pytest.mark.parametrize(
    "options", [{"audit": False}, {"incidents": False}, {"defer": True}], ids=str
)
def test_the_model_is_not_run_again_against_the_users_wish(options, monkeypatch, checks):
    monkeypatch.delattr(auditor, "Sandbox")
    run, _ = train(cases.no_causal_mask, **options)
    assert not alarms(run)
    assert len(checks) == len(experiments.EXPERIMENTS)


@pytest.mark.parametrize("options", [{"audit": "yes"}, {"audit": True, "incidents": False}])
def test_a_wrong_audit_raises_at_the_call(options):
    with pytest.raises(vitals.Error, match="audit"):
        train(cases.causal_attention, **options)


def validate(samples=1, calls_eval=True):
    def between(model, run, step):
        if step == 2:
            model.train(not calls_eval)
            x = torch.randn(6, cases.LENGTH, cases.WIDTH)
            with torch.no_grad():
                outputs = [model(x.clone()) for _ in range(samples)]
            run.log(val_loss=outputs[0].mean())
            model.train()

    return between


def make_targets_and_validate_a_copy(model, run, step):
    with torch.no_grad():
        model(torch.randn(6, cases.LENGTH, cases.WIDTH))
    if step == 0:
        run.log(val_loss=1.0)


def functional_dropout():
    return cases.classifier(cases.Mix(lambda m, x: F.dropout(x, 0.2)))


def dropout_module():
    return cases.classifier(nn.Dropout(0.2))


def binary_units():
    return cases.classifier(cases.Mix(lambda m, x: x + torch.bernoulli(x.sigmoid())))


def dropout_made_in_forward():
    return cases.classifier(cases.Mix(lambda m, x: nn.Dropout(0.2)(x)))


@pytest.mark.parametrize(
    ("build", "between", "severities"),
    [
        (functional_dropout, validate(), ["warning"]),
        (functional_dropout, validate(samples=4), ["note"]),
        (functional_dropout, lambda *_: None, ["note"]),
        pytest.param(dropout_made_in_forward, validate(), ["warning"], marks=pytest.mark.slow),
        pytest.param(binary_units, validate(), [], marks=pytest.mark.slow),
        pytest.param(dropout_module, make_targets_and_validate_a_copy, [], marks=pytest.mark.slow),
        (dropout_module, validate(), []),
        (dropout_module, validate(calls_eval=False), ["warning"]),
        (dropout_module, validate(samples=4, calls_eval=False), []),
    ],
)
def test_dropout_in_validation_is_an_alarm_unless_it_is_sampled(
    build, between, severities, without_fork
):
    run, _ = train(build, 4, between, audit=True)
    found = [f for f in run.findings if f.kind == "eval_mismatch"]
    assert [(f.severity, f.where) for f in found] == [(severity, "1") for severity in severities]


BY_HAND = [
    (lambda x: x * (torch.rand_like(x) > 0.2) / 0.8, ["warning"]),
    (lambda x: x.div(0.9) * (0.9 + torch.rand(len(x), 1, 1)).floor_(), ["warning"]),
    (lambda x: torch.where(torch.rand(x.shape) < 0.5, 2 * x, 0), ["warning"]),
    (lambda x: x * torch.bernoulli(torch.full_like(x, 0.75)) / 0.75, ["warning"]),
    (lambda x: x.masked_fill(torch.rand_like(x) < 0.15, 0), ["note"]),
    (lambda x: x * (2 * (torch.rand_like(x) > 0.5).float() - 1), []),
    (lambda x: x * (torch.rand_like(x) < x.sigmoid()), []),
]


@pytest.mark.parametrize(
    ("mask", "severities"),
    [BY_HAND[0], *(pytest.param(*case, marks=pytest.mark.slow) for case in BY_HAND[1:])],
)
def test_a_mask_that_is_drawn_by_hand_is_dropout_if_it_is_rescaled(mask, severities, without_fork):
    build = lambda: cases.classifier(cases.Mix(lambda m, x: mask(x)))  # noqa: E731
    run, _ = train(build, 4, validate(), audit=True)
    assert [f.severity for f in run.findings if f.kind == "eval_mismatch"] == severities


def test_state_in_a_helper_object_is_a_note(without_fork):
    run, _ = train(reported_cases.state_in_a_helper_object, audit=True)
    found = [(f.kind, f.severity, f.where) for f in run.findings if f.kind in KINDS]
    assert found == [("stale_state", "note", "1.rnn")]


@pytest.mark.parametrize("clears", [False, True])
def test_autocast_around_the_loop_is_stale_unless_its_cache_is_cleared(clears):
    with torch.autocast("cpu", torch.bfloat16):
        between = lambda *_: clears and torch.clear_autocast_cache()  # noqa: E731
        run, _ = train(dropout_module, 3, between, audit=False)
    assert [finding.kind for finding in alarms(run)] == ["stale_state"] * (not clears)


def test_a_leak_that_a_checkpoint_brings_is_found_after_the_load(without_fork):
    def build():
        gate = nn.Parameter(torch.zeros(()), requires_grad=False)
        return cases.next_token(cases.Mix(lambda m, x, _: m.gate * cases.attend(x), gate=gate))

    def load(model, run, step):
        if step == 2:  # averaged weights are swapped in and out
            model.load_state_dict(model.state_dict())
            model.load_state_dict(model.state_dict())
        if step == 6:
            assert not alarms(run)
            model.load_state_dict(model.state_dict() | {"mix.gate": torch.ones(())})

    assert [f.kind for f in alarms(train(build, 10, load, audit=True)[0])] == ["future_leak"]


def test_a_later_batch_is_used_if_the_first_have_no_padding(without_fork):
    def build():
        model = cases.Reader(attends_to_padding=True, pool=cases.masked_mean)
        steps = iter(range(99))

        def loss(rng):
            mask = torch.ones(4, 9).long()
            mask[0, 5:] = next(steps) < 5
            logits = model(torch.randint(1, cases.WORDS, (4, 9), generator=rng) * mask, mask)
            return F.cross_entropy(logits, torch.arange(4))

        return model, loss

    (finding,) = alarms(train(build, 7, audit=True)[0])
    assert (finding.kind, finding.step) == ("padding_leak", 5)


def test_experiments_stay_within_the_budget(monkeypatch, checks):
    monkeypatch.setattr(auditor, "_BUDGET_SECONDS", 0)
    monkeypatch.setattr(auditor, "_BUDGET_STEPS", 0)
    train(dropout_module, 7, validate())
    assert {(check["step"], check["applies"]) for check in checks} == {(2, False)}
    monkeypatch.setattr(auditor, "_BUDGET_SECONDS", 3600)
    train(dropout_module, 7, validate())
    assert len({check["step"] for check in checks}) == 2


def test_the_budget_holds_within_an_experiment_and_over_all_rounds(monkeypatch, without_fork):
    """Each layer takes one second of a clock that nothing else moves."""
    now = [0.0]
    clock = SimpleNamespace(thread_time=lambda: now[0], monotonic=lambda: now[0])
    for module in (auditor, experiments, trial):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(auditor, "_cpu_seconds", clock.thread_time)
    monkeypatch.setattr(auditor, "_BUDGET_STEPS", 0)
    monkeypatch.setattr(sandbox, "first_custom_module", lambda model: None)

    def slow(m, x):
        now[0] += 1
        return x + 1

    def build():
        return cases.classifier(nn.Sequential(*(cases.Mix(slow) for _ in range(10))))

    for budget in (15, 35, 90):
        monkeypatch.setattr(auditor, "_BUDGET_SECONDS", budget)
        now[0] = 0
        train(build, 7, validate())
        assert 0.7 * budget < now[0] - 80 <= budget  # seven steps and a validation take 80
