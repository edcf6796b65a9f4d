"""The monitors of a forward pass: outputs, inputs and attributes."""

from typing import TYPE_CHECKING, Any

from torch import nn

from tensorvitals.core.errors import UsageError
from tensorvitals.monitor.base import BaseMonitor, Options, Transform, checked, identity, unwrapped
from tensorvitals.monitor.hooks import Hook, attach
from tensorvitals.monitor.selection import Instance

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MissingAttributeError(UsageError, AttributeError):
    pass


class OutputMonitor(BaseMonitor):
    """Records `function_on_output(output)` as each chosen module returns."""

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
        return self._recording_hook(name, OutputMonitor._read)

    def _read(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        return self.function_on_output(unwrapped(output))


class InputMonitor(BaseMonitor):
    """Records `function_on_input(positional arguments)` before each chosen module runs."""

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
        return self._recording_hook(name, InputMonitor._read)

    def _read(self, module: nn.Module, inputs: Any) -> Any:
        return self.function_on_input(unwrapped(inputs))


class AttributeMonitor(BaseMonitor):
    """Records an attribute of each chosen module: before its forward if `pre_forward`, else after.

    The attribute need not exist until then.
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
