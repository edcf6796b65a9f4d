import time
from types import SimpleNamespace

import pynvml
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tensorvitals as vitals
from tensorvitals.monitor import GPUMonitor


@pytest.fixture
def two_gpus(monkeypatch):
    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=40 + handle),
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=3 * 2**20, total=2**30),
        "nvmlDeviceGetPowerUsage": lambda handle: 1000,
        "nvmlDeviceGetTemperature": lambda handle, sensor: 60,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)


def wait_for(monitor, step):
    while monitor.step < step and monitor.is_alive():
        time.sleep(0.005)


def test_tensorboard_reads_spikingjellys_tags(two_gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with GPUMonitor(tmp_path, (1,), 0.001) as monitor:
        wait_for(monitor, 2)
    events = EventAccumulator(str(tmp_path / "gpu_monitor")).Reload()
    assert {
        tag: [(one.step, one.value) for one in events.Scalars(tag)[:2]]
        for tag in events.Tags()["scalars"]
    } == {"utilization_1": [(0, 41), (1, 41)], "memory_used_1": [(0, 3), (1, 3)]}


def test_stop_does_not_wait_for_the_interval(two_gpus, capfd):
    monitor = GPUMonitor(interval=float("inf"))
    wait_for(monitor, 1)
    monitor.stop()
    monitor.join(60)
    assert not monitor.is_alive()
    assert "utilization_0=40 memory_used_0=3" in capfd.readouterr().err


def test_a_missing_gpu_and_a_folder_that_cannot_be_made_cost_a_warning(two_gpus, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="GPUMonitor") as caught:
        GPUMonitor(tmp_path / "file", (0, 5)).join()
    assert len(caught) == 2


def test_with_no_gpu_it_ends_without_a_word(monkeypatch, tmp_path, capfd):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    GPUMonitor(tmp_path).join()
    assert (capfd.readouterr(), list(tmp_path.iterdir())) == (("", ""), [])


@pytest.mark.parametrize(
    "wrong", [{"gpu_ids": ()}, {"gpu_ids": 0}, {"interval": 0}, {"log_dir": 3}]
)
def test_wrong_arguments_raise_our_error(wrong):
    with pytest.raises(vitals.Error):
        GPUMonitor(**wrong)
