"""`vitals.Graph`, which logs a model's graph of ops."""

from typing import Any

from tensorvitals.core.media.base import Data, Loggable


class Graph(Loggable):
    """The graph of ops that one forward of a model runs, for `run.log`.

    When the graph is logged, `model(*inputs, **keyword_inputs)` runs once on a copy of the model,
    in its current mode and under the caller's autocast and grad mode. Random streams, buffers and
    inputs are left unchanged. Where the sandbox cannot fork, a global that the forward changes is
    changed once more. Dynamic control flow shows as the path that these inputs take. DDP and
    `torch.compile` wrappers are looked through, and your own hooks do not run.

    `run.log` raises if the forward fails or could affect the training: with sharded weights,
    TorchScript, uninitialized lazy layers, collectives, or a write to a tensor outside the model.

    Args:
        model: The `torch.nn.Module` to trace.
        *inputs: The positional arguments of the forward.
        **keyword_inputs: The keyword arguments of the forward.

    Example:
        ```python
        run.log(graph=vitals.Graph(model, x, mask=mask))
        ```
    """

    kind = "graph"

    def __init__(self, model: Any, /, *inputs: Any, **keyword_inputs: Any) -> None:
        self._model = model
        self._inputs = inputs
        self._keyword_inputs = keyword_inputs

    def to_data(self) -> Data:
        """Trace the model.

        Returns:
            A dict whose `"nodes"` lists the nodes in execution order. Each has a `name`, `op`,
            `module`, `inputs`, `shapes` and `source`.

        Raises:
            ValueError: The forward failed, or cannot be run without affecting the training.
        """
        from tensorvitals.debugging.tracing.graph_tracer import trace

        return {"nodes": trace(self._model, self._inputs, self._keyword_inputs)}
