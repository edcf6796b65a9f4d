import pytest
import torch
from stats.device_checks import Checks, arrived, assert_measured, noise, take_every_reading

from tensorvitals.stats.device import DeviceReader, engine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["triton", "torch ops"])
def reader(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
        monkeypatch.setattr(engine, "info", pytest.fail)
    else:
        monkeypatch.setattr(engine, "TRITON_DEVICE", None)
    return DeviceReader()


class TestCuda(Checks):
    device = "cuda"


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("deterministic", [False, True])
def test_nothing_synchronises(reader, deterministic):
    x, scale = noise(700, 700).cuda(), torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    torch.use_deterministic_algorithms(deterministic)
    try:
        moments, *_, changes = take_every_reading(reader, x, scale)
        transfer = reader.send()
        transfer.has_arrived()
        with pytest.raises(RuntimeError, match="synchroniz"):
            scale.item()
    finally:
        torch.use_deterministic_algorithms(False)
        torch.cuda.set_sync_debug_mode("default")
    transfer.wait()
    assert not moments().failures
    assert not changes().failures
    assert changes()[0].calls == 1


def test_tensor_made_on_a_side_stream_is_read_in_its_order(reader):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = noise(4096, 4096).cuda()
        x = x @ x
        reading = reader.moments((x,))
    assert_measured(*arrived(reader, reading), (x,))


def test_more_values_than_int32_counts(reader):
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GiB of device memory")
    x = torch.zeros(2**31 + 5, dtype=torch.bfloat16, device="cuda")
    x[-1] = 3
    batch, counts = arrived(reader, reader.moments((x,)), reader.histogram(x))
    assert (batch[0].size, batch[0].zeros, batch[0].max) == (len(x), len(x) - 1, 3)
    assert counts.sum() == 1
