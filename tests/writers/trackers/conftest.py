import os
import subprocess
import sys
from pathlib import Path

import pytest

OFFLINE = {
    "COMET_START_ONLINE": "0",
    "COMET_OFFLINE_DIRECTORY": "comet",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_DISABLE_ANNOUNCEMENT": "true",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",  # which would ask cloud metadata services
    "COMET_AUTO_LOG_CO2": "false",
    "COMET_AUTO_LOG_GIT_METADATA": "false",
    "COMET_AUTO_LOG_GIT_PATCH": "false",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_SILENT": "true",
    "WANDB_X_DISABLE_UPDATE_CHECK": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Run scenes of scenes.py, with none of the user's accounts or settings."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("COMET_", "WANDB_", "MLFLOW_", "XDG_")):
            monkeypatch.delenv(name)
    for name, value in (OFFLINE | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)

    def play(service, *scenes):
        command = [sys.executable, Path(__file__).with_name("scenes.py"), service, *scenes]
        process = subprocess.run(command, capture_output=True, text=True, timeout=300)
        fails = "own" in scenes
        assert process.returncode == fails, process.stderr
        assert ("RuntimeError: the end" in process.stderr) == fails, process.stderr
        assert process.stderr.count("Traceback") == fails, process.stderr
        assert "the writer" not in process.stderr
        assert not Path("network").exists()

    return play
