"""Trains on scikit-learn's digits from a sample store, and finds the labels that were flipped.

Afterwards, see them with `tensorvitals samples` or `tensorvitals ui`.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import tensorvitals as vitals

FLIPPED, EPOCHS = 30, 8


def write_digits(path):
    digits, random = load_digits(), np.random.default_rng(0)
    labels = digits.target.copy()
    flipped = random.choice(len(labels), FLIPPED, replace=False)
    labels[flipped] = (labels[flipped] + random.integers(1, 10, FLIPPED)) % 10
    with vitals.samples.Writer(path) as writer:
        images = (digits.images / 16).astype(np.float32)
        writer.add_batch(id=np.arange(len(labels)), image=images, label=labels)
    return set(flipped.tolist())


def train(digits):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    stream = digits.stream(seed=0)
    with vitals.watch(model, optimizer, name="digits") as run:
        for epoch in range(EPOCHS):
            stream.set_epoch(epoch)
            for batch in DataLoader(stream, batch_size=64):
                loss = F.cross_entropy(model(batch["image"]), batch["label"])
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log(loss=loss)
        with torch.no_grad():
            for batch in DataLoader(digits.dataset(), batch_size=256):
                logits = model(batch["image"])
                losses = F.cross_entropy(logits, batch["label"], reduction="none")
                worst = vitals.samples.Worst(200, by="loss")
                run.log_samples(
                    "train", batch, prediction=logits.argmax(1), loss=losses, keep=worst
                )
    return run.path


with tempfile.TemporaryDirectory() as folder:
    flipped = write_digits(Path(folder, "digits"))
    path = train(vitals.samples.load(Path(folder, "digits")))

suspects = vitals.load(path).samples("train").sort("loss", descending=True).page(0, FLIPPED)
found = flipped.intersection(row["id"] for row in suspects)
print(f"{len(found)} of the {FLIPPED} flipped labels are among the {FLIPPED} worst samples.")
