"""The experiments of a healthy run leave the script's other threads alone."""

import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals.debugging.tracing import child_process


def train_beside(work, folder):
    """Return what a thread that repeats `work` raised during a short run."""
    errors = []
    stop = threading.Event()

    def repeat():
        try:
            while not stop.is_set():
                work()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with vitals.watch(model, optimizer, dir=folder):
        for _ in range(3):
            model(torch.randn(8, 4)).sum().backward()
            optimizer.step()
    stop.set()
    thread.join(60)
    assert not thread.is_alive()
    return errors


def test_a_thread_that_is_building_a_tuple_does_not_fail(tmp_path):
    assert train_beside(lambda: tuple(time.sleep(0.001) for _ in range(3)), tmp_path) == []


@pytest.mark.parametrize("has_c_module", [True, False])
def test_a_thread_inside_a_numpy_product_does_not_hang(has_c_module, tmp_path, monkeypatch):
    if not has_c_module:
        monkeypatch.setattr(child_process, "_fork", None)
    matrix = np.ones((300, 300))
    assert train_beside(lambda: matrix @ matrix, tmp_path) == []


WITHOUT_C_MODULE = """
import threading, torch, faulty
from tensorvitals.debugging.tracing import child_process
child_process._fork = None
def build():
    middle = faulty.Code(lambda m, x: x.nan_to_num())
    return torch.nn.Sequential(faulty.Code(faulty.unit_length), middle, torch.nn.Linear(4, 2))
assert faulty.findings_of(build())[0].op == "div"
threading.Thread(target=threading.Event().wait, daemon=True).start()
assert "C modules are not installed" in faulty.findings_of(build())[0].message
"""


@pytest.mark.slow
def test_without_the_c_module_only_a_script_with_no_other_thread_forks(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    line = [sys.executable, "-c", WITHOUT_C_MODULE]
    subprocess.run(line, env=environment, cwd=tmp_path, check=True)
