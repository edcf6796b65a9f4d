"""Runs short trainings to test the checks of losses and gradients. The cases are model-labelled."""

import torch

import tensorvitals as vitals


def findings_of(folder, model, optimizer, step, steps, **options):
    """Call `step(number)` under a watch, and return the findings, which `check` must also give."""
    with vitals.watch(model, optimizer, dir=folder, **options) as run:
        for number in range(steps):
            step(number)
    assert vitals.check(run.path) == run.findings
    return run.findings


def training(folder, model, loss, steps, optimizer=None, after=None, **options):
    """Train on `loss(number)` with one backward for each update."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)

    def step(number):
        model.zero_grad()
        loss(number).backward()
        optimizer.step()
        if after:
            with torch.no_grad():
                after(number)

    return findings_of(folder, model, optimizer, step, steps, **options)


def alarms(findings):
    return [(finding.kind, finding.where) for finding in findings if finding.is_alarm]
