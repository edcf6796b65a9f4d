"""A signal handler's exception during the experiments reaches the script, and leaves nothing."""

import os
import signal

import psutil
import pytest
import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.debugging.tracing import sandbox


class PreemptedError(Exception):
    pass


def preempt(number, frame):
    raise PreemptedError


def test_the_exception_passes_and_training_continues(either_sandbox, tmp_path, monkeypatch):
    def signal_once(*args):
        if not sent:
            sent.append(True)
            os.kill(os.getpid(), signal.SIGUSR1)

    class Model(nn.Linear):
        def forward(self, x):
            if is_replaying() and either_sandbox == "process":
                signal_once()
            return super().forward(x)

    sent = []
    if either_sandbox == "child":  # which may send no signal, so its supervisor does
        monkeypatch.setattr(
            sandbox.Limits, "check_time", lambda _, grace=0: grace and signal_once()
        )
        monkeypatch.setattr(sandbox, "_catching", lambda *_: signal.pause())
    children = psutil.Process().children()
    model = Model(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    earlier = signal.signal(signal.SIGUSR1, preempt)
    try:
        with vitals.watch(model, optimizer, dir=tmp_path, audit=True) as run:
            for iteration in range(5):
                model(torch.randn(8, 4)).sum().backward()
                if iteration == 2:
                    with pytest.raises(PreemptedError):
                        optimizer.step()
                    assert torch.is_grad_enabled()
                    assert psutil.Process().children() == children
                else:
                    optimizer.step()
            assert run.step == 3
    finally:
        signal.signal(signal.SIGUSR1, earlier)
