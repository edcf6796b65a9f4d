"""Records how the router of a mixture of experts spreads the tokens."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals.capture.autograd.saved_values import saved
from tensorvitals.capture.autograd.walk import builtin_op
from tensorvitals.capture.model_index import join
from tensorvitals.capture.probes import mixtures
from tensorvitals.capture.probes.base import BuiltInProbe, ProbeStep
from tensorvitals.capture.probes.mixtures import Call, Choice, Mixture, RoutingGraph
from tensorvitals.core.records import EXPERT_LOAD, ROUTER_ENTROPY
from tensorvitals.torch_internals import own_parameters
from tensorvitals.torch_internals.pytree import tensor_leaves

_OPS = 64  # for each call of a mixture, with the search of its graph
_OPS_PER_EXPERT = 4  # as costly as being told of its call
_UNSEEN = "no choice among its experts was returned, or found in the autograd graph"


class Experts(BuiltInProbe):
    """Records each expert's fraction of the tokens, and the mean entropy of the router's scores.

    Both are stored under the router's name, with the number of tokens as their `count`. The choice
    is the one that was made, with any noise, bias or groups. It is read from what the router
    returns, else from the autograd graph, else from the rows that each expert is called with.
    """

    signal = (EXPERT_LOAD, ROUTER_ENTROPY)
    longest_period = 32  # so that `expert_collapse` has several samples in its window

    def __init__(self) -> None:
        self._mixtures: dict[str, Mixture] = {}
        self._routers: dict[str, tuple[str, str]] = {}  # the mixture and its child, by module
        self._experts: dict[str, tuple[str, int]] = {}  # the mixture and the index, by module
        self._normalizers: dict[str, str] = {}  # "Softmax" or "Sigmoid", by router
        self._calls: dict[tuple[int, str], Call] = {}  # by thread and mixture

    def wants(self, name: str, module: nn.Module) -> bool:
        if (mixture := mixtures.find_mixture(module)) is not None:
            self._mixtures[name] = mixture
            index_of = {id(expert): index for index, expert in enumerate(mixture.experts)}
            for path, part in module.named_modules():
                child = path.partition(".")[0]
                count = mixture.routers.get(child)
                if id(part) in index_of:
                    self._experts[join(name, path)] = name, index_of[id(part)]
                elif count and (path == child or count in mixtures.score_widths(part)):
                    self._routers[join(name, path)] = name, child
        return name in self._mixtures or name in self._routers or name in self._experts

    def on_forward(
        self, step: ProbeStep, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any
    ) -> None:
        thread = threading.get_ident()
        if name in self._mixtures:
            call = self._calls.pop((thread, name), None)
            given = tensor_leaves((inputs, step.kwargs))
            self._measure(step, name, module, call, given, tensor_leaves(output))
        if name in self._routers:
            mixture, router = self._routers[name]
            call = self._calls.get((thread, mixture))
            if call is None or name in call.outputs:
                call = Call(router)
                self._calls[thread, mixture] = call
            if call.router == router:  # a later one gives the noise, or gates a shared expert
                call.outputs[name] = [t for t in tensor_leaves(output) if t.ndim and t.numel()]
        if name in self._experts:
            mixture, index = self._experts[name]
            if call := self._calls.get((thread, mixture)):
                tensors = tensor_leaves((inputs, step.kwargs))[:1]
                call.rows[index] = call.rows.get(index, 0) + sum(map(_rows, tensors))
                step.add_cost(_OPS_PER_EXPERT)

    def _measure(
        self,
        step: ProbeStep,
        name: str,
        module: nn.Module,
        call: Call | None,
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        mixture = self._mixtures[name]
        if call is None:
            call = Call(next(iter(mixture.routers)))
            if call.router not in own_parameters(module):
                return  # the router was not called
        elif mixture.is_only_a_list and not call.rows:
            return  # a head that follows a list of layers, and has as many classes
        experts = mixture.routers[call.router]
        router = join(name, call.router)
        logits = mixtures.find_logits(call, experts)
        child = dict(module.named_children()).get(call.router)
        weights = [own_parameters(module).get(call.router)] if child is None else child.parameters()
        graph = RoutingGraph(
            inputs, outputs, [w for w in weights if w is not None], logits, experts
        )
        step.add_cost(_OPS)
        if choice := mixtures.returned_choice(call, experts) or graph.choice():
            tokens = _rows(choice.tensor)
            load: Tensor | list[float] = _counts(step, choice, experts) / tokens
        else:
            tokens = 0 if logits is None else _rows(logits)
            rows = mixtures.dispatched_rows(call, len(mixture.experts), experts, tokens)
            if rows is None:
                if logits is not None and (logits.grad_fn is None or graph.normalizer()):
                    step.add_gap(router, _UNSEEN, signal=EXPERT_LOAD)
                return
            load = [count / tokens for count in rows]
        step.record(router, load, signal=EXPERT_LOAD, count=tokens)
        if (scores := self._probabilities(step, router, graph, logits, experts)) is not None:
            step.add_cost(0, 3 * scores.numel())
            # Not `torch.special.entr`, which compiles a kernel at its first call on a GPU.
            entropy = (scores * scores.clamp(min=1e-30).log_()).sum() / -_rows(scores)
            step.record(router, entropy, signal=ROUTER_ENTROPY, count=_rows(scores))

    def _probabilities(
        self, step: ProbeStep, router: str, graph: RoutingGraph, logits: Tensor | None, experts: int
    ) -> Tensor | None:
        """Return the scores, normalized for each token, if it is known how they are made."""
        if logits is None:
            scores = None if (node := graph.normalizer()) is None else saved(node, "result")
            if scores is None or scores.shape[-1] != experts:
                return None
            scores = scores.float()
        else:
            if router not in self._normalizers:
                if (node := graph.normalizer()) is None:
                    return None
                self._normalizers[router] = builtin_op(node)
            if self._normalizers[router] == "Softmax":
                return step.local(logits).float().softmax(-1)
            scores = step.local(logits).float().sigmoid()
        return scores / scores.sum(-1, keepdim=True)


def _rows(tensor: Tensor) -> int:
    return tensor.shape[:-1].numel()


def _counts(step: ProbeStep, choice: Choice, experts: int) -> Tensor:
    """Count each expert's tokens. `bincount` would wait for the device."""
    chosen = step.local(choice.tensor)
    if choice.is_mask:
        return (chosen != 0).reshape(-1, experts).sum(0)
    # An index outside the range marks a dropped token, and must not fail on the device.
    bins = chosen.flatten().long().clamp(-1, experts) + 1
    return bins.new_zeros(experts + 2).scatter_add_(0, bins, torch.ones_like(bins))[1:-1]
