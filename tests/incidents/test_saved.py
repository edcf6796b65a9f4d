import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import faulty
import pytest
import torch
from exact import same_bits
from faulty import BAD_SAMPLE, BAD_STEP, adam, batch, findings_of, mended, network, train, watch
from safetensors.torch import load_file
from torch import nn

import tensorvitals as vitals


def incident_of(model=None, **limits):
    [finding] = findings_of(model or network(), incidents=vitals.Incidents(**limits))
    return Path(finding.incident)


def saved_tensors(incident, name):
    return list(load_file(incident / f"{name}.safetensors").values())


def command(*arguments, stdin=""):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    line = [sys.executable, "-m", "tensorvitals", "replay", *map(str, arguments)]
    return subprocess.run(line, input=stdin, capture_output=True, text=True, env=environment)


def test_an_incident_holds_the_step_as_it_was_before_the_update():
    twin = network()
    train(twin, adam(twin), range(BAD_STEP))
    incident = incident_of()
    assert incident.parts[-2:] == ("incidents", str(BAD_STEP))
    assert {path.suffix for path in incident.iterdir()} == {".json", ".safetensors"}
    weights = load_file(incident / "weights.safetensors")
    assert all(same_bits(weights[name], weight) for name, weight in twin.named_parameters())
    step = saved_tensors(incident, "step")
    for expected in (batch(BAD_STEP), batch(BAD_STEP - 1), twin.norm.running_var):
        assert any(same_bits(tensor, expected) for tensor in step)
    assert load_file(incident / "stats.safetensors")["step"].unique().tolist() == [0, 1, 2, 3]


def test_replay_tells_whether_a_fix_works_and_leaves_the_model_alone():
    incident, model = incident_of(), network()
    before = [tensor.clone() for tensor in (*model.state_dict().values(), torch.get_rng_state())]
    finding = vitals.replay(incident, model)
    assert (finding.where, finding.op, finding.samples) == ("middle", "div", [BAD_SAMPLE])
    assert all(map(same_bits, (*model.state_dict().values(), torch.get_rng_state()), before))
    assert vitals.replay(incident, mended()) is None
    half_mended = network(lambda m, x: faulty.unit_length(m, x).nan_to_num())
    assert vitals.replay(incident, half_mended).op == "div"


@pytest.mark.slow
def test_the_command_replays_a_moved_run_in_a_new_process():
    shutil.move(incident_of().parents[2], "elsewhere")
    alone = command("elsewhere").stdout
    assert "1 zero to divide by" in alone
    assert "--model" in alone
    found = json.loads(command("elsewhere", "--model", "faulty:network", "--json").stdout)
    assert (found["op"], found["samples"]) == ("div", [BAD_SAMPLE])
    assert "nothing goes wrong" in command("elsewhere", "--model", "faulty:mended").stdout
    typed = f"p 'row', x[{BAD_SAMPLE}].abs().sum().item()\nc\n"
    stopped = command("elsewhere", "--model", "faulty:network", "--pdb", stdin=typed).stdout
    assert "unit_length()" in stopped
    assert "('row', 0.0)" in stopped
    wrong = command("elsewhere", "--model", "faulty:nothing")
    assert (wrong.returncode, "Traceback" in wrong.stderr) == (2, False)


def test_with_batches_off_nothing_of_them_is_on_disk():
    incident = incident_of(save_batches=False)
    assert saved_tensors(incident, "step") == saved_tensors(incident, "operands") == []
    assert vitals.load(incident.parents[1]).findings[0].samples == [BAD_SAMPLE]
    with pytest.raises(vitals.ReplayError, match="save_batches"):
        vitals.replay(incident, network())


def test_past_the_size_limit_the_culprits_share_is_kept_and_replays():
    def build(scale=0.0):
        model = network(lambda m, x: x / (m.fc(x).abs() + scale), fc=nn.Linear(8, 8, bias=False))
        return model.extend([nn.Linear(2, 9000), nn.Linear(9000, 2)])

    incident = incident_of(build(), max_bytes=20_000)
    assert list(load_file(incident / "weights.safetensors")) == ["middle.fc.weight"]
    sizes = [(incident / f"{name}.safetensors").stat().st_size for name in ("weights", "step")]
    assert sum(sizes) < 20_000
    finding = vitals.replay(incident, build())
    assert (finding.where, finding.op, finding.samples) == ("middle", "div", [BAD_SAMPLE])
    assert vitals.replay(incident, build(1e-3)) is None


def test_past_the_holding_limit_the_finding_stands_and_says_why():
    [finding] = findings_of(network(), incidents=vitals.Incidents(hold_bytes=100))
    assert (finding.where, finding.op) == ("middle", None)
    assert "hold_bytes=100" in finding.message


@pytest.mark.parametrize(("incidents", "count"), [(vitals.Incidents(max_count=1), 1), (False, 0)])
def test_no_more_incidents_are_saved_than_allowed(incidents, count):
    def data(step):
        return batch(step).fill_(torch.nan) if step == 1 else batch(step)

    findings = findings_of(network(), data, incidents=incidents, on_fault="skip")
    assert len(findings) == 2
    assert len(list(Path("vitals").glob("*/incidents/*"))) == count


def test_a_disk_that_refuses_costs_a_warning_and_leaves_no_part_behind(monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tensorvitals.debugging.incidents.io.save_file", full)
    optimizer = adam(model := network())
    with watch(model, optimizer) as run, pytest.warns(UserWarning, match="could not be saved"):
        train(model, optimizer)
    assert (run.findings[0].op, run.findings[0].incident) == ("div", None)
    assert not list((run.path / "incidents").iterdir())


@pytest.mark.parametrize("name", ["incident.json", "weights.safetensors", "step.safetensors"])
def test_a_truncated_file_is_named(name):
    file = incident_of() / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(vitals.Error, match=name):
        vitals.replay(file.parent, network())


def test_the_wrong_model_is_refused():
    with pytest.raises(vitals.ReplayError, match="none of the saved weights"):
        vitals.replay(incident_of(), nn.Linear(4, 2))


def test_a_fix_that_changes_a_setting_is_not_undone_but_a_counter_is_restored():
    def middle(m, x):
        m.left -= 1
        return x / (m.left + m.eps)

    [finding] = findings_of(network(middle, left=3, eps=0.0), lambda step: batch(step, ()))
    assert vitals.replay(finding.incident, network(middle, left=3, eps=0.0)).op == "div"
    assert vitals.replay(finding.incident, network(middle, left=3, eps=0.1)) is None


def test_a_fix_in_a_constant_buffer_is_not_undone():
    def build(eps):
        model = network(lambda m, x: x / (x.norm(dim=-1, keepdim=True) + m.eps))
        model.middle.register_buffer("eps", torch.tensor(eps), persistent=False)
        return model

    incident = incident_of(build(0.0))
    assert vitals.replay(incident, build(0.0)).op == "div"
    assert vitals.replay(incident, build(1e-3)) is None


def test_an_incident_is_private_and_holds_no_secret():
    token = "hf_" + "a1" * 15
    model = network(hub_token=token, service={"url": f"https://bob:{token[3:]}@host.invalid"})
    earlier = os.umask(0)
    try:
        incident = incident_of(model)
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o077 for path in (incident, *incident.iterdir())} == {0}
    assert token[3:] not in (incident / "incident.json").read_text()
    assert vitals.replay(incident, model).op == "div"
