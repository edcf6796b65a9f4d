"""Pretrained models on real data: every row matches float64, and no bit of training changes."""

import itertools
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_digits
from training import Training, Witness, assert_rows_match, assert_same_outcome, series

AUDITS = True

STEPS = 3  # the audit runs in the third


def fine_tune(t):
    loss = t.model(**t.batch()).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(t.model.parameters(), 1.0)
    t.optimizer.step()
    t.optimizer.zero_grad()
    return loss


def distilgpt2():
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(topics["assert"])["input_ids"]
    batches = torch.tensor(tokens[: STEPS * 32]).view(STEPS, 2, 16)
    return {
        "model": lambda: transformers.AutoModelForCausalLM.from_pretrained(name).train(),
        "data": lambda t: dict.fromkeys(["input_ids", "labels"], batches[t.index]),
        "optimizer": lambda model: torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True),
    }


def resnet50():
    name, digits = "microsoft/resnet-50", load_digits()
    images = torch.tensor(digits.images[: STEPS * 4], dtype=torch.float32)[:, None] / 8 - 1
    images = F.interpolate(images, 64, mode="bilinear").repeat(1, 3, 1, 1).split(4)
    labels = torch.tensor(digits.target).split(4)
    return {
        "model": lambda: transformers.AutoModelForImageClassification.from_pretrained(name).train(),
        "data": lambda t: {"pixel_values": images[t.index], "labels": labels[t.index]},
        "optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
    }


@pytest.mark.slow
@pytest.mark.parametrize("workload", [distilgpt2, resnet50])
def test_every_row_matches_float64_and_training_is_bit_identical(workload, tmp_path):
    arguments = workload() | {"step": fine_tune}
    bare = Training(**arguments).run(STEPS).outcome()
    watched = Training(**arguments)
    recording = watched.record(STEPS, dir=tmp_path)
    assert_same_outcome(watched.outcome(), bare)
    del watched, bare

    witness = Witness(Training(**arguments), STEPS)
    # An update whose sample is not representative is left out, and the coverage says so.
    sparse = [gap["name"] for gap in recording.coverage if gap["signal"] == "update"]
    updates = {(row["step"], row["name"]) for row in recording.stats(signal="update").to_pylist()}
    assert len(sparse) < 0.15 * len({name for _, name in updates})
    for step, name in set(itertools.product(range(STEPS), sparse)) - updates:
        del witness.rows[step, "train", name, "update", 0]
    assert_rows_match(recording, witness.rows)
    norms = [norm for _, norm in series(recording, "optimizer/grad_norm")]
    assert norms == pytest.approx(witness.grad_norms, rel=1e-4)
    assert recording.findings == []
