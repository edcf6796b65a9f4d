"""What `tensorvitals run` collects from a script's own loggers, and records as its config."""

import argparse
import contextlib
import gc
import sys
import threading
from pathlib import Path

import forked
import numpy as np
import pytest
import torch
from integrations.stacks import batches, llama, sentences
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import tensorvitals as vitals
from tensorvitals.integrations.discovery import Discovery
from tensorvitals.integrations.script_logs import ScriptLogs


@pytest.fixture(autouse=True)
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


@contextlib.contextmanager
def collecting(**options):
    logs = ScriptLogs()
    logs.install()
    discovery = Discovery({"name": "run"} | options, logs)
    try:
        yield
    finally:
        discovery.close(None)


def logged(path="vitals/run"):
    series = {}
    for row in vitals.load(path).metrics().to_pylist():
        if not row["name"].startswith(("optimizer/", "system/")):
            series.setdefault(row["name"], []).append((row["step"], row["value"]))
    return series


def in_tensorboard(folder, tag):
    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def steps(count, model=None):
    model = model or nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(count):
        model(torch.randn(4, 2)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield step


@pytest.fixture(params=["torch.utils.tensorboard", "tensorboardX"])
def writer_type(request):
    return __import__(request.param, fromlist=["SummaryWriter"]).SummaryWriter


@pytest.fixture
def wandb(monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield wandb
    wandb.teardown()


def test_scalars_land_on_our_steps_from_before_the_first_to_after_the_last(writer_type):
    methods = dict(vars(writer_type))
    finders = list(sys.meta_path)
    with collecting(), writer_type("logs") as writer:
        total = torch.tensor(7.0)
        writer.add_scalar("val/loss", total, 0)
        total += 1
        for step in steps(3):
            writer.add_scalar(tag="a", scalar_value=np.float32(step), global_step=1000 * step)
        writer.add_scalars("both", {"x": 1, "y": np.array(2.0)})
        writer.add_scalar("val/loss", total, 1)
        writer.add_scalar("optimizer/lr", 5)
        writer.add_scalar("at/https://bob:hunter2@host", 1)
    assert logged() == {
        "val/loss": [(0, 7), (2, 8)],
        "a": [(0, 0), (1, 1), (2, 2)],
        "both/x": [(2, 1)],
        "both/y": [(2, 2)],
        "logged/optimizer/lr": [(2, 5)],
        "at/https://bob:***@host": [(2, 1)],
    }
    assert in_tensorboard("logs", "val/loss") == [7, 8]
    assert (dict(vars(writer_type)), sys.meta_path) == (methods, finders)


def test_writers_for_training_and_validation_keep_their_tags_apart(writer_type):
    folders = "logs/train", "logs/val", "other/test"
    with collecting(), contextlib.ExitStack() as stack:
        train, val, other = (stack.enter_context(writer_type(folder)) for folder in folders)
        for _ in steps(1):
            val.add_scalar("loss", 2)
            train.add_scalar("loss", 1)
            other.add_scalar("speed", 3)
    assert logged() == {"loss": [(0, 1)], "val/loss": [(0, 2)], "speed": [(0, 3)]}


def test_value_given_to_two_libraries_or_by_our_writer_is_recorded_once(wandb):
    from tensorboardX import SummaryWriter

    with collecting(), SummaryWriter("logs") as writer:
        run = wandb.init()
        for step in steps(2):
            for episode in (9, 9):
                writer.add_scalar("return", episode)
                wandb.log({"return": episode, "eval": {"acc": step}, "text": "a", "list": [1]})
        thread = threading.Thread(target=wandb.log, args=[{"echo": 1}], name="tensorvitals-writer")
        thread.start()
        thread.join()
    returns = [(0, 9), (0, 9), (1, 9), (1, 9)]
    assert logged() == {"return": returns, "eval/acc": [(0, 0), (0, 0), (1, 1), (1, 1)]}
    assert wandb.log.__func__ is type(run).log
    assert run.summary["return"] == 9


def test_wrong_call_raises_the_librarys_own_error_and_nothing_else(writer_type, capsys):
    with collecting(), writer_type("logs") as writer, pytest.raises(TypeError, match="add_scalar"):
        writer.add_scalar("a")
    assert capsys.readouterr().err == ""


def test_values_from_before_a_trial_forward_are_kept_once(writer_type):
    with collecting(), writer_type("logs") as writer:
        writer.add_scalar("a", 1)
        model = nn.Linear(2, 1)
        model(torch.ones(2))
        writer.add_scalar("a", 2)
        list(steps(2, model))
    assert logged() == {"a": [(0, 1), (0, 2)]}


def test_script_that_watches_itself_keeps_its_run_as_it_is(writer_type):
    model = nn.Linear(2, 1)
    with collecting(), writer_type("logs") as writer, vitals.watch(model, name="own") as run:
        for step in steps(2, model):
            run.log(a=step)
            writer.add_scalar("a", step)
    assert logged("vitals/own") == {"a": [(0, 0), (1, 1)]}
    assert not Path("vitals/run").exists()


def test_trainer_that_reports_to_tensorboard_is_recorded_once():
    from transformers import Trainer, TrainingArguments

    schedule = {"max_steps": 4, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 4}
    args = TrainingArguments(
        "out", report_to="tensorboard", save_strategy="no", use_cpu=True, **schedule
    )
    with collecting():
        trainer = Trainer(llama(), args, train_dataset=sentences(), eval_dataset=sentences(8))
        trainer.train()
        held_out = trainer.evaluate(metric_key_prefix="wiki")
    series = logged()
    history = trainer.state.log_history
    for name in ("loss", "eval_loss", "grad_norm"):
        assert series[name] == [(row["step"] - 1, row[name]) for row in history if name in row]
    assert series["eval/wiki_loss"] == [(3, held_out["wiki_loss"])]
    assert not [name for name in series if name.startswith("train/") or name == "eval/loss"]
    assert len(in_tensorboard(next(Path("out/runs").iterdir()), "train/loss")) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_logger", [True, False])
def test_lightning_is_recorded_once_without_its_sanity_check(has_logger):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, batch, index):
            self.log("index", float(index))
            return self.model(**batch).loss

        def validation_step(self, batch):
            self.log("score", 0.5, batch_size=4)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    logger = has_logger and lightning.pytorch.loggers.TensorBoardLogger("logs", prefix="my")
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    with collecting():
        trainer = lightning.Trainer(max_epochs=1, logger=logger, log_every_n_steps=2, **quiet)
        trainer.fit(Module(), batches(16), batches(4))
    series = {name: one for name, one in logged().items() if name not in ("my-epoch", "hp_metric")}
    assert series == {"index": [(1, 1), (3, 3)], "val/score": [(3, 0.5)]}


def test_config_has_the_command_line_and_the_optimizers_settings(monkeypatch):
    command = "train.py data --lr 3e-4 --fast --sizes 1 2 --hf-token=abc123xyz seed=4"
    monkeypatch.setattr(sys, "argv", command.split())
    model = nn.Linear(2, 1)
    with collecting():
        groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, lr=0.5, weight_decay=0.1)
        torch.optim.lr_scheduler.LinearLR(optimizer)
        model(torch.ones(2)).backward()
        optimizer.step()
    config = vitals.load("vitals").manifest["config"]
    settings = config.pop("optimizer_settings")
    options = {"lr": 3e-4, "fast": True, "sizes": [1, 2], "hf_token": "***", "seed": 4}
    assert config == {"arguments": ["data"], **options}
    assert (settings["type"], settings["lr"], settings["weight_decay"]) == ("AdamW", 0.5, [0.1, 0])


def test_config_has_the_defaults_of_argparse_which_do_not_prevent_a_resume(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "hunter2"])
    for seed in (1, 2):
        args = argparse.Namespace(pw="hunter2", api_key="abc123xyz", seed=seed, data=torch.ones(2))
        monkeypatch.setattr(sys.modules["__main__"], "args", args, raising=False)
        with collecting(name=None, resume=True):
            list(steps(2))
    (path,) = filter(Path.is_dir, Path("vitals").iterdir())
    config = vitals.load(path).manifest["config"]
    del config["optimizer_settings"]
    assert config == {"pw": "***", "api_key": "***", "seed": 2}


@pytest.mark.slow
def test_command_collects_from_an_offline_wandb_run_and_applies_rule_settings(monkeypatch):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(Path.cwd()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    Path("pyproject.toml").write_text("[tool.tensorvitals]\nset.loss_spike.sigmas = 30\n")
    Path("train.py").write_text(
        "import sys, torch, wandb\n"
        "wandb.init(mode='offline')\n"
        "wandb.log({'a': 1})\n"
        "model = torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "model(torch.ones(2)).backward()\n"
        "optimizer.step()\n"
        "wandb.log({'a': 2})\n"
        "print(wandb.run.step, {'transformers', 'lightning', 'tensorboardX'} & set(sys.modules))\n"
    )
    command = [sys.executable, "-m", "tensorvitals", "run", "--off", "plateau", "train.py"]
    assert forked.output_of(command).startswith("2 set()\n")
    assert logged("vitals") == {"a": [(0, 1), (0, 2)]}
    rules = vitals.load("vitals").manifest["rules"]
    assert ("plateau" in rules, rules["loss_spike"]["sigmas"]) == (False, 30)
