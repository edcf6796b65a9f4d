"""The two ways to begin a run."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorvitals import lifetime
from tensorvitals.arguments import whole_number
from tensorvitals.errors import UsageError
from tensorvitals.incidents.options import Action, Incidents, check_incidents
from tensorvitals.job import open_in_job
from tensorvitals.journal import Journal
from tensorvitals.logbook.config import as_config
from tensorvitals.rules import Rule, defaults
from tensorvitals.rules.judge import check_rules
from tensorvitals.run import Run, checked_actions
from tensorvitals.system.sampler import check_system
from tensorvitals.writers.base import Writer, check_writers

if TYPE_CHECKING:
    from torch import nn

    from tensorvitals.run import Dumps, Optimizers, Selectors


def start(
    *,
    dir: str | os.PathLike[str] = "vitals",
    name: str | None = None,
    config: Any = None,
    writers: Writer | Iterable[Writer] = (),
    rules: Iterable[Rule] | None = None,
    resume: bool = False,
    step: int | None = None,
    epoch: int = 0,
    disk_budget: int = 2**30,
    system: bool | float = True,
) -> Run:
    """Begin a run in the folder `dir/name`, without importing torch.

    A name in use gets a number added, unless `resume` says to go on with that run. `step` is where
    to go on from, as after a checkpoint, and `epoch` how many epochs had ended by then.

    `config` is a dict, argparse namespace or dataclass. `writers` pass what is logged on to other
    places, and `rules` replaces the default rules. Past `disk_budget` bytes, the layer statistics
    of old steps are merged. `system` switches the sampling of CPU, memory and GPUs off, or gives
    the seconds between samples.
    """
    if not isinstance(dir, str | os.PathLike):
        raise UsageError(f"dir takes the path of a folder, but got {dir!r}.")
    epoch = whole_number("epoch", epoch, 0)
    own_rules = check_rules(defaults() if rules is None else rules)
    own_writers, system_seconds = check_writers(writers), check_system(system)
    writer, rank = open_in_job(
        Path(dir).expanduser(),
        name,
        config=as_config(config),
        resume=resume,
        step=None if step is None else whole_number("step", step, 0),
        disk_budget=disk_budget,
    )
    writer.first_epoch = max(writer.first_epoch, epoch)
    return Run(lifetime.begin(Journal(writer, own_rules, rank, own_writers), system_seconds))


def watch(
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    layers: Selectors = None,
    exclude: Selectors = None,
    signals: str | Iterable[str] | None = None,
    attributes: str | Iterable[str] = (),
    every: int = 1,
    batch_dim: int = 0,
    on_fault: Action | Mapping[str, Action] = "warn",
    dump: Dumps = None,
    incidents: Incidents | bool = True,
    inside_compiled: bool = False,
    defer: bool = False,
    **start_options: Any,
) -> Run:
    """Begin a run that records the vital signs of every layer of `model`, at every step.

    `layers` and `exclude` take glob patterns, which also take in what lies under the names they
    match, and module types. `signals` chooses what is recorded; listing "input" takes it for
    every layer and not only the model. `attributes` names tensors that modules keep, such as a
    spiking neuron's "v". `every` records one step in so many.

    `on_fault` says what to do before a NaN or Inf reaches the weights: "warn", "raise", "skip", or
    a function of the finding that returns one of those. A dict gives that by kind of finding.
    `incidents` limits what is held and saved for replay. `dump` saves whole tensors: True for all,
    steps such as "0,5-8", or a `Dump`.

    `inside_compiled` records the layers inside `torch.compile` too, which can change how they are
    fused and rounded. `defer` reads each step from the GPU while the next one runs, so nothing
    waits, and nothing can be replayed. Other options go to `start`.
    """
    from tensorvitals.capture.plan import Plan
    from tensorvitals.dumps.checking import check_dump_of

    # Checked first, so that a wrong argument leaves no empty run behind.
    options = {"layers": layers, "exclude": exclude, "signals": signals, "every": every}
    options |= {"inside_compiled": inside_compiled, "defer": defer}
    plan = Plan(model, optimizer, attributes=attributes, batch_dim=batch_dim, **options)
    rules = start_options.pop("rules", None)
    rules = check_rules(defaults() if rules is None else rules)
    actions = checked_actions(on_fault, plan, {rule.kind for rule in rules})
    limits, chosen = check_incidents(incidents), check_dump_of(plan, dump)
    return start(rules=rules, **start_options)._follow(plan, limits, actions, chosen)
