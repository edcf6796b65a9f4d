"""What the docs' examples take for granted: names that they use, and files that they read."""

import argparse
import importlib
import json
import shutil
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import tensorvitals as vitals
from tensorvitals.demo.model import Block

EXAMPLES = Path(__file__).parents[1] / "examples"


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(64, 8)
        self.blocks = nn.ModuleList(Block(8, 2) for _ in range(4))
        self.head = nn.Linear(8, 4)

    def forward(self, x, mask=None, labels=None):
        mask = torch.zeros(len(x), 3, 3, dtype=torch.bool) if mask is None else mask
        x = self.embed(x.flatten(2))
        for block in self.blocks:
            x = block(x, mask)
        logits = self.head(x.mean(1))
        return logits if labels is None else (F.cross_entropy(logits, labels), logits)


def batches(count):
    return [(torch.rand(4, 3, 8, 8), torch.arange(4)) for _ in range(count)]


def train(model, optimizer, loader):
    """Train on each batch once. A line of `...` in an example calls this."""
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss


class Prelude:
    """An example gets any attribute by its name. What is costly is made only if it is used."""

    F = F
    np = np
    torch = torch
    vitals = vitals
    writers = vitals.writers
    train = staticmethod(train)
    a = "vitals/old"
    b = "vitals/new"
    args = argparse.Namespace(lr=0.01)

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.model = Classifier()
        self.base = self.model
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.loss_fn = F.cross_entropy
        self.loader = batches(2)
        self.val_loader = self.loader
        self.x, self.targets = self.loader[0]
        self.batch = self.x
        self.mask = torch.zeros(4, 3, 3, dtype=torch.bool)
        self.entropy = 0.5
        self.waveform = torch.zeros(100)

    @cached_property
    def run(self):
        return vitals.watch(self.model, self.optimizer)


class ToProfile(Prelude):
    def __init__(self):
        super().__init__()
        self.loader = batches(30)


class ToCompile(Prelude):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)


class OnOneRank(ToProfile):
    DistributedDataParallel = nn.parallel.DistributedDataParallel

    def __init__(self):
        super().__init__()
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)


class AfterTheDemo(Prelude):
    incident = "vitals/demo/incidents/271"

    def __init__(self):
        from tensorvitals.demo.train import mended_model, run_demo

        run_demo(text=None, healthy=False, steps=None, dir=Path("vitals"))
        self.model = mended_model()


class WithSpikes(Prelude):
    def __init__(self):
        super().__init__()
        self.neuron = importlib.import_module("spikingjelly.activation_based.neuron")
        self.net = nn.Sequential()
        self.net.blocks = nn.Sequential(nn.Sequential())
        self.net.blocks[0].lif = self.neuron.LIFNode()


class WithLlama(Prelude):
    def __init__(self):
        import transformers

        self.LlamaConfig = transformers.LlamaConfig
        self.LlamaForCausalLM = transformers.LlamaForCausalLM


class WithTrainers(Prelude):
    def __init__(self):
        super().__init__()
        self.loader = torch.utils.data.DataLoader(self.loader, batch_size=None)
        self.dataset = [{"x": x, "labels": y} for x, y in zip(self.x, self.targets, strict=True)]

    @cached_property
    def args(self):
        arguments = importlib.import_module("transformers").TrainingArguments
        return arguments("checkpoints", report_to="none", use_cpu=True)

    @cached_property
    def accelerator(self):
        return importlib.import_module("accelerate").Accelerator(cpu=True)

    @cached_property
    def module(self):
        class Module(importlib.import_module("lightning").LightningModule):
            def training_step(self, batch):
                return F.cross_entropy(self.net(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        module = Module()
        module.net = self.model
        return module


def prelude_for(code):
    by_text = {
        "DistributedDataParallel": OnOneRank,
        "run.profile(": ToProfile,
        "torch.compile(": ToCompile,
        "replay": AfterTheDemo,
        "LIFNode": WithSpikes,
        "LlamaConfig": WithLlama,
        "Trainer(": WithTrainers,
        "accelerator": WithTrainers,
    }
    return next((kind for text, kind in by_text.items() if text in code), Prelude)()


def write_files():
    """Fill the current folder with the runs, logs and scripts that the examples name."""
    record("baseline")
    record("seed", seed=1)
    record("old", part="enc")
    record("new", part="encoder")
    record("fp32")
    with torch.autocast("cpu", torch.bfloat16):
        record("bf16")
    record_everything("0612-1403-gpt")
    for twin in ("vitals/gpt", "vitals/my-run", "vitals/run", "RUN"):
        shutil.copytree("vitals/0612-1403-gpt", twin)

    losses = [{"step": step, "loss": 1 / step} for step in range(1, 9)]
    state = json.dumps({"global_step": 8, "log_history": losses})
    table = "step,loss\n" + "".join(f"{row['step']},{row['loss']}\n" for row in losses)
    script = (
        (EXAMPLES / "unmodified.py").read_text().replace("parse_args()", "parse_known_args()[0]")
    )
    for name, text in {
        "trainer_state.json": state,
        "out/trainer_state.json": state,
        "lightning_logs/version_3/metrics.csv": table,
        "bin/notify-send": "#!/bin/sh\n",
        "train.py": script,
        "package/train.py": script,
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("bin/notify-send").chmod(0o755)


def record(name, seed=0, part="net"):
    given = Prelude(seed)
    model = nn.Sequential()
    model.add_module(part, given.model)
    with vitals.watch(model, given.optimizer, name=name):
        train(model, given.optimizer, given.loader)


def record_everything(name):
    """Steps 400 to 420, with a dump, a deep profile, samples and a stall."""
    given = Prelude()
    options = {"step": 400, "dump": "412", "rules": [vitals.rules.Stall(seconds=0.3)]}
    with vitals.watch(given.model, given.optimizer, name=name, **options) as run:
        run.profile(steps="403-404")
        for batch in batches(21):
            loss = train(given.model, given.optimizer, [batch])
            run.log({"loss": loss, "val/loss": loss})
        labels = given.targets
        run.log_samples("val", image=given.x, label=labels, prediction=labels, loss=labels / 2)
        deadline = time.monotonic() + 60
        while not run.findings and time.monotonic() < deadline:
            time.sleep(0.05)
