"""Checkpoints that match too little, and weights or buffers that were never filled."""

import torch
from faults import kit

import tensorvitals as vitals
from tensorvitals.capture.listener import StepListener


def test_listeners_hear_of_loads_into_the_model_or_its_optimizer_during_the_run(tmp_path):
    heard = []

    class Listener(StepListener):
        def on_state_loaded(self, step):
            heard.append(step.number)

    model = kit.mlp()
    other = kit.mlp()
    optimizer = kit.adam(model)
    loads = {0: model, 2: model[0], 3: other, 4: kit.adam(other), 5: optimizer}

    def load(step, log):
        if step in loads:
            loads[step].load_state_dict(loads[step].state_dict())

    original = torch.nn.Module.load_state_dict
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        run._watcher.listeners.extend([Listener()])
        kit.loop(steps=7, before=load)(model, optimizer, run.log)
    assert heard == [2, 5]
    assert torch.nn.Module.load_state_dict is original
