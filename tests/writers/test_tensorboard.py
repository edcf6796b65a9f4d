"""The real TensorBoard reads back what we write."""

import html
import io
import json
import math
import re
import threading
import urllib.parse
import warnings

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recorded import finding, output_of
from werkzeug.test import Client

import tensorvitals as vitals
from tensorvitals.core.utils import tfrecords
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.writers import RunInfo, TensorBoard

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # of the html5lib that it bundles
    from tensorboard.backend import application
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.compat.proto import event_pb2, summary_pb2
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
    from tensorboard.plugins.pr_curve.pr_curves_plugin import PrCurvesPlugin
    from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin
    from tensorboard.plugins.scalar.scalars_plugin import ScalarsPlugin
    from tensorboard.plugins.text.text_plugin import TextPlugin
    from tensorboard.summary.writer.record_writer import RecordWriter
    from tensorboard.util.tensor_util import make_ndarray

pytestmark = pytest.mark.filterwarnings("ignore:::tensorboard")


@pytest.fixture(autouse=True)
def _runs_go_to_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(values, config=None):
    with vitals.start(config=config, writers=TensorBoard(on_error="raise"), rules=[]) as run:
        run.log(values, step=3)
    return run.path / "tensorboard"


def read(folder):
    sizes = dict.fromkeys(("scalars", "images", "histograms", "tensors"), 0)
    return EventAccumulator(str(folder), sizes).Reload()


def curve(folder, tag):
    return [(event.step, event.value) for event in read(folder).Scalars(tag)]


def served(folder):
    """Return a way to ask TensorBoard's web application what its pages would."""
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(folder))
    context = base_plugin.TBContext(logdir=str(folder), data_provider=provider, multiplexer=runs)
    kinds = (HParamsPlugin, PrCurvesPlugin, ProjectorPlugin, ScalarsPlugin, TextPlugin)
    plugins = [kind(context) for kind in kinds]
    context.plugin_name_to_instance = {plugin.plugin_name: plugin for plugin in plugins}
    client = Client(application.TensorBoardWSGI(plugins, data_provider=provider))

    def ask(route, **query):
        answer = client.get(f"/data/plugin/{route}?{urllib.parse.urlencode({'run': '.'} | query)}")
        assert answer.status_code == 200, answer.text
        return answer.json if answer.is_json else answer.data

    return ask


def opened(folder, *arguments, rank=0, world_size=1, **options):
    writer = TensorBoard(*arguments, **options)
    writer.open(RunInfo("run", folder, {}, rank, world_size, 0, 0, False))
    return writer


@given(st.binary(max_size=40), st.sampled_from([0, 470, 140_000]))
@settings(max_examples=20, deadline=None)
def test_a_record_is_framed_as_tensorboard_frames_it(tail, length):
    data = np.random.default_rng(length).bytes(length) + tail
    RecordWriter(file := io.BytesIO()).write(data)
    assert tfrecords.framed(data) == file.getvalue()


def test_scalars_keep_their_steps_and_what_is_not_finite():
    values = {"zero": 0, "é/" + "x" * 200: -1.5, "inf": math.inf, "-inf": -math.inf}
    folder = written(values | {"nan": math.nan, "huge": 1e300})
    assert {name: curve(folder, name) for name in values} == {
        name: [(3, value)] for name, value in values.items()
    }
    assert math.isnan(curve(folder, "nan")[0][1])
    assert curve(folder, "huge") == [(3, math.inf)]


def test_images_histograms_and_tensors():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 3), np.uint8)
    kinds = ("bool", "uint8", "int16", "uint32", "int64", "uint64", "float16", "float64")
    arrays = {kind: np.arange(6).reshape(2, 3).astype(kind) for kind in kinds}
    images = {"batch": vitals.Image(pixels, caption="two"), "grey": vitals.Image(pixels[0, ..., 0])}
    spread = vitals.Histogram([0.5, 1.5, 1.5, math.nan], bins=[0, 1, 2])
    events = read(written(arrays | images | {"h": spread, "none": vitals.Histogram([math.nan])}))
    for tag, expected in {"batch/1": pixels[1], "grey": pixels[0, ..., 0]}.items():
        picture = PIL.Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string))
        assert np.array_equal(picture, expected)
    assert b"two" in events.Tensors("batch/caption")[0].tensor_proto.string_val[0]
    counted = events.Histograms("h")[0].histogram_value
    assert (counted.min, counted.max, counted.num, counted.sum) == (0.5, 1.5, 3, 3.5)
    assert (counted.bucket_limit, counted.bucket) == ([0, 1, 2], [0, 1, 2])
    assert events.Histograms("none")[0].histogram_value.num == 0
    for kind, array in arrays.items():
        back = make_ndarray(events.Tensors(kind)[0].tensor_proto)
        np.testing.assert_array_equal(back, array, strict=True)


def test_pr_curves():
    ask = served(written({"pr": vitals.PRCurve([0, 1, 1], [0.6, 0.3, 1.0], thresholds=3)}))
    (shown,) = ask("pr_curves/pr_curves", tag="pr")["."]
    assert (shown["thresholds"], shown["true_positives"]) == ([0, 0.5, 1], [2, 1, 1])
    assert shown["precision"] == pytest.approx([2 / 3, 0.5, 1])


@pytest.mark.parametrize(
    "text",
    ["# a *b* ![](c.png)", "<b>x</b> &amp; <pre>", "```\n**a**\n````", "`\x02`\x03`\n# a", "é😀"],
)
def test_text_stays_text(text):
    (shown,) = served(written({"note": text}))("text/text", tag="note")
    inner = re.fullmatch(r"<pre><code>([^<]*)\n</code></pre>", shown["text"])[1]
    assert html.unescape(inner) == re.sub("[\x02\x03]", "", text)


def test_each_finding_is_a_text_of_its_own(tmp_path):
    writer = opened(tmp_path)
    writer.write_finding(finding())
    writer.write_finding(finding(where="head", rank=2, message="NaN in <head>"))
    writer.close("failed")
    ask = served(tmp_path / "tensorboard")
    assert "error: NaN in stem" in ask("text/text", tag="findings/nonfinite/stem")[0]["text"]
    assert "&lt;head&gt;" in ask("text/text", tag="findings/nonfinite/head/rank2")[0]["text"]


def test_embeddings_with_awkward_names_and_labels(tmp_path):
    name, vectors = '../../a "b"\n}\\é', np.random.default_rng(0).normal(size=(3, 2)).astype("f4")
    with vitals.start(writers=TensorBoard("logs/tb")) as run:
        run.log({name: vitals.Embedding(vectors + 1)}, step=0)
        run.log({name: vitals.Embedding(vectors, ["a\tb", "c\r\né", ""])}, step=0)
        run.log(plain=vitals.Embedding(vectors[:2]), step=1)
    assert {path.parent for path in tmp_path.rglob("*.tsv")} == {tmp_path / "logs/tb/projector"}
    ask = served(tmp_path / "logs/tb")
    listed = [(e["tensorName"], e["tensorShape"]) for e in ask("projector/info")["embeddings"]]
    assert listed == [(f"{name}:00000", [3, 2]), ("plain:00001", [2, 2])]
    assert ask("projector/tensor", name=f"{name}:00000") == vectors.tobytes()
    labels = ask("projector/metadata", name=f"{name}:00000").decode()
    assert labels == 'a\\tb\nc\\r\\né\n""\n'


def test_the_hparams_tab_has_the_config_and_the_metrics():
    config = {"optim": {"lr": 0.5, "betas": [0.9, 1]}, "amp": True, "name": "a", "seed": 2**60}
    ask = served(written({"loss": 0.25}, config | {"clip": math.inf, "none": None}).parent)
    request = json.dumps({"sliceSize": 9, "allowedStatuses": ["STATUS_SUCCESS"]})
    (group,) = ask("hparams/session_groups", request=request)["sessionGroups"]
    assert group["hparams"] == {
        "optim/lr": 0.5,
        "optim/betas": "[0.9, 1]",
        "amp": True,
        "name": "a",
        "seed": str(2**60),
        "clip": "inf",
        "none": "null",
    }
    assert [(m["name"]["tag"], m["value"]) for m in group["metricValues"]] == [("loss", 0.25)]


def test_the_graph_folds_by_module():
    import torch
    from training import Net, mlp

    model = Net(lambda m, x: {"a:b": m.body(x).chunk(3, 1)[2]}, body=mlp())
    graph = read(written({"graph": vitals.Graph(model, torch.ones(2, 4))})).Graph()
    nodes = {node.name: node for node in graph.node}
    assert nodes["body/0/addmm"].input == ["body/0/bias", "input/0", "body/0/t"]
    assert nodes["output/a_b"].input == ["split:2"]
    (shape,) = nodes["body/1/tanh"].attr["_output_shapes"].list.shape
    assert [axis.size for axis in shape.dim] == [2, 8]
    assert nodes["split"].attr["source"].s.decode().startswith(__file__)


def test_resuming_from_an_earlier_step_hides_the_steps_that_were_undone():
    for options, steps in (({}, range(6)), ({"resume": True, "step": 2}, [2, 3])):
        with vitals.start(name="run", writers=TensorBoard(), **options) as run:
            for step in steps:
                run.log(x=len(options), step=step)
    folder, expected = run.path / "tensorboard", [(0, 0), (1, 0), (2, 2), (3, 2)]
    assert curve(folder, "x") == expected
    assert [tuple(row[1:]) for row in served(folder)("scalars/scalars", tag="x")] == expected


def test_a_second_run_in_a_folder_removes_and_hides_nothing(tmp_path):
    for name in "ab":
        with vitals.start(writers=TensorBoard("tb")) as run:
            run.log({name: 1})
    assert curve(tmp_path / "tb", "a") == curve(tmp_path / "tb", "b") == [(0, 1)]


def test_split_files_have_the_prefix_and_suffix_and_none_is_empty(tmp_path):
    writer = TensorBoard("tb", prefix="my.", suffix=".x", split_files=True)
    with vitals.start(writers=writer) as run:
        for step in range(3):
            run.log(x=step)
            run.flush()
            run.flush()
    files = sorted((tmp_path / "tb").iterdir())
    assert all(re.fullmatch(r"my\.events\.out\.tfevents\.[\d.]+\.x", file.name) for file in files)
    assert [curve(file, "x") for file in files] == [[(0, 0)], [(1, 1)], [(2, 2)]]


@pytest.mark.parametrize(("seconds", "tags"), [(0, ["x"]), (math.inf, [])])
def test_events_wait_for_the_flush_interval(tmp_path, seconds, tags):
    writer = opened(tmp_path, flush_seconds=seconds)
    writer.write_metrics(0, {"x": 1.0}, 1.0)
    writer.idle()
    assert read(tmp_path / "tensorboard").Tags()["scalars"] == tags


@pytest.mark.parametrize(("ranks", "folder"), [("all", "rank1"), ([0, 1], "rank1"), (1, "")])
def test_ranks_have_subfolders_if_several_write(tmp_path, ranks, folder):
    opened(tmp_path, rank=1, world_size=2, ranks=ranks).close("finished")
    assert [f.parent for f in tmp_path.rglob("*tfevents*")] == [tmp_path / "tensorboard" / folder]


def test_ready_made_summaries_and_events_pass_through_from_any_thread():
    from tensorboardX import summary as of_tensorboardx
    from torch.utils.tensorboard import summary as of_torch

    summary = summary_pb2.Summary(value=[{"tag": "own", "simple_value": 1}])
    classed = summary_pb2.Summary(value=[{"tag": "t", "metadata": {"data_class": 2}, "tensor": {}}])
    writer = TensorBoard()
    writer.add_summary(of_torch.scalar("torch", 2.0), 5)
    with vitals.start(writers=writer) as run:
        writer.add_summary(of_tensorboardx.scalar("x", 3.0), np.int64(6))
        writer.add_summary(classed.SerializeToString(), 0)
        writer.add_event(event_pb2.Event(step=40, wall_time=7, summary=summary))
        threads = [threading.Thread(target=writer.add_summary, args=(summary, n)) for n in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    folder = run.path / "tensorboard"
    assert (curve(folder, "torch"), curve(folder, "x")) == ([(5, 2)], [(6, 3)])
    assert sorted(step for step, _ in curve(folder, "own")) == [*range(8), 40]
    assert read(folder).Scalars("own")[0].wall_time == 7
    assert read(folder).SummaryMetadata("t").data_class == 2
    with pytest.warns(VitalsWarning, match="is closed"):
        writer.add_summary(summary, 9)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: TensorBoard(3), "dir takes"),
        (lambda: TensorBoard("s3://bucket/logs"), "on this machine"),
        (lambda: TensorBoard(prefix="../"), "prefix takes"),
        (lambda: TensorBoard(suffix=None), "suffix takes"),
        (lambda: TensorBoard(flush_seconds=math.nan), "flush_seconds takes"),
        (lambda: TensorBoard().add_summary(event_pb2.Event(), 0), "but got a Event"),
        (lambda: TensorBoard().add_summary(b"", -1), "step takes"),
        (lambda: TensorBoard().add_event(b"\xff"), "something else"),
    ],
)
def test_a_wrong_argument_raises_at_the_call(call, cause):
    with pytest.raises(vitals.Error, match=cause):
        call()


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path):
    (tmp_path / "tb").write_text("mine")
    with pytest.warns(VitalsWarning, match="dropped"), vitals.start(writers=TensorBoard("tb")):
        pass
    assert (tmp_path / "tb").read_text() == "mine"


def test_it_imports_neither_torch_nor_tensorboard():
    code = """
import tensorvitals as vitals
with vitals.start(writers=vitals.writers.TensorBoard(on_error="raise"), config={"a": 1}) as run:
    run.log(x=1, text="a", image=vitals.Image([[0, 1], [1, 0]]))
print([name for name in sys.modules if name.startswith(("torch", "tensorboard"))])
"""
    assert output_of(code) == "[]\n"
