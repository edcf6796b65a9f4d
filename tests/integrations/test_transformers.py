import copy
import math
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from crossing import slow
from integrations.stacks import (
    CULPRIT,
    Bystander,
    assert_same_weights,
    fragile_llama,
    llama,
    sentences,
    steps_of,
)
from training import alarms, error, series
from transformers import Trainer, TrainerCallback, TrainingArguments

import tensorvitals as vitals
from tensorvitals.integrations.discovery import Discovery
from tensorvitals.integrations.transformers import VitalsCallback


class InOrder(Trainer):
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def trainer(*callbacks, model=None, poisoned=None, **arguments):
    usual = {"max_steps": 4, "logging_steps": 2, "save_strategy": "no", "learning_rate": 3e-3}
    usual |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    return InOrder(
        model or llama(),
        TrainingArguments("out", **quiet | usual | arguments),
        train_dataset=sentences(poisoned=poisoned),
        eval_dataset=sentences(8),
        callbacks=list(callbacks),
    )


def logged(trained, name):
    return [(entry["step"], entry[name]) for entry in trained.state.log_history if name in entry]


def test_rows_match_float64_at_the_trainers_steps_and_no_bit_changes():
    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    bare = trainer(**evaluating)
    with Bystander(bare.model, first_step=1) as bystander:
        bare.train()
    watched = trainer(callback := VitalsCallback(config={"note": "a"}), **evaluating)
    watched.train()

    recording = vitals.load(callback.run.path)
    bystander.check(recording)
    assert_same_weights(watched.model, bare.model)
    assert recording.state == "finished"
    for name in ("loss", "eval_loss", "grad_norm"):
        assert series(recording, name) == logged(bare, name) != []
    config = recording.config
    assert (config["note"], config["max_steps"], config["model"]["hidden_size"]) == ("a", 4, 16)
    assert not any(map(callable, map(vars(watched).get, ["_run_epoch", "training_step"])))


@pytest.mark.parametrize("extra", [{}, slow({"bf16": True, "activation_checkpointing": True})])
def test_healthy_training_raises_no_alarm(extra):
    settings = {"max_steps": 60, "warmup_steps": 5, "gradient_accumulation_steps": 1}
    trainer(callback := VitalsCallback(), **settings | extra).train()
    assert alarms(vitals.load(callback.run.path)) == []


def test_nan_that_the_trainers_log_hides_is_blamed_on_its_module():
    watched = trainer(callback := VitalsCallback(), model=fragile_llama(), poisoned=21)
    watched.train()
    assert all(math.isfinite(loss) for _, loss in logged(watched, "loss"))
    assert alarms(vitals.load(callback.run.path)) == error(3, "forward", CULPRIT)
    assert callback.run.findings[0].micro_batch == 1


@pytest.mark.slow
def test_skipping_keeps_the_weights_finite_and_the_steps_in_line():
    watched = trainer(VitalsCallback(on_fault="skip"), model=fragile_llama(), poisoned=21)
    watched.train()
    assert all(weight.isfinite().all() for weight in watched.model.parameters())
    assert steps_of(vitals.load("vitals")) == [1, 2, 4]


def test_exception_is_recorded_as_the_end_of_the_run():
    class Failing(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            raise OSError("no space")

    with pytest.raises(OSError, match="no space"):
        trainer(VitalsCallback(), Failing()).train()
    recording = vitals.load("vitals")
    assert recording.state == "failed"
    assert recording.manifest["attempts"][0]["error"] == "OSError: no space"


@pytest.mark.parametrize("restore", [False, slow(True)])
def test_resuming_goes_on_in_the_same_run_from_the_checkpoints_step(restore):
    saving = {"save_strategy": "steps", "save_steps": 2}
    trainer(first := VitalsCallback(), **saving).train()
    trainer(VitalsCallback(name="other"), max_steps=1).train()
    saving |= {"max_steps": 6, "restore_callback_states_from_checkpoint": restore}
    resumed = trainer(second := VitalsCallback(), **saving)
    resumed.train(resume_from_checkpoint="out/checkpoint-2")

    assert second.run.path == first.run.path
    recording = vitals.load(first.run.path)
    assert series(recording, "loss") == logged(resumed, "loss")
    assert recording.stats("lm_head", signal="output")["step"].to_pylist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_resume_with_no_name_tells_the_trials_of_a_sweep_apart():
    callbacks = [VitalsCallback(resume=True) for _ in range(3)]
    for callback, decay in zip(callbacks, (0.0, 0.1, 0.0), strict=True):
        trainer(callback, max_steps=1, weight_decay=decay).train()
    first, other, again = (callback.run.path for callback in callbacks)
    assert first == again != other


def test_checkpoint_made_without_the_callback_begins_a_run_at_its_step():
    saving = {"save_strategy": "steps", "save_steps": 2}
    trainer(**saving).train()
    trainer(VitalsCallback(), **saving).train(resume_from_checkpoint="out/checkpoint-2")
    assert steps_of(vitals.load("vitals")) == [3, 4]


def test_evaluation_after_training_is_added_under_a_validation_name():
    watched = trainer(VitalsCallback())
    watched.evaluate()
    assert not Path("vitals").exists()
    watched.train()
    loss = watched.evaluate(metric_key_prefix="dev")["dev_loss"]
    test_loss = watched.predict(sentences(8)).metrics["test_loss"]
    recording = vitals.load("vitals")
    assert series(recording, "eval/dev_loss") == [(4, loss)]
    assert series(recording, "test_loss") == [(4, test_loss)]
    assert (recording.state, steps_of(recording)) == ("finished", [1, 2, 3, 4])


def test_callback_can_be_copied_and_pickled_during_training():
    copies = []

    class Copying(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            copies[:] = copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))

    trainer(callback := VitalsCallback(name="a"), Copying(), max_steps=1).train()
    for other in copies:
        trainer(other, max_steps=1).train()
    assert [item.run.path.name for item in (callback, *copies)] == ["a", "a-2", "a-3"]


def test_unmodified_trainer_is_discovered():
    discovery = Discovery({})
    try:
        trainer(model=fragile_llama(), poisoned=21).train()
    finally:
        discovery.close(None)
    assert alarms(vitals.load("vitals")) == error(2, "forward", CULPRIT)


@pytest.mark.parametrize(
    "options",
    [{"evry": 2}, {"step": 3}, {"every": 0}, {"on_fault": "stop"}, {"name": "a/b"}, {"config": 1}],
)
def test_wrong_option_is_refused_at_once(options):
    with pytest.raises(vitals.Error, match=next(iter(options))):
        VitalsCallback(**options)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["transformers", "lightning"])
def test_missing_library_is_named_with_its_extra(library):
    hide = f"sys.modules.update(dict.fromkeys(['{library}', 'pytorch_lightning']))"
    code = f"import sys; {hide}; import tensorvitals.integrations.{library}"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"pip install 'tensorvitals[{library}]'" in process.stderr
