"""The private APIs of torch.compile that we use."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])

_FRAMES: Any = getattr(torch._C, "_dynamo").eval_frame  # noqa: B009 (not in the stubs)
_hook_traces = 0


def never_compiled(function: Function) -> Function:
    """Make dynamo skip `function` and its callees, wherever it does not inline the call.

    Unlike `torch.compiler.disable`, this costs nothing at a call and breaks no graph.
    """
    _set_strategy(function, "SKIP", "SKIP")
    return function


def not_compiled_itself(function: Function) -> Function:
    """Make dynamo skip a wrapper's own frame, but still compile the code it calls."""
    _set_strategy(function, "SKIP", "DEFAULT")
    return function


def count_hook_trace() -> None:
    """Call this from a hook while dynamo traces it. It leaves nothing in the compiled code."""
    global _hook_traces
    _hook_traces += 1


# As `assume_constant_result` does, without importing dynamo: it runs the function while tracing.
vars(count_hook_trace)["_dynamo_marked_constant"] = True


def hook_traces() -> int:
    """Return how often `count_hook_trace` has been called in this process."""
    return _hook_traces


def skip_optimizer_wrapper(skip: bool) -> None:
    """Make a compiled optimizer's hooks run. Its step breaks the graph anyway."""
    wrapper = torch.optim.Optimizer.profile_hook_step(print)  # all such wrappers share their code
    _set_strategy(wrapper, "SKIP" if skip else "DEFAULT", "DEFAULT")


def _set_strategy(function: Callable[..., Any], own: str, of_callees: str) -> None:
    actions = (getattr(_FRAMES._FrameAction, name) for name in (own, of_callees))
    _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(*actions))


def traces_gradient_hooks() -> bool:
    """Whether a tensor inside a graph can be hooked. Older torch raises, or breaks the graph."""
    return tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 13)


def compiled_module_type() -> type[nn.Module] | None:
    """Return the class of what `torch.compile(module)` gives, unless that has yet to be loaded."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return getattr(frames, "OptimizedModule", None)


def hook_check() -> tuple[Any, str] | None:
    """Return the module and name of dynamo's test for compiling a torch.nn layer with hooks."""
    module = sys.modules.get("torch._dynamo.utils")
    return (module, "nnmodule_has_hooks") if hasattr(module, "nnmodule_has_hooks") else None


def uncompiled(function: Any) -> Any:
    """Return what was given to `torch.compile`, or any other function as it is."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def keep_graphs_whole() -> Callable[[], None]:
    """Stop dynamo splitting graphs at DDP's buckets. Return a function that undoes it.

    The split fails on ops that have side effects.
    """
    config: Any = torch._dynamo.config
    earlier = config.optimize_ddp
    config.optimize_ddp = False
    return lambda: setattr(config, "optimize_ddp", earlier)


def base_of(view: Tensor) -> Tensor | None:
    """Return the base of a view, in a form that dynamo can trace."""
    return view._base


def keep_in_graph(op: str, library: torch.library.Library) -> None:
    """Keep an op that returns nothing from being dropped, or moved past another such op."""
    from torch._higher_order_ops import effects

    kinds = getattr(effects, "EffectType", None) or getattr(effects, "_EffectType")  # noqa: B009
    effects._register_effectful_op(
        getattr(getattr(torch.ops, library.ns), op).default, kinds.ORDERED
    )
