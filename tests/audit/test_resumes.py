"""Resumes that lose state, and healthy runs that load or reset it."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from audit.state_kit import slow_after, verdict
from faults import kit
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import tensorvitals as vitals
from tensorvitals.integrations.discovery import Discovery

SAMPLES = torch.randn(640, 16, generator=torch.Generator().manual_seed(0))
PARTS = {
    "model": "the weights",
    "optimizer": "the optimizer's state",
    "scheduler": "the schedule",
    "data": "the place in the data",
}
STEPS = 24


def linear(optimizer):
    return lr_scheduler.LinearLR(optimizer, 1, 0.1, 50)


class Job:
    def __init__(self, seed=0, rate=3e-2, model=None, samples=SAMPLES, schedule=linear):
        torch.manual_seed(seed)
        self.model = model or kit.mlp(widths=(16, 32, 4))
        self.optimizer = kit.adam(self.model, rate)
        self.scheduler = schedule(self.optimizer)
        self.loader = DataLoader(samples, 16)
        self.data = iter(self.loader)

    def train(self, steps):
        for _ in range(steps):
            if (x := next(self.data, None)) is None:
                self.data = iter(self.loader)
                x = next(self.data)
            self.optimizer.zero_grad()
            F.mse_loss(self.model(x), x[:, :4]).backward()
            self.optimizer.step()
            self.scheduler.step()

    def restore(self, other, lost=()):
        for part in ("model", "optimizer", "scheduler"):
            if part not in lost:
                saved = copy.deepcopy(getattr(other, part).state_dict())
                getattr(self, part).load_state_dict(saved)
        if "data" not in lost:
            self.data = other.data
        return self


def in_two_attempts(tmp_path, resume, first=Job, **options):
    job = first()
    with vitals.watch(job.model, job.optimizer, dir=tmp_path, name="run", **options):
        job.train(STEPS)
    job = resume(job)
    with vitals.watch(
        job.model, job.optimizer, dir=tmp_path, name="run", resume=True, **options
    ) as run:
        job.train(6)
    return verdict(run, "state_not_loaded")


def in_one_process(tmp_path, resume):
    job = Job()
    with vitals.watch(job.model, job.optimizer, dir=tmp_path) as run:
        job.train(STEPS)
        (resume(job) or job).train(6)
    return verdict(run, "state_not_loaded")


def listed(message):
    return [part for part, words in PARTS.items() if words in message.split("\n")[0]]


@pytest.mark.parametrize(
    "lost",
    slow_after(1, [list(PARTS), ["model"], ["optimizer", "scheduler"], ["data"]]),
    ids=" ".join,
)
def test_one_finding_lists_what_a_new_attempt_lost(tmp_path, lost):
    severity, message = in_two_attempts(tmp_path, lambda old: Job().restore(old, lost))
    assert (severity, listed(message)) == ("warning", lost)


@pytest.mark.slow
def test_weights_from_another_seed_are_lost_too(tmp_path):
    _, message = in_two_attempts(tmp_path, lambda old: Job(seed=1).restore(old, ["model"]))
    assert listed(message) == ["model"]


@pytest.mark.slow
def test_deferred_reads_find_the_same(tmp_path):
    _, message = in_two_attempts(tmp_path, lambda old: Job(), defer=True, every=4)
    assert listed(message) == list(PARTS)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "severity"), [(50, "warning"), (50 - STEPS, "note")])
def test_a_new_scheduler_that_continues_from_the_loaded_rate_is_found(tmp_path, length, severity):
    def job(length=50):
        return Job(schedule=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length))

    found = in_two_attempts(tmp_path, lambda old: job(length).restore(old, ["scheduler"]), job)
    assert (found[0], listed(found[1])) == (severity, ["scheduler"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The epoch parameter")
def test_a_scheduler_that_is_given_its_position_needs_no_state(tmp_path):
    def job():
        return Job(schedule=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 50))

    def resume(old):
        new = job().restore(old, ["scheduler"])
        positions = iter(range(STEPS + 1, 50))
        step = new.scheduler.step
        new.scheduler.step = lambda: step(next(positions))
        return new

    assert in_two_attempts(tmp_path, resume, job) == (None, None)


def constant(**options):
    return Job(rate=1e-3, schedule=lambda o: lr_scheduler.LambdaLR(o, lambda _: 1), **options)


@pytest.mark.slow
@pytest.mark.parametrize(("has_crashed", "severity"), [(False, "note"), (True, "warning")])
def test_a_fresh_optimizer_may_be_a_second_stage_unless_the_first_was_cut_short(
    tmp_path, has_crashed, severity
):
    job = constant()
    options = {"dir": tmp_path, "name": "run"}
    with contextlib.suppress(OSError), vitals.watch(job.model, job.optimizer, **options):
        job.train(STEPS)
        if has_crashed:
            raise OSError
    job = constant(model=job.model)
    with vitals.watch(job.model, job.optimizer, resume=True, **options) as run:
        job.train(6)
    assert verdict(run, "state_not_loaded")[0] == severity


def test_a_complete_resume_is_healthy(tmp_path):
    assert in_two_attempts(tmp_path, lambda old: Job(seed=1).restore(old)) == (None, None)


@pytest.mark.slow
def test_a_new_stage_may_start_its_optimizer_and_data_afresh(tmp_path):
    assert in_two_attempts(tmp_path, lambda old: Job(rate=1e-3, model=old.model)) == (None, None)


@pytest.mark.slow
def test_unshuffled_data_may_start_again_at_the_end_of_an_epoch(tmp_path):
    def job():
        return Job(samples=SAMPLES[: 16 * STEPS])

    assert in_two_attempts(tmp_path, lambda old: job().restore(old, ["data"]), job) == (None, None)


@pytest.mark.slow
def test_a_new_optimizer_that_is_not_restored_is_found_within_a_process(tmp_path):
    lost = ["optimizer", "scheduler"]
    severity, message = in_one_process(
        tmp_path, lambda old: Job(model=old.model).restore(old, lost)
    )
    assert (severity, listed(message)) == ("warning", lost)


def restore_everything(job):
    return Job(model=job.model).restore(job)


def reset_the_optimizer(job):
    job.optimizer.load_state_dict(Job().optimizer.state_dict())


def swap_in_an_average_and_reset(job):
    live = copy.deepcopy(job.model.state_dict())
    job.model.load_state_dict(Job(seed=1).model.state_dict())
    job.model.load_state_dict(live)
    job.optimizer.state.clear()


def start_over(job):
    job.restore(Job())


def rewind_only_the_weights(job):
    """To their initial values, with an optimizer that was saved a little later."""
    early = Job()
    early.train(3)
    job.restore(early, ["model"])
    job.model.load_state_dict(Job().model.state_dict())


def begin_a_stage_from_the_best_weights(job):
    job.model.load_state_dict(job.model.state_dict())
    return Job(rate=1e-3, model=job.model)


@pytest.mark.parametrize(
    "change",
    [
        restore_everything,
        reset_the_optimizer,
        swap_in_an_average_and_reset,
        start_over,
        rewind_only_the_weights,
        begin_a_stage_from_the_best_weights,
    ],
)
@pytest.mark.slow
def test_deliberate_loads_and_resets_are_healthy(tmp_path, change):
    assert in_one_process(tmp_path, change) == (None, None)


def under_run(tmp_path, script):
    discovery = Discovery({"dir": tmp_path, "name": "run"})
    try:
        script()
    finally:
        discovery.close(None)
    findings = vitals.load(tmp_path / "run").findings
    return [(f.severity, listed(f.message)) for f in findings if f.kind == "state_not_loaded"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("resume", "lost"),
    [
        (lambda old: Job(model=old.model).restore(old, ["optimizer"]), ["optimizer"]),
        (restore_everything, None),
        (begin_a_stage_from_the_best_weights, None),
        (lambda old: Job(model=old.model).restore(Job()), None),
        (lambda old: Job(model=old.model), None),
    ],
    ids=["no optimizer state", "complete", "new stage", "start over", "no load"],
)
def test_run_follows_a_resume_to_a_new_optimizer(tmp_path, resume, lost):
    def script():
        job = Job()
        job.train(STEPS)
        resume(job).train(6)

    assert under_run(tmp_path, script) == ([("warning", lost)] if lost else [])


def replace_the_loaded_optimizer(old, rate=3e-2):
    return Job(rate=rate, model=Job().restore(old).model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("resume", "expected"),
    [
        (lambda old: Job().restore(old, ["optimizer"]), [("warning", ["optimizer"])]),
        (replace_the_loaded_optimizer, [("warning", ["optimizer"])]),
        (lambda old: Job().restore(old, ["scheduler"]), [("note", ["scheduler"])]),
        (lambda old: Job().restore(old), []),
        (lambda old: Job().restore(old, ["optimizer", "scheduler"]), []),
        (lambda old: replace_the_loaded_optimizer(old, 1e-3), []),
    ],
    ids=["no state", "replaced", "no schedule", "complete", "fine-tuning", "another rate"],
)
def test_a_run_that_begins_from_a_checkpoint_needs_no_history(tmp_path, resume, expected):
    old = Job()
    old.train(STEPS)
    assert under_run(tmp_path, lambda: resume(old).train(6)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("is_continued", [False, True])
@pytest.mark.parametrize(
    ("is_reordered", "is_remapped", "severity"),
    [(True, False, "warning"), (True, True, None), (False, False, None)],
)
def test_moments_must_return_to_their_own_weights(
    tmp_path, is_reordered, is_remapped, severity, is_continued, defer
):
    def job():
        return Job(model=kit.mlp(widths=(16, 48, 48, 48, 4)), rate=1e-2)

    def resume(old):
        new = job()
        weights = new.optimizer.param_groups[0]["params"]

        def reorder():
            weights[2:6] = weights[4:6] + weights[2:4]

        if is_reordered and not is_remapped:
            reorder()
        new.restore(old)
        if is_remapped:
            reorder()
        return new

    torch.manual_seed(0)
    if is_continued:
        found = in_two_attempts(tmp_path, resume, job, defer=defer)
    else:
        old = job()
        old.train(STEPS)
        new = resume(old)
        with vitals.watch(new.model, new.optimizer, dir=tmp_path, defer=defer) as run:
            new.train(6)
        found = verdict(run, "state_not_loaded")
    assert found[0] == severity
    assert not severity or "each other's moments" in found[1]
