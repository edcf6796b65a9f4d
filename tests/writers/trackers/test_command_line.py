"""A tracker's own capture of the command line is switched off if that holds a secret."""

import sys
from unittest.mock import MagicMock

import pytest

import tensorvitals as vitals
from tensorvitals import writers


@pytest.mark.parametrize("option", ["--api-key", "--name"])
def test_a_secret_argument_keeps_the_machines_details_from_a_tracker(option, tmp_path, monkeypatch):
    wandb = MagicMock(run=None)
    wandb.init.return_value.id = "id"
    comet_ml = MagicMock()
    comet_ml.get_running_experiment.return_value = None
    comet_ml.get_config.return_value = False
    comet_ml.start.return_value.get_key.return_value = "key"
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(sys.modules, "comet_ml", comet_ml)
    monkeypatch.setattr(sys, "argv", ["train.py", option, "hush"])
    both = [writers.Wandb(on_error="raise"), writers.Comet(on_error="raise")]
    vitals.start(dir=tmp_path, writers=both, system=False).close()
    is_secret = option == "--api-key"
    assert wandb.init.call_args.kwargs["settings"].get("x_disable_meta", False) == is_secret
    assert comet_ml.ExperimentConfig.call_args.kwargs.get("log_env_details", True) != is_secret


@pytest.mark.slow
def test_the_guard_is_added_to_a_settings_object_of_wandb(tmp_path, monkeypatch):
    from wandb import Settings

    wandb = MagicMock(run=None)
    wandb.init.return_value.id = "id"
    writer = writers.Wandb(init={"settings": Settings(quiet=True)}, on_error="raise")
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(sys, "argv", ["train.py", "--api-key", "hush"])
    vitals.start(dir=tmp_path, writers=writer, system=False).close()
    given = wandb.init.call_args.kwargs["settings"]
    assert (given["x_disable_meta"], given["console"], given["quiet"]) == (True, "off", True)
