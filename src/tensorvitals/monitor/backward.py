"""The monitors of a backward pass: the gradients of inputs and of outputs."""

from typing import TYPE_CHECKING, Any

from torch import nn

from tensorvitals.monitor.base import BaseMonitor, Options, Transform, checked, identity, unwrapped
from tensorvitals.monitor.grad_hooks import GradHookInstaller
from tensorvitals.monitor.hooks import Hook, attach
from tensorvitals.monitor.ordering import BackwardCollector
from tensorvitals.monitor.selection import Instance

if TYPE_CHECKING:
    from typing_extensions import Unpack


class GradInputMonitor(BaseMonitor):
    """Records the gradient that reaches each chosen module's positional arguments through it.

    As from a full backward hook, a tensor that gets none has zeros, and anything else None. If no
    argument needs a gradient, all are None.
    """

    def __init__(
        self,
        net: nn.Module,
        instance: Instance = None,
        function_on_grad_input: Transform = identity,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(**options)
        self.function_on_grad_input = checked("function_on_grad_input", function_on_grad_input)
        _install_hooks(self, net, instance, with_inputs=True)

    def create_hook(self, name: str) -> Hook:
        return self._recording_hook(name, GradInputMonitor._read)

    def _read(self, module: nn.Module, grad_input: Any, grad_output: Any) -> Any:
        return self.function_on_grad_input(unwrapped(grad_input))


class GradOutputMonitor(BaseMonitor):
    """Records the gradient that comes back to each chosen module's output from outside it."""

    def __init__(
        self,
        net: nn.Module,
        instance: Instance = None,
        function_on_grad_output: Transform = identity,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(**options)
        self.function_on_grad_output = checked("function_on_grad_output", function_on_grad_output)
        # The inputs' gradients cost a walk of the graph, and only a subclass's hook can read them.
        _install_hooks(
            self, net, instance, type(self).create_hook is not GradOutputMonitor.create_hook
        )

    def create_hook(self, name: str) -> Hook:
        return self._recording_hook(name, GradOutputMonitor._read)

    def _read(self, module: nn.Module, grad_input: Any, grad_output: Any) -> Any:
        return self.function_on_grad_output(unwrapped(grad_output))


def _install_hooks(
    monitor: GradInputMonitor | GradOutputMonitor,
    net: nn.Module,
    instance: Instance,
    with_inputs: bool,
) -> None:
    collector = BackwardCollector()
    for name, module in monitor._monitor_modules(net, instance):
        installer = GradHookInstaller(monitor.create_hook(name), collector, with_inputs)
        monitor.hooks.append(attach(module, installer.before, installer.after, always=True))
