"""Builds each rank's graph on first use, and links its nodes to that rank's saved tensors."""

from collections.abc import Callable

from tensorvitals.analysis.graph.grouping import graph_of
from tensorvitals.analysis.graph.nodes import NodeGraph
from tensorvitals.analysis.selection import RankChoice, SignalChoice, StepChoice, tensor_matcher
from tensorvitals.core.errors import ReadError
from tensorvitals.core.saved_tensor import SavedTensor
from tensorvitals.store import RunSource
from tensorvitals.store.read.source import TensorTest

_NO_GRAPH_IN_RUN = (
    "A dump brings one when its run closes: vitals.watch(model, optimizer, dump=0). "
    "Or log it: run.log(graph=vitals.Graph(model, x))."
)
_NO_GRAPH_IN_LOG = "Of other tools' logs, only a MindSpore dump with its graphs/*.ir files has one."


class RankGraphs:
    """Caches a run's graphs. `find_tensors` returns the tensors of some steps and ranks."""

    def __init__(
        self, find_tensors: Callable[[TensorTest, StepChoice, RankChoice], list[SavedTensor]]
    ) -> None:
        self._find_tensors = find_tensors
        self._graphs: dict[tuple[RunSource, int | None], NodeGraph] = {}

    def of(self, reader: RunSource, rank: int | None) -> NodeGraph:
        """Return a rank's graph, falling back to that of the lowest rank that has one."""
        if (reader, rank) not in self._graphs:
            ranks = reader.ranks() if rank is None else [rank, *reader.ranks()]
            graph = next(filter(None, (self._own_graph(reader, one) for one in ranks)), None)
            if graph is None:
                remedy = _NO_GRAPH_IN_LOG if reader.imported_from else _NO_GRAPH_IN_RUN
                raise ReadError(f"{reader.path} has no graph. {remedy}")
            self._graphs[reader, rank] = graph
        return self._graphs[reader, rank]

    def _own_graph(self, reader: RunSource, rank: int) -> NodeGraph | None:
        def select(
            keep: TensorTest, signal: SignalChoice, steps: StepChoice, slots: RankChoice
        ) -> list[SavedTensor]:
            is_chosen = tensor_matcher("", False, signal, slots)
            return self._find_tensors(lambda one: is_chosen(one) and keep(one), steps, rank)

        if (reader, rank) not in self._graphs and (graph := graph_of(reader, rank, select)):
            self._graphs[reader, rank] = graph
        return self._graphs.get((reader, rank))
