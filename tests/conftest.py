import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes a whole file, and all users of a fixture that is slow to build."""
    for item in items:
        if "jobs" in item.fixturenames:
            group = "ranks"
        elif item.path.parent.name == "dashboard":
            group = "dashboard"
        else:
            group = f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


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
