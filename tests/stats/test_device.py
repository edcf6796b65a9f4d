import os
import subprocess
import sys

import pytest
import torch
from crossing import slow
from stats.device_checks import Checks, arrived, assert_measured, noise, take_every_reading

from tensorvitals.stats.device import DeviceReader, engine, ops
from tensorvitals.stats.measure import measure_all
from tensorvitals.stats.moments import fingerprint_keys

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
WAITING_OPS = "item _local_scalar_dense is_nonzero equal nonzero masked_select bincount _unique2"
WAITING_OPS += " index index_put_ lift_fresh"


@pytest.fixture
def reader():
    return DeviceReader()


class TestTorchOps(Checks):
    @pytest.fixture(autouse=True)
    def small_chunks(self, monkeypatch):
        monkeypatch.setattr(ops, "CHUNK", 16384)


@pytest.mark.skipif(not INTERPRETING, reason="runs in a process of its own")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy meets NaN and Inf
class TestInterpretedTriton(Checks):
    @pytest.fixture(autouse=True)
    def triton_on_the_cpu(self, monkeypatch):
        monkeypatch.setattr(engine, "TRITON_DEVICE", "cpu")
        monkeypatch.setattr(engine, "info", pytest.fail)
        monkeypatch.setattr("tensorvitals.stats.device.launcher._SUMS_ROWS", 3)

    def test_floats_and_integers_never_reach_torch_ops(self, reader, monkeypatch):
        monkeypatch.delattr(ops, "measure")
        tensors = [noise(20_000), noise(20_000).long(), noise(9000).to(torch.float8_e4m3fn)]
        readings = [reader.moments((tensor,)) for tensor in tensors]
        for batch, tensor in zip(arrived(reader, *readings), tensors, strict=True):
            assert_measured(batch, (tensor,))

    def test_scan_reaches_past_2_to_the_32_values(self):
        from tensorvitals.stats.device import kernels

        # One program reads the last span of a tensor of which only that span exists.
        end, before, sums = noise(100), 2**32, torch.zeros(10, dtype=torch.float64)
        address = torch.tensor([end.data_ptr() - 4 * before])
        table = torch.tensor([0, before + 100, before // 8192])
        keys = torch.from_numpy(fingerprint_keys())
        where = table.data_ptr(), 4, keys.data_ptr(), sums.data_ptr()
        kernels.scan[(1,)](address.data_ptr(), 0, *where, "float32", 4, True)
        assert sums[5:7].tolist() == [end.min(), end.max()]


QUICK_IN_THE_INTERPRETER = "never_reach or reaches_past or (dtype0 and (histograms or changes_are))"


@pytest.mark.slow
@pytest.mark.parametrize(
    "checks",
    [QUICK_IN_THE_INTERPRETER, slow(f"not ({QUICK_IN_THE_INTERPRETER})")],
    ids=["quick", "others"],
)
def test_triton_kernels_pass_the_same_checks_in_the_interpreter(checks):
    pytest.importorskip("triton")
    # Triton reads the setting when it is imported.
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::TestInterpretedTriton"]
    command += ["-k", checks, "-m", ""]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


def ptx_for_sm90(name, **constants):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from tensorvitals.stats.device import kernels, launcher

    kernel = getattr(kernels, name)
    signature = {p.name: "constexpr" if p.is_constexpr else p.annotation for p in kernel.params}
    constants |= {p.name: p.default for p in kernel.params if p.has_default}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), launcher.OPTIONS)
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]


@pytest.mark.parametrize(
    "dtype",
    [dtype if dtype == torch.bfloat16 else slow(dtype) for dtype in engine.TRITON_DTYPES],
    ids=str,
)
def test_every_kernel_compiles_for_sm90_and_aligned_scans_load_16_bytes(dtype):
    kind = {"DTYPE": engine.TRITON_DTYPES[dtype], "ITEM": dtype.itemsize}
    assert "cp.async.cg" in ptx_for_sm90("scan", **kind, ALIGNED=True) or dtype.itemsize == 1
    assert "cp.async.cg" not in ptx_for_sm90("scan", **kind, ALIGNED=False)
    ptx_for_sm90("gather", ITEM=dtype.itemsize)
    ptx_for_sm90("count_bins", **kind)
    ptx_for_sm90("join")


def test_triton_that_cannot_launch_costs_one_message(reader, monkeypatch, capsys):
    launcher = pytest.importorskip("tensorvitals.stats.device.launcher")
    monkeypatch.setattr(engine, "TRITON_DEVICE", "cpu")
    monkeypatch.setattr(launcher.KernelLauncher, "_launch", lambda *arguments: 1 / 0)
    for _ in range(2):
        Checks().check(reader, noise(99))
    assert capsys.readouterr().err.count("Triton kernel is not available") == 1


@pytest.mark.slow
def test_importing_does_not_import_triton():
    code = "import sys, tensorvitals.stats.device; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def profiled(action):
    options = {"activities": [torch.profiler.ProfilerActivity.CPU], "record_shapes": True}
    with torch.profiler.profile(**options, acc_events=True) as profile:
        action()
    return profile.events()


def waits_in(action):
    # Some CPU kernels read a scalar within, which their CUDA twins do not.
    called = {event.name for event in profiled(action) if event.cpu_parent is None}
    return called & {f"aten::{name}" for name in WAITING_OPS.split()}


def test_torch_ops_never_wait_for_a_value(reader):
    x, scale = noise(70, 70), torch.tensor(2.0)

    def step():
        take_every_reading(reader, x, scale)
        reader.send()

    step()
    assert not waits_in(step)
    for waiting in (scale.item, lambda: bool(scale), lambda: x[x > 0], lambda: torch.tensor([1])):
        assert waits_in(waiting)


def test_device_without_float64_needs_none(reader, monkeypatch):
    monkeypatch.setattr(ops, "_WITH_FLOAT64", ())
    x, scale = noise(70, 70), torch.tensor(2)
    events = profiled(lambda: take_every_reading(reader, x, scale))
    for event in events:
        # A Python float shows as a double with no dimensions.
        arguments = zip(event.input_dtypes, event.input_shapes, strict=True)
        assert not any(dtype == "double" and shape for dtype, shape in arguments), event.name


def test_divided_batch_is_that_of_divided_tensors():
    tensors = noise(99), None, torch.ones(1, device="meta"), torch.tensor([float("nan")])
    ours, wanted = measure_all(tensors).divided(4.0), measure_all(tensors, 4.0)
    assert (ours.packed, ours.flags, ours.squares) == (wanted.packed, wanted.flags, wanted.squares)
    assert list(ours.failures) == [2]
