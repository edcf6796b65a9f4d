"""Keeps the hooks and the recorded description up to date with a model that changes."""

from typing import Any

from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.hooks.call_stack import LAYER
from tensorvitals.capture.hooks.module import HookContext, ModuleHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.step import Step


class ModelTracker(StepListener):
    """Owns the module hooks, and emits `on_model_change` when the model's structure changes."""

    def __init__(self, config: WatchConfig, context: HookContext) -> None:
        self.module_hooks: list[ModuleHook] = []
        self._config = config
        self._context = context
        self._version = config.model_index.version
        self._shapes = _shapes(config.model_index.describe())

    def attach(self) -> None:
        self._update_hooks()

    def before_step(self, step: Step) -> None:
        self.update()

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if not layer.name:
            self.update()

    def on_backward_end(self, step: Step) -> None:
        if step.is_checked:  # a forward may have added parameters
            self.update()

    def update(self) -> None:
        """Apply any change to the model's structure since the last call."""
        model_index = self._config.model_index
        if self._version == model_index.version and model_index.is_outdated():
            # A call in progress must end with the hooks that it began with.
            model_index.refresh(running=[call[LAYER] for call in self._context.calls.stack])
        if self._version != model_index.version:
            self._update_hooks()
            self._context.listeners.on_model_change()
            self._describe(model_index.describe())
            # Last, so that the next call finishes the work if this one is interrupted.
            self._version = model_index.version

    def update_shapes(self) -> None:
        """Describe the model again if a weight was resized, which changes no structure."""
        model_index = self._config.model_index
        if model_index.is_outdated() or model_index.is_flattened:
            return
        if _shapes(modules := model_index.describe()) != self._shapes:
            self._describe(modules)

    def _describe(self, modules: list[dict[str, Any]]) -> None:
        self._shapes = _shapes(modules)
        self._context.recorder.sink.describe_modules(modules)

    def _update_hooks(self) -> None:
        layers = self._config.hooked_layers()
        current = set(map(id, layers))
        # Removed first, because a renamed module gets its new hooks under the same key.
        for hook in self.module_hooks:
            if id(hook.layer) not in current:
                hook.remove()
        self.module_hooks[:] = [hook for hook in self.module_hooks if id(hook.layer) in current]
        hooked = {id(hook.layer) for hook in self.module_hooks}
        for layer in layers:
            if id(layer) not in hooked:
                self.module_hooks.append(
                    ModuleHook(layer, self._context, self._config.attributes_of(layer))
                )


def _shapes(modules: list[dict[str, Any]]) -> list[Any]:
    return [entry["shape"] for module in modules for entry in module["parameters"]]
