import inspect
import itertools
import math
import pickle
import re
import subprocess
import sys
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from crossing import slow
from exact import same_bits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import lr_scheduler

import tensorvitals as vitals
from tensorvitals.capture import watcher
from tensorvitals.core.findings import Finding
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.debugging.recovery import snapshot
from tensorvitals.debugging.recovery.storage import Storage
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.rules.engine.runner import RuleRunner
from tensorvitals.writers import TensorBoard

OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.03, momentum=0.9),
    "adam": lambda weights: torch.optim.Adam(weights, 0.01),
}


class Training:
    """A regression whose batch depends on the step alone. `fault` may change the targets."""

    def __init__(self, optimizer="sgd", fault=lambda training, step, y: y, scaled=False):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.scaler = torch.amp.GradScaler("cpu", 1024, growth_interval=7, enabled=scaled)
        self.fault = fault
        self.losses = []
        self.states = {}

    def loss(self, step):
        x = torch.randn(32, 4, generator=torch.Generator().manual_seed(step))
        y = self.fault(self, step, x.sum(1, keepdim=True))
        return F.mse_loss(self.model(x), y)

    def train(self, steps, after_step=lambda: None):
        for step in steps:
            self.optimizer.zero_grad()
            self.scaler.scale(loss := self.loss(step)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            after_step()
            self.losses.append(loss.item())
            self.states[step + 1] = self.state()
        return self

    def state(self):
        held = self.optimizer.state_dict()["state"].values()
        tensors = [*self.model.state_dict().values(), *(t for one in held for t in one.values())]
        return [tensor.clone() for tensor in tensors]

    def watch(self, recovery=None, **options):
        quick = {"audit": False, "incidents": False, "system": False, "every": 8}
        on_fault = vitals.Recovery(**{"snapshot_every": 10} | (recovery or {}))
        return vitals.watch(self.model, self.optimizer, on_fault=on_fault, **quick | options)


def is_same(one, other):
    return len(one) == len(other) and all(map(same_bits, one, other))


def shifted(steps, by=30.0):
    return lambda training, step, y: y + by if step in steps else y


def damaged(steps, by=50.0):
    def fault(training, step, y):
        if step in steps:
            training.model[3].weight.data.mul_(by)
        return y

    return fault


def actions(run):
    found = sorted((f for f in run.findings if f.kind == "recovery"), key=lambda f: f.step)
    return [(finding.step, finding.cause) for finding in found]


def restored_step(run):
    [message] = [finding.message for finding in run.findings if finding.cause == "restore"]
    return int(re.search(r"state of step (\d+)", message)[1])


def alarm_kinds(run):
    return {finding.kind for finding in run.findings if finding.is_alarm}


def test_a_healthy_run_keeps_every_bit_and_its_parameter_groups():
    bare = Training("adam").train(range(60))
    watched = Training("adam")
    with watched.watch() as run:
        watched.train(range(60))
    assert is_same(watched.state(), bare.state())
    assert (
        watched.optimizer.state_dict()["param_groups"]
        == (bare.optimizer.state_dict()["param_groups"])
    )
    assert not alarm_kinds(run)


@pytest.mark.slow
def test_no_other_action_imports_the_recovery():
    script = """if True:
        import sys, torch, tensorvitals as vitals
        model = torch.nn.Linear(1, 1)
        vitals.watch(model, torch.optim.SGD(model.parameters()), on_fault="skip").close()
        assert not [name for name in sys.modules if "debugging.recovery" in name]"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("by", "on_device"),
    [(30.0, False), slow(math.nan, False), slow(30.0, True), slow(math.inf, True)],
)
def test_a_long_corrupt_stretch_gives_the_run_that_never_met_it(by, on_device, capsys):
    bad = [*range(40, 65), 70]
    twin = Training().train(step for step in range(80) if step not in bad)
    watched = Training(fault=shifted(bad, by))
    with mock.patch.object(watcher, "is_remote", return_value=on_device), watched.watch() as run:
        watched.train(range(80))
    assert is_same(watched.state(), twin.state())
    [finding] = [f for f in vitals.check(run.path) if f.kind == "recovery"]
    assert finding.message.startswith("Recovery skipped 26 steps: 40–64, 70\n")
    assert capsys.readouterr().err.count("Recovery skipped") == 1
    assert alarm_kinds(run) == {"recovery", "loss_spike" if math.isfinite(by) else "nonfinite"}


@pytest.mark.parametrize(("end", "later"), [slow(70, []), slow(999, [(70, "restore")])])
def test_wrong_labels_are_not_taken_for_damage_because_an_untrained_snapshot_bears_them(end, later):
    class Classifier(Training):
        def loss(self, step):
            x = torch.randn(32, 4, generator=torch.Generator().manual_seed(step))
            y = (x[:, :1] > 0) != (45 <= step < end)
            return F.binary_cross_entropy_with_logits(3 * self.model(x), y.float())

    training = Classifier()
    with training.watch({"snapshot_every": 50, "max_skips": 25}) as run:
        training.train(range(75))
    assert actions(run) == [(45, "skip"), *later]


@pytest.mark.parametrize("is_clipped", [False, True])
def test_a_huge_gradient_is_skipped_unless_the_loop_has_clipped_it(is_clipped):
    training = Training()
    with training.watch() as run:
        training.train(range(30))
        training.optimizer.zero_grad()
        loss = training.loss(30)
        (loss + 1e4 * (loss - loss.detach())).backward()
        nn.utils.clip_grad_norm_(training.model.parameters(), 1.0 if is_clipped else math.inf)
        training.optimizer.step()
    assert actions(run) == ([] if is_clipped else [(30, "skip")])


@pytest.mark.slow
def test_a_short_last_group_of_micro_batches_is_no_outlier():
    training = Training()
    training.optimizer.param_groups[0]["lr"] = 1e-5
    with training.watch() as run:
        for step, count in enumerate([8] * 20 + [1, 8]):
            training.optimizer.zero_grad()
            for _ in range(count):
                (training.loss(step % 2) / count).backward()
            training.optimizer.step()
    assert not actions(run)


@pytest.mark.parametrize("is_divided", [True, slow(False)])
def test_more_micro_batches_neither_hide_an_outlier_nor_make_one(is_divided):
    training = Training(fault=shifted([40], 6.0))
    with training.watch() as run:
        for step, count in enumerate([1] * 25 + [16] + [4 + 12 * (not is_divided)] * 17):
            training.optimizer.zero_grad()
            for _ in range(count):
                (training.loss(step) / (count if is_divided else 1)).backward()
            nn.utils.clip_grad_norm_(training.model.parameters(), 1.0)
            training.optimizer.step()
    assert actions(run) == [(40, "skip")]


def test_a_resumed_run_remembers_its_first_loss():
    """Beside a converged loss of 0.01, one of 0.4 is a spike. Beside the first, of 4, it is not."""
    training = Training()
    training.optimizer.param_groups[0]["lr"] = 0.0
    for first in (0, 30):
        with training.watch(name="a", resume=True, rules=[vitals.rules.LossSpike()]) as run:
            for step in range(first, first + 30):
                value = 0.4 if step == 55 else 4 * 0.7**step + 0.01 + 0.001 * (step % 2)
                training.optimizer.zero_grad()
                loss = training.loss(step)
                ((loss - loss.detach()) * value + value).backward()
                training.optimizer.step()
    assert vitals.load(run.path).findings == vitals.check(run.path) == []


@pytest.mark.slow
def test_data_far_worse_than_the_start_is_trained_on_after_the_limit():
    training = Training(fault=shifted(range(40, 999), 6.0))
    with training.watch({"max_skips": 15}) as run:
        training.train(range(130))
    assert actions(run) == [(40, "skip"), (55, "accept")]
    assert max(training.losses[-10:]) < 2  # the targets' variance is 4


class Text(Training):
    """Predicts the next token of a Markov chain. `change` gives what differs in a step."""

    def __init__(self, change=lambda step: None):
        super().__init__()
        self.model = nn.Sequential(nn.Embedding(16, 16), nn.LayerNorm(16), nn.Linear(16, 16))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.chains = (3 * torch.randn(2, 16, 16)).softmax(-1)
        self.change = change

    def loss(self, step):
        change = self.change(step)
        random = torch.Generator().manual_seed(step)
        x = torch.randint(16, (256,), generator=random)
        chain = (torch.arange(256) < {"mixture": 128, "stage": 256}.get(change, 0)).long()
        y = torch.multinomial(self.chains[chain, x], 1, generator=random)[:, 0]
        y = {"shuffled": y.roll(1), "constant": 0 * y}.get(change, y)
        self.optimizer.param_groups[0]["lr"] = 1.5 if change == "damage" else 0.01
        loss = F.cross_entropy(logits := self.model(x), y) * (4 if change == "weight" else 1)
        return loss + 10 * logits.square().mean() if change == "term" else loss


@pytest.mark.parametrize("change", ["mixture", slow("stage"), slow("weight"), slow("term")])
def test_a_lasting_jump_of_the_loss_changes_no_bit(change):
    steps = range(120 if change == "mixture" else 220)
    bare, watched = (Text(lambda step: change if step >= 80 else None) for _ in range(2))
    with watched.watch() as run:
        watched.train(steps)
    assert "loss_spike" in alarm_kinds(run)
    assert not actions(run)
    assert is_same(watched.state(), bare.train(steps).state())


@pytest.mark.slow
def test_data_that_can_only_be_guessed_is_not_undone_while_it_lasts():
    watched = Text(lambda step: "shuffled" if step >= 80 else None)
    with watched.watch() as run:
        watched.train(range(220))
    assert {cause for _, cause in actions(run)} == {"skip"}
    assert 1 <= len(vitals.load(run.path).metrics("optimizer/skipped")) <= 3


@pytest.mark.slow
def test_rare_hard_batches_that_do_no_harm_change_no_bit():
    bare, watched = (Text(lambda step: "stage" if step % 40 == 39 else None) for _ in range(2))
    with watched.watch() as run:
        watched.train(range(170))
    assert "loss_spike" in alarm_kinds(run)
    assert is_same(watched.state(), bare.train(range(170)).state())


@pytest.mark.parametrize(
    ("change", "end", "on_device"),
    [
        ("stage", 95, False),
        slow("stage", 150, True),
        slow("shuffled", 90, False),
        slow("shuffled", 150, False),
        slow("constant", 130, False),
    ],
)
def test_a_corrupt_stretch_that_looked_like_new_data_is_undone(change, end, on_device):
    watched = Text(lambda step: change if 80 <= step < end else None)
    with mock.patch.object(watcher, "is_remote", return_value=on_device), watched.watch() as run:
        watched.train(range(end + 8))
    [restored_at] = [step for step, cause in actions(run) if cause == "restore"]
    assert restored_at <= end + 3
    twin = Text().train([*range(80), *range(max(restored_at + 1, end), end + 8)])
    assert is_same(watched.state(), twin.state())


class Prose(Training):
    """Predicts the characters of real text. Their frequencies alone beat an untrained model."""

    TEXT = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))

    def __init__(self, change):
        super().__init__()
        self.model = nn.Sequential(nn.Embedding(128, 16), nn.Flatten(), nn.Linear(48, 64))
        self.model.extend([nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 128)])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.003)
        self.change = change

    def loss(self, step):
        random = torch.Generator().manual_seed(step)
        starts = torch.randint(len(self.TEXT) - 4, (512, 1), generator=random)
        change = self.change(step)
        rows = self.TEXT[starts + torch.arange(4)]
        rows = {"reversed": rows.flip(1), "one token": 0 * rows + 36}.get(change, rows)
        y = rows[:, 3].roll(int(change == "shuffled"))
        return F.cross_entropy(self.model(rows[:, :3]), y)


@pytest.mark.parametrize("end", [190, slow(220)])
def test_shuffled_labels_are_undone_although_their_end_is_no_jump(end):
    watched = Prose(lambda step: "shuffled" if 150 <= step < end else None)
    with watched.watch() as run:
        watched.train(range(end + 25))
    assert max(watched.losses[150:]) < watched.losses[0]
    [restored_at] = [step for step, cause in actions(run) if cause == "restore"]
    twin = Prose(lambda step: None).train([*range(150), *range(restored_at + 1, end + 25)])
    assert is_same(watched.state(), twin.state())


@pytest.mark.slow
def test_text_that_is_learnt_anew_is_not_taken_for_a_return():
    bare, watched = (Prose(lambda step: "reversed" if step >= 150 else None) for _ in range(2))
    with watched.watch() as run:
        watched.train(range(260))
    assert "loss_spike" in alarm_kinds(run)
    assert is_same(watched.state(), bare.train(range(260)).state())


@pytest.mark.slow
@pytest.mark.parametrize("change", ["one token", "shuffled", "reversed"])
def test_corrupt_text_is_no_source_although_the_loss_on_it_falls(change):
    watched = Prose(lambda step: change if step // 40 in (4, 7) else None)
    with watched.watch():
        watched.train(range(350))
    assert is_same(watched.states[280], watched.states[320]) == (change != "reversed")


@pytest.mark.slow
@pytest.mark.parametrize(("jump", "expected"), [(3.0, []), (6.0, [(62, "skip")])])
def test_growing_gradients_make_only_a_loss_above_the_first_one_suspect(jump, expected):
    class Scripted(Training):
        def loss(self, step):
            value = jump if step >= 62 else 4 * 0.7**step + 0.1 + 0.01 * (step % 2)
            loss = super().loss(0)
            return (loss - loss.detach()) / (1 if step >= 60 else 3) + value

    training = Scripted()
    training.optimizer.param_groups[0]["lr"] = 1e-6
    with training.watch() as run:
        training.train(range(64))
    assert actions(run) == expected


@pytest.mark.slow
def test_a_lasting_change_does_not_let_far_worse_data_in():
    training = Training(fault=lambda _, step, y: y + 2.8 * (step >= 40) + 4 * (90 <= step < 93))
    with training.watch({"max_skips": 25}) as run:
        training.train(range(100))
    assert 2.5 * training.losses[0] < training.losses[90] < 2 * max(training.losses[40:65])
    assert actions(run) == [(90, "skip")]


@pytest.mark.slow
@pytest.mark.parametrize(("change", "is_source"), [("mixture", True), ("shuffled", False)])
def test_data_that_recurs_is_trained_on_if_it_can_be_learnt(change, is_source):
    watched = Text(lambda step: change if step // 40 in (2, 4, 6) else None)
    with watched.watch() as run:
        watched.train(range(290))
    assert [cause for _, cause in actions(run)].count("restore") == 1
    is_applied = [not is_same(watched.states[s], watched.states[s + 1]) for s in range(240, 280)]
    assert is_applied == [is_source] * 40


@pytest.mark.slow
@pytest.mark.parametrize("corruption", ["shuffled", "constant"])
def test_a_source_that_was_undone_does_not_let_corrupt_data_in(corruption):
    watched = Text(lambda step: {2: "mixture", 4: corruption}.get(step // 40))
    with watched.watch():
        watched.train(range(212))
    assert max(watched.losses[-5:]) < 1.15 * max(watched.losses[155:160])


@pytest.mark.slow
def test_the_noise_of_a_new_level_is_not_taken_for_a_second_change():
    class Dropped(Training):
        def loss(self, step):
            random = torch.Generator().manual_seed(step)
            noise = 1 + (0.1 if step >= 80 else 0.25) * torch.randn((), generator=random)
            level = 2.0 if step >= 80 else 0.2 + 2 * 0.9**step
            loss = super().loss(step)
            first_few = {80: 0.89, 81: 1.0, 82: 1.02, 83: 0.99}
            return loss - loss.detach() + level * first_few.get(step, noise)

    training = Dropped()
    training.optimizer.param_groups[0]["lr"] = 1e-4
    with training.watch() as run:
        training.train(range(100))
    assert not actions(run)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        slow(lambda layer: layer.reset_parameters(), []),
        slow(lambda layer: layer.weight.mul_(layer.weight.abs() > 0.6), []),
        (lambda layer: layer.weight.data.mul_(0.1), []),
        slow(lambda layer: layer.weight.data.add_(0.6 * torch.randn(16, 16)), []),
        slow(lambda layer: layer.weight.mul_(-30), [(85, "skip"), (89, "restore")]),
    ],
)
def test_the_scripts_own_edit_of_a_weight_stands_unless_it_ruins_the_model(edit, expected):
    training = Text()
    with training.watch() as run:
        training.train(range(85))
        with torch.no_grad():
            edit(training.model[2])
        training.train(range(85, 95))
    assert training.losses[85] > 1.5 * training.losses[84]
    assert actions(run) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "write", [lambda weight: weight.detach().clamp_(-5, 5), lambda weight: weight.data.mul_(0.999)]
)
def test_a_loop_that_clamps_or_decays_its_weights_is_still_guarded(write):
    training = Text(lambda step: "shuffled" if 80 <= step < 90 else None)
    with training.watch() as run:
        training.train(range(98), lambda: write(training.model[2].weight))
    assert restored_step(run) == 80


@pytest.mark.slow
def test_an_average_that_is_swapped_in_and_out_is_no_edit():
    training = Text(lambda step: "shuffled" if 80 <= step < 90 else None)
    with training.watch() as run:
        training.train(range(80))
        weight = training.model[2].weight.detach()
        own = weight.clone()
        weight.zero_().copy_(own)
        training.train(range(80, 98))
    assert restored_step(run) == 80


class Weighted(Training):
    def __init__(self, weight, fault=lambda training, step, y: y):
        super().__init__("adam", fault)
        self.weight = weight

    def loss(self, step):
        loss = super().loss(step)
        return loss + self.weight(step) * (loss - loss.detach() + 1).sqrt()


@pytest.mark.slow
@pytest.mark.parametrize("before", [0.0, 0.001])
def test_a_term_that_is_switched_on_is_no_outlier(before):
    training = Weighted(lambda step: 50.0 if step >= 40 else before)
    with training.watch() as run:
        training.train(range(50))
    assert not actions(run)


@pytest.mark.slow
def test_a_restore_does_not_bring_back_the_losses_of_a_lower_weight():
    training = Weighted(lambda step: 50.0 if step >= 52 else 0.0, damaged([55], math.nan))
    with training.watch() as run:
        training.train(range(70))
    assert actions(run) == [(55, "restore")]


@pytest.mark.slow
def test_a_moderate_jump_from_damaged_weights_is_not_taken_for_new_data():
    training = Text(lambda step: "damage" if step == 84 else None)
    with training.watch() as run:
        training.train(range(95))
    assert training.losses[85] < 2 * training.losses[0]
    assert actions(run) == [(85, "skip"), (89, "restore")]


@pytest.mark.slow
def test_a_new_part_of_the_data_is_not_skipped_for_ever():
    training = Training(fault=shifted(range(30, 999, 2), 6.0))
    with training.watch({"max_skips": 4}) as run:
        training.train(range(60))
    assert actions(run) == [(30, "skip"), (50, "accept")]


@pytest.mark.slow
@pytest.mark.parametrize(("by", "is_accepted"), [(3.8, True), (30.0, False)])
def test_a_rare_data_set_is_trained_on_unless_it_is_far_worse_than_the_start(by, is_accepted):
    training = Training(fault=shifted(range(60, 999, 12), by))
    with training.watch({"max_skips": 12}) as run:
        training.train(range(160))
    assert actions(run)[-1][1] == ("accept" if is_accepted else "skip")


@pytest.mark.slow
@pytest.mark.parametrize("by", [30.0, math.nan])
def test_bad_batches_between_good_ones_are_not_taken_for_damage(by):
    # From step 45 on, a trial in the 4th step of a stretch would meet a good batch.
    bad = [40, 42, *(step for step in range(45, 90) if step % 4)]
    twin = Training().train(step for step in range(95) if step not in bad)
    watched = Training(fault=shifted(bad, by))
    with watched.watch() as run:
        watched.train(range(95))
    assert actions(run) == [(40, "skip")]
    assert is_same(watched.state(), twin.state())


def test_only_the_forward_and_backward_of_a_trial_see_its_weights():
    training = Training(fault=shifted(range(40, 99)))
    weight = training.model[0].weight
    in_forward = []
    outside = []
    training.model[0].register_forward_hook(lambda *_: in_forward.append(weight.clone()))
    with training.watch():
        training.train(range(40))
        own = weight.clone()
        in_forward.clear()
        for step in range(40, 45):
            for _ in range(2):
                outside.append(weight.clone())  # as an average of the weights reads them
                with torch.no_grad():
                    training.model.eval()(torch.ones(2, 4))
                outside.append(in_forward.pop())
                training.model.train()
                loss = training.loss(step)
                outside.append(weight.clone())
                loss.backward()
                outside.append(weight.clone())
            training.optimizer.step()
            training.optimizer.zero_grad()
    assert all(torch.equal(one, own) for one in outside)
    assert [i // 2 for i, one in enumerate(in_forward) if not torch.equal(one, own)] == [3, 3]
    assert is_same(training.state(), training.states[40])


@pytest.mark.slow
def test_a_trial_covers_a_weight_that_only_the_loss_reads():
    class FusedHead(Training):
        def loss(self, step):
            x = torch.randn(32, 4, generator=torch.Generator().manual_seed(step))
            y = self.fault(self, step, x.sum(1, keepdim=True))
            for layer in self.model[:3]:
                x = layer(x)
            return F.mse_loss(F.linear(x, self.model[3].weight), y)

    training = FusedHead(fault=damaged([55]))
    with training.watch() as run:
        training.train(range(60))
    assert actions(run) == [(55, "skip"), (59, "restore")]


def test_a_checkpoint_after_ctrl_c_in_a_trial_has_the_current_weights():
    training = Training(fault=shifted(range(40, 99)))
    with training.watch():
        training.train(range(43))
        training.model[0].register_forward_hook(mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            training.train([43])
        assert is_same(training.state(), training.states[40])


@pytest.mark.parametrize("how", ["in backward", slow("whole model"), slow("signal handler")])
def test_no_way_to_stop_in_a_trial_saves_the_snapshots_weights(how):
    training = Training(fault=shifted(range(40, 99)))
    model = training.model
    saved = []

    def stop(*_):
        if how == "signal handler":
            saved.append(model.state_dict()["0.weight"].clone())
        raise KeyboardInterrupt

    with training.watch():
        training.train(range(43))
        register = model[0].weight.register_hook if how == "in backward" else None
        with (register or model[0].register_forward_hook)(stop), pytest.raises(KeyboardInterrupt):
            training.train([43])
        if how == "whole model":
            model = pickle.loads(pickle.dumps(model))
        saved.append(model[0].weight.detach().clone())
    assert same_bits(saved[0], training.states[40][0])


@pytest.mark.parametrize("goes_on", [False, slow(True)])
def test_weights_loaded_before_a_trial_are_kept(goes_on):
    training = Training(fault=shifted(range(40, 99)))
    best = Training("adam").train(range(5)).model.state_dict()
    with training.watch():
        training.train(range(43))
        training.model.load_state_dict(best)
        training.train(range(43, 43 + goes_on))
    assert is_same([*training.model.state_dict().values()], [*best.values()])


@pytest.mark.parametrize("failing_copy", [2, slow(3), slow(6)])
def test_an_interrupt_while_a_trial_begins_leaves_the_current_weights(failing_copy):
    training = Training(fault=shifted(range(40, 99)))
    swap = snapshot.Snapshot.swap_weights
    copy = torch.Tensor.copy_
    calls = itertools.count(1)

    def interrupted_copy(*args):
        if next(calls) == failing_copy:
            raise KeyboardInterrupt
        return copy(*args)

    def interrupted_swap(*args):
        with mock.patch.object(torch.Tensor, "copy_", interrupted_copy):
            swap(*args)

    with (
        mock.patch.object(snapshot.Snapshot, "swap_weights", interrupted_swap),
        pytest.raises(KeyboardInterrupt),
        training.watch(),
    ):
        training.train(range(50))
    assert is_same(training.state(), training.states[40])


@pytest.mark.slow
def test_a_warm_restart_is_left_alone():
    def train(training):
        for step in range(110):
            training.optimizer.param_groups[0]["lr"] = 1e-4 if 80 <= step < 90 else 0.03
            training.train([step])
        return training.state()

    def fault(training, step, y):
        if step == 91:  # what the first large update may do to a model in a sharp minimum
            training.model[3].bias.data.add_(4.0)
        return y

    watched = Training(fault=fault)
    with watched.watch():
        state = train(watched)
    assert is_same(state, train(Training(fault=fault)))


@pytest.mark.slow
def test_a_load_into_a_converged_model_does_not_make_a_hard_batch_an_outlier():
    class Converged(Training):
        def loss(self, step):
            loss = super().loss(step)
            return loss / loss.detach() * (0.2 if step == 80 else max(0.8**step, 1e-4))

    training = Converged()
    training.optimizer.param_groups[0]["lr"] = 1e-4
    with training.watch() as run:
        training.train(range(50))
        training.model.load_state_dict(training.model.state_dict())
        training.train(range(50, 82))
    assert not actions(run)


@pytest.mark.slow
def test_endless_nan_raises_at_the_limit_with_the_weights_from_before():
    training = Training(fault=shifted(range(20, 999), math.nan))
    with (
        pytest.raises(vitals.FaultError, match="15 steps in a row"),
        training.watch({"max_skips": 15}) as run,
    ):
        training.train(range(99))
    assert run.step == 35
    assert is_same(training.state(), training.states[20])


@pytest.mark.parametrize(
    ("optimizer", "by", "step", "on_disk"),
    [
        ("adam", 50.0, 59, False),
        slow("sgd", math.nan, 55, True),
        slow("sgd", 50.0, 59, False),
        slow("adam", math.nan, 55, False),
    ],
)
def test_damaged_weights_are_replaced_by_an_earlier_state(optimizer, by, step, on_disk, tmp_path):
    training = Training(optimizer, damaged([55], by))
    folder = tmp_path / "snapshots" if on_disk else None
    with training.watch({"folder": folder}, every=1) as run:
        training.train(range(100))
        assert not on_disk or not any(folder.iterdir())
    assert actions(run)[-1] == (step, "restore")
    restored = restored_step(run)
    assert 25 <= restored <= 45
    assert is_same(training.states[step + 1], training.states[restored])
    assert max(training.losses[-10:]) < 2  # the targets' variance is 4
    assert alarm_kinds(run) <= {"recovery", "loss_spike", "nonfinite", "activation_growth"}
    assert [f.step for f in run.findings if f.kind == "loss_spike"] in ([], [55])


def test_the_first_snapshot_has_no_optimizer_state():
    training = Training("adam", damaged([3], math.nan))
    initial = [weight.clone() for weight in training.model.parameters()]
    with training.watch():
        training.train(range(4))
    assert is_same([w.detach() for w in training.model.parameters()], [w.detach() for w in initial])
    assert not training.optimizer.state


@pytest.mark.slow
def test_the_loss_scale_outlasts_bad_batches_and_is_restored():
    scales = {}

    def fault(training, step, y):
        hook = training.model.register_forward_hook(
            lambda *_: scales.update({step: training.scaler.get_scale()}) or hook.remove()
        )
        return shifted(range(20, 40), math.nan)(
            training, step, damaged([55], math.nan)(training, step, y)
        )

    training = Training(fault=fault, scaled=True)
    with training.watch() as run:
        training.train(range(58))
    assert scales[40] == scales[20] > 1024
    assert actions(run)[-1] == (55, "restore")
    assert scales[56] == scales[41] < scales[55]


def by_hand(optimizer):
    return mock.Mock(step=lambda: optimizer.param_groups[0].update(lr=0.02))


SCHEDULERS = {
    "chainable": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.99),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 99),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=2),
    "by hand": by_hand,
}


def applied_rate(training, step):
    """Measure the rate from a step of SGD: it is the update over the momentum."""
    weight = training.model[0].weight
    before = weight.detach().clone()
    training.train([step])
    momentum = training.optimizer.state[weight]["momentum_buffer"]
    return ((before - weight).norm() / momentum.norm()).item()


@pytest.mark.parametrize("name", ["chainable", *map(slow, list(SCHEDULERS)[1:])])
def test_a_second_rewind_lowers_the_rate_on_top_of_the_scheduler(name):
    def train(training):
        scheduler = SCHEDULERS[name](training.optimizer)
        training.train(range(15), lambda: scheduler.step(*[1.0] * (name == "plateau")))
        return training.optimizer.param_groups[0]["lr"]

    training = Training(fault=damaged([3, 6], math.nan))
    with training.watch() as run:
        rate = train(training)
        assert rate == train(Training())
        assert applied_rate(training, 15) == pytest.approx(0.3 * rate, rel=1e-3)
    assert alarm_kinds(run) == {"nonfinite", "recovery"}


@pytest.mark.parametrize("raises_in", ["body", "closure", "hook"])
def test_a_step_that_raises_leaves_the_users_own_rate(raises_in):
    training = Training(fault=damaged([3, 6], math.nan))
    optimizer = training.optimizer
    step = optimizer.step  # as Accelerate holds it
    body = inspect.getclosurevars(type(optimizer).step).nonlocals["func"]
    fail = mock.Mock(side_effect=MemoryError)
    with training.watch():
        training.train(range(8))
        training.loss(8).backward()
        closure = [lambda: training.loss(8).backward()] * (raises_in == "closure")
        with (
            optimizer.register_step_pre_hook(fail if raises_in == "hook" else lambda *_: None),
            mock.patch.object(optimizer, "_init_group", fail),
            pytest.raises(MemoryError),
        ):
            step(*closure)
        assert optimizer.param_groups[0]["lr"] == 0.03
        assert applied_rate(training, 9) == pytest.approx(0.3 * 0.03, rel=1e-3)
    assert inspect.getclosurevars(type(optimizer).step).nonlocals["func"] is body


@pytest.mark.slow
def test_after_a_restore_the_rules_are_checked_as_often_as_at_the_start():
    training = Training()
    with training.watch(every=1) as run:
        training.train(range(150))
        training.fault = damaged([150], math.nan)
        training.train([150])
        with mock.patch.object(RuleRunner, "_check_block") as check:
            training.train(range(151, 175))
    assert actions(run)[0] == (150, "restore")
    assert [call.args[0].last for call in check.call_args_list][:3] == [150, 160, 170]


def test_every_action_reaches_tensorboard():
    training = Training(fault=damaged([3, 6], math.nan))
    with training.watch(writers=TensorBoard(on_error="raise")) as run:
        training.train(range(8))
        training.fault = shifted([8, 9], math.nan)
        training.train(range(8, 11))
    events = EventAccumulator(str(run.path / "tensorboard"), {"tensors": 0}).Reload()
    texts = {
        event.step: event.tensor_proto.string_val[0].decode()
        for event in events.Tensors("findings/recovery")
    }
    assert list(texts) == [3, 6, 8]
    assert "restored the state of step 0, at step 3" in texts[3]
    assert "lowered the learning rate to 0.3" in texts[6]
    assert "skipped step 8" in texts[8]
    assert [e.step for e in events.Scalars("optimizer/skipped") if e.value] == [3, 6, 8, 9]
    factors = {e.step: round(e.value, 3) for e in events.Scalars("optimizer/rate_factor")}
    assert factors == dict.fromkeys(range(7, 11), 0.3)


@pytest.mark.parametrize("how", ["same folder", slow("checkpoint"), slow("switched off")])
def test_the_factor_survives_a_resume(how):
    first = Training(fault=damaged([3, 6], math.nan))
    with first.watch(name="a"):
        first.train(range(9))
    second = Training()
    if how != "same folder":
        torch.save(first.optimizer.state_dict(), "optimizer.pt")
        second.optimizer.load_state_dict(torch.load("optimizer.pt", weights_only=True))
    place = {"name": "a", "resume": True, "step": 2} if how == "same folder" else {}
    with second.watch({"rate_factor": 1} if how == "switched off" else {}, **place):
        factor = 1 if how == "switched off" else 0.3
        assert applied_rate(second, 2) == pytest.approx(factor * 0.03, rel=1e-3)


def test_it_gives_up_after_the_stated_attempts():
    training = Training(fault=damaged(range(3, 99, 3), math.nan))
    with (
        pytest.raises(vitals.FaultError, match="after 2 attempts"),
        training.watch({"max_attempts": 2}) as run,
    ):
        training.train(range(30))
    assert run.step == 9


@pytest.mark.slow
def test_a_rate_that_is_too_high_is_lowered_until_the_run_learns():
    training = Training()
    training.optimizer.param_groups[0]["lr"] = 2.0
    with training.watch(every=1) as run:
        training.train(range(150))
    assert max(training.losses[-10:]) < 2  # the targets' variance is 4
    assert vitals.load(run.path).metrics("optimizer/rate_factor")["value"][-1].as_py() < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("rise", [0.0, 0.1])
def test_an_alarm_of_dead_units_lowers_the_rate_only_once_the_loss_rises(rise):
    class Flat(Training):
        def loss(self, step):
            loss = super().loss(step)
            return loss - loss.detach() + 2 * (1 + rise * (step >= 60)) + 0.02 * (step % 2)

    alarm = Finding(
        kind="dead_units", severity="warning", step=35, where="0", message="", advice=""
    )
    alarms = itertools.chain([[]] * 40, [[alarm]], itertools.repeat([]))
    training = Flat()
    with (
        mock.patch.object(RecordDispatcher, "pop_alarms_of_dynamics", side_effect=alarms),
        training.watch(rules=()) as run,
    ):
        training.train(range(100))
    assert [(step > 60, cause) for step, cause in actions(run)] == [(True, "restore")] * (rise > 0)


def test_nothing_from_before_the_users_own_load_is_restored():
    training = Training(fault=damaged([33], math.nan))
    loaded = Training("adam").train(range(5)).model
    with training.watch():
        training.train(range(30))
        training.model.load_state_dict(loaded.state_dict())
        training.train(range(30, 34))
    assert same_bits(training.model[0].weight.detach(), loaded[0].weight.detach())


@pytest.mark.slow
def test_frozen_weights_are_not_copied_and_close_frees_the_rest():
    training = Training()
    training.model[0].register_parameter("table", nn.Parameter(torch.ones(10**5), False))
    training.optimizer.add_param_group({"params": [training.model[0].table]})
    buffers = []
    allocate = Storage._allocate

    def tracked(*args):
        buffer = allocate(*args)
        buffers.append((len(buffer), torch.utils.weak.TensorWeakRef(buffer)))
        return buffer

    with mock.patch.object(Storage, "_allocate", tracked), training.watch({"snapshot_every": 2}):
        training.train(range(40))
        assert 2 <= sum(ref() is not None for _, ref in buffers) <= 5
    assert max(size for size, _ in buffers) < 4000
    assert all(ref() is None for _, ref in buffers)


def test_a_model_over_the_budget_costs_one_warning_and_is_still_guarded():
    training = Training(fault=shifted([25]))
    with (
        pytest.warns(VitalsWarning, match="do not fit") as warned,
        training.watch({"max_bytes": 1000}) as run,
    ):
        training.train(range(30))
    assert len(warned) == 1
    assert actions(run) == [(25, "skip")]


@pytest.mark.slow
def test_a_healthy_snapshot_is_kept_while_the_loss_creeps_up():
    def fault(training, step, y):
        if step == 100:
            training.model[3].weight.data.fill_(math.nan)
        signs = torch.arange(len(y))[:, None] % 2 * 2 - 1
        return y + signs * max(step - 45, 0) / 25

    training = Training(fault=fault)
    with (
        mock.patch.object(snapshot.TrainingState, "size", return_value=4096),
        training.watch({"max_bytes": 2 * 4096}, rules=()) as run,
    ):
        training.train(range(101))
    assert restored_step(run) <= 70  # the two latest snapshots are of steps 90 and 100


def test_in_rl_only_nan_is_skipped():
    training = Training(fault=lambda _, step, y: y + {25: 3000, 28: math.nan}.get(step, 0))
    training.optimizer.param_groups[0]["lr"] = 1e-8
    with training.watch() as run:
        training.train(range(30), lambda: run.log(reward=1.0))
    assert actions(run) == [(28, "skip")]


@pytest.mark.slow
def test_a_spike_of_two_opposed_losses_is_left_alone():
    torch.manual_seed(0)
    model = nn.ModuleDict({"d": nn.Linear(2, 1), "g": nn.Linear(2, 2)})
    optimizers = [torch.optim.SGD(part.parameters(), 1e-4) for part in model.values()]
    with vitals.watch(model, optimizers, on_fault="recover", audit=False, system=False) as run:
        for step in range(30):
            for optimizer in optimizers:
                optimizer.zero_grad()
                (model.d(model.g(torch.ones(2))) - 99 * (step == 25)).square().sum().backward()
                optimizer.step()
    assert not actions(run)


@pytest.mark.parametrize(
    "settings",
    [{"max_skips": 0}, {"rate_factor": 2}, {"sigmas": "6"}, {"folder": 3}, {"snapshot_every": 0.5}],
)
def test_a_wrong_setting_is_refused(settings):
    with pytest.raises(vitals.UsageError, match=next(iter(settings))):
        vitals.Recovery(**settings)


def test_recovery_needs_the_optimizer_and_a_reading_before_the_update():
    training = Training()
    with pytest.raises(vitals.UsageError, match="needs the optimizer"):
        vitals.watch(training.model, on_fault="recover")
    with pytest.raises(vitals.UsageError, match='"recover" must know'):
        training.watch(defer=True)


def test_plain_skips_print_their_steps_once(capsys):
    training = Training(fault=shifted([2, 4, 5, 6, 9], math.nan))
    with vitals.watch(training.model, training.optimizer, on_fault="skip", incidents=False):
        training.train(range(11))
    said = capsys.readouterr().err
    assert said.count("is skipped") == 1
    assert "skipped 5 steps: 2, 4–6, 9." in said
