"""The experts' load and the router's entropy, against a count that the model makes itself."""

import numpy as np
import pytest
import torch
from crossing import slow
from mixtures import WIDTH, Mixture
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorvitals as vitals


def train(model, losses, steps=1, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with vitals.watch(model, optimizer, audit=False, **options) as run:
        for _ in range(steps):
            for loss in losses:
                loss().backward()
            optimizer.step()
    return vitals.load(run.path)


def stored(recording, signal, name=None):
    rows = recording.stats(name, signal=signal, steps=0).to_pylist()
    return [row["mean"] for row in sorted(rows, key=lambda row: row["slot"])]


def entropy(p):
    return float(-(p.double() * p.double().log()).sum(-1).mean())


STYLES = [
    {"k": 2},
    {"pick": "gather", "layout": "stacked", "k": 3},
    {"pick": "unweighted", "shared": 1},
    slow({"pick": "max", "layout": "dense"}),
    slow({"pick": "index", "layout": "dense"}),
    slow({"pick": "one_hot", "layout": "stacked"}),
    slow({"pick": "fill", "layout": "stacked", "k": 2}),
    slow({"layout": "stacked", "bare": True}),
    slow({"k": 8}),
    slow({"experts": WIDTH, "k": 2}),
]


@pytest.mark.parametrize("style", STYLES, ids=str)
def test_micro_batches_are_weighted_by_their_tokens(style):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), mixture := Mixture(**style))
    mixture.bias[1] = 0.1
    losses = [lambda n=n: model(torch.randn(n, 5, WIDTH) + n).square().mean() for n in (1, 7)]
    recording = train(model, losses)
    mask, p = map(torch.cat, zip(*mixture.seen, strict=True))
    assert stored(recording, "expert_load") == pytest.approx(mask.double().mean(0).tolist())
    assert stored(recording, "router_entropy") == pytest.approx([entropy(p)], rel=1e-5)
    rows = recording.stats(signal="expert_load")
    assert (set(rows["name"].to_pylist()), set(rows["count"].to_pylist())) == ({"1.w"}, {40})


@pytest.mark.parametrize("reentrant", [False, slow(True)])
def test_recomputation_is_not_counted(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.moe = Mixture(k=2)

        def forward(self, x):
            return checkpoint(self.moe, x, use_reentrant=reentrant)

    model = Model()
    recording = train(model, [lambda: model(torch.randn(30, WIDTH, requires_grad=True)).sum()])
    expected = model.moe.seen[0][0].double().mean(0).tolist()
    assert stored(recording, "expert_load") == pytest.approx(expected)
    assert set(recording.stats(signal="expert_load")["count"].to_pylist()) == {30}


def test_a_soft_mixture_has_no_load_and_the_coverage_says_so():
    model = Mixture(pick="soft", layout="dense")
    recording = train(model, [lambda: model(torch.randn(30, WIDTH)).sum()])
    assert stored(recording, "expert_load") == []
    assert ("w", "expert_load") in [(gap["name"], gap["signal"]) for gap in recording.coverage]


def test_a_head_with_as_many_classes_as_there_are_layers_is_no_router():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
            self.head = nn.Linear(WIDTH, 4)

        def forward(self, x):
            for layer in self.layers:
                x = layer(x[::2])
            return self.head(x).softmax(-1).topk(2).values

    model = Classifier()
    assert stored(train(model, [lambda: model(torch.randn(64, WIDTH)).sum()]), "expert_load") == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe", "DeepseekV3", "GptOss"])
def test_the_mixtures_of_transformers(family, checkpoints):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    own = {
        "Mixtral": {"num_local_experts": 16},
        "GptOss": {"num_local_experts": 8, "head_dim": 8},
        "Qwen3Moe": {"num_experts": 8, "moe_intermediate_size": 8, "head_dim": 8},
        "DeepseekV3": {"n_routed_experts": 8, "moe_intermediate_size": 8, "n_group": 4}
        | {"topk_group": 2, "first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 8},
    }[family]
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **own, use_cache=False)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    if checkpoints:
        model.gradient_checkpointing_enable()
    name, router = [(n, m) for n, m in model.named_modules() if n.endswith(("gate", "router"))][-1]
    nn.init.normal_(router.weight)
    if family == "DeepseekV3":
        router.e_score_correction_bias.uniform_(0, 0.5)
    seen = []
    router.register_forward_hook(lambda module, inputs, output: seen.append(output))
    ids = torch.randint(32, (3, 11))
    recording = train(model, [lambda: model(input_ids=ids, labels=ids).loss])
    logits, _, index = seen[0]
    counts = np.bincount(index.flatten().numpy(), minlength=logits.shape[1])
    assert stored(recording, "expert_load", name) == pytest.approx(counts / 33)
    scores = (logits.detach().double().sigmoid if family == "DeepseekV3" else logits.detach().exp)()
    expected = entropy(scores / scores.sum(-1, keepdim=True))
    assert stored(recording, "router_entropy", name) == pytest.approx([expected], rel=1e-4)
    names = set(recording.stats(signal="expert_load")["name"].to_pylist())
    assert len(names) == (1 if family == "DeepseekV3" else 2)
    assert "log_z" in recording.stats(steps=0)["signal"].to_pylist()
