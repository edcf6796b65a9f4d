"""Finds the models and optimizers of a script as it runs, and has them watched.

Each optimizer is noted when it is created. From then until its model's first forward, module calls
pass through a wrapper here. If that forward is not seen, the optimizer's first step starts the run.
"""

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorvitals import torch_internals
from tensorvitals.capture.hooks.torch_patches import call_compiled
from tensorvitals.capture.state import load_log
from tensorvitals.core import interrupts
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.core.utils import caller_locals
from tensorvitals.core.utils.console import info
from tensorvitals.core.utils.weak import WeakValueDict
from tensorvitals.integrations.imports import around_import
from tensorvitals.integrations.models import find_models, held_by, weights_of
from tensorvitals.integrations.patch import Patch
from tensorvitals.integrations.script_logs import ScriptLogs
from tensorvitals.torch_internals import dynamo

if TYPE_CHECKING:
    from tensorvitals.integrations.watched_models import WatchedModel

# Some methods make an optimizer for each task, or for each step.
MAX_ATTACHMENTS = 100


class _Depth(threading.local):
    is_inside = False


class Discovery:
    """Starts a run for each model that the script trains.

    Args:
        options: Those of `watch`, except that "rules" has the arguments of `rules.defaults`.
        logs: Is told which run is training, and removed once the script watches a model itself.
    """

    def __init__(self, options: dict[str, Any], logs: ScriptLogs | None = None) -> None:
        self._logs = logs or ScriptLogs()
        self.saw_training = False
        self._options = options
        self._watched: list[WatchedModel] = []
        self._attachments = 0
        self._is_stopped = False
        self._is_searching = False
        self._depth = _Depth()
        # All weak and by id, in the order of creation.
        self._optimizers = WeakValueDict[int, Optimizer]()
        self._unstepped = WeakValueDict[int, Optimizer]()
        self._unwatched = WeakValueDict[int, Optimizer]()
        self._ignored = WeakValueDict[int, Optimizer]()
        self._called = WeakValueDict[int, nn.Module]()

        self._call = Patch(nn.Module, "__call__", self._wrap_call)
        self._init = Patch(Optimizer, "__init__", self._wrap_init)
        self._init.install()
        self._loads = [
            Patch(nn.Module, "load_state_dict", load_log.logged),
            Patch(Optimizer, "load_state_dict", load_log.logged_optimizer),
        ]
        for patch in self._loads:
            patch.install()
        self._step_hook = register_optimizer_step_pre_hook(self._on_step)
        self._set_searching(True)
        around_import("torch._dynamo", self._unpatched)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._stop)

    def close(self, error: BaseException | None) -> None:
        self._stop()
        self._step_hook.remove()
        self._logs.remove()
        for watched in self._watched:
            watched.close(error)
        for patch in self._loads:  # an open run had wrapped them
            patch.remove()
        with interrupts.suppress(Exception):  # a disk failure has had its warning
            self.saw_training |= any(watched.has_trained() for watched in self._watched)

    def _stop(self) -> None:
        """Stop searching. The step hook stays, since torch may be iterating over its hooks."""
        self._is_stopped = True
        self._set_searching(False)
        for patch in (self._init, *self._loads):
            patch.remove()

    def _set_searching(self, is_searching: bool) -> None:
        self._is_searching = is_searching and not self._is_stopped
        if self._is_searching:
            self._call.install()
        else:
            self._call.remove()

    @contextlib.contextmanager
    def _unpatched(self) -> Iterator[None]:
        """Restore `Module.__call__`, since Dynamo takes the one at its import for the original."""
        self._call.remove()
        try:
            yield
        finally:
            self._set_searching(self._is_searching)

    def _wrap_init(self, original: Callable[..., None]) -> Callable[..., None]:
        def init(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not is_compiling() and not is_replaying():
                for table in (self._optimizers, self._unstepped, self._unwatched):
                    table[id(optimizer)] = optimizer
                self._set_searching(True)

        return init

    def _wrap_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not self._is_searching or self._depth.is_inside or is_replaying():
                return original(module, *args, **kwargs)
            self._depth.is_inside = True
            try:
                self._called[id(module)] = module
                if torch.is_grad_enabled() and not torch_internals.jit_tracer():
                    self._run_guarded(self._forward_begins, module)
                if type(module) is dynamo.compiled_module_type():
                    # Its own `__call__` was entered before the run was there to see it.
                    inner = functools.partial(original, module)
                    return call_compiled(module, inner, *args, **kwargs)
                return original(module, *args, **kwargs)
            finally:
                self._depth.is_inside = False

        return call

    def _on_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_compiling() and not self._is_stopped and not is_replaying():
            self._run_guarded(self._update_begins, optimizer)

    def _run_guarded(self, stage: Callable[[Any], None], argument: Any) -> None:
        try:
            stage(argument)
        except Exception as error:
            interrupts.reraise_interrupt(error)
            self._stop()
            self.saw_training = True  # so that no second message follows
            info(
                f"cannot watch this script's model ({type(error).__name__}: {error}). Training "
                "continues. To choose what is watched, call vitals.watch(model, optimizer) in it."
            )

    def _forward_begins(self, module: nn.Module) -> None:
        if self._watched and not self._unwatched:
            return
        # `model.forward(x)` and `training_step` are not calls, but the model is on the stack.
        running = caller_locals.owners(nn.Module)
        if any(method == "__init__" for _, method in running):  # it is only sizing a layer
            return
        entries = [owner for owner, _ in reversed(running) if _holds(owner, module)] + [module]
        entry = entries[0]
        if self._unwatched:
            if held_by(*self._unwatched.values()) & weights_of(entry):
                self._attach(entry)
        elif entry.training and any(weight.requires_grad for weight in entry.parameters()):
            self._attach(entry)

    def _update_begins(self, optimizer: Optimizer) -> None:
        self.saw_training = True
        if self._watched_model_of(optimizer) is None and id(optimizer) not in self._ignored:
            self._optimizers[id(optimizer)] = optimizer  # it may have been unpickled
            self._attach(None, optimizer)
        if (
            watched := self._watched_model_of(optimizer)
        ) is not None and watched.optimizer_order is not None:
            is_first = self._unstepped.pop(id(optimizer)) is not None
            watched.has_stepped = True
            self._logs.run = watched.run
            if is_first and self._stop_if_script_watches():
                return
            in_use = weights_of(*self._called.values()) if is_first else set()
            watched.optimizer_order.update_begins(optimizer, in_use or None)
        if self._is_searching:
            self._set_searching(False)

    def _watched_model_of(self, optimizer: Optimizer) -> "WatchedModel | None":
        return next((s for s in self._watched if optimizer in s.optimizers), None)

    def _attach(self, entry: nn.Module | None, stepping: Optimizer | None = None) -> None:
        if self._stop_if_script_watches():
            return
        self._attachments += 1
        if self._attachments > MAX_ATTACHMENTS:
            self._stop()
            info(f"the script has made {MAX_ATTACHMENTS} optimizers. Later ones are not watched.")
            return
        gc.collect()  # a model or optimizer that the script has replaced must not be found
        is_returning = stepping is not None and id(stepping) not in self._unstepped
        if stepping is not None and is_returning:
            held = held_by(stepping)
        else:
            held = held_by(*self._unstepped.values())
        models = find_models(held or weights_of(*filter(None, [entry])), entry)
        if stepping is not None and not held_by(stepping) & weights_of(*models.values()):
            if not self._ignored:
                info(f"{type(stepping).__name__} trains no module's weights, so it is not watched.")
            self._ignored[id(stepping)] = stepping
            self._unstepped.pop(id(stepping))
        elif models:
            self._watch(models, is_returning)
        self._unwatched.clear()

    def _watch(self, models: dict[str, nn.Module], is_returning: bool) -> None:
        from tensorvitals.integrations.watched_models import WatchedModel

        earlier = next((s for s in reversed(self._watched) if s.includes(models)), None)
        latest = self._watched[-1] if self._watched else None
        for other in self._watched:
            if other is earlier or not other.stays_open:
                other.close()
        if latest is not None:
            gc.collect()  # the last fold's model may take the memory that this one needs
        options = self._options | ({"resume": False} if latest else {})
        watched = earlier or WatchedModel(models)
        was_trial = latest is not None and latest.run is None and not latest.has_trained()
        if latest is not None and was_trial:
            # That was a trial forward, before the script had set everything up.
            watched = WatchedModel(models)
            watched.path = latest.path
            options["step"] = latest.first_step
            self._watched.pop()
        elif earlier is None and latest is not None and "name" in options:
            options["name"] = f"{options['name']}-{len(self._watched) + 1}"
        if watched not in self._watched:
            self._watched.append(watched)
        watched.stays_open |= is_returning and watched is earlier
        weights = watched.weights()
        optimizers = [item for item in self._optimizers.values() if held_by(item) & weights]
        unwatched = [item for item in optimizers if self._watched_model_of(item) is None]
        self._logs.run_begins(watched.open(unwatched, options), was_trial)
        # With several, it takes until the first update to see which models take part.
        self._set_searching(len(optimizers) > 1)

    def _stop_if_script_watches(self) -> bool:
        from tensorvitals.integrations.watched_models import script_watches

        if not script_watches(self._watched):
            return False
        self._stop()
        self._logs.remove()
        for watched in self._watched:
            watched.close()
        self.saw_training = True
        info("the script watches its model itself, so the options of `run` are not used.")
        return True


def _holds(owner: nn.Module, module: nn.Module) -> bool:
    return any(part is module for part in owner.modules())
