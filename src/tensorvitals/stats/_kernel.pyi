from typing import Any

from torch import Tensor

# Packed moments, the union of their flags, their sum of squares, and the indices not read.
_Batch = tuple[bytearray, int, float, list[int]]

class Ledger:
    """The C version of `accumulator.StepAccumulator`."""

    seconds: float
    calls: int
    gradients_may_change: bool

    def add(self, series: int, tensor: Tensor, scale: float, /) -> int: ...
    def add_output(self, shortcut: tuple[int, Any, Any], output: object, /) -> bool: ...
    def add_gradient(self, series: int, gradient: Tensor, scale: float, /) -> bool: ...
    def merge(self, series: list[int], packed: bytearray, /) -> None: ...
    def rows(self) -> bytes: ...
    def turn(self, step: int, /) -> bytes: ...

def bind_torch(*parts: Any) -> None:
    """Give the kernel torch's types, functions and codes. Until then it reads no tensor."""

def measure_all(tensors: tuple[Tensor | None, ...], scale: float, /) -> _Batch:
    """Measure each tensor divided by `scale`. None, or one not read, gets a record of zeros."""

def sample_all(weights: tuple[Tensor | None, ...], buffer: bytearray, /) -> list[int]:
    """Copy each weight's sample into `buffer`, and return the indices not read."""

def measure_changes(weights: tuple[Tensor | None, ...], buffer: bytearray, /) -> _Batch:
    """Measure how far the samples in `buffer` have moved."""

def copy_all(weights: tuple[Tensor | None, ...], buffer: bytearray, /) -> list[int]:
    """Copy each float32 weight whole into `buffer`, and return the indices of the others."""

def measure_differences(weights: tuple[Tensor | None, ...], buffer: bytearray, /) -> _Batch:
    """Measure how far the weights have moved from their copies, which this overwrites."""

def digest_tables(owners: tuple[object, ...], names: tuple[str, ...], /) -> int | None:
    """Hash the keys and value ids of the owners' dicts of these names. None if one is no dict."""

def locate_all(
    tensors: tuple[Tensor | None, ...], /
) -> tuple[list[tuple[list[int], list[Tensor], list[int], list[int]]], list[int]]:
    """Return the fields of each `Group` of CPU or CUDA tensors, and the indices left out."""

def histogram(tensor: Tensor, scale: float, /) -> bytes | None:
    """Return the int64 count of every bin, or None if the tensor was not read."""

def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> bool:
    """Switch to "avx512", "avx2" or "portable", if this processor has it."""
