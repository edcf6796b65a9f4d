"""The two ways to begin a run."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tensorvitals.core.errors import UsageError
from tensorvitals.core.validation import whole_number
from tensorvitals.debugging.incidents.options import Action, Incidents, check_incidents
from tensorvitals.distributed.rendezvous import open_in_job
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.pipeline.system_metrics.sampler import check_system
from tensorvitals.pipeline.user_log.config import as_config
from tensorvitals.rules import Rule, defaults
from tensorvitals.rules.engine.runner import check_rules
from tensorvitals.session import lifecycle
from tensorvitals.session.run import Run, checked_actions, close_earlier_runs, describe_model
from tensorvitals.store.write import open_run
from tensorvitals.writers.base import Writer, check_writers

if TYPE_CHECKING:
    from torch import nn

    from tensorvitals.capture.config import WatchConfig
    from tensorvitals.session.run import Dumps, Optimizers, Selectors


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

    A name in use gets a number added, unless `resume` is true. With no name, that resumes the
    latest run of the same script, model and settings, if there is one. `step` is where to resume
    from, as after a checkpoint, and `epoch` how many epochs had ended by then.

    `config` is a dict, argparse namespace or dataclass. `writers` pass what is logged on to other
    places, and `rules` replaces the default rules. Past `disk_budget` bytes, the layer statistics
    of old steps are merged. `system` switches the sampling of CPU, memory and GPUs off, or gives
    the seconds between samples.
    """
    return _begin(
        None,
        dir=dir,
        name=name,
        config=config,
        writers=writers,
        rules=rules,
        resume=resume,
        step=step,
        epoch=epoch,
        disk_budget=disk_budget,
        system=system,
    )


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

    An earlier run that still watches this model is closed, unless it is in a `with` block.
    """
    from tensorvitals.capture.config import WatchConfig
    from tensorvitals.debugging.dumps.validation import check_dump_of

    # Checked first, so that a wrong argument leaves no empty run behind.
    options = {"layers": layers, "exclude": exclude, "signals": signals, "every": every}
    options |= {"inside_compiled": inside_compiled, "defer": defer}
    plan = WatchConfig(model, optimizer, attributes=attributes, batch_dim=batch_dim, **options)
    rules = start_options.pop("rules", None)
    rules = check_rules(defaults() if rules is None else rules)
    actions = checked_actions(on_fault, plan, {rule.kind for rule in rules})
    limits = check_incidents(incidents)
    chosen = check_dump_of(plan, dump)
    return _begin(plan, rules=rules, **start_options)._follow(plan, limits, actions, chosen)


def _begin(plan: WatchConfig | None, **given: Any) -> Run:
    """Check the options of `start`, and open a run for the plan's model if there is one."""
    arguments = inspect.signature(start).bind(**given)
    arguments.apply_defaults()
    options = arguments.arguments
    if not isinstance(options["dir"], str | os.PathLike):
        raise UsageError(f"dir takes the path of a folder, but got {options['dir']!r}.")
    folder = open_run.checked_folder(options["dir"])
    name = options["name"]
    open_run.check_name(name)
    epoch = whole_number("epoch", options["epoch"], 0)
    rules = check_rules(defaults() if options["rules"] is None else options["rules"])
    writers = check_writers(options["writers"])
    system_seconds = check_system(options["system"])
    store_options = {
        "config": as_config(options["config"]),
        "resume": options["resume"],
        "step": None if options["step"] is None else whole_number("step", options["step"], 0),
        "disk_budget": whole_number("disk_budget", options["disk_budget"], 1),
    }

    def open_for(model: dict[str, Any] | None) -> lifecycle.RunLifecycle:
        writer, rank = open_in_job(folder, name, model=model, **store_options)
        writer.first_epoch = max(writer.first_epoch, epoch)
        is_chosen_by_us = name is None and writer.path != folder
        had_model = "modules" in (writer.resumed_manifest or {})
        writer.is_provisional = model is None and is_chosen_by_us and had_model
        dispatcher = RecordDispatcher(
            writer, check_rules(rules), rank, writers
        )  # with fresh copies
        return lifecycle.begin(dispatcher, system_seconds)

    if plan is not None:
        close_earlier_runs(plan.model_index.model)
        return Run(open_for(describe_model(plan)))
    life = open_for(None)
    if life.dispatcher.writer.is_provisional:
        life.reopen = open_for
    return Run(life)
