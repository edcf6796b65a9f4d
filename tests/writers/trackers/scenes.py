"""Writes to a tracker's real client, offline. Each client patches its process, so it gets one.

python scenes.py SERVICE SCENE
"""

import copy
import math
import os
import pickle
import random
import sys
from pathlib import Path

import numpy as np

import tensorvitals as vitals
from tensorvitals import writers
from tensorvitals.core.media.base import Loggable

ODD_NAMES = ["loss/part", "acc@1", "acc#1", "../up", "_step", "a*b", "long" * 80]
PIXELS = np.arange(2 * 5 * 6 * 3, dtype=np.uint8).reshape(2, 5, 6, 3)


class Graph(Loggable):
    """Stands in for a traced one, which would need torch."""

    kind = "graph"

    def to_data(self):
        return {"nodes": [{"name": "the_node"}]}


def refuse_the_network(event, args):
    is_remote = event == "socket.connect" and isinstance(args[1], tuple)
    host = args[1][0] if is_remote else args[0] if event == "socket.getaddrinfo" else None
    if host not in (None, "127.0.0.1", "localhost"):
        Path("network").write_text(host)
        raise OSError("these tests are offline")


def new_writer():
    return getattr(writers, SERVICE)(on_error="raise")


def log_everything(run):
    run.log(loss=1.0, step=0)
    run.log(loss=2.0, step=5)
    run.log(late=3.0, step=2)
    run.log(dict.fromkeys(ODD_NAMES, 4.0) | {"big": math.inf}, step=5)
    run.end_epoch()
    media = {
        "val/pictures": vitals.Image(PIXELS, caption="two"),
        "../grey": vitals.Image(PIXELS[0, ..., 0]),
        "words": "<b>hello</b>",
        "spread": vitals.Histogram(np.arange(1000.0), bins=1000),
        "curve": vitals.PRCurve([0, 1], [0.2, 0.9], thresholds=3),
        "space": vitals.Embedding(np.eye(2), ["a\tb", "c"]),
        "array": np.arange(6).reshape(2, 3),
        "model": Graph(),
    }
    run.log(media, step=6)
    run.log(loss=math.nan, step=7)


def own():
    """One writer for a run, its resume, and another run that fails and is left to the exit."""
    state = random.getstate()
    writer = pickle.loads(pickle.dumps(copy.deepcopy(new_writer())))
    config = {"optimizer": {"lr": 0.1}, "api_key": "hush"}
    with vitals.start(name="first", config=config, writers=writer, system=False) as run:
        log_everything(run)
    assert random.getstate() == state
    config["optimizer"]["lr"] = 0.2
    with vitals.start(name="first", config=config, resume=True, writers=writer) as run:
        run.log(resumed=1.0)
    run = vitals.start(name="second", writers=writer, system=False)
    run.log(x=1.0)
    while not list(run.path.glob("*.id")):
        run.flush()
    run.flush()
    run.log(x=2.0)
    raise RuntimeError("the end")


def brief():
    """The script ends before the client has started."""
    vitals.start(name="brief", writers=new_writer(), system=False).log(x=1.0)


def given():
    def record(writer):
        with vitals.start(writers=copy.deepcopy(writer), config={"a": 1}, system=False) as run:
            run.log(ours=1.0, step=3)

    if SERVICE == "Comet":
        import comet_ml

        experiment = comet_ml.start()
        record(writers.Comet(experiment, on_error="raise"))
        experiment.log_metric("theirs", 2.0)
        experiment.end()
    elif SERVICE == "Wandb":
        import wandb

        with wandb.init() as run:
            run.log({"before": 0.0}, step=100)
            record(writers.Wandb(run, on_error="raise"))
            run.log({"theirs": 2.0})
    else:
        import mlflow

        with mlflow.start_run() as run:
            record(writers.MLflow(run, on_error="raise"))
            record(new_writer())
            assert mlflow.get_run(run.info.run_id).info.status == "RUNNING"
        os.environ["MLFLOW_RUN_ID"] = run.info.run_id
        record(new_writer())


def folders():
    """MLflow is given a folder, as a path and as text."""
    for place, experiment in ((Path("my store"), None), ("my store", "other")):
        writer = writers.MLflow(tracking_uri=place, experiment=experiment, on_error="raise")
        with vitals.start(writers=writer, system=False) as run:
            run.log({"loss": 1.0, "loss/part": 2.0, "words": "hello"})


def log_beside(theirs, writer):
    """The user logs every third step to W&B, under their own steps, and once more afterwards."""
    with vitals.start(writers=writer, system=False) as run:
        for step in range(12):
            run.log(ours=step / 2, step=step)
            run.flush()
            if step % 3 == 0:
                theirs.log({"theirs": step}, step=step)
        log_everything(run)
    theirs.log({"theirs": 10}, step=10)
    theirs.finish()


def shared():
    import wandb

    theirs = wandb.init()
    log_beside(theirs, writers.Wandb(theirs, on_error="raise"))


def found():
    """A sweep's agent gives every `wandb.init` the same id."""
    import wandb

    os.environ["WANDB_RUN_ID"] = "trial"
    log_beside(wandb.init(), new_writer())


def theirs_starts_later():
    import wandb

    with vitals.start(writers=new_writer(), system=False) as run:
        while not list(run.path.glob("*.id")):
            run.flush()
        with wandb.init():
            wandb.log({"theirs": 0}, step=0)
        run.log(ours=1.0)


def refusals():
    wrong = {
        "Comet": [{"experiment": "name"}, {"start": {"typo": 1}}, {"settings": 3}, {"project": 3}],
        "Wandb": [{"run": "name"}, {"init": {"typo": 1}}, {"project": 3}],
        "MLflow": [{"run": 3}, {"run": "id", "experiment": "a"}, {"tracking_uri": 3}],
    }
    for arguments in [*wrong[SERVICE], {"every": 0}]:
        try:
            getattr(writers, SERVICE)(**arguments)
        except vitals.Error:
            continue
        raise AssertionError(arguments)


if __name__ == "__main__":
    sys.addaudithook(refuse_the_network)
    SERVICE = sys.argv[1]
    for scene in sys.argv[2:]:
        globals()[scene]()
