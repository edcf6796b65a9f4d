"""Monitors of the forward pass: modules' outputs, inputs and attributes."""

from typing import TYPE_CHECKING, Any

from torch import nn

from tensorvitals.core.errors import UsageError
from tensorvitals.monitor.base import BaseMonitor, Options, Transform, checked, identity, unwrapped
from tensorvitals.monitor.hooks import Hook, attach
from tensorvitals.monitor.selection import Instance

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MissingAttributeError(UsageError, AttributeError):
    """A monitored module does not have the attribute."""


class OutputMonitor(BaseMonitor):
    """Records the output of each selected module.

    Args:
        net: The network to monitor.
        instance: A module type or a tuple of types. By default, the type of `net`; or any type if
            `names` is given.
        function_on_output: Maps the output to what is recorded. A tuple of one is unwrapped first.
        **options: `names`, `max_records`, `detach` and `cpu`; see `BaseMonitor`.

    Example:
        ```python
        with vitals.monitor.OutputMonitor(net, nn.ReLU, cpu=True) as outputs:
            net(x)

        outputs[0]  # the first record
        outputs["blocks.0.relu"]  # the list of one layer's records
        ```
    """

    def __init__(
        self,
        net: nn.Module,
        instance: Instance = None,
        function_on_output: Transform = identity,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(**options)
        self.function_on_output = checked("function_on_output", function_on_output)
        for name, module in self._monitor_modules(net, instance):
            self.hooks.append(attach(module, after=self.create_hook(name)))

    def create_hook(self, name: str) -> Hook:
        """Return the `hook(module, inputs, output)` that records the layer `name`."""
        return self._recording_hook(name, OutputMonitor._read)

    def _read(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        return self.function_on_output(unwrapped(output))


class InputMonitor(BaseMonitor):
    """Records the positional arguments of each selected module, before its forward.

    Args:
        net: The network to monitor.
        instance: A module type or a tuple of types. By default, the type of `net`; or any type if
            `names` is given.
        function_on_input: Maps the tuple of arguments to what is recorded. A tuple of one is
            unwrapped first.
        **options: `names`, `max_records`, `detach` and `cpu`; see `BaseMonitor`.
    """

    def __init__(
        self,
        net: nn.Module,
        instance: Instance = None,
        function_on_input: Transform = identity,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(**options)
        self.function_on_input = checked("function_on_input", function_on_input)
        for name, module in self._monitor_modules(net, instance):
            self.hooks.append(attach(module, before=self.create_hook(name)))

    def create_hook(self, name: str) -> Hook:
        """Return the `hook(module, inputs)` that records the layer `name`."""
        return self._recording_hook(name, InputMonitor._read)

    def _read(self, module: nn.Module, inputs: Any) -> Any:
        return self.function_on_input(unwrapped(inputs))


class AttributeMonitor(BaseMonitor):
    """Records an attribute of each selected module, at every call.

    Args:
        attribute_name: The attribute to read. It need not exist until it is first read.
        pre_forward: True to read it before the forward, False to read it after.
        net: The network to monitor.
        instance: A module type or a tuple of types. By default, the type of `net`; or any type if
            `names` is given.
        function_on_attribute: Maps the attribute's value to what is recorded.
        **options: `names`, `max_records`, `detach` and `cpu`; see `BaseMonitor`.
    """

    def __init__(
        self,
        attribute_name: str,
        pre_forward: bool,
        net: nn.Module,
        instance: Instance = None,
        function_on_attribute: Transform = identity,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(**options)
        if not isinstance(attribute_name, str) or pre_forward not in (True, False):
            raise UsageError(
                "AttributeMonitor takes a name and a bool first, as in "
                "AttributeMonitor('v', False, net), but got a "
                f"{type(attribute_name).__name__} and a {type(pre_forward).__name__}."
            )
        self.attribute_name = attribute_name
        self.function_on_attribute = checked("function_on_attribute", function_on_attribute)
        for name, module in self._monitor_modules(net, instance):
            hook = self.create_hook(name)
            self.hooks.append(attach(module, hook) if pre_forward else attach(module, after=hook))

    def create_hook(self, name: str) -> Hook:
        """Return the forward hook, or pre-hook, that records the layer `name`."""
        return self._recording_hook(name, lambda monitor, module, *_: monitor._read(name, module))

    def _read(self, name: str, module: nn.Module) -> Any:
        try:
            value = getattr(module, self.attribute_name)
        except AttributeError as error:
            raise MissingAttributeError(
                f"The layer {name!r}, a {type(module).__name__}, has no attribute "
                f"{self.attribute_name!r} to monitor. Choose layers with `instance` or `names`."
            ) from error
        return self.function_on_attribute(value)
