"""These need no integration: `watch` takes what they return."""

import contextlib

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from integrations.stacks import (
    CULPRIT,
    Bystander,
    assert_same_weights,
    batches,
    fragile_llama,
    llama,
    steps_of,
)
from peft import LoraConfig, get_peft_model
from training import alarms, column, error

import tensorvitals as vitals


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Its state is shared by the whole process."""

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"))


def train(model, precision="no", watched=True, count=32, poisoned=None, **options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision=precision)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=3e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, batches(count, poisoned))
    with vitals.watch(model, optimizer, **options) if watched else contextlib.nullcontext():
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    return vitals.load("vitals") if watched else None


STACKS = pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["full", "lora"])


@STACKS
@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.one_in(3)
def test_rows_match_float64_and_no_bit_changes(adapt, precision):
    with Bystander(bare := adapt(llama())) as bystander:
        train(bare, precision, watched=False)
    recording = train(watched := adapt(llama()), precision)
    bystander.check(recording)
    assert_same_weights(watched, bare)
    assert steps_of(recording) == [0, 1, 2, 3]


@pytest.mark.one_in(2)
@STACKS
def test_planted_nan_is_blamed_on_its_module(adapt):
    model = adapt(fragile_llama())
    prefix = "base_model.model." if adapt is with_lora else ""
    assert alarms(train(model, poisoned=21)) == error(2, "forward", prefix + CULPRIT)


@pytest.mark.slow
@STACKS
def test_healthy_training_raises_no_alarm(adapt):
    assert alarms(train(adapt(llama()), count=640)) == []


def test_only_the_adapters_have_updates_under_the_names_that_peft_gives_them():
    model = with_lora(llama())
    updated = set(column(train(model).stats(signal="update"), "name"))
    assert updated == {name for name, _ in model.named_parameters() if "lora_" in name}


def test_adapters_can_be_recorded_alone():
    recording = train(with_lora(llama()), layers="*.lora_*")
    names = set(column(recording.stats(signal="weight"), "name"))
    assert {"lora_" in name for name in names} == {True}
