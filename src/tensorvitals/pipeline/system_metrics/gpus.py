"""Reads NVIDIA GPUs through NVML, which starts no CUDA context."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any


class Gpus:
    """The visible GPUs, numbered as in CUDA. With no driver or GPU, it is silently empty.

    Unless `whole_machine` is true, it is also empty if several are visible: another rank has those.
    """

    def __init__(self, whole_machine: bool = True) -> None:
        self._nvml: Any = None
        self._handles: list[Any] = []
        self._prefix = "gpu"
        # pynvml has errors of its own for a missing library or driver.
        with contextlib.suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            handles = self._visible(listed)
            if handles and not self._knows_cuda_order(listed):
                handles = self._visible(None)
                self._prefix = "nvml"
            if whole_machine or len(handles) == 1:
                self._handles = handles

    def read(self) -> Iterator[tuple[str, float]]:
        nvml = self._nvml
        for number, handle in enumerate(self._handles):
            name = f"{self._prefix}{number}"
            # Not every card, or slice of one, has every sensor.
            with contextlib.suppress(nvml.NVMLError):
                yield f"{name}/utilization_percent", nvml.nvmlDeviceGetUtilizationRates(handle).gpu
            with contextlib.suppress(nvml.NVMLError):
                memory = nvml.nvmlDeviceGetMemoryInfo(handle)
                yield f"{name}/memory_used_bytes", memory.used
                yield f"{name}/memory_percent", 100 * memory.used / memory.total
            with contextlib.suppress(nvml.NVMLError):
                yield f"{name}/power_watts", nvml.nvmlDeviceGetPowerUsage(handle) / 1000
            with contextlib.suppress(nvml.NVMLError):
                yield f"{name}/temperature_celsius", self._temperature(handle)

    def close(self) -> None:
        if self._nvml is not None:
            with contextlib.suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()

    def _temperature(self, handle: Any) -> Any:
        """Use the newer call if both pynvml and the driver have it. CUDA 14 drops the older."""
        nvml = self._nvml
        for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
            with contextlib.suppress(AttributeError, nvml.NVMLError):
                return getattr(nvml, name)(handle, nvml.NVML_TEMPERATURE_GPU)
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)

    def _knows_cuda_order(self, listed: str | None) -> bool:
        """Return whether CUDA's order is known. NVML sorts by PCI bus, and CUDA fastest first."""
        if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
            return True
        if listed is not None and not any(entry.strip().isdecimal() for entry in listed.split(",")):
            return True
        return len(set(map(self._nvml.nvmlDeviceGetName, self._visible(None)))) == 1

    def _visible(self, listed: str | None) -> list[Any]:
        """Return the listed devices. As in CUDA, the list ends at the first invalid entry."""
        count = self._nvml.nvmlDeviceGetCount()
        entries = map(str, range(count)) if listed is None else listed.split(",")
        handles = []
        with contextlib.suppress(self._nvml.NVMLError, LookupError):
            for entry in entries:
                handles.append(self._find(entry.strip(), count))
        return handles

    def _find(self, entry: str, count: int) -> Any:
        nvml = self._nvml
        if entry.isdecimal() and int(entry) < count:
            return nvml.nvmlDeviceGetHandleByIndex(int(entry))
        if entry.startswith("MIG-"):
            return nvml.nvmlDeviceGetHandleByUUID(entry)
        every = map(nvml.nvmlDeviceGetHandleByIndex, range(count))
        # A unique prefix of a UUID is enough.
        found = [handle for handle in every if nvml.nvmlDeviceGetUUID(handle).startswith(entry)]
        if not entry.startswith("GPU-") or len(found) != 1:
            raise LookupError(entry)
        return found[0]
