"""distilgpt2 on real text, changed in one way at a time."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import tensorvitals as vitals

pytestmark = pytest.mark.slow

NAME = "distilbert/distilgpt2"
STEPS, LENGTH = 2, 8


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(topics["assert"])["input_ids"]

    def run(name, *, bit=False, token=False, seed=0, lr=1e-3, bf16=False):
        model = copy.deepcopy(pretrained)
        batches = torch.tensor(tokens[: STEPS * LENGTH]).view(STEPS, 1, LENGTH)
        batches[1, 0, 5] += token
        model.transformer.h[3].mlp.c_fc.weight.data.view(torch.int32)[100, 200] ^= int(bit)
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        torch.manual_seed(seed)
        with vitals.watch(model, optimizer, dir=folder, name=name) as watched:
            for batch in batches[: 1 if bf16 else STEPS]:  # most CPUs emulate bfloat16, slowly
                with torch.autocast("cpu", enabled=bf16):
                    loss = model(input_ids=batch, labels=batch, use_cache=False).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                watched.log(loss=loss)
        return watched.path

    return run


@pytest.fixture(scope="module")
def baseline(train):
    return train("baseline")


def test_equal_runs_are_identical(train, baseline):
    diff = vitals.diff(baseline, train("again"))
    assert (diff.first, diff.verdict) == (None, "identical")
    assert diff.compared.tensors > 300 * STEPS


CASES = {
    "bit": (True, (0, "transformer.h.3.mlp.c_fc.weight", "weight", "weights"), "initial weights"),
    "token": (True, (1, "", "input", "data"), "in the data"),
    "seed": (1, (0, "transformer.drop", "output", "forward"), "seed"),
    "lr": (2e-3, (0, "transformer.wte.weight", "update", "optimizer"), "optimizer/lr"),
    "bf16": (True, (0, "transformer.h.0.attn.c_attn", "output", "forward"), "bfloat16 in B"),
}


@pytest.mark.parametrize("change", CASES)
def test_names_the_step_and_the_tensor(train, baseline, change):
    value, expected, words = CASES[change]
    diff = vitals.diff(baseline, train(change, **{change: value}))
    assert (diff.first.step, diff.first.name, diff.first.signal, diff.cause) == expected
    assert words in str(diff)
