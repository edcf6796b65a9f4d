"""Names the module that computes the logits, from its matrix product in the autograd graph."""

from typing import NamedTuple

from torch import Tensor, nn

from tensorvitals.capture.autograd.walk import RESHAPING, Node, op, walk
from tensorvitals.capture.model_index import Layer, ModelIndex
from tensorvitals.capture.supervision.row_origins import RowOrigins
from tensorvitals.core.module_names import is_within
from tensorvitals.torch_internals import own_parameters


class Head(NamedTuple):
    """A module's name, if known, and whether it has no trained parameter."""

    name: str | None = None
    is_frozen: bool = False


class HeadFinder:
    """Finds a head by its weight or, if that is frozen and so not in the graph, by its size."""

    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index = model_index

    def find(self, product: Node | None, origins: RowOrigins) -> Head:
        if product is None:
            return Head()
        edges = [child for child, _ in product.next_functions]
        weight = _parameter(edges[-1])
        layers = self._of_size(origins.classes)
        owners = [layer for layer in layers if weight is not None and _weight(layer) is weight]
        if not owners and edges[-1] is None:
            owners = [layer for layer in layers if _is_frozen(layer)]
        name = (owners or layers)[-1].name if layers else None
        if weight is not None and not owners and self._is_an_embeddings(weight):
            name = None  # a tied weight, applied by `F.linear`
        # An adapter wraps the layer, and adds to its output.
        name = next((a.name for a in layers if name is not None and is_within(name, a.name)), None)
        has_trained_bias = op(product) == "Addmm" and edges[0] is not None
        return Head(name, edges[-1] is None and not has_trained_bias and not origins.is_sum)

    def has_idle_head(self, classes: int, beside: str | None, trained: set[int]) -> bool:
        """Return whether a layer outside the module `beside` has this many outputs, and is idle.

        `trained` has the ids of the weights that the loss reaches.
        """
        others = [a for a in self._of_size(classes) if not (beside and is_within(a.name, beside))]
        return any(id(_weight(layer)) not in trained for layer in others)

    def _of_size(self, classes: int) -> list[Layer]:
        """Return the linear layers that have this number of outputs."""
        layers = self._model_index.layers
        return [layer for layer in layers if vars(layer.module).get("out_features") == classes]

    def frozen_weight(self, name: str | None, classes: int) -> tuple[str, Tensor] | None:
        """Return a frozen head's name and weight, or those of the embedding that serves as one."""
        for layer in self._model_index.layers:
            is_tied = name is None and isinstance(layer.module, nn.Embedding)
            if (layer.name == name or is_tied) and _is_frozen(layer):
                weight = _weight(layer)
                if type(weight) is nn.Parameter and weight.ndim == 2 and len(weight) == classes:
                    return layer.name, weight
        return None

    def _is_an_embeddings(self, weight: Tensor) -> bool:
        return any(
            isinstance(layer.module, nn.Embedding) and _weight(layer) is weight
            for layer in self._model_index.layers
        )


def _parameter(node: Node | None) -> Tensor | None:
    nodes = walk([node], 4, lambda node: op(node) in RESHAPING) if node is not None else ()
    return next((node.variable for node in nodes if op(node) == "AccumulateGrad"), None)


def _weight(layer: Layer) -> Tensor | None:
    return own_parameters(layer.module).get("weight")


def _is_frozen(layer: Layer) -> bool:
    weight = _weight(layer)
    return weight is not None and not weight.requires_grad
