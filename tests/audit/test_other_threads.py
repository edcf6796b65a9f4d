"""The experiments of a healthy run leave the script's other threads alone."""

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


@pytest.mark.skipif(child_process._fork is None, reason="needs the C modules")
def test_a_thread_inside_a_numpy_product_does_not_hang(tmp_path):
    matrix = np.ones((300, 300))
    assert train_beside(lambda: matrix @ matrix, tmp_path) == []
