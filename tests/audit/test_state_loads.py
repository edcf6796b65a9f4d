"""Checkpoints that match too little, and weights or buffers that were never filled."""

import inspect
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import forked
import pytest
import torch
from audit.state_kit import findings_of, slow_after, verdict
from faults import kit
from torch import nn

import tensorvitals as vitals
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.state.initial_values import initializer_of
from tensorvitals.stats.measure import measure_all


def test_listeners_hear_of_loads_into_the_model_or_its_optimizer_during_the_run(tmp_path):
    heard = []

    class Listener(StepListener):
        def on_state_loaded(self, step):
            heard.append(step.number)

    model = kit.mlp()
    other = kit.mlp()
    optimizer = kit.adam(model)
    loads = {0: model, 2: model[0], 3: other, 4: kit.adam(other), 5: optimizer}

    def load(step, log):
        if step in loads:
            loads[step].load_state_dict(loads[step].state_dict())

    original = inspect.unwrap(torch.nn.Module.load_state_dict)
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        run._watcher.listeners.extend([Listener()])
        kit.loop(steps=7, before=load)(model, optimizer, run.log)
    assert heard == [2, 5]
    assert torch.nn.Module.load_state_dict is original


def watched(tmp_path, model, prepare=lambda: None, steps=5, **loop):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        prepare()
        kit.loop(steps=steps, **loop)(model, optimizer, run.log)
    return run


def renamed(state, prefix="module.", keep=()):
    return {key if key.startswith(keep) else prefix + key: value for key, value in state.items()}


def only(state, *prefixes):
    return {key: value for key, value in state.items() if key.startswith(prefixes)}


CHECKPOINTS = {
    "a prefix on every key": (lambda s: [renamed(s)], "warning"),
    "only the head matches": (lambda s: [renamed(s, keep=("8.",))], "warning"),
    "a filter left nothing": (lambda s: [{}], "warning"),
    "a base, then a mismatch": (lambda s: [s, renamed(s)], "warning"),
    "a second try matches": (lambda s: [renamed(s), s], None),
    "a new head": (lambda s: [renamed(s, "old_", keep=("0.", "2.", "4.", "6."))], None),
    "an adapter only": (lambda s: [only(s, "2.")], None),
    "shards": (lambda s: [only(s, "0.", "2."), only(s, "4.", "6."), renamed(only(s, "8."))], None),
}


@pytest.mark.parametrize("name", slow_after(2, CHECKPOINTS))
def test_a_load_that_matches_little_is_told_from_a_partial_one(tmp_path, name):
    checkpoints, severity = CHECKPOINTS[name]
    model = kit.mlp(widths=(16, 8, 8, 8, 8, 4))

    def load():
        for state in checkpoints(model.state_dict()):
            model.load_state_dict(state, strict=False)

    found = findings_of(watched(tmp_path, model, load, steps=1), "state_not_loaded")
    assert [(f.severity, __file__ in f.source) for f in found] == [(severity, True)] * bool(
        severity
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "severity"), [("offered", "note"), ("its own", "warning"), ("wrapped", "warning")]
)
def test_a_checkpoint_may_be_offered_to_each_part(tmp_path, case, severity):
    body = kit.mlp(widths=(16, 16, 16))
    other = nn.Sequential(kit.mlp(widths=(16, 16, 16))) if case == "wrapped" else nn.Linear(16, 16)
    model = nn.Sequential(body, other, nn.Linear(16, 4))

    def load():
        state = body.state_dict()
        body.load_state_dict(state, strict=False)
        other.load_state_dict(renamed(state) if case == "its own" else state, strict=False)

    assert verdict(watched(tmp_path, model, load, steps=1), "state_not_loaded")[0] == severity


@pytest.mark.slow
def test_run_sees_a_load_before_the_model_is_known(tmp_path):
    (tmp_path / "train.py").write_text(
        """
import torch
body = torch.nn.Linear(4, 4)
body.load_state_dict({"module.weight": torch.ones(4, 4)}, strict=False)
model = torch.nn.Sequential(body, torch.nn.Linear(4, 1))
for stage in range(2):  # a second optimizer continues the run, and is no resume
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(25):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
"""
    )
    forked.output_of([sys.executable, "-m", "tensorvitals", "run", "train.py"], cwd=tmp_path)
    (finding,) = [f for f in vitals.load(tmp_path / "vitals").findings if f.is_alarm]
    assert (finding.kind, finding.where) == ("state_not_loaded", "0")
    assert finding.source.endswith("train.py:4")


@pytest.mark.parametrize(
    "initialize",
    [
        lambda w: w,
        nn.init.xavier_uniform_,
        nn.init.kaiming_normal_,
        lambda w: nn.init.normal_(w, std=0.02),
    ],
)
def test_initial_weights_are_told_from_trained_ones(initialize):
    torch.manual_seed(0)
    layer = nn.Linear(64, 64)
    initialize(layer.weight)

    def initializer():
        return initializer_of(measure_all((layer.weight,))[0], layer.weight.shape)

    assert initializer()
    optimizer = kit.adam(layer)
    for _ in range(30):
        x = torch.randn(32, 64)
        optimizer.zero_grad()
        (layer(x) - x).square().mean().backward()
        optimizer.step()
    assert not initializer()


def probe(body):
    body.requires_grad_(False)
    return kit.Net(lambda m, x: m.head(m.body(x)), body=body, head=nn.Linear(16, 4))


def with_target():
    def forward(m, x):
        return m.predictor(x) - m.target(x)

    return kit.Net(forward, predictor=kit.mlp(), target=kit.mlp().requires_grad_(False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "severity"),
    [
        (lambda: probe(kit.mlp(widths=(16, 32, 16))), "note"),
        (lambda: probe(nn.Linear(16, 16)), None),
        (with_target, None),
    ],
    ids=["a deep part", "random features", "a random target"],
)
def test_a_random_frozen_part_is_at_most_a_note_in_a_short_run(tmp_path, make, severity):
    torch.manual_seed(0)
    assert verdict(watched(tmp_path, make()), "state_not_loaded")[0] == severity


RANDOM_PART = """
import torch
import tensorvitals as vitals
from faults import kit

torch.manual_seed(0)
part = kit.mlp(widths=(16, 32, 16)).requires_grad_(False)
model = kit.Net(lambda m, x: m.head(m.NAME(x)), NAME=part, head=torch.nn.Linear(16, 4))
LOAD
optimizer = torch.optim.Adam(model.head.parameters(), 1e-3)
train = kit.loop(lambda step: (torch.randn(32, 16), torch.randint(4, (32,))), steps=104)
with vitals.watch(model, optimizer, dir=folder) as run:
    train(model, optimizer, run.log)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "load", "severity"),
    [
        ("features", "model.load_state_dict({}, strict=False)", "warning"),
        (
            "features",
            "own = model.state_dict(); own.update({}); model.load_state_dict(own)",
            "warning",
        ),
        ("tower", "model.tower.load_state_dict(part.state_dict())", "warning"),
        ("backbone", "", "note"),
        ("backbone", "best = model.state_dict(); model.load_state_dict(best)", "note"),
        ("reservoir", "model.load_state_dict({}, strict=False)", "note"),
    ],
)
def test_a_random_part_is_an_alarm_only_if_a_load_may_have_missed_it(
    tmp_path, name, load, severity
):
    script = tmp_path / "train.py"
    script.write_text(RANDOM_PART.replace("NAME", name).replace("LOAD", load))
    # On a thread of its own, so that this file's loads are not on the stack.
    with ThreadPoolExecutor() as pool:
        run = pool.submit(runpy.run_path, str(script), {"folder": tmp_path}).result()["run"]
    assert verdict(run, "state_not_loaded")[0] == severity


def test_frozen_weights_that_were_loaded_are_not_judged_by_their_values(tmp_path):
    model = probe(kit.mlp(widths=(16, 32, 16)))
    run = watched(tmp_path, model, lambda: model.body.load_state_dict(model.body.state_dict()))
    assert verdict(run, "state_not_loaded") == (None, None)


def test_frozen_weights_that_are_initialized_again_after_their_load_are_found(tmp_path):
    torch.manual_seed(0)
    model = probe(kit.mlp(widths=(16, 32, 16)))

    def load_then_initialize():
        model.body.load_state_dict({k: 3 * v for k, v in model.body.state_dict().items()})
        for layer in model.body[::2]:
            layer.reset_parameters()

    assert verdict(watched(tmp_path, model, load_then_initialize), "state_not_loaded")[0] == "note"


POINTERS = torch.tensor([0x55D3_7A41_C2F0, 0x7F12_63B0_0CE0] * 4).view(torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values", "is_written", "severity"),
    [
        ("inv_freq", torch.zeros(16), False, "warning"),
        ("weights", POINTERS, False, "warning"),
        ("pos_emb", torch.zeros(16), False, "note"),
        ("position", torch.zeros(16), False, "note"),
        ("gains", torch.zeros(16), False, "note"),
        ("inv_freq", 0.5 ** torch.arange(16.0), False, None),
        ("cos_cached", torch.zeros(16), True, None),
        ("k_cache", torch.zeros(16), False, None),
        ("causal", torch.full((4, 4), torch.finfo().min).triu(1), False, None),
        ("token_type_ids", torch.zeros(16, dtype=torch.long), False, None),
    ],
)
def test_a_buffer_that_was_never_filled_is_found(tmp_path, name, values, is_written, severity):
    def forward(m, x):
        if is_written:
            getattr(m, name).fill_(1)
        return m.fc(x)

    model = kit.Net(forward, fc=nn.Linear(16, 4))
    model.register_buffer(name, values.clone(), persistent=False)
    assert verdict(watched(tmp_path, model), "state_not_loaded")[0] == severity
