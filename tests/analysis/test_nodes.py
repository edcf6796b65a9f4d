"""A dumped run's graph, and the `tensors` command."""

import csv
import inspect
import io
import json

import pytest
import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals.cli import main

ODD = '=odd"\\N'


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Identity())
        self.relu = nn.ReLU(inplace=True)
        self.add_module(ODD, nn.Linear(4, 4))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        x = self.relu(self.body(x))
        x = torch.relu(getattr(self, ODD)(x))
        return self.head(self.relu(x * 2))


LAST_LINE = f"test_nodes.py:{inspect.getsourcelines(Net.forward)[1] + 3}"


def train(model, folder, x, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with vitals.watch(model, optimizer, dir=folder, rules=[], **options) as run:
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return vitals.load(run.path)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("project") / "vitals"
    return train(Net(), folder, torch.randn(5, 3), dump=True)


@pytest.fixture
def command(capsys, recording, monkeypatch):
    monkeypatch.chdir(recording.path.parents[1])

    def command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(["tensors", *map(str, arguments)])
        return ended.value.code, *capsys.readouterr()

    return command


def names(items):
    return [item.name for item in items]


def test_a_leaf_module_is_one_node_and_an_op_between_modules_another(recording):
    graph = recording.graph
    assert (graph["head"].op, names(graph["head"].consumers)) == ("Linear", ["output"])
    assert set(names(graph["head"].inputs)) == {"relu", "head.weight", "head.bias"}
    assert graph["head"].source.endswith(LAST_LINE)
    assert names(graph[ODD].downstream) == ["relu_1", "mul", "relu", "head", "output"]
    assert graph["body.1.running_mean"].op == "buffer"
    assert names(graph["body.2"].inputs) == ["body.1"]


def test_a_containers_neighbours_lie_outside_it(recording):
    body, model = recording.graph["body"], recording.graph[""]
    assert (names(body.inputs), names(body.consumers)) == (["input/x"], ["relu"])
    assert (names(model.inputs), names(model.consumers)) == (["input/x"], ["output"])


def test_every_tensor_has_the_node_of_its_name(recording):
    assert all(tensor.node is recording.graph[tensor.name] for tensor in recording.tensors())
    signals = [tensor.signal for tensor in recording.graph["head.bias"].tensors(steps=1)]
    assert sorted(signals) == ["update", "weight", "weight_grad"]


def test_search_by_name_and_by_source_line(recording):
    assert names(recording.graph.nodes(r"^body\.\d$", regex=True)) == ["body.0", "body.1", "body.2"]
    assert set(names(recording.graph.nodes(source=LAST_LINE))) == {"mul", "relu", "head"}
    assert set(names(recording.tensors(source=LAST_LINE))) == {"relu", "head"}
    assert recording.tensors(source=LAST_LINE[:-1]) == []


def test_attention_is_one_node_though_it_has_a_child(tmp_path):
    model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    found = train(model, tmp_path, torch.randn(3, 2, 4), dump=0)
    assert "self_attn.out_proj.weight" in names(found.graph["self_attn"].inputs)
    assert all(tensor.node is not None for tensor in found.tensors())


def test_names_stay_text_in_dot_and_csv(recording):
    assert r'label="=odd\"\\N\nLinear' in recording.graph.to_dot()
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(recording.graph.to_csv()))}
    assert json.loads(rows[f"'{ODD}"]["consumers"]) == ["relu_1"]


def test_a_run_without_a_dump_says_how_to_get_one(tmp_path, command):
    bare = train(nn.Linear(3, 1), tmp_path, torch.ones(2, 3))
    with pytest.raises(vitals.Error, match="dump="):
        bare.graph  # noqa: B018
    status, out, _ = command(bare.path)
    assert (status, "dump=True" in out) == (0, True)


def test_the_command_lists_slices_and_exports(recording, command, tmp_path):
    assert command()[1].splitlines()[-1].startswith(f"and {len(recording.tensors()) - 50} more")
    choice = ("head", "--signal", "output", "--steps", "1")
    assert command(*choice)[1] == "head output float32[5, 2], step 1\n"
    assert "consumers: output" in command(*choice, "--node")[1]
    (found,) = json.loads(command(recording.path, *choice, "--slice", "-1, :1", "--json")[1])
    (tensor,) = recording.tensors("head", signal="output", steps=1)
    assert found["values"] == tensor.value()[-1, :1].tolist()
    assert "steps 0 to 1" in command("nothing")[1]
    assert command("--graph", tmp_path / "net.dot")[0] == 0
    assert (tmp_path / "net.dot").read_text() == recording.graph.to_dot()


@pytest.mark.parametrize(
    "wrong",
    [
        *(["--slice", text] for text in ("print(1)", "::0", "99", "", "...,...")),
        ["(", "--regex"],
        ["--signal", "outputs"],
        ["--steps", "last"],
        ["--graph", "net.png"],
        ["nowhere", "head"],
    ],
)
def test_a_wrong_call_exits_with_2_and_a_message(command, wrong):
    status, out, err = command(*wrong)
    assert (status, out, err.startswith("tensorvitals: ")) == (2, "", True)
