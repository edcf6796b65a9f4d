import io
import json
import math
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from tensorvitals.writers import comet


class Archive:
    """What Comet's offline client has stored."""

    def __init__(self, path):
        with zipfile.ZipFile(path) as archive:
            self.files = {name: archive.read(name) for name in archive.namelist()}
        self.about = json.loads(self.files["experiment.json"])
        messages = [json.loads(line) for line in self.files["messages.json"].splitlines()]
        self._payloads = [message["payload"] for message in messages]
        self.metrics = [
            (m["metricName"], m["step"], m["epoch"], m["metricValue"])
            for m in self._all("metric")
            if m["metricName"] != "process duration"
        ]
        self.params = {p["paramName"]: p.get("paramValue") for p in self._all("param")}
        self.others = {p["key"]: p.get("value") for p in self._payloads if "key" in p}
        self.graphs = self._all("graph")

    def uploads(self, kind):
        return [
            (p["additional_params"], self.files[Path(p["file_path"]).name])
            for p in self._payloads
            if p.get("upload_type") == kind
        ]

    def _all(self, key):
        return [payload[key] for payload in self._payloads if payload.get(key)]


def archives():
    return sorted(map(Archive, Path("comet").glob("*.zip")), key=lambda a: a.about["start_time"])


def test_an_experiment_is_made_filled_resumed_and_ended(play):
    play("Comet", "own")
    first, resumed, second = archives()
    assert first.metrics[:3] == [("loss", 0, 1, 1), ("loss", 5, 1, 2), ("late", 2, 1, 3)]
    assert len(first.metrics) == 12
    assert first.metrics[-1][:3] == ("loss", 7, 2)
    assert math.isnan(float(first.metrics[-1][3]))
    assert (first.params["optimizer.lr"], first.params["api_key"]) == (0.1, "***")
    assert (first.others["Name"], first.others["state"]) == ("first", "finished")
    assert not any(
        word in first.files["messages.json"] for word in (b"standard_output", b"run_arg")
    )
    assert first.about["tags"] == ["nonfinite"]

    images = {about["figName"]: data for about, data in first.uploads("visualization")}
    assert list(images) == ["val/pictures_step6_0", "val/pictures_step6_1", "../grey_step6"]
    assert np.asarray(Image.open(io.BytesIO(images["val/pictures_step6_1"])))[0, 0, 0] == 90
    words, finding = first.uploads("text-sample")
    assert (words[0]["step"], words[1]) == (6, b"<b>hello</b>")
    assert finding[1].startswith(b"NaN at step 7")
    [(_, histogram)], [(_, curve)] = first.uploads("histogram3d"), first.uploads("curve")
    assert sum(count for _, count in json.loads(histogram)["index_values"]) == 1000
    assert json.loads(curve) == {"name": "curve", "x": [1, 1, 0], "y": [0.5, 1, 0]}
    assets = {about["fileName"]: data for about, data in first.uploads("asset")}
    assert assets["space_step6_labels.tsv"] == b"a b\nc\n"
    assert np.load(io.BytesIO(assets["array_step6.npy"])).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert "the_node" in first.graphs[0]
    [(about, script)] = first.uploads("source_code")
    assert Path(about["fileName"]).name == "scenes.py"
    assert b"def own" in script
    assert b"hush" not in script

    keys = [archive.about["offline_id"] for archive in (first, resumed, second)]
    assert keys[0] == keys[1] != keys[2]
    assert ("resumed", 8, 2, 1) in resumed.metrics
    assert (second.metrics, second.others["state"]) == ([("x", 0, 1, 1), ("x", 1, 1, 2)], "failed")


@pytest.mark.slow
def test_a_given_experiment_stays_open_and_a_brief_script_loses_nothing(play):
    play("Comet", "refusals", "given", "brief")
    given, brief = archives()
    assert [metric[:2] for metric in given.metrics] == [("ours", 3), ("theirs", 3)]
    assert (brief.metrics, brief.others["state"]) == ([("x", 0, 1, 1)], "finished")


@pytest.mark.parametrize(("is_offline", "steps_with_layers"), [(False, 12), (True, 120)])
def test_layer_statistics_stay_within_the_rate_limit(monkeypatch, is_offline, steps_with_layers):
    client = SimpleNamespace(
        start=lambda: None,
        ExperimentConfig=lambda: None,
        OfflineExperiment=Mock if is_offline else int,
    )
    monkeypatch.setattr(comet, "require", lambda *names: client)
    experiment = Mock()
    writer = comet.Comet(experiment, layer_stats=True)
    writer.open(SimpleNamespace(epoch=0, config={}))
    values = {"loss": 1.0} | {f"layers/output/{index}/rms": 1.0 for index in range(500)}
    for step in range(120):  # one minute
        writer.write_metrics(step, values, step / 2)
    sent = [call.args[0] for call in experiment.log_metrics.call_args_list]
    assert sent.count(values) == steps_with_layers
    assert sent.count({"loss": 1.0}) == 120 - steps_with_layers
