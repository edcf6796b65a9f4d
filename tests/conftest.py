import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def without_kernel(monkeypatch):
    """Behave as on a machine that had no compiler."""
    from tensorvitals.stats import native

    monkeypatch.setattr(native, "kernel", lambda: None)


@pytest.fixture(params=["kernel", "reference"])
def either_engine(request):
    if request.param == "reference":
        request.getfixturevalue("without_kernel")
