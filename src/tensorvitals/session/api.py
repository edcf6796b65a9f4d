"""`start` and `watch`, the two functions that begin a run."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from tensorvitals.core.errors import UsageError
from tensorvitals.core.progress import parse_request
from tensorvitals.core.validation import whole_number
from tensorvitals.debugging.incidents.options import Action, Incidents, Recovery
from tensorvitals.distributed.rendezvous import open_in_job
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.pipeline.system_metrics.sampler import check_system
from tensorvitals.pipeline.user_log.config import as_config
from tensorvitals.rules import Rule, defaults
from tensorvitals.rules.engine.runner import check_rules
from tensorvitals.session import lifecycle
from tensorvitals.session.run import Run, close_earlier_runs
from tensorvitals.store.write import open_run
from tensorvitals.writers.base import Writer, check_writers

if TYPE_CHECKING:
    from torch import nn

    from tensorvitals.capture.probes import Probe
    from tensorvitals.session.run import Dumps, Optimizers, Selectors
    from tensorvitals.session.watch_plan import WatchPlan


def start(
    *,
    dir: str | os.PathLike[str] = "vitals",
    name: str | None = None,
    config: Any = None,
    writers: Writer | Iterable[Writer] = (),
    rules: Iterable[Rule] | None = None,
    progress: str | None = None,
    resume: bool = False,
    step: int | None = None,
    epoch: int = 0,
    disk_budget: int = 2**30,
    system: bool | float = True,
) -> Run:
    """Begin a run without a model. This does not import torch.

    Args:
        dir: The folder that holds the runs.
        name: The run's folder in `dir`. By default it is made from the date and the script's name.
            A name that is in use gets a number added, unless `resume` is true.
        config: A dict, argparse namespace or dataclass. It is stored with its secrets masked.
        writers: Writers from `vitals.writers`, which also send the records to other tools.
        rules: The rules to run, in place of `vitals.rules.defaults()`.
        progress: What measures the run's progress, if the choice in the report is wrong: a metric's
            name, with ":max" or ":min" after it unless the name shows which is better; the kind of
            training, "supervised", "rl" or "adversarial"; or both, as in "rl:score:max".
        resume: Continue the run called `name`. Without a name, continue the latest stopped run of
            the same script, model and settings, or start a new run if there is none.
        step: The step to resume from, as after loading a checkpoint. By default it is the one
            after the last that was recorded.
        epoch: How many epochs had ended by `step`, if the run folder does not say.
        disk_budget: The size in bytes past which the layer statistics of old steps are merged.
        system: Whether to sample the CPU, memory and GPUs, or the seconds between samples.

    Returns:
        The open run. It closes with its `with` block, at `Run.close`, or when the process exits.

    Raises:
        UsageError: An argument is wrong, or the named run is still recording on this host.

    Example:
        ```python
        with vitals.start(name="baseline", config={"lr": 3e-4}) as run:
            run.log(loss=0.3)
        ```
    """
    return _begin(
        None,
        dir=dir,
        name=name,
        config=config,
        writers=writers,
        rules=rules,
        progress=progress,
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
    probes: Probe | Iterable[Probe] | None = None,
    every: int | Literal["auto"] = "auto",
    budget: float = 0.02,
    batch_dim: int = 0,
    on_fault: Action | Mapping[str, Action] | Recovery = "warn",
    dump: Dumps = None,
    incidents: Incidents | bool = True,
    audit: bool | Literal["auto"] = "auto",
    inside_compiled: bool = False,
    defer: bool = False,
    **start_options: Any,
) -> Run:
    """Begin a run that records statistics of every layer of `model`.

    An earlier run that still watches this model is closed, unless it is in a `with` block.

    Args:
        model: The model, with or without its DDP, FSDP or compile wrapper. To watch several, put
            them in an `nn.ModuleDict`.
        optimizer: One optimizer or a list, of which the last ends each step. Without one, each
            training forward is a step.
        layers: Glob patterns and module types to record. The default is all. A pattern also
            selects everything under the names that it matches, and may name parameters.
        exclude: Patterns and types to leave out.
        signals: Which tensors to record: "input", "output", "output_grad", "weight",
            "weight_grad", "update", "buffer" and "input_grad". The default is all but the last.
            Listing "input" records it for every layer, and not only for the model.
        attributes: Tensors that modules keep as attributes, such as "v" or "lif*.v".
        probes: Instances of `probes.Probe`, which record derived signals such as the load on each
            expert. They replace `probes.defaults()`.
        every: With "auto", every step records the loss and the weights' gradients. Layers are read
            at every step on a CPU, and on a GPU as often as `budget` allows. Large frozen weights
            are read rarely. A number records everything in one step of that many, and checks only
            the loss in the others.
        budget: The fraction of a step's time that "auto" aims to add on a GPU, by an estimate.
        batch_dim: The dimension of the inputs that indexes samples.
        on_fault: What to do before a NaN or Inf reaches the weights: "warn", "raise", "skip", or a
            function that takes the finding and returns one of those. A dict gives an action for
            each kind of finding. "recover", or a `Recovery`, also skips outliers, restores
            snapshots and lowers the learning rate, to keep a run alive unattended.
        dump: Whole tensors to save: True for all, steps such as "0,5-8", or a `Dump`.
        incidents: An `Incidents` that limits what is held, saved and replayed, or False for none.
        audit: Whether to run the experiments that find leaks and other silent faults. "auto" runs
            them where that cannot affect the training. True also runs them in a process that
            cannot fork, as on a GPU, and False never does.
        inside_compiled: Also record the layers inside `torch.compile`. This can change how they
            are fused and rounded.
        defer: Read each step from the GPU while the next one runs. Then nothing waits for the
            device, and no step can be replayed or skipped.
        **start_options: The arguments of `start`, such as `name` and `config`.

    Returns:
        The open run.

    Raises:
        UsageError: An argument is wrong, or a pattern matches nothing.

    Example:
        ```python
        with vitals.watch(model, optimizer) as run:
            for x, y in loader:
                loss = loss_fn(model(x), y)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log(loss=loss)
        ```
    """
    from tensorvitals.capture.config import WatchConfig
    from tensorvitals.session.watch_plan import WatchPlan

    # Checked first, so that a wrong argument leaves no empty run behind.
    options = {"layers": layers, "exclude": exclude, "signals": signals, "every": every}
    options |= {"inside_compiled": inside_compiled, "defer": defer}
    watch_config = WatchConfig(
        model,
        optimizer,
        probes,
        attributes=attributes,
        batch_dim=batch_dim,
        budget=budget,
        **options,
    )
    rules = start_options.pop("rules", None)
    rules = check_rules(defaults() if rules is None else rules)
    plan = WatchPlan(
        watch_config, rules, on_fault=on_fault, incidents=incidents, dump=dump, audit=audit
    )
    return _begin(plan, rules=rules, **start_options)._attach(plan)


def _begin(plan: WatchPlan | None, **given: Any) -> Run:
    """Check the options of `start`, and open a run for the model, if there is one."""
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
    parse_request(options["progress"])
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
        # Rules keep state, so each run gets its own copies.
        dispatcher = RecordDispatcher(
            writer, check_rules(rules), rank, writers, options["progress"]
        )
        return lifecycle.begin(dispatcher, system_seconds, Run)

    if plan is not None:
        close_earlier_runs(plan.model)
        return Run(open_for(plan.describe_model()))
    run_lifecycle = open_for(None)
    if run_lifecycle.dispatcher.writer.is_provisional:
        run_lifecycle.reopen = open_for
    return Run(run_lifecycle)
