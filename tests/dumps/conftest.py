import pytest


@pytest.fixture(autouse=True)
def _runs_go_to_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
