"""The sandbox and the profiler name a few of our modules as text. A move must fail here."""

import importlib.util

import pytest

import tensorvitals as vitals
from tensorvitals.core import replay_flag
from tensorvitals.debugging.tracing.library_code import OWN_WRAPPER_PACKAGES
from tensorvitals.debugging.tracing.rng_autocast import INTERNAL_FOLDERS
from tensorvitals.profiling.verify import BENCHMARK_MODULE


@pytest.mark.parametrize("name", [*OWN_WRAPPER_PACKAGES, BENCHMARK_MODULE])
def test_modules_that_are_named_exist(name):
    assert importlib.util.find_spec(name) is not None


def test_folders_whose_frames_are_not_the_users_exist():
    assert [folder for folder in INTERNAL_FOLDERS if not (folder / "__init__.py").is_file()] == []


def test_a_model_copy_shares_the_run():
    assert replay_flag.is_shared_with_replays(vitals.Run)
