"""Column predicates for `Block.trait`, and masks that several rules use."""

from collections.abc import Iterable
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.module_names import is_within, lineage, owner
from tensorvitals.core.records import EXPERT_LOAD, SeriesKey
from tensorvitals.rules.engine.block import Block, Mask, StatsGrid
from tensorvitals.rules.engine.model_info import ModelInfo

RECURRENT = ("RNN", "GRU", "LSTM")
_NEAR_ZERO = 1e-3


def is_trainable(model: ModelInfo, series: SeriesKey) -> bool:
    parameter = model.parameters.get(series.name)
    return parameter is not None and parameter.trainable


def has_no_optimizer(model: ModelInfo, series: SeriesKey) -> bool:
    parameter = model.parameters.get(series.name)
    return bool(model.optimizers and parameter and parameter.group is None)


def is_trained(model: ModelInfo, series: SeriesKey) -> bool:
    """Exclude parameters with no optimizer: nothing clears their gradient, so it only grows."""
    return not has_no_optimizer(model, series)


def is_sharded(model: ModelInfo, series: SeriesKey) -> bool:
    return series.name in model.sharded


def is_matrix(model: ModelInfo, series: SeriesKey) -> bool:
    """Select the trained parameters with two or more dimensions.

    Biases are excluded, since their true gradient is 0 before a norm or a softmax. So are shards of
    an embedding, which may hold only rarely used rows.
    """
    parameter = model.parameters.get(series.name)
    if is_sharded(model, series) and "Embedding" in model.types.get(owner(series.name), ""):
        return False
    return parameter is not None and parameter.dimensions > 1 and is_trained(model, series)


def is_not_bias(model: ModelInfo, series: SeriesKey) -> bool:
    return "bias" not in series.name.rpartition(".")[2]


def is_linear(model: ModelInfo, series: SeriesKey) -> bool:
    kind = model.types.get(series.name, "")
    return series.slot == 0 and ("Linear" in kind or "Conv" in kind)


def is_recurrent(model: ModelInfo, series: SeriesKey) -> bool:
    return series.slot == 0 and model.types.get(series.name, "").startswith(RECURRENT)


def is_among(names: list[str], chosen: Iterable[str]) -> Mask:
    """Like `np.isin`. NumPy drops a Ctrl-C that arrives while it reads an array of strings."""
    wanted = set(chosen)
    return np.array([name in wanted for name in names], bool)


def model_inputs(inputs: StatsGrid) -> Mask:
    """Select the model's inputs or, if only its submodules are called, those of the first."""
    names = inputs.names
    return is_among(names, [""] if "" in names else names[:1])


def positions(block: Block, grid: StatsGrid) -> NDArray[np.intp]:
    """Return the position in the forward pass of each column's module, or -1.

    This is the order of the output columns, unless modules have been added to the model.
    """
    output = block.stats("output")
    columns = np.arange(len(output.series)) if grid is output else block.matches(grid, "output")
    if block.model.changed_at is None:
        return columns
    return np.append(output.order.max(0, initial=-1), -1)[columns]


def zero_init_steps(block: Block) -> Mask:
    """Return the steps in which a zero-initialised weight still blocks upstream gradients."""
    gradient = block.stats("weight_grad")
    is_small = block.beside(gradient, "weight").rms < _NEAR_ZERO
    is_blocking = is_small & (gradient.rms > 0) & block.trait(gradient, is_not_bias)
    return np.asarray(is_blocking.any(1))


def has_unused_statistics(block: Block, norms: list[str]) -> bool:
    """Return whether a norm's running variance is still 1, which nobody freezes on purpose."""
    buffers = block.stats("buffer")
    variances = is_among(buffers.names, [f"{norm}.running_var" for norm in norms])
    return bool(((buffers.min == 1) & (buffers.max == 1) & variances).any())


def beside_a_busy_expert(block: Block, weight: StatsGrid, has_gradient: Mask) -> Mask:
    """Select the weights of a mixture's list of experts, in steps in which one has a gradient."""
    found = np.zeros_like(has_gradient)
    if EXPERT_LOAD in block.signals and (routers := block.stats(EXPERT_LOAD).names):
        lists = block.trait(weight, _enclosing_list, object)
        mixtures = set(map(owner, routers))
        for name in set(lists) - {None}:
            if owner(name) in mixtures or (owner(name) and owner(owner(name)) in mixtures):
                own = lists == name
                found[:, own] = has_gradient[:, own].any(1, keepdims=True)
    return found


def in_spare_heads(block: Block, weight: StatsGrid, has_gradient_flow: Mask) -> Mask:
    """Select the weights of each part that only makes an output which the loss does not use.

    Such a part, like BERT's pooler, runs after some trained layer. A module around it returns its
    result unchanged, beside an output that gets a gradient.
    """
    spare = np.zeros(len(weight.names), bool)
    output = block.stats("output")
    has_gradient = block.beside(output, "output_grad").present
    rows = np.flatnonzero(has_gradient.any(1) & has_gradient_flow.any(1))
    if not len(rows):
        return spare
    row = rows[-1]
    is_unused = output.present[row] & ~has_gradient[row]
    is_returned = is_unused & is_among(output.names, compress(output.names, has_gradient[row]))
    order = positions(block, weight)
    fingerprints = output.fingerprint[row]
    for column in np.flatnonzero(is_unused & np.isin(fingerprints, fingerprints[is_returned])):
        part = output.names[column]
        is_same = is_returned & (fingerprints == fingerprints[column])
        if list(compress(output.names, is_same)) != [part]:
            held = np.array([is_within(name, part) for name in weight.names])
            is_late = held.any() and order[held].min() > order[has_gradient_flow[row]].min()
            if is_late and not has_gradient_flow[row][held].any():
                spare |= held
    return spare


def _enclosing_list(model: ModelInfo, series: SeriesKey) -> str | None:
    lists = ("ModuleList", "ModuleDict")
    return next((name for name in lineage(series.name) if model.types.get(name) in lists), None)
