import numpy as np
import pytest

from tensorvitals.core.records import ROW
from tensorvitals.stats import native
from tensorvitals.stats.accumulator import new_accumulator
from tensorvitals.stats.measure import measure_all


def pytest_generate_tests(metafunc):
    if "instruction_set" in metafunc.fixturenames:
        kernel = native.kernel()
        assert kernel, "the kernel is not built: run `make test`"
        widest = kernel.instruction_set()
        usable = [
            name for name in ("portable", "avx2", "avx512") if kernel.use_instruction_set(name)
        ]
        kernel.use_instruction_set(widest)
        metafunc.parametrize("instruction_set", usable, indirect=True, scope="module")


@pytest.fixture(scope="module")
def instruction_set(request):
    kernel = native.kernel()
    widest = kernel.instruction_set()
    kernel.use_instruction_set(request.param)
    yield
    kernel.use_instruction_set(widest)


@pytest.fixture(scope="session")
def row_of():
    def row_of(*tensors, scale=1.0):
        accumulator = new_accumulator()
        batch = measure_all(tensors, scale)
        assert not batch.failures
        accumulator.merge([0] * len(tensors), batch.packed)
        return np.frombuffer(accumulator.rows(), ROW)[0]

    return row_of
