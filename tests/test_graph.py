"""What a traced graph says, and that the training cannot tell it was traced."""

import inspect
import json
import random

import numpy as np
import pytest
import torch
from recorded import output_of
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import Net, mlp

import tensorvitals as vitals

X = torch.linspace(-1, 1, 12).reshape(3, 4)


def graph_of(model, /, *inputs, **keywords):
    nodes = vitals.Graph(model, *inputs, **keywords).to_data()["nodes"]
    assert json.loads(json.dumps(nodes)) == nodes
    by_name = {}
    for node in nodes:
        assert node["name"] not in by_name
        assert all(slot < len(by_name[name]["shapes"]) for name, slot in node["inputs"])
        by_name[node["name"]] = node
    return by_name


def inputs(graph, name):
    return [source for source, _ in graph[name]["inputs"]]


def upstream(graph, name):
    found = {name}
    for node in reversed(graph.values()):
        if node["name"] in found:
            found.update(inputs(graph, node["name"]))
    return found


def test_nodes_come_in_order_with_their_modules_shapes_and_lines():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
            self.register_buffer("shift", torch.ones(3))

        def forward(self, x, *, extra):
            left, right = self.body(x).chunk(2, dim=1)
            return {"sum": right + self.shift, "rest": (left, extra["a"])}

    graph = graph_of(Model(), X, extra={"a": X[0]})
    assert [(name, node["op"], node["module"]) for name, node in graph.items()] == [
        ("input/x", "input", ""),
        ("input/extra/a", "input", ""),
        ("body.0.weight", "parameter", "body.0"),
        ("body.0.bias", "parameter", "body.0"),
        ("shift", "buffer", ""),
        ("body.0/t", "t", "body.0"),
        ("body.0/addmm", "addmm", "body.0"),
        ("body.1/tanh", "tanh", "body.1"),
        ("split", "split", ""),
        ("add", "add", ""),
        ("output/sum", "output", ""),
        ("output/rest/0", "output", ""),
        ("output/rest/1", "output", ""),
    ]
    assert inputs(graph, "body.0/addmm") == ["body.0.bias", "input/x", "body.0/t"]
    assert graph["split"]["shapes"] == [[3, 3], [3, 3]]
    assert graph["add"]["inputs"] == [["split", 1], ["shift", 0]]
    line = inspect.getsourcelines(Model.forward)[1]
    assert graph["body.1/tanh"]["source"] == f"{__file__}:{line + 1}"
    assert graph["add"]["source"] == f"{__file__}:{line + 2}"


def test_a_write_in_place_reaches_every_later_reader_of_those_values():
    def forward(_, x):
        base = x.exp()
        early, column, other = base.sin(), base[:, 0], base[:, 1]
        flat = base.view(-1)
        column.mul_(2).add_(1)
        return early, base.cos(), flat.tan(), other.neg(), base[:, 2].abs(), base[0].sqrt()

    graph = graph_of(Net(forward), X)
    assert inputs(graph, "add") == ["mul"]
    assert inputs(graph, "cos") == ["exp", "add"]
    assert inputs(graph, "tan") == ["view", "add"]
    reached = ["add" in upstream(graph, f"output/{slot}") for slot in range(6)]
    assert reached == [False, True, True, False, False, True]


def test_a_write_to_a_base_reaches_a_view_that_was_taken_before():
    def forward(_, x):
        row = x[0]
        x.relu_()
        torch.neg(x[1], out=x[2])
        x.t_()
        return row.exp(), x

    graph = graph_of(Net(forward), X)
    assert inputs(graph, "exp") == ["select", "relu"]
    assert {"relu", "neg", "t"} <= upstream(graph, "output/1")
    assert X.min() == -1


def test_a_tensor_filled_in_a_loop_depends_on_each_turn_and_no_turn_on_another():
    def forward(_, x):
        out = torch.zeros_like(x)
        for column in range(4):
            out[:, column] = x[:, column].exp()
        return out

    graph = graph_of(Net(forward), X)
    assert inputs(graph, "output") == ["zeros_like", "copy", "copy_1", "copy_2", "copy_3"]
    assert "copy" not in upstream(graph, "copy_3")


@pytest.mark.parametrize("is_training", [True, False])
def test_batch_norm_writes_its_statistics_only_in_training(is_training):
    model = Net(lambda m, x: (m.norm(x), m.norm.running_mean), norm=nn.BatchNorm1d(4))
    graph = graph_of(model.train(is_training), X)
    assert inputs(graph, "output/1") == ["norm/batch_norm" if is_training else "norm.running_mean"]


def test_the_branch_taken_is_the_one_traced():
    model = Net(lambda _, x: x.exp() if x.sum() > 0 else x.neg() * torch.tensor(2.0))
    assert "exp" in graph_of(model, X + 1)
    graph = graph_of(model, X - 1)
    assert "exp" not in graph
    assert inputs(graph, "mul") == ["neg", "constant"]


def test_one_tensor_passed_twice_is_one_input():
    graph = graph_of(nn.MultiheadAttention(4, 2), X, X, value=X)
    assert [name for name, node in graph.items() if node["op"] == "input"] == ["input/query"]


def test_a_memory_address_that_is_used_again_joins_nothing():
    def forward(_, x):
        for _ in range(20):
            x.exp()
            last = torch.from_numpy(np.ones(4, np.float32)) + torch.ones(4)
        return last

    graph = graph_of(Net(forward), X)
    assert {graph[name]["op"] for name in upstream(graph, "output")} == {
        *("constant", "ones", "add", "output")
    }


def test_tracing_leaves_no_trace(tmp_path):
    def forward(m, x):
        vitals.current().log(inner=random.random() + np.random.rand())
        m.calls += 1
        return m.body(x.add_(1))

    body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    model, x, hooked = Net(forward, body=body, calls=0), X.clone(), []
    body.register_forward_hook(lambda *_: hooked.append(1))

    def state():
        tensors = [*model.state_dict().values(), x, torch.get_rng_state()]
        streams = random.getstate(), np.random.get_state()[1:3][1]
        return [t.tolist() for t in tensors], streams, model.calls, len(hooked)

    with vitals.watch(model, dir=tmp_path) as run:
        before = state()
        run.log(graph=vitals.Graph(model, x))
        assert state() == before
    recording = vitals.load(run.path)
    assert recording.stats(mode=None).num_rows == recording.metrics("inner").num_rows == 0
    assert "body.1/batch_norm" in [node["name"] for node in recording.media()[0].data["nodes"]]


@pytest.mark.filterwarnings("ignore:::torch")
def test_wrappers_change_nothing(tmp_path):
    model = mlp()
    plain = graph_of(model, X)
    assert graph_of(torch.compile(model, backend="eager"), X) == plain
    with torch.inference_mode():
        assert graph_of(model, X.clone()) == plain
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert graph_of(nn.parallel.DistributedDataParallel(model), X) == plain
    finally:
        torch.distributed.destroy_process_group()
    saving = Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=model)
    assert "input/0" in upstream(graph_of(saving, X), "output")


def test_every_weight_of_a_transformer_reaches_its_loss():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=2, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.arange(10).reshape(2, 5)
    graph = graph_of(model, input_ids=ids, labels=ids)
    assert {"input/input_ids", *dict(model.named_parameters())} <= upstream(graph, "output/loss")
    assert graph["output/logits"]["shapes"] == [[2, 5, 16]]
    assert "modeling_llama.py:" in graph["model.layers.1.mlp.up_proj/mm"]["source"]
    assert {node["module"] for node in graph.values()} <= set(dict(model.named_modules()))


OUTSIDE, ARRAY = torch.zeros(4), np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: print, "takes a torch.nn.Module"),
        (lambda: nn.Linear(5, 1), "with these inputs the model raised RuntimeError"),
        (lambda: nn.LazyLinear(1), "Call it once"),
        (lambda: Net(lambda _, x: OUTSIDE.add_(x[0])), "writes to a tensor"),
        (lambda: Net(lambda _, x: torch.from_numpy(ARRAY).add_(x[0])), "writes to a tensor"),
    ],
)
def test_what_cannot_be_traced_is_an_error_that_names_the_key(tmp_path, make, cause, without_fork):
    with vitals.start(dir=tmp_path) as run, pytest.raises(vitals.Error, match=f"'net'.*{cause}"):
        run.log(net=vitals.Graph(make(), X))
    assert not OUTSIDE.any()
    assert not ARRAY.any()


def test_the_name_alone_imports_no_torch():
    code = "import tensorvitals as vitals; vitals.Graph(None); print('torch' in sys.modules)"
    assert output_of(code) == "False\n"
