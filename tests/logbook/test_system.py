"""The sampler, against this machine's own numbers and a stand-in for NVIDIA's driver."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

import tensorvitals as vitals
from tensorvitals.distributed.rendezvous import is_first_on_host
from tensorvitals.pipeline.system_metrics.gpus import Gpus
from tensorvitals.pipeline.system_metrics.sampler import SystemSensors


def wait_for(run, name):
    deadline = time.monotonic() + 60
    while run.latest(name) is None and time.monotonic() < deadline:
        time.sleep(0.01)
    return run.latest(name)


def test_it_is_on_by_default_and_makes_no_steps(monkeypatch):
    monkeypatch.setattr("tensorvitals.pipeline.system_metrics.sampler.DEFAULT_SECONDS", 0.02)
    with vitals.start() as run:
        assert wait_for(run, "system/process/memory_bytes") > 0
        run.log(loss=1.0)
        run.log(loss=2.0)
    recording = vitals.load(run.path)
    assert recording.metrics("loss")["step"].to_pylist() == [0, 1]
    groups = {name.split("/")[1] for name in recording.metrics("system/*")["name"].to_pylist()}
    assert groups >= {"cpu", "memory", "process", "workers", "disk", "network"}


@pytest.mark.parametrize("steps", [0, 3])
def test_an_attempt_that_only_sampled_took_no_step(steps):
    with vitals.start(name="run", system=False) as run:
        for _ in range(steps):
            run.log(loss=1.0)
    with vitals.start(name="run", resume=True, system=0.02) as run:
        assert wait_for(run, "system/process/threads")
    with vitals.start(name="run", resume=True) as run:
        assert run.step == steps


@pytest.mark.parametrize("system", [False, 3000])
def test_no_thread_is_left_and_none_is_waited_for(system):
    with vitals.start(system=system) as run:
        assert ("tensorvitals-system" in str(threading.enumerate())) == bool(system)
    assert "tensorvitals-system" not in str(threading.enumerate())
    assert vitals.load(run.path).metrics().num_rows == 0


def test_a_probe_that_hangs_holds_up_neither_logging_nor_closing(monkeypatch):
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(SystemSensors, "read", lambda self: entered.set() or released.wait())
    with vitals.start(system=0.01) as run:
        assert entered.wait(60)
        run.log(loss=1.0)
    [sampler] = [thread for thread in threading.enumerate() if thread.name.endswith("system")]
    released.set()
    sampler.join()
    assert vitals.load(run.path).state == "finished"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_and_workers_are_those_that_the_system_gives():
    probes = SystemSensors(Path.cwd(), True, Gpus(False))
    before = probes.read()
    code = "import sys; data = b'x' * 200_000_000; print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as worker:
        worker.stdout.readline()
        now = SystemSensors(Path.cwd(), True, Gpus(False)).read()
    assert now["system/workers/count"] == before["system/workers/count"] + 1
    added = now["system/workers/memory_bytes"] - before["system/workers/memory_bytes"]
    assert added == pytest.approx(210e6, rel=0.15)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    assert now["system/process/memory_bytes"] == pytest.approx(
        pages * os.sysconf("SC_PAGESIZE"), rel=0.1
    )


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_memory_that_workers_share_counts_once():
    def workers_memory():
        return SystemSensors(Path.cwd(), False, Gpus(False)).read()["system/workers/memory_bytes"]

    before = workers_memory()
    code = "import os; data = b'x' * 200_000_000; os.fork(); os.write(1, b'.'); os.read(0, 1)"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as workers:
        workers.stdout.read(2)
        assert workers_memory() - before == pytest.approx(210e6, rel=0.15)


@pytest.fixture
def three_gpus(monkeypatch):
    def power(handle):
        if handle == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return 250_000

    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda handle: "H100",
        "nvmlDeviceGetUUID": lambda handle: ["GPU-aa11", "GPU-aa22", "GPU-bb33"][handle],
        "nvmlDeviceGetUtilizationRates": lambda handle: pynvml.c_nvmlUtilization_t(gpu=handle),
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=20, total=80),
        "nvmlDeviceGetPowerUsage": power,
        "nvmlDeviceGetTemperature": lambda handle, sensor: 60,
        "nvmlDeviceGetTemperatureV": lambda handle, sensor: 60,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)


@pytest.mark.usefixtures("three_gpus")
@pytest.mark.parametrize(
    ("visible", "cards"),
    [
        (None, [0, 1, 2]),
        ("2, 0", [2, 0]),
        ("", []),
        ("1,-1,0", [1]),
        ("0,7,1", [0]),
        ("GPU-bb,GPU-aa2", [2, 1]),
        ("GPU-aa", []),
    ],
)
def test_gpus_are_those_that_cuda_would_see_in_its_order(monkeypatch, visible, cards):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    used = {name: value for name, value in Gpus().read() if "utilization" in name}
    assert used == {f"gpu{number}/utilization_percent": card for number, card in enumerate(cards)}


@pytest.mark.usefixtures("three_gpus")
def test_a_sensor_that_a_card_lacks_costs_only_that_value(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    values = dict(Gpus().read())
    assert (values["gpu0/power_watts"], values["gpu1/memory_percent"]) == (250, 25)
    assert values["gpu1/temperature_celsius"] == 60
    assert "gpu1/power_watts" not in values


@pytest.mark.usefixtures("three_gpus")
@pytest.mark.parametrize(
    ("order", "visible", "cards"),
    [
        ("FASTEST_FIRST", "1", {"nvml0": 0, "nvml1": 1, "nvml2": 2}),
        ("FASTEST_FIRST", "GPU-bb", {"gpu0": 2}),
        ("PCI_BUS_ID", "1", {"gpu0": 1}),
    ],
)
def test_unlike_cards_get_cudas_numbers_only_if_those_are_known(monkeypatch, order, visible, cards):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", ["T4", "H100", "T4"].__getitem__)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    used = {name.split("/")[0]: value for name, value in Gpus().read() if "utilization" in name}
    assert used == cards


@pytest.mark.usefixtures("three_gpus")
@pytest.mark.parametrize(
    ("missing", "degrees"), [([""], [60] * 3), (["V"], [60] * 3), (["", "V"], [])]
)
def test_either_temperature_call_may_be_missing(monkeypatch, missing, degrees):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for suffix in missing:
        monkeypatch.delattr(pynvml, f"nvmlDeviceGetTemperature{suffix}")
    values = dict(Gpus().read())
    assert [value for name, value in values.items() if "temperature" in name] == degrees
    assert "gpu2/power_watts" in values


@pytest.mark.usefixtures("three_gpus")
@pytest.mark.parametrize(("visible", "cards"), [("2", [2]), ("0,1,2", [])])
def test_a_later_rank_samples_only_a_gpu_of_its_own(monkeypatch, visible, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    readings = Gpus(whole_machine=False).read()
    assert [value for name, value in readings if "utilization" in name] == cards


@pytest.mark.parametrize(
    ("rank", "variables", "is_first"),
    [
        (5, {"LOCAL_RANK": "1", "SLURM_LOCALID": "0"}, False),  # torchrun under srun
        (5, {"SLURM_LOCALID": "1"}, False),
        (4, {"SLURM_LOCALID": "0"}, True),
        (0, {"SLURM_LOCALID": "3"}, True),  # a task of a sweep
        (5, {"OMPI_COMM_WORLD_LOCAL_RANK": "1"}, False),
        (5, {"MPI_LOCALRANKID": "1"}, False),
        (1, {"MASTER_ADDR": "localhost"}, False),
        (4, {"MASTER_ADDR": "node0"}, True),
    ],
)
def test_one_rank_of_a_host_samples_the_machine(monkeypatch, rank, variables, is_first):
    monkeypatch.setattr(os, "environ", variables)
    assert is_first_on_host(rank) == is_first


def test_with_no_driver_there_are_no_gpus_and_no_word(monkeypatch, capfd):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert list(Gpus().read()) == []
    assert capfd.readouterr() == ("", "")
