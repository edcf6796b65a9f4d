import pytest

from tensorvitals.capture import watcher
from tensorvitals.session import api


@pytest.fixture(autouse=True)
def _runs_go_to_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Send CPU tensors down the path that a device's take."""
    monkeypatch.setattr(watcher, "is_remote", lambda tensor: True)


@pytest.fixture(
    params=["at once", "once a step", pytest.param("a step late", marks=pytest.mark.slow)]
)
def any_reader(request, monkeypatch):
    if request.param == "once a step":
        request.getfixturevalue("as_on_a_gpu")
    elif request.param == "a step late":
        monkeypatch.setitem(api.watch.__kwdefaults__, "defer", True)
    return request.param
