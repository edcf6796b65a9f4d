import gc
import os
import random
import sys
from collections import Counter

import forked
import pytest
from crossing import default_cases
from heap_tuning import freeze_heap
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The tests start hundreds of processes, and each would compile its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# These are long for their number of tests. Started last, one would leave the other worker idle.
LONGEST_GROUPS = (
    "ranks",
    "dashboard",
    "store.test_damage",
    "tests.test_shipping",
    "store.test_kills",
    "faults.test_real_data",
    "capture.test_interrupts",
    "capture.test_compile",
    "tests.test_docs",
    "tests.test_real_models",
    "incidents.test_replay_cost",
    "integrations.test_examples",
    "ranks.test_examples",
    "store.test_bad_disks",
    "trackers.test_mlflow",
)


def group_of(item):
    """One worker takes a whole file, and all users of a fixture that is slow to build."""
    if "jobs" in item.fixturenames:
        return "ranks"
    if item.path.parent.name == "dashboard" or "demo_command" in item.fixturenames:
        return "dashboard"
    return f"{item.path.parent.name}.{item.path.stem}"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave little garbage, and the collector would walk their objects many times."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in set(items) - default_cases(items):
        item.add_marker(pytest.mark.slow)
    if hasattr(config, "workerinput"):
        put_in_groups(items)


def put_in_groups(items):
    """Hand the workers the longest groups first, and then those with the most tests."""
    groups = {item: group_of(item) for item in items}
    sizes = Counter(groups.values())
    for item, group in groups.items():
        item.add_marker(pytest.mark.xdist_group(group))
    order = [*LONGEST_GROUPS, *(group for group, _ in sizes.most_common())]
    items.sort(key=lambda item: order.index(groups[item]))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Seed each test and its fixtures, or its data would depend on the tests before it."""
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    freeze_heap()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks at exit


@pytest.fixture(autouse=True, scope="session")
def _no_system_metrics_unless_asked():
    """Whether a test lasts long enough to get some would depend on the machine."""
    from tensorvitals.pipeline.system_metrics import sampler

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "DEFAULT_SECONDS", 3600.0)
        yield


@pytest.fixture(autouse=True, scope="module")
def _no_run_outlives_its_file():
    """Its threads and wrappers would fail the tests of whichever file the worker takes next."""
    from tensorvitals.session import lifecycle

    yield
    lifecycle._end_all()


@pytest.fixture(autouse=True, scope="module")
def _experiments_only_where_they_are_tested(request):
    """A round forks, which thousands of short runs cannot afford. A file opts in by `AUDITS`."""
    from tensorvitals.debugging.audit import auditor

    is_tested = request.path.parent.name in ("audit", "faults") or hasattr(request.module, "AUDITS")
    with pytest.MonkeyPatch.context() as patch:
        if not is_tested:
            patch.setattr(auditor, "_FIRST_STEP", 2**62)
        yield


@pytest.fixture(scope="session")
def demo_command(tmp_path_factory):
    """Run `tensorvitals demo` once, and return its folder of runs and the finished process."""
    home = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-m", "tensorvitals", "demo"]
    process = forked.run(command, cwd=home)
    assert process.returncode == 0, process.stderr
    return home / "vitals", process


@pytest.fixture
def without_kernel(monkeypatch):
    """Behave as on a machine that had no compiler."""
    from tensorvitals.stats import native

    monkeypatch.setattr(native, "kernel", lambda: None)


@pytest.fixture
def without_fork(monkeypatch):
    """Behave as on a GPU, macOS or Windows, where the sandbox cannot fork."""
    from tensorvitals.debugging.tracing import sandbox

    monkeypatch.setattr(sandbox, "can_fork", lambda: False)


@pytest.fixture(params=["child", "process"])
def either_sandbox(request):
    if request.param == "process":
        request.getfixturevalue("without_fork")
    return request.param


@pytest.fixture(params=["kernel", "reference"])
def either_engine(request):
    if request.param == "reference":
        request.getfixturevalue("without_kernel")


@pytest.fixture
def one_step_in_16(monkeypatch):
    """Have `every="auto"` sample a CPU's steps as it does a GPU's, with a period of 16."""
    monkeypatch.setattr("tensorvitals.capture.watcher.is_on_device", lambda *_: True)
    monkeypatch.setattr("tensorvitals.capture.budget.choose_period", lambda *_: 16)
