"""The demo's training loop, with the few lines that a user would add."""

from pathlib import Path

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import Progress

from tensorvitals.core.utils.console import info
from tensorvitals.demo.model import PAD, CharModel
from tensorvitals.demo.text import ALPHABET, LENGTH, alphabet, batches, read_lines
from tensorvitals.session import current
from tensorvitals.session.api import watch

STEPS = 400
SILENT_STEPS = 150


def faulty_model() -> CharModel:
    """Return the demo's model with its masking bug."""
    return CharModel(ALPHABET, LENGTH)


def mended_model() -> CharModel:
    """Return the demo's model with the bug fixed."""
    return CharModel(ALPHABET, LENGTH, fixed=True)


def run_demo(
    text: Path | None, healthy: bool, steps: int | None, dir: Path, silent: bool = False
) -> Path:
    """Train for `steps` or until a finding of severity "error", and return the run folder."""
    lines = read_lines(text)
    steps = steps or (SILENT_STEPS if silent else STEPS)
    torch.manual_seed(0)
    model = CharModel(ALPHABET, LENGTH, fixed=healthy or silent, sees_next=silent)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    config = {"text": str(text or "pydoc_data"), "healthy": healthy, "steps": steps}
    name = "demo-healthy" if healthy else "demo-silent" if silent else "demo"

    progress = Progress(console=Console(stderr=True, soft_wrap=True))
    if text is None:  # Python's documentation is public, so the dashboard may show an example
        characters_of = alphabet(lines)
        current.decode_example = lambda ids: [characters_of[one] for one in ids]
    try:
        # The model has no side effects, so the experiments are safe even where there is no fork.
        run = watch(model, optimizer, audit=True, dir=dir, name=name, config=config)
    finally:
        current.decode_example = None
    with run, progress:
        bar = progress.add_task("training", total=steps)
        for line_numbers, characters in batches(lines, steps):
            run.set_sample_ids(f"line {number}" for number in line_numbers)
            logits = model(characters[:, :-1])
            loss = F.cross_entropy(logits.mT, characters[:, 1:], ignore_index=PAD)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            progress.update(bar, advance=1, description=f"training, loss {loss.item():.3f}")
            if any(finding.severity == "error" for finding in run.findings):
                break

    if not any(finding.is_alarm for finding in run.findings):
        hint = "" if healthy or silent else " The bug needs an empty line, and the run met none."
        info(f"{run.step + 1} steps and no alarm.{hint}")
    return run.path
