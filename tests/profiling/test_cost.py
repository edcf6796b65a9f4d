import functools
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tensorvitals as vitals
from tensorvitals.analysis.performance import costs, profiles
from tensorvitals.cli.render.profile.costs import render
from tensorvitals.core.utils import strict_json
from tensorvitals.profiling import cost, peaks
from tensorvitals.store import RunReader
from tensorvitals.torch_internals import fakes

workloads = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks/workloads.py"))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self, x)


def test_gpt_agrees_with_a_hand_count():
    counted = cost(workloads.GPT(), workloads.token_batch()[0])
    tokens, width, length = 8 * 128, 256, 128
    linear = 2 * tokens * (4 * 12 * width**2 + width * 8192)
    attention = 4 * 2 * (2 * tokens * length * width)
    assert counted.from_shapes
    assert counted[""].forward_flops == linear + attention
    assert counted[""].backward_flops == pytest.approx(2 * (linear + attention), rel=0.02)
    assert counted["head"].backward_flops == 4 * tokens * width * 8192
    assert "blocks.0 ×4" in str(counted)
    assert "blocks.1" not in str(counted)


def test_cnn_agrees_with_a_hand_count():
    counted = cost(workloads.resnet18(), workloads.image_batch()[0])
    stem = 32 * 32 * 3 * 64 * 9
    total = stem + 4 * 32 * 32 * 64 * 64 * 9 + 512 * 10
    for side, width in ((16, 128), (8, 256), (4, 512)):
        total += side * side * width * (width // 2 * 9 + 3 * width * 9 + width // 2)
    assert counted[""].forward_flops == 2 * 32 * total
    assert counted[""].backward_flops == 2 * 32 * (2 * total - stem)  # images need no gradient


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_each_gradient_of_a_grouped_convolution_costs_what_its_forward_does(kind):
    whole = cost(kind(8, 16, 3, groups=8), torch.ones(2, 8, 9, 9, requires_grad=True))[""]
    side = 7 if kind is nn.Conv2d else 9
    assert whole.forward_flops == 2 * 2 * side * side * 16 * 9
    assert whole.backward_flops == 2 * whole.forward_flops


def test_an_lstm_is_counted():
    whole = cost(nn.LSTM(8, 16, num_layers=2), torch.ones(5, 3, 8))[""]
    assert whole.forward_flops == 2 * 15 * 64 * (8 + 3 * 16)


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="not in this torch")
def test_experts_are_counted():
    experts = torch.ones(2, 16, 32, dtype=torch.bfloat16)
    ends = torch.tensor([8, 24], dtype=torch.int32)
    model = Calls(lambda model, x: F.grouped_mm(x, experts, offs=ends))
    whole = cost(model, torch.ones(24, 16, dtype=torch.bfloat16, requires_grad=True))[""]
    assert whole.forward_flops == whole.backward_flops == 2 * 24 * 16 * 32


def test_bytes_and_activations_agree_with_a_hand_count():
    counted = cost(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2)), torch.ones(4, 8))
    assert counted["0"].forward_bytes == 4 * (4 * 8 + 8 * 32 + 32 + 4 * 32)
    assert counted["1"].backward_bytes == 3 * 4 * 4 * 32
    assert [counted[name].activation_bytes for name in "012"] == [4 * 4 * 8, 4 * 4 * 32, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_trades_activations_for_flops(reentrant):
    def body(model, x):
        return model.linear(x.sin()).tanh().exp()

    x = torch.ones(4, 8, requires_grad=True)
    plain = cost(Calls(body), x)
    saving = cost(Calls(lambda model, x: checkpoint(body, model, x, use_reentrant=reentrant)), x)
    assert saving[""].activation_bytes == x.nbytes < plain[""].activation_bytes
    assert saving["linear"].backward_flops == 3 * plain["linear"].forward_flops


def test_no_grad_has_no_backward_and_autocast_keeps_less():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.ones(64, 8)
    with torch.no_grad():
        whole = cost(model, x)[""]
    assert (whole.forward_flops, whole.backward_flops, whole.activation_bytes) == (8192, 0, 0)
    with torch.autocast("cpu", torch.bfloat16):
        assert cost(model, x)["1"].activation_bytes == 64 * 8 * 2


def test_a_model_too_large_to_load():
    with torch.device("meta"):
        model, x = nn.Sequential(nn.Linear(10**6, 10**6), nn.Dropout()), torch.ones(10**5, 10**6)
        assert cost(model, x)[""].forward_flops == 2 * 10**17


@pytest.mark.slow
def test_llama_7b_on_the_meta_device():
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig())
    tokens = torch.zeros(1, 2048, dtype=torch.long)
    weights = 32 * (4 * 4096**2 + 3 * 4096 * 11008) + 4096 * 32000
    expected = 2048 * (2 * weights + 32 * 4 * 2048 * 4096)
    assert cost(model, tokens, labels=tokens)[""].forward_flops == pytest.approx(expected, rel=1e-3)


def branching(model, x):
    return model.linear(x) if x.sum() > 0 else x


def through_a_real_tensor(model, x):
    total = torch.zeros(4, 8)
    total[:] = x
    return branching(model, total)


@pytest.mark.parametrize("function", [branching, through_a_real_tensor])
def test_a_path_that_depends_on_values_is_run_with_them(function):
    counted = cost(Calls(function), torch.ones(4, 8))
    assert not counted.from_shapes
    assert counted["linear"].forward_flops == 2 * 4 * 8 * 8
    assert cost(Calls(function), -torch.ones(4, 8))[""].forward_flops == 0
    with pytest.raises(vitals.Error, match="meta tensors have none"):
        cost(Calls(function).to("meta"), torch.ones(4, 8))


@pytest.mark.parametrize("needs_values", [False, True])
def test_model_gradients_and_random_streams_are_untouched(needs_values):
    def noisy(model, x):
        x = F.dropout(x) * random.random() + torch.rand(8)
        return model.linear(x * (x.sum().item() if needs_values else 1))

    model = nn.Sequential(nn.BatchNorm1d(8), Calls(noisy))
    x = torch.randn(4, 8, requires_grad=True)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    states = torch.get_rng_state(), random.getstate()
    assert cost(model, x).from_shapes != needs_values
    peaks.measure(torch.device("cpu"), torch.float32)
    assert all(torch.equal(before[name], now) for name, now in model.state_dict().items())
    assert all(tensor.grad is None for tensor in (x, *model.parameters()))
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()


def test_a_global_cache_gets_no_fake_tensor():
    mask = functools.cache(lambda size: torch.ones(size, size).tril())
    assert cost(Calls(lambda model, x: model.linear(x) @ mask(8)), torch.ones(4, 8)).from_shapes
    assert mask(8).sum().item() == 36


def test_a_tensor_of_the_training_is_neither_written_nor_given_a_gradient(without_fork):
    outside, total = torch.ones(8, requires_grad=True), torch.zeros(())
    with pytest.raises(vitals.Error, match="closure or a global"):
        cost(Calls(lambda model, x: model.linear(x) * outside), torch.ones(4, 8))
    with pytest.raises(vitals.Error, match="writes to a tensor"):
        cost(Calls(lambda model, x: total.add_(1)), torch.ones(4, 8))
    assert outside.grad is None
    assert total == 0


@pytest.mark.parametrize(
    ("model", "words"),
    [(len, "takes a torch.nn.Module"), (nn.Linear(3, 3), "shapes"), (nn.LazyLinear(3), "lazy")],
)
def test_bad_input_says_why(model, words, capfd):
    with pytest.raises(vitals.Error, match=words):
        cost(model, torch.ones(4, 8))
    assert capfd.readouterr().err == ""


def profiled(folder, model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with vitals.watch(model, optimizer, dir=folder) as run:
        for step in range(5):
            if step == 1:
                run.profile(steps=2)
            for batch in batches:
                model(batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return costs.summarize(profiles.latest(RunReader(run.path)))


def test_a_profile_counts_each_micro_batch_and_tells_what_bounds_a_layer(tmp_path):
    model, x = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()), torch.ones(512, 1024)
    found = profiled(tmp_path, model, [x, x])
    with FlopCounterMode(display=False) as counter:
        model(x).mean().backward()
    assert found[""].forward_flops + found[""].backward_flops == 2 * counter.get_total_flops()
    assert (found["0"].bound, found["1"].bound) == ("compute", "memory")
    least = counter.get_total_flops() * 2 / found.peaks.flops_per_second
    assert found["0"].share_of_peak >= least / found["0"].seconds
    assert "compute" in render(found)[3].plain + render(found)[4].plain
    assert '"share_of_peak"' in strict_json.dumps(found)


def test_a_profile_says_why_it_has_no_costs(tmp_path):
    outside = torch.ones(8, requires_grad=True)
    found = profiled(
        tmp_path, Calls(lambda model, x: model.linear(x) * outside), [torch.ones(4, 8)]
    )
    assert "closure or a global" in render(found)[0].plain
    assert costs.advice(found) == []


@pytest.mark.parametrize(("share", "is_advised"), [(0.05, True), (0.6, False)])
def test_only_a_layer_far_below_the_peak_is_named(share, is_advised):
    counted = cost(nn.Sequential(nn.Linear(8, 8)), torch.ones(4, 8))["0"]
    layer = costs.ModuleCost(
        **vars(counted) | {"seconds": 0.5, "bound": "compute", "share_of_peak": share}
    )
    machine = costs.Peaks(
        **peaks.measure(torch.device("cpu"), torch.float32) | {"launch_seconds": 0}
    )
    found = costs.Costs(modules=[layer], peaks=machine, step_seconds=1)
    assert bool(costs.advice(found)) == is_advised


def test_fake_mode_makes_tensors_with_a_device_and_no_memory():
    with fakes.new_mode():
        huge = torch.empty(10**7, 10**7)
    assert fakes.is_fake(huge + torch.ones(()))
    assert huge.is_cpu
    assert not fakes.is_fake(torch.ones(()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_costs_and_peaks_on_a_gpu(tmp_path):
    model, x = nn.Sequential(nn.Linear(4096, 4096)).cuda(), torch.ones(4096, 4096, device="cuda")
    found = profiled(tmp_path, model, [x])
    assert found.peaks.device.startswith("cuda")
    assert (found["0"].forward_flops, found["0"].bound) == (2 * 4096**3, "compute")
