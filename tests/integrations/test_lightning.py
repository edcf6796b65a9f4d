import copy
import pickle
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from integrations.stacks import Bystander, assert_same_weights, steps_of
from lightning.pytorch.loggers import Logger
from torch import nn
from training import adam, alarms, error, mlp, nan_forward, series, with_culprit

import tensorvitals as vitals
from tensorvitals.integrations.discovery import Discovery
from tensorvitals.integrations.lightning import VitalsCallback

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.* is deprecated:FutureWarning"),
]


class Regressor(lightning.LightningModule):
    def __init__(self, lr=0.01, net=mlp):
        super().__init__()
        self.save_hyperparameters("lr")
        torch.manual_seed(0)
        self.net, self.criterion = net(), nn.MSELoss()

    def training_step(self, x, index):
        loss = self.criterion(self.net(x), x[:, :3])
        self.log("loss", loss)
        return loss

    def validation_step(self, x, index):
        self.log("loss", self.criterion(self.net(x), x[:, :3]))

    def test_step(self, x, index):
        self.log("test_loss", self.criterion(self.net(x), x[:, :3]))

    def on_train_epoch_end(self):
        self.log("epochs_done", self.current_epoch + 1.0)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(4, 4), mlp()

    def training_step(self, x, index):
        of_generator, of_critic = self.optimizers()
        fake = self.generator(torch.randn_like(x))
        self._update(of_critic, (self.critic(fake.detach()) - self.critic(x)).sigmoid())
        self._update(of_generator, 1 - self.critic(fake).sigmoid())

    def configure_optimizers(self):
        return adam(self.generator), adam(self.critic)

    def _update(self, optimizer, losses):
        optimizer.zero_grad()
        self.manual_backward(losses.mean())
        optimizer.step()


class Notebook(Logger):
    name, version = "notebook", 0

    def __init__(self):
        self.entries = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        self.entries += [(step, name, value) for name, value in metrics.items()]


def data(batches=4, zero_in=None):
    x = torch.randn(batches * 16, 4, generator=torch.Generator().manual_seed(0))
    if zero_in is not None:
        x[zero_in * 16, 0] = 0
    return torch.utils.data.DataLoader(x, batch_size=16)


def trainer(*callbacks, **arguments):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    usual = {"accelerator": "cpu", "max_epochs": 2, "enable_checkpointing": False}
    return lightning.Trainer(callbacks=list(callbacks), **quiet | usual | arguments)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_rows_match_float64_and_no_bit_changes(precision):
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "precision": precision}
    with Bystander(bare := Regressor()) as bystander:
        trainer(**settings).fit(bare, data(), data(2))
    trainer(callback := VitalsCallback(), **settings).fit(watched := Regressor(), data(), data(2))

    recording = vitals.load(callback.run.path)
    bystander.check(recording)
    assert_same_weights(watched, bare)
    assert (recording.state, steps_of(recording)) == ("finished", [0, 1, 2, 3])
    assert recording.config["lr"] == 0.01
    assert recording.config["trainer"]["accumulate_grad_batches"] == 2


def test_metrics_are_those_that_a_logger_gets_without_the_sanity_check():
    logging = {"logger": (notebook := Notebook()), "log_every_n_steps": 1, "val_check_interval": 2}
    trainer(VitalsCallback(), **logging).fit(Regressor(), data(), data(2))
    recording = vitals.load("vitals")
    names = {"loss": "loss", "val/loss": "loss", "epochs_done": "epochs_done"}
    ours = [(s, theirs, value) for n, theirs in names.items() for s, value in series(recording, n)]
    assert sorted(ours) == sorted(entry for entry in notebook.entries if entry[1] != "epoch")
    assert [step for step, _ in series(recording, "val/loss")] == [1, 3, 5, 7]


def test_healthy_training_raises_no_alarm():
    trainer(VitalsCallback(), max_epochs=6).fit(Regressor(), data(40), data(2))
    assert alarms(vitals.load("vitals")) == []


def test_planted_nan_is_blamed_on_its_module():
    model = Regressor(net=lambda: with_culprit(nan_forward))
    trainer(VitalsCallback()).fit(model, data(zero_in=2), data(2))
    assert alarms(vitals.load("vitals")) == error(2, "forward", "net.culprit")


def test_skipping_keeps_the_weights_finite():
    model = Regressor(net=lambda: with_culprit(nan_forward))
    trainer(VitalsCallback(on_fault="skip")).fit(model, data(zero_in=2), data(2))
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert steps_of(vitals.load("vitals")) == [0, 1, 3, 4, 5, 7]


def test_exception_is_recorded_as_the_end_of_the_run():
    model = Regressor(net=lambda: with_culprit(nan_forward))
    with pytest.raises(vitals.FaultError):
        trainer(VitalsCallback(on_fault="raise")).fit(model, data(zero_in=2), data(2))
    assert vitals.load("vitals").state == "failed"


@pytest.mark.parametrize("model", [Regressor, Gan])
def test_resuming_goes_on_in_the_same_run_with_one_step_a_batch(model):
    first = trainer(VitalsCallback(), limit_val_batches=0, max_epochs=1)
    first.fit(model(), data())
    first.save_checkpoint("a.ckpt")
    first.fit_loop.max_epochs = 3
    first.fit(first.lightning_module, data())
    assert steps_of(vitals.load("vitals")) == list(range(12))

    trainer(VitalsCallback(), limit_val_batches=0).fit(model(), data(), ckpt_path="a.ckpt")
    (path,) = (path for path in Path("vitals").iterdir() if path.is_dir())
    updates = vitals.load(path).stats(signal="update").to_pylist()
    for name, _ in model().named_parameters():
        assert [row["step"] for row in updates if row["name"] == name] == list(range(8))


def test_several_optimizers_have_global_step_as_a_metric():
    trainer(VitalsCallback(), max_epochs=1).fit(Gan(), data())
    assert series(vitals.load("vitals"), "trainer/global_step") == [(0, 2), (1, 4), (2, 6), (3, 8)]


def test_evaluation_after_training_is_added_at_the_step_of_its_weights():
    watched, model = trainer(VitalsCallback(), max_epochs=1), Regressor()
    watched.validate(model, data(2), verbose=False)
    assert not Path("vitals").exists()
    watched.fit(model, data(), data(2))
    watched.save_checkpoint("a.ckpt")
    (first,) = watched.test(model, data(2), verbose=False)
    (second,) = trainer(VitalsCallback()).test(model, data(3), "a.ckpt", verbose=False)
    wanted = [(3, first["test_loss"]), (3, second["test_loss"])]
    assert series(vitals.load("vitals"), "test_loss") == wanted


def test_callback_can_be_copied_and_pickled_during_training():
    copies = []

    class Copying(lightning.Callback):
        def on_train_batch_end(self, *_):
            copies[:] = copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))

    trainer(callback := VitalsCallback(name="a"), Copying()).fit(Regressor(), data(), data(1))
    for other in copies:
        trainer(other).fit(Regressor(), data(), data(1))
    assert [item.run.path.name for item in (callback, *copies)] == ["a", "a-2", "a-3"]


def test_unmodified_trainer_is_discovered():
    discovery = Discovery({})
    try:
        model = Regressor(net=lambda: with_culprit(nan_forward))
        trainer().fit(model, data(zero_in=2), data(2))
    finally:
        discovery.close(None)
    assert alarms(vitals.load("vitals")) == error(2, "forward", "net.culprit")


@pytest.mark.slow
def test_callback_serves_pytorch_lightning_where_the_script_uses_that():
    code = (
        "import sys, pytorch_lightning as pl\n"
        "from pytorch_lightning.demos.boring_classes import BoringModel\n"
        "from tensorvitals.integrations.lightning import VitalsCallback\n"
        "pl.Trainer(callbacks=[VitalsCallback()], max_steps=3, logger=False).fit(BoringModel())\n"
        "assert 'lightning' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert steps_of(vitals.load("vitals")) == [0, 1, 2]


def test_resume_false_begins_a_new_run_at_the_checkpoints_step():
    first = trainer(VitalsCallback(), max_epochs=1)
    first.fit(Regressor(), data(), data(1))
    first.save_checkpoint("a.ckpt")
    trainer(callback := VitalsCallback(resume=False)).fit(
        Regressor(), data(), data(1), ckpt_path="a.ckpt"
    )
    assert steps_of(vitals.load(callback.run.path)) == [4, 5, 6, 7]
    assert vitals.load(callback.run.path).epochs == [(2, 7)]


def test_writers_get_each_epoch_and_the_results_of_a_later_test():
    watched = trainer(VitalsCallback(writers=vitals.writers.StatsJson("logs")))
    watched.fit(model := Regressor(), data(), data(2))
    watched.test(model, data(2), verbose=False)
    rows = vitals.writers.StatsJson.load_existing_json("logs")
    assert [row["epoch_num"] for row in rows[:8]] == [1] * 4 + [2] * 4
    assert "test_loss" in rows[-1]
    assert vitals.load("vitals").epochs == [(1, 3), (2, 7)]


def test_metrics_of_the_progress_bar_cost_no_further_item(monkeypatch):
    class Shown(Regressor):
        def training_step(self, x, index):
            loss = super().training_step(x, index)
            self.log("shown", loss, prog_bar=True)
            return loss

    converted = []
    monkeypatch.setattr(
        "lightning.pytorch.trainer.connectors.logger_connector.result.convert_tensors_to_scalars",
        lambda value: converted.append(value.item()),
    )
    trainer().fit(Shown(), data())
    bare = converted.copy()
    trainer(callback := VitalsCallback()).fit(Shown(), data())
    assert converted == 2 * bare
    assert [value for _, value in callback.run.history("shown")] == bare
