"""A model's graph, from one forward."""

from typing import Any

from tensorvitals.core.media.base import Data, Loggable


class Graph(Loggable):
    """The ops that `model(*inputs, **keyword_inputs)` runs, and what flows between them.

    When it is logged, that forward runs on a copy of the model, which the training cannot notice.
    """

    kind = "graph"

    def __init__(self, model: Any, /, *inputs: Any, **keyword_inputs: Any) -> None:
        self._model = model
        self._inputs = inputs
        self._keyword_inputs = keyword_inputs

    def to_data(self) -> Data:
        from tensorvitals.debugging.tracing.graph_tracer import trace

        return {"nodes": trace(self._model, self._inputs, self._keyword_inputs)}
