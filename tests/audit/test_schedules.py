"""Schedules that are stepped at the wrong cadence, and healthy ones that resemble them."""

import functools
import math
import runpy
from types import SimpleNamespace as Space

import pytest
import torch
from audit.state_kit import findings_of, slow_after, verdict
from crossing import slow
from faults import kit
from torch.optim import lr_scheduler as schedulers

import tensorvitals as vitals
from tensorvitals.capture.state.epoch_counts import find_epoch_counts
from tensorvitals.core.records import MetricsRecord
from tensorvitals.rules import BadSchedule
from tensorvitals.rules.engine.runner import RuleRunner

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


def judge(rates, steps=400, first=0, loss=lambda step: 2.0):
    """Run the rule on the rates and a loss. `rates(step)` gives one, or one for each group."""
    found = []
    runner = RuleRunner([BadSchedule()], [], found.append)
    for step in range(first, first + steps):
        values = rates(step) if isinstance(rates(step), tuple) else (rates(step),)
        names = tuple(f"optimizer/lr/{group}" for group in range(len(values)))
        runner.add_metrics(MetricsRecord(step, 0.0, (*names, "loss"), (*values, loss(step))))
        runner.step_ends(step, is_last=step == first + steps - 1)
    return found


def cosine(progress):
    return (1 + math.cos(math.pi * progress)) / 2


FAULTY = {
    "runs on below zero": (lambda i: 1 - i / 100, "negative", 101),
    "negative from the start": (lambda i: -0.1, "negative", 0),
    "one group decays below zero": (lambda i: (1.0, 1 - i / 50), "negative", 51),
    "linear, in epochs": (lambda i: max(0.0, 1 - i / 20), "ran out", 20),
    "milestones, in epochs": (lambda i: 0.1 ** min(i // 30, 2), "ran out", 60),
    "exponential, in epochs": (lambda i: 0.9**i, "ran out", 66),
    "vanishes in a third of the run": (lambda i: 0.94**i, "ran out", 112),
    "down to a tenth, in epochs": (lambda i: max(0.1, cosine(min(i / 20, 1))), "ran out", 16),
    "never leaves zero": (lambda i: 0.0, "never rose", 0),
}
HEALTHY = {
    "decay to zero": lambda i: cosine(i / 399),
    "overshoot by a step": lambda i: 1 - i / 398,
    "rounds to below zero": lambda i: max(1 - i / 390, -1e-17),
    "a floor for the last third": lambda i: max(0.01, cosine(min(i / 260, 1))),
    "warm restarts": lambda i: cosine(i % 20 / 20),
    "triangles": lambda i: abs(i % 20 - 10) / 10,
    "cosine cycles from the bottom": lambda i: 1 - cosine(i / 20),
    "cosine cycles by epoch": lambda i: cosine(i // 10 / 4),
    "ascent in one group": lambda i: (0.1, -0.1),
    "ascent that begins later": lambda i: (0.1, 0.1 if i < 50 else -0.1),
    "one group is frozen early": lambda i: (0.1, max(0.0, 0.1 - i / 100)),
    "a short first stage": lambda i: 1.0 if i < 20 else 0.01,
    "one over the step": lambda i: 1 / (1 + i),
}


@pytest.mark.parametrize("name", FAULTY)
def test_the_rates_show_a_fault_while_the_loss_stalls(name):
    rates, words, step = FAULTY[name]
    (finding,) = judge(rates)
    assert (finding.severity, finding.step) == ("warning", step)
    assert words in finding.message


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_schedule_gives_no_finding(name):
    assert judge(HEALTHY[name]) == []


CHOICES = {
    "cosine cycles": lambda i: 0.1 + 0.9 * cosine(i / 20),
    "cosine cycles to zero, after a warm-up": lambda i: i / 5 if i < 5 else cosine((i - 5) / 30),
    "an early floor": lambda i: max(0.1, 1 - i / 15),
    "an early and low floor": lambda i: max(0.01, 1 - i / 15),
}


@pytest.mark.parametrize("name", CHOICES)
def test_what_may_be_a_choice_is_a_note_while_the_loss_falls(name):
    found = judge(CHOICES[name], loss=lambda step: 0.5 + 1.5 * 0.95**step)
    assert [finding.severity for finding in found] == ["note"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "alarms"),
    [
        (lambda i: float(i >= 130), []),
        (lambda i: 0.0, ["never rose"]),
        (lambda i: (i >= 130) * (1 - (i - 130) / 100), ["negative"]),
    ],
    ids=["rises", "stays", "rises, then falls below 0"],
)
def test_a_rate_that_begins_at_zero_is_an_alarm_only_until_it_rises(tmp_path, factor, alarms):
    run = train(tmp_path, by_hand(factor), lambda i: 1, 320)
    found = findings_of(run, "bad_schedule") + findings_of(run, "not_updating")
    messages = [finding.message for finding in found if finding.is_alarm]
    assert len(messages) == len(alarms)
    assert all(words in message for words, message in zip(alarms, messages, strict=True))
    has_note = any("was 0 until step 130" in finding.message for finding in found)
    assert has_note == (alarms != ["never rose"])


def train_in_epochs(tmp_path, factor, stepped, batches, epochs, rate=1e-2):
    model = kit.mlp()
    optimizer = kit.adam(model, rate)
    scheduler = None if stepped == "by hand" else schedulers.LambdaLR(optimizer, factor)
    samples = torch.utils.data.TensorDataset(*kit.vectors(0, 16 * batches))
    loader = torch.utils.data.DataLoader(samples, batch_size=16, shuffle=True)
    with vitals.watch(model, optimizer, dir=tmp_path, audit=False) as run:
        for epoch in range(epochs):
            if stepped == "by hand":
                kit.set_rate(optimizer, rate * factor(epoch))
            for x, y in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                if stepped == "by step":
                    scheduler.step()
            if stepped == "by epoch":
                scheduler.step()
    return run


def steps_of_alarms(run):
    """Return the steps at which the rules raise an alarm, even one that they later take back."""
    steps = []
    rules = [BadSchedule(), vitals.rules.NotUpdating(), vitals.rules.Plateau()]

    class Spy(vitals.rules.Rule):
        kind = "spy"

        def check(self, block):
            steps.extend(block.last for rule in rules for one in rule.check(block) if one.is_alarm)
            return ()

    vitals.check(run.path, rules=[Spy()])
    return steps


@pytest.mark.parametrize(
    ("stepped", "length", "batches", "epochs", "rate"),
    [
        ("by epoch", 3, 30, 2, 1e-2),
        slow("by epoch", 3, 299, 2, 1e-2),
        slow("by epoch", 3, 1150, 2, 1e-2),
        slow("by hand", 3, 250, 2, 1e-2),
        slow("by step", 100, 100, 3, 1e-2),
        slow("by step", 10_000, 200, 4, 1e-3),
    ],
)
def test_a_warm_up_from_zero_raises_no_alarm_at_any_time(
    tmp_path, stepped, length, batches, epochs, rate
):
    warm = lambda i: min(i / length, 1)  # noqa: E731
    run = train_in_epochs(tmp_path, warm, stepped, batches, epochs, rate)
    assert steps_of_alarms(run) == []
    assert [str(finding) for finding in run.findings if finding.is_alarm] == []
    assert vitals.check(run.path) == vitals.load(run.path).findings


@pytest.mark.parametrize(
    ("stepped", "batches", "epochs", "latest"),
    [
        ("by step", 120, 1, 20),
        slow("by epoch", 50, 8, 150),
        slow("never", 50, 8, 150),
        slow("by hand", 50, 8, 150),
        slow("by hand", 1500, 1, 1300),
    ],
)
def test_a_rate_that_stays_at_zero_is_an_alarm_long_before_the_end(
    tmp_path, stepped, batches, epochs, latest
):
    run = train_in_epochs(tmp_path, lambda i: 0.0, stepped, batches, epochs)
    assert min(steps_of_alarms(run)) < latest
    assert [finding.kind for finding in run.findings if finding.is_alarm] == ["bad_schedule"]


def test_a_rate_of_zero_is_a_note_at_once_and_an_alarm_by_the_end(tmp_path):
    model = kit.mlp()
    optimizer = kit.adam(model, 0.0)
    with vitals.watch(model, optimizer, dir=tmp_path, audit=False) as run:
        for step in range(32):
            x, y = kit.vectors(step, 16)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        assert [(f.kind, f.severity) for f in run.findings] == [("not_updating", "note")]
    assert [(f.kind, f.severity) for f in run.findings] == [("not_updating", "warning")]


def test_a_run_that_ends_with_the_rate_still_at_zero_is_an_alarm(tmp_path):
    run = train_in_epochs(tmp_path, lambda i: i / 3, "by epoch", 30, 1)
    assert verdict(run, "not_updating")[0] == "warning"


def test_a_phase_of_ascent_is_a_note():
    assert [f.severity for f in judge(lambda i: 0.1 if i < 50 else -0.1)] == ["note"]


@pytest.mark.slow
@pytest.mark.parametrize(("interval", "severity"), [(1, "warning"), (8, "note")])
def test_a_plateau_scheduler_that_is_stepped_by_the_epoch_may_reach_its_floor(
    tmp_path, interval, severity
):
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 4)
    optimizer = kit.adam(model, 1e-4)
    scheduler = schedulers.ReduceLROnPlateau(optimizer, patience=0, min_lr=1e-6)

    def advance(step, log):
        if step % interval == 0:
            scheduler.step(1.0)

    with vitals.watch(model, optimizer, dir=tmp_path, every=10) as run:
        kit.loop(steps=140, before=advance)(model, optimizer, run.log)
    assert [f.severity for f in findings_of(run, "bad_schedule")] == [severity]


def test_a_run_that_resumes_at_the_end_of_its_decay_is_healthy():
    assert judge(lambda i: max(0.01, (1010 - i) / 10), first=1000) == []


def train(tmp_path, make, calls, steps):
    """Train with `calls(step)` steps of the scheduler after each update."""
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 4)
    optimizer = kit.adam(model)
    scheduler = make(optimizer)

    def advance(step, log):
        for _ in range(calls(step) if step else 0):
            scheduler.step()

    with vitals.watch(model, optimizer, dir=tmp_path, every=10) as run:
        kit.loop(steps=steps, before=advance)(model, optimizer, run.log)
    return run


def warm_up(length):
    return lambda optimizer: schedulers.LambdaLR(optimizer, lambda i: min((i + 1) / length, 1))


def one_cycle(length):
    return lambda optimizer: schedulers.OneCycleLR(optimizer, 1e-2, length)


def cycles(count):
    def factor(step, num_training_steps):
        return cosine(2 * count * step / num_training_steps)

    function = functools.partial(factor, num_training_steps=160)
    return lambda optimizer: schedulers.LambdaLR(optimizer, function)


def anneal(length):
    return lambda optimizer: schedulers.CosineAnnealingLR(optimizer, length)


def warm_up_then_anneal(optimizer):
    parts = [schedulers.LinearLR(optimizer, total_iters=5), anneal(12)(optimizer)]
    return schedulers.SequentialLR(optimizer, parts, [5])


def by_hand(factor):
    return lambda optimizer: schedulers.LambdaLR(optimizer, factor)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "calls", "steps", "severity", "words"),
    [
        (anneal(40), lambda i: 4, 40, "warning", "advances by 4"),
        (anneal(10), lambda i: 1, 80, "note", "ended at step 10, and swings"),
        (warm_up_then_anneal, lambda i: 1, 90, "note", "ended at step 17, and swings"),
        (by_hand(lambda i: cosine(i / 10)), lambda i: 1, 80, "note", "swings"),
        (by_hand(lambda i: 1e-2 * min(1, (i + 1) / 20)), lambda i: 1, 101, "warning", "at 0.0001"),
        (by_hand(lambda i: 1e-3 * 0.99**i), lambda i: 1, 101, "note", "peaks at 1e-05"),
        (by_hand(lambda i: 1e-2 if i < 500 else 1), lambda i: 1, 101, None, None),
        (warm_up(10_000), lambda i: 1, 101, None, None),
        (anneal(160), lambda i: 4, 40, "note", "will last 40 updates"),
        (warm_up(200), lambda i: i % 20 == 0, 100, "warning", "once in 20 steps"),
        (warm_up(200), lambda i: 0, 100, "warning", "never stepped"),
        (warm_up(5), lambda i: i % 20 == 0, 110, None, None),
        (one_cycle(300), lambda i: i % 30 == 0, 110, None, None),
        (one_cycle(200), lambda i: i % 20 == 0, 200, "warning", "once in 20 steps"),
        (warm_up(40), lambda i: i % 20 == 0, 110, "note", "once in 20 steps"),
        (cycles(4), lambda i: 1, 160, None, None),
        (warm_up(200), lambda i: 1, 100, None, None),
    ],
)
def test_a_scheduler_s_cadence_is_judged(tmp_path, make, calls, steps, severity, words):
    run = train(tmp_path, make, calls, steps)
    last = findings_of(run, "bad_schedule")[:1]
    assert [(f.severity, words in f.message) for f in last] == [(severity, True)] * bool(severity)


@pytest.mark.parametrize(
    ("length", "epochs", "severity"),
    [(10, 8, "note"), slow(12, 8, "note"), slow(7, 7, "warning"), slow(12, 12, "warning")],
)
def test_a_cosine_may_cycle_unless_it_is_as_long_as_the_epochs(tmp_path, length, epochs, severity):
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 4)
    optimizer = kit.adam(model)
    scheduler = anneal(length)(optimizer)
    loader = torch.utils.data.DataLoader(torch.randn(12 * 4, 16), batch_size=4)
    with vitals.watch(model, optimizer, dir=tmp_path, every=10, audit=False) as run:
        for _ in range(epochs):
            for batch in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                scheduler.step()
    assert verdict(run, "bad_schedule")[0] == severity


SCRIPTS = {
    "a literal bound": ("for e in range(10):", 10, True),
    "a bound from 1": ("for e in range(1, args.rounds + 1):", 10, True),
    "a bound in a dict": ("for e in iter(range(settings['passes'])):", 10, True),
    "a trainer's setting": ("trainer = Space(args=Space(max_epochs=10))\nwhile True:", 10, True),
    "the epochs after a warm-up": ("NUM_EPOCHS = 17\nwhile True:", None, True),
    "another number of epochs": ("epochs = 30\nfor e in range(epochs):", 10, False),
    "other settings": ("warmup_epochs = epoch = steps_per_epoch = 10\nwhile True:", 10, False),
    "a cycle for each inner loop": ("for cycle in range(50):", 6, False),
}


@pytest.mark.parametrize("name", slow_after(1, SCRIPTS))
def test_a_cosine_is_an_alarm_before_the_end_if_the_script_has_as_many_epochs(tmp_path, name):
    header, length, is_fault = SCRIPTS[name]
    script = tmp_path / "train.py"
    inner = 6 if length == 6 else 25
    script.write_text(f"{header}\n    for i in range({inner}):\n        step()\n")
    model = torch.nn.Linear(16, 4)
    optimizer = kit.adam(model)
    scheduler = (anneal(length) if length else warm_up_then_anneal)(optimizer)

    def step():
        model(torch.randn(4, 16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if scheduler.last_epoch == 90:
            raise InterruptedError

    given = {"step": step, "Space": Space, "args": Space(rounds=10), "settings": {"passes": 10}}
    run = vitals.watch(model, optimizer, dir=tmp_path, every=10, audit=False)
    with pytest.raises(InterruptedError), run:
        runpy.run_path(str(script), given)
    assert verdict(run, "bad_schedule")[0] == ("warning" if is_fault else "note")


@pytest.mark.parametrize(
    ("counter", "inner"), [("i", "one in [optimizer]"), ("step", "_ in range(1)")]
)
def test_a_loop_within_each_step_does_not_make_the_steps_epochs(tmp_path, counter, inner):
    script = tmp_path / "train.py"
    loops = f"for e in range(3):\n for {counter} in range(10):\n  for {inner}:"
    script.write_text(f"{loops} counts = find()")
    given = {"optimizer": kit.adam(torch.nn.Linear(1, 1)), "find": find_epoch_counts}
    counts = runpy.run_path(str(script), given)["counts"]
    assert 3 in counts
    assert 10 not in counts


@pytest.mark.parametrize("use", slow_after(1, ["none", "its rate is copied", "it steps too"]))
def test_a_scheduler_must_drive_an_optimizer_that_is_used(tmp_path, use):
    model = torch.nn.Linear(16, 4)
    other = kit.adam(model)
    scheduler = anneal(100)(other)
    optimizer = kit.adam(model)

    def advance(step, log):
        scheduler.step()
        if use == "its rate is copied":
            kit.set_rate(optimizer, scheduler.get_last_lr()[0])
        elif use == "it steps too":
            other.step()

    with vitals.watch(model, optimizer, dir=tmp_path, every=10, audit=False) as run:
        kit.loop(steps=70, before=advance)(model, optimizer, run.log)
    assert verdict(run, "bad_schedule")[0] == ("warning" if use == "none" else None)
    assert not other._optimizer_step_post_hooks


def test_a_spike_after_a_jump_of_the_rate_is_not_blamed_on_the_batch(tmp_path, capsys):
    torch.manual_seed(0)
    model = kit.mlp()
    optimizer = kit.sgd(model)
    jump = kit.at(30, lambda: kit.set_rate(optimizer, 100.0))
    rules = [vitals.rules.LossSpike()]
    with vitals.watch(model, optimizer, dir=tmp_path, rules=rules) as run:
        kit.loop(steps=33, before=jump)(model, optimizer, run.log)
    assert "jumped from 0.1 to 100" in verdict(run, "loss_spike")[1]
    assert "batch" not in capsys.readouterr().err


@pytest.mark.parametrize(("rate", "blames_data"), [(1e-9, False), (0.0, False), (1e-3, True)])
def test_a_plateau_is_blamed_on_the_data_only_if_the_rate_is_usable(rate, blames_data):
    found = []
    runner = RuleRunner([vitals.rules.Plateau()], [], found.append)
    for step in range(300):
        runner.add_metrics(MetricsRecord(step, 0.0, ("loss", "optimizer/lr/0"), (2.0, rate)))
        runner.step_ends(step, is_last=step == 299)
    assert ("inputs and targets" in found[0].advice) == blames_data
