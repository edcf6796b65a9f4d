import pytest
import torch
from integrations.stacks import llama, sentences
from integrations.test_lightning import Regressor, pytestmark  # noqa: F401
from integrations.test_lightning import trainer as lightning_trainer
from integrations.test_transformers import InOrder, logged
from transformers import TrainingArguments

from tensorvitals.integrations import lightning, transformers

STEPS = 240
BATCH = 8


def train_llama(on_fault, corrupt=(), rate=1e-2):
    """Return the mean of the last losses, and the actions that were taken."""
    rows = sentences(STEPS * BATCH)
    for index in (step * BATCH + row for step in corrupt for row in range(BATCH)):
        rows[index] = rows[index] | {"labels": torch.full((8,), 31)}
    callback = transformers.VitalsCallback(on_fault=on_fault or "warn", audit=False)
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    arguments = TrainingArguments(
        "out",
        num_train_epochs=1,
        logging_steps=10,
        learning_rate=rate,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=10,
        per_device_train_batch_size=BATCH,
        **quiet,
    )
    callbacks = [callback] if on_fault else []
    trainer = InOrder(llama(), arguments, train_dataset=rows, callbacks=callbacks)
    trainer.train()
    findings = callback.run.findings if on_fault else []
    return logged(trainer, "loss")[-1][1], [f for f in findings if f.is_alarm]


@pytest.mark.slow
def test_a_llama_under_the_trainer_comes_back_from_a_corrupt_stretch():
    corrupt = range(205, 229)
    unaided, _ = train_llama(None, corrupt)
    loss, alarms = train_llama("recover", corrupt)
    assert loss < 0.05 < 0.5 < unaided
    assert [finding.kind for finding in alarms] == ["loss_spike", "recovery"]
    assert alarms[1].message.startswith("Recovery skipped 24 steps: 206–229\n")


@pytest.mark.slow
def test_a_llama_under_the_trainer_comes_back_from_too_high_a_rate():
    unaided, _ = train_llama(None, rate=3.0)
    loss, alarms = train_llama("recover", rate=3.0)
    assert loss < 0.1 * unaided, alarms
    assert "restore" in {finding.cause for finding in alarms}
    assert not {"bad_schedule", "state_not_loaded", "not_updating"} & {f.kind for f in alarms}


@pytest.mark.slow
def test_lightning_restores_damaged_weights_and_lowers_the_rate_in_its_closure():
    class Damaged(Regressor):
        def on_train_batch_start(self, batch, index):
            if index in (3, 6):
                next(self.parameters()).data.fill_(torch.nan)
            self.before = [weight.detach().clone() for weight in self.parameters()]

    model = Damaged()
    callback = lightning.VitalsCallback(on_fault="recover", audit=False)
    loader = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4)
    lightning_trainer(callback, max_epochs=1).fit(model, loader, loader)
    assert [f.step for f in callback.run.findings if f.cause == "restore"] == [3, 6]
    # Adam's first update moves each value by the rate.
    moved = (list(model.parameters())[-1] - model.before[-1]).abs().max().item()
    assert moved == pytest.approx(0.3 * 0.01, rel=1e-3)
