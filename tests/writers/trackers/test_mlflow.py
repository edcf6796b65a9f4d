import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tensorvitals as vitals

READ = """
import json, sys, mlflow
client = mlflow.MlflowClient(*sys.argv[1:])
runs = client.search_runs([e.experiment_id for e in client.search_experiments()])
print(json.dumps([
    {
        "info": dict(run.info), "params": run.data.params, "tags": run.data.tags,
        "metrics": {
            key: [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)]
            for key in run.data.metrics
        },
    }
    for run in reversed(runs)
]))
"""


def runs(*uri):
    process = subprocess.run([sys.executable, "-c", READ, *uri], capture_output=True, check=True)
    return json.loads(process.stdout)


@pytest.mark.slow
def test_a_run_is_made_filled_resumed_and_ended(play):
    play("MLflow", "refusals", "own")
    first, second = runs()
    assert (first["info"]["run_name"], first["info"]["status"]) == ("first", "FINISHED")
    assert first["params"] == {"optimizer.lr": "0.1", "api_key": "***"}
    assert first["tags"]["config.optimizer.lr"] == "0.2"
    assert first["tags"]["finding.nonfinite.step7"].startswith("error: NaN at step 7")
    metrics = first["metrics"]
    assert str(metrics["loss"]) == "[[0, 1.0], [5, 2.0], [7, nan]]"
    assert [metrics[key] for key in ("late", "vitals/epoch", "resumed", "loss/part")] == [
        [[2, 3]],
        [[5, 1]],
        [[8, 1]],
        [[5, 4]],
    ]
    assert list(metrics.values()).count([[5, 4]]) == 7  # each odd name has a key of its own

    [folder] = Path("mlruns").glob(f"*/{first['info']['run_id']}/artifacts")
    assert np.asarray(Image.open(folder / "image/val.pictures_step6_1.png"))[0, 0, 0] == 90
    assert len(list(folder.glob("image/*"))) == 3
    assert (folder / "text/words_step6.txt").read_text() == "<b>hello</b>"
    assert json.loads((folder / "histogram/spread_step6.json").read_text())["count"] == 1000
    assert json.loads((folder / "pr_curve/curve_step6.json").read_text())["recall"] == [1, 1, 0]
    assert np.loadtxt(folder / "embedding/space_step6_vectors.tsv").tolist() == [[1, 0], [0, 1]]
    assert np.load(folder / "tensor/array_step6.npy").shape == (2, 3)
    for kind in ("image", "text", "embedding", "tensor"):
        assert (folder / kind).stat().st_mode & 0o777 == 0o700
    assert (folder / "histogram").stat().st_mode == folder.stat().st_mode
    assert "the_node" in (folder / "graph/model_step6.json").read_text()

    assert (second["metrics"], second["info"]["status"]) == ({"x": [[0, 1], [1, 2]]}, "FAILED")


@pytest.mark.slow
def test_a_given_or_active_run_stays_open_and_a_brief_script_loses_nothing(play, monkeypatch):
    play("MLflow", "given")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "new")
    play("MLflow", "brief")
    given, brief = runs()
    assert given["info"]["experiment_id"] != brief["info"]["experiment_id"]
    assert (given["metrics"], given["params"]) == ({"ours": [[3, 1]] * 3}, {"a": "1"})
    assert (brief["metrics"], brief["info"]["status"]) == ({"x": [[0, 1]]}, "FINISHED")


@pytest.mark.slow
def test_a_folder_holds_the_database_and_the_artifacts(play):
    play("MLflow", "folders")
    expected = {"loss": [[0, 1]], "loss/part": [[0, 2]]}
    assert [run["metrics"] for run in runs("sqlite:///my store/mlflow.db")] == [expected] * 2
    assert len(list(Path("my store").rglob("words_step0.txt"))) == 2
    assert not list(Path().glob("ml*"))


@pytest.mark.slow
def test_a_user_who_opts_into_the_old_file_store_keeps_it(play, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    play("MLflow", "folders")
    expected = {"loss": [[0, 1]], "loss.part": [[0, 2]]}  # its keys are paths, which must not clash
    assert [run["metrics"] for run in runs("my store")] == [expected] * 2


@pytest.mark.parametrize(
    ("writer", "module", "extra"),
    [("Comet", "comet_ml", "comet"), ("Wandb", "wandb", "wandb"), ("MLflow", "mlflow", "mlflow")],
)
def test_a_missing_library_is_refused_with_the_name_of_its_extra(
    writer, module, extra, monkeypatch
):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(vitals.Error, match=rf"tensorvitals\[{extra}\]"):
        getattr(vitals.writers, writer)()
