"""Monitors of the backward pass: the gradients of modules' inputs and outputs."""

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
    """Records the gradient that flows through each selected module to its positional arguments.

    As with a full backward hook, a tensor that gets no gradient has zeros, and any other argument
    has None. If no argument requires a gradient, all are None. Unlike such a hook, the monitor
    allows in-place ops and leaves training's gradients bit-identical. Gradients inside `torch.func`
    transforms are not recorded.

    Args:
        net: The network to monitor.
        instance: A module type or a tuple of types. By default, the type of `net`; or any type if
            `names` is given.
        function_on_grad_input: Maps the tuple of gradients to what is recorded. A tuple of one is
            unwrapped first.
        **options: `names`, `max_records`, `detach` and `cpu`; see `BaseMonitor`.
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
        """Return the `hook(module, grad_input, grad_output)` that records the layer `name`."""
        return self._recording_hook(name, GradInputMonitor._read)

    def _read(self, module: nn.Module, grad_input: Any, grad_output: Any) -> Any:
        return self.function_on_grad_input(unwrapped(grad_input))


class GradOutputMonitor(BaseMonitor):
    """Records the gradient of each selected module's output, from its uses outside the module.

    The monitor allows in-place ops and leaves training's gradients bit-identical. A dict, list or
    dataclass gives one gradient for each tensor in it. Gradients inside `torch.func` transforms are
    not recorded.

    Args:
        net: The network to monitor.
        instance: A module type or a tuple of types. By default, the type of `net`; or any type if
            `names` is given.
        function_on_grad_output: Maps the tuple of gradients to what is recorded. A tuple of one is
            unwrapped first.
        **options: `names`, `max_records`, `detach` and `cpu`; see `BaseMonitor`.
    """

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
        """Return the `hook(module, grad_input, grad_output)` that records the layer `name`."""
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
