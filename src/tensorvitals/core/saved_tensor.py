"""A tensor that a run has saved. Its values stay on disk until they are asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tensorvitals.analysis.graph.nodes import Node


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SavedTensor:
    """A whole tensor that a run has saved. Its values stay on disk until `value` is called.

    Attributes:
        name: The layer or parameter. "" is the model.
        signal: Which of its tensors, such as "output" or "weight_grad".
        step: The step in which it was saved.
        rank: The rank that saved it.
        slot: Its position among the module's inputs or outputs.
        call: Which call of the module in that step, from 0.
        mode: "train" or "eval".
        dtype: The name of its dtype, if known.
        shape: Its shape, if known.
        missing: Why its values were not saved, or None.
    """

    name: str
    signal: str
    step: int
    rank: int = 0
    slot: int = 0
    call: int = 0
    mode: str = "train"
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    missing: str | None = None
    _load: Callable[[], NDArray[Any]] | None = field(default=None)
    _node: "Callable[[SavedTensor], Node | None] | None" = field(default=None)

    @property
    def node(self) -> "Node | None":
        """Its node in the recording's graph, or None if the traced forward did not produce it."""
        return None if self._node is None else self._node(self)

    def has_value(self) -> bool:
        """Return whether its values were saved."""
        return self._load is not None

    def value(self) -> NDArray[Any] | None:
        """Read its values from disk, or return None if they were not saved.

        bfloat16 and float8 are returned as float32, which holds them exactly.
        """
        return None if self._load is None else self._load()

    def __repr__(self) -> str:
        where = [f"step {self.step}"]
        where += [f"{part} {n}" for part in ("rank", "call") if (n := getattr(self, part))]
        where += ["eval"] if self.mode == "eval" else []
        signal = f"{self.signal}:{self.slot}" if self.slot else self.signal
        kind = "" if self.shape is None else f" {self.dtype}{list(self.shape)}"
        absence = "" if self.has_value() else f", not saved: {self.missing}"
        return f"<{self.name or '(model)'} {signal}{kind}, {', '.join(where)}{absence}>"


def decode(data: bytearray, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    if not dtype.startswith(("bfloat", "float8")):
        return np.frombuffer(data, dtype).reshape(shape)
    import ml_dtypes

    return np.frombuffer(data, getattr(ml_dtypes, dtype)).astype(np.float32).reshape(shape)
