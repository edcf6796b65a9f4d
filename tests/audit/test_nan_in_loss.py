"""A NaN or Inf in the code around the model's forward gets its op, line and samples.

The line at fault in each case ends with the comment `# fault`.
"""

import gc
import inspect
import linecache
import math
import sys
import types
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from faulty import BAD_SAMPLE, adam, watch
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.check import check
from tensorvitals.capture import watcher
from tensorvitals.debugging.incidents.loss_code.device_asserts import would_assert
from tensorvitals.debugging.incidents.loss_code.frames import StepFrames
from tensorvitals.debugging.incidents.loss_code.syntax import Sources

BAD_STEP = 2


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def as_on_a_gpu(monkeypatch, without_fork):
    """Read values only when the gradients are final, and replay in the training process."""
    monkeypatch.setattr(watcher, "is_remote", lambda tensor: True)


@pytest.fixture(params=["gpu", "cpu"])
def either_device(request):
    if request.param == "gpu":
        request.getfixturevalue("as_on_a_gpu")


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.2))
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.body(x))

    def log_prob(self, x, weight):
        probs = self(x).softmax(-1) * weight
        return probs.log()  # fault

    def get_action(self, x, weight):
        hidden = self.body(x) / weight  # fault
        return self.head(hidden)

    @torch.no_grad()
    def generate(self, x, weight):
        probs = self(x).softmax(-1)
        action = torch.multinomial(probs, 1)
        return action, (probs.gather(1, action) * weight).log()  # fault

    def distance(self, x, weight):
        hidden = (self.body(x).square() * weight + 1e-3 * weight).sqrt()  # fault
        return self.head(hidden)


def batches():
    """Yield inputs and a weight for each sample, one of which is zero in the bad step."""
    generator = torch.Generator().manual_seed(0)
    for step in range(BAD_STEP + 1):
        weight = torch.ones(8, 1)
        weight[BAD_SAMPLE] = float(step != BAD_STEP)
        yield torch.randn(8, 4, generator=generator), weight


def finding_of(train, model=None, **options):
    model = model or Policy()
    optimizer = adam(model)
    with watch(model, optimizer, **options) as run:
        train(model, optimizer)
    [finding] = run.findings
    return finding


def training_on(compute_loss):
    def train(model, optimizer):
        for x, weight in batches():
            optimizer.zero_grad()
            compute_loss(model, x, weight).backward()
            optimizer.step()

    return train


def line_of(finding):
    file, _, line = finding.source.rpartition(":")
    return linecache.getline(file, int(line)).strip()


def assert_found(finding, op, phase="forward", samples=(BAD_SAMPLE,)):
    assert (finding.step, finding.where, finding.phase, finding.op) == (BAD_STEP, "", phase, op)
    assert line_of(finding).endswith("# fault")
    assert finding.samples == (samples and list(samples))


def constants_before_the_call(model, x, weight):
    weight = 1 / weight.clone()  # fault
    weight = weight.sqrt()
    return (model(x) * weight).mean()


def constants_after_the_call(model, x, weight):
    output = model(x)
    target = torch.ones(8, 3) * weight / weight  # fault
    return F.mse_loss(output, target)


def discarded_nan_comes_first(model, x, weight):
    output = model(x)
    harmless = torch.where(output.detach() > 0, output.detach().log(), 0)
    loss = (output + harmless).square()
    loss /= weight  # fault
    return loss.mean()


def random_numbers_after_dropout(model, x, weight):
    output = model(x)
    noise = torch.randn_like(output)
    return ((output + noise).square() * weight).sqrt().mean()  # fault


def unused_branch(model, x, weight):
    scaled = model(x) / weight  # fault
    return torch.where(weight > 0, scaled, 0).mean()


def inside_a_distribution(model, x, weight):
    normal = torch.distributions.Normal(model(x), weight, validate_args=False)
    return -normal.log_prob(torch.zeros(8, 3)).mean()  # fault


class Criterion(nn.Module):
    def __init__(self):
        super().__init__()
        self.power = 2

    @property
    def scale(self):
        return np.sqrt(self.power)

    def forward(self, output, *, weight):
        total = 0
        for column in output.unbind(1):
            if self.power > 1:
                total = total + self.scale * column**self.power / weight[:, 0]  # fault
        return {"loss": total.mean()}


CRITERION = Criterion()


def flattened_tokens(model, x, weight):
    logits = model(x[:, None].expand(-1, 5, -1))[:, :-1].flatten(0, 1)
    losses = F.cross_entropy(logits, torch.zeros(32).long(), reduction="none")
    return (losses / weight.repeat_interleave(4)).mean()  # fault


def sampled_without_gradients(model, x, weight):
    action, old_log_prob = model.generate(x, weight)
    return (model(x).log_softmax(-1).gather(1, action) - old_log_prob).exp().mean()


def masked_logits(model, x, weight):
    log_probs = model(x).masked_fill((weight == 0) & (torch.arange(3) == 0), -math.inf)
    return (log_probs.exp() * log_probs).sum()  # fault


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compute_loss", "op", "phase"),
    [
        (lambda model, x, weight: model.log_prob(x, weight).mean(), "log", "forward"),
        (lambda model, x, weight: model.get_action(x, weight).mean(), "div", "forward"),
        (lambda model, x, weight: model.distance(x, weight).mean(), "sqrt", "backward"),
        (lambda model, x, weight: CRITERION(model(x), weight=weight)["loss"], "div", "forward"),
        (constants_before_the_call, "reciprocal", "forward"),
        (constants_after_the_call, "div", "forward"),
        (discarded_nan_comes_first, "div", "forward"),
        (random_numbers_after_dropout, "sqrt", "backward"),
        (unused_branch, "div", "backward"),
        (inside_a_distribution, "log", "forward"),
        (flattened_tokens, "div", "forward"),
        (masked_logits, "mul", "forward"),
        (sampled_without_gradients, "log", "forward"),
    ],
)
def test_the_op_line_and_sample_are_named(compute_loss, op, phase, either_device):
    assert_found(finding_of(training_on(compute_loss)), op, phase)


def test_the_message_has_the_method_and_the_operands_and_the_op_can_be_replayed():
    finding = finding_of(training_on(lambda model, x, weight: model.log_prob(x, weight).mean()))
    for text in ("born in Policy.log_prob", "probs.log()", "3 zeros", f"sample {BAD_SAMPLE} of"):
        assert text in finding.message
    assert [found.message for found in check()] == [finding.message]
    assert vitals.replay(finding.incident).op == "log"


@pytest.mark.slow
def test_a_librarys_line_is_a_detail(without_fork):
    assert "in normal.py" in finding_of(training_on(inside_a_distribution)).message


@pytest.mark.slow
def test_a_loss_that_a_trainer_takes_from_the_users_function(either_device):
    def training_step(model, inputs):
        weight = inputs.pop("weight")
        with torch.autocast("cpu"):
            output = model(**inputs)
            loss = output.float().square() / weight  # fault
        return {"loss": loss.mean()}

    # The trainer has no source.
    namespace = {"batches": batches, "training_step": training_step}
    trainer = """def train(model, optimizer):
    for x, weight in batches():
        (training_step(model, {"x": x, "weight": weight})["loss"] / 4).backward()
        optimizer.step()"""
    exec(trainer, namespace)
    assert_found(finding_of(namespace["train"]), "div")


@pytest.mark.slow
def test_a_parameter_and_a_closure_are_followed_to_the_caller(without_fork):
    def with_parameter(model, optimizer):
        def update(x, advantage):
            (model(x) * advantage).mean().backward()
            optimizer.step()

        for x, weight in batches():
            advantage = weight.log()  # fault
            update(x, advantage)

    def with_closure(model, optimizer):
        def update(step):
            weight = class_weight if step == BAD_STEP else None
            F.cross_entropy(model(torch.ones(3, 4)), torch.arange(3), weight).backward()
            optimizer.step()

        counts = torch.tensor([3.0, 0, 1])
        class_weight = counts.sum() / counts  # fault
        for step in range(BAD_STEP + 1):
            update(step)

    assert_found(finding_of(with_parameter), "log")
    assert_found(finding_of(with_closure), "div", samples=None)


@pytest.mark.slow
def test_an_earlier_micro_batch_under_a_scaler(either_device):
    def train(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for x, weight in batches():
            for part in (torch.ones(8, 1), weight, torch.ones(8, 1)):
                loss = (model(x) / part).mean()  # fault
                scaler.scale(loss / 3).backward()
            scaler.step(optimizer)
            scaler.update()

    finding = finding_of(train)
    assert_found(finding, "div")
    assert finding.micro_batch == 1


def test_nothing_with_a_side_effect_runs_again(as_on_a_gpu, capsys):
    class Environment:
        def __init__(self):
            self.steps = 0
            self.history = []
            self.total = torch.zeros(())

        def step(self, action):
            self.steps += 1
            self.history.append(self.steps)
            self.total += 1
            with Path("steps.txt").open("a") as file:
                file.write("step\n")
            print("stepped")
            return next(rewards)

    def train(model, optimizer):
        loader = batches()
        for _ in range(BAD_STEP + 1):
            x, weight = next(loader)
            output = model(x)
            reward = environment.step(output.detach()) + torch.rand(()) + np.random.rand()
            loss = (output * reward / weight).mean()  # fault
            logged.append(loss.item())
            loss.backward()
            optimizer.step()
            states.append(torch.get_rng_state())

    environment = Environment()
    rewards = iter(range(1, 100))
    logged = []
    states = []
    assert_found(finding_of(train), "div")
    assert (environment.steps, environment.history, environment.total) == (3, [1, 2, 3], 3)
    assert (len(logged), next(rewards), Path("steps.txt").read_text()) == (3, 4, "step\n" * 3)
    assert capsys.readouterr().out == "stepped\n" * 3
    rewards = iter(range(1, 100))
    train(model := Policy(), adam(model))
    assert torch.equal(states[2], states[5])


@pytest.mark.slow
def test_a_target_that_came_with_nan_is_named(without_fork):
    def train(model, optimizer):
        for x, target in [(x, (weight / weight).expand(8, 3)) for x, weight in batches()]:
            F.mse_loss(model(x), target).backward()  # fault
            optimizer.step()

    finding = finding_of(train)
    assert_found(finding, "mse_loss")
    assert "`target` already had 3 of 24 values" in finding.message


@pytest.mark.slow
def test_a_value_that_cannot_be_computed_again_gets_its_line_and_no_op(without_fork):
    def train(model, optimizer):
        for x, weight in batches():
            noise = torch.from_numpy(np.random.rand(8, 1)) / weight  # fault
            (model(x) * noise).mean().backward()
            optimizer.step()

    assert_found(finding_of(train), None)


@pytest.mark.slow
def test_samples_that_were_reordered_are_not_named(without_fork):
    def compute_loss(model, x, weight):
        return (model(x).flip(0) / weight).mean()  # fault

    assert_found(finding_of(training_on(compute_loss)), "div", samples=None)


@pytest.mark.slow
def test_a_nan_that_does_not_recur_gets_no_line(without_fork):
    def compute_loss(model, x, weight):
        return (model(x).square() + 1).log().mean() * next(factors)

    factors = iter([1, 1, math.nan, 1])
    finding = finding_of(training_on(compute_loss))
    assert (finding.op, finding.source, next(factors)) == ("mul", None, 1)
    assert "before the call of backward at test_nan_in_loss.py" in finding.message


SCRIPT = """
for x, weight in batches():
    output = model(x).abs() * weight
    loss = output.log().mean()  # fault
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize("has_source", [True, False], ids=["notebook", "python -c"])
def test_code_at_the_top_level(has_source, monkeypatch, without_fork):
    def train(model, optimizer):
        namespace = {"model": model, "optimizer": optimizer, "batches": batches}
        exec(compile(SCRIPT, "<cell>", "exec"), namespace)

    if has_source:
        monkeypatch.setitem(linecache.cache, "<cell>", (0, None, SCRIPT.splitlines(True), "<cell>"))
    finding = finding_of(train)
    if has_source:
        assert_found(finding, "log")
    else:
        assert (finding.op, finding.source) == ("log", None)
        assert "before the call of backward at <cell>:5" in finding.message


def test_no_variable_of_the_users_outlives_its_use():
    def compute_loss(model, x):
        large = torch.ones(1 << 19)
        hidden = model(x) * 2
        output = model(x)
        references.extend(map(weakref.ref, (large, hidden, output)))
        return hidden.sum() + output.sum()

    model = Policy()
    references = []
    gc.disable()
    try:
        with watch(model, adam(model)):
            large = torch.ones(1 << 19)
            references.append(weakref.ref(large))
            loss = compute_loss(model, torch.ones(2, 4))
            assert [reference() is None for reference in references] == [False, True, True, True]
            loss.backward()
            del large
            assert references[0]() is None
    finally:
        gc.enable()


def test_the_users_own_dict_of_locals_is_left_alone():
    model = Policy()
    with watch(model, adam(model)):
        mine = inspect.currentframe().f_locals
        model(torch.ones(2, 4)).sum().backward()
        assert mine["model"] is model


def test_methods_properties_and_arguments_do_not_reach_the_users_objects(without_fork):
    class Batch(NamedTuple):
        x: torch.Tensor

        @property
        def one(self):
            calls.append("property")
            return 1

        def two(self):
            calls.append("method")
            return 2

    class Indexed(NamedTuple):
        x: torch.Tensor

        def __getitem__(self, index):
            calls.append("item")
            return 3

    class Lazy(Mapping):
        def __getitem__(self, key):
            calls.append("load")
            return 4

        def __iter__(self):
            return iter("a")

        def __len__(self):
            return 1

    class Cache:
        length = 0

    class Cached(Policy):
        def forward(self, x, cache=None):
            if cache is not None:
                cache.length += 1
            return super().forward(x)

    def train(model, optimizer):
        take = pending.pop
        for x, weight in batches():
            batch = Batch(x)
            indexed = Indexed(x)
            output = model(x)
            scale = take() + batch.one + batch.two() + indexed[0] + lazy["a"]
            with torch.no_grad():
                target = model(x, cache)
            ((output - target) * scale / weight).mean().backward()  # fault
            optimizer.step()

    calls = []
    pending = [1] * 10
    lazy = Lazy()
    cache = Cache()
    assert_found(finding_of(train, Cached()), "div")
    assert (len(pending), cache.length) == (7, 3)
    assert calls == ["property", "method", "item", "load"] * 3


@pytest.mark.slow
def test_a_large_array_is_not_written_through_a_tensor(without_fork):
    def compute_loss(model, x, weight):
        output = model(x)
        return (output * torch.from_numpy(counts[:3]).add_(1) / weight).mean()

    counts = np.zeros(1 << 22, np.float32)
    finding_of(training_on(compute_loss))
    assert counts[0] == 3


def shifted_in_place(output, shift, weight):
    shift -= 1
    return (output * shift.log() / weight).mean()  # fault


def raise_to_one(values):
    values.clamp_(min=1)


def cleaned_by_a_helper(output, weight):
    counts = torch.zeros(3)
    raise_to_one(counts)
    totals = torch.zeros(3)
    torch.add(totals, 1, out=totals)
    return (output / counts / totals / weight).mean()  # fault


@pytest.mark.slow
def test_in_place_ops_are_applied_exactly_once(either_sandbox):
    def train(model, optimizer):
        for (x, weight), shift in zip(batches(), torch.full((3, 3), 1.5).tolist(), strict=True):
            shift = next(iter_of(torch.tensor(shift)))
            shifted_in_place(model(x), shift, weight).backward()
            optimizer.step()

    def iter_of(value):
        yield value

    assert_found(finding_of(train), "div")
    train = training_on(lambda model, x, weight: cleaned_by_a_helper(model(x), weight))
    assert_found(finding_of(train), "div")


@pytest.mark.slow
@pytest.mark.parametrize(
    "rearrange",
    [
        lambda output: output.repeat(1, 3)[:, :8].clone().T,
        lambda output: output.repeat(1, 3)[:, :8].sum(0)[:, None],
        lambda output: torch.cat([output[4:], output[:4]]),
        lambda output: output.gather(0, torch.arange(8).flip(0)[:, None]),
        lambda output: torch.ones(8, 8) @ output,
    ],
)
def test_rows_that_are_no_longer_samples_are_not_named(rearrange, without_fork):
    def compute_loss(model, x, weight):
        return (rearrange(model(x)) / weight).mean()  # fault

    assert_found(finding_of(training_on(compute_loss)), "div", samples=None)


def test_a_cross_entropy_is_called_nll_loss(without_fork):
    def compute_loss(model, x, weight):
        labels = torch.full((8,), 0 if weight.all() else -100)
        return F.cross_entropy(model(x), labels)  # fault

    assert_found(finding_of(training_on(compute_loss)), "nll_loss", samples=None)


@pytest.mark.parametrize(
    ("old", "new"), [("", ""), ("1e-8", "0.0"), ("log", "exp"), ("    return", "\n    return")]
)
def test_a_function_that_was_edited_is_not_evaluated(old, new, tmp_path):
    source = "def loss(x):\n    return (x + 1e-8).log()\n"
    file = tmp_path / "train.py"
    namespace = {}
    exec(compile(source, str(file), "exec"), namespace)
    file.write_text(source.replace(old, new))
    assert (Sources().definition(namespace["loss"].__code__, namespace) is None) == (old != new)


def test_a_device_side_assert_is_predicted_where_the_cpu_raises():
    aten = torch.ops.aten
    x = torch.full((2, 3), 0.5)
    for value in (-4, -1, 0, 2, 3):
        index = torch.full((2,), value)
        for op, *args in [
            (aten.index.Tensor, x, [None, index]),
            (aten.gather.default, x, 1, index[:, None]),
            (aten.scatter.value, x, 1, index[:, None], 1.0),
            (aten.index_select.default, x, 1, index),
            (aten.embedding.default, x.T, index),
            (aten.nll_loss_forward.default, x, index, None, 1, -1),
            (aten.multinomial.default, x * value, 1),
            (aten.bernoulli.default, x * value),
            (aten.binary_cross_entropy.default, x * value, x),
        ]:
            try:
                with torch.random.fork_rng([]):
                    op(*args)
            except (IndexError, RuntimeError):
                assert would_assert(op, args, {}), (op, value)
            else:
                assert not would_assert(op, args, {}), (op, value)


def test_views_and_long_lists_are_freed_when_the_user_drops_them():
    model = Policy()
    with watch(model, adam(model)):
        array = np.ones(1 << 19)
        rows = array[:2]
        last = torch.ones(1 << 19)[-1:]
        states = [torch.ones(1) for _ in range(40)]
        batch = types.SimpleNamespace(logits=torch.ones(1))
        references = list(map(weakref.ref, (array, last, states[0], batch.logits)))
        model(torch.ones(2, 4)).sum().backward()
        del array, rows, last, states, batch
        assert [reference() for reference in references] == [None] * 4


@pytest.mark.slow
def test_a_namespace_is_taken_from_the_running_frame(without_fork):
    def train(model, optimizer):
        config = types.SimpleNamespace(scale=2)
        for x, weight in batches():
            for part in (weight, torch.ones(8, 1)):
                (model(x) * config.scale / part).mean().backward()  # fault
            optimizer.step()

    assert_found(finding_of(train), "div")


def test_the_variables_of_a_frame_in_a_debugger_survive():
    def stopped_here():
        value = 1
        return [value]

    def debugger(frame, event, argument):
        if event == "line":
            StepFrames(1 << 20).forward_begins(None, 0)
        return debugger

    previous = sys.gettrace()
    sys.settrace(debugger)
    try:
        assert stopped_here() == [1]
    finally:
        sys.settrace(previous)
