"""The process that `verify` starts: rebuilds stored groups, and times eager against compiled."""

import json
import math
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from tensorvitals.core.errors import ReadError
from tensorvitals.debugging.tracing.rng_autocast import usable_device
from tensorvitals.debugging.tracing.serialization import from_json
from tensorvitals.profiling.op_costs import family_of
from tensorvitals.profiling.peaks import seconds_of

_TURNS = 15
_TURN_SECONDS = 0.02


class _Slot(NamedTuple):
    """A placeholder for an op's tensor argument, by the tensor's index in the recipe."""

    tensor: int


def rebuild(recipe: dict[str, Any]) -> Callable[..., list[Tensor]]:
    """Return a function that runs a recipe's ops.

    A recipe comes from a file, so it may name only arithmetic ops, and pass only plain values.
    """
    steps = [
        (
            _look_up(step["op"]),
            _value(step["args"]),
            {_identifier(name): _value(value) for name, value in step["kwargs"].items()},
            step["outputs"],
        )
        for step in recipe["ops"]
    ]
    inputs = [tensor["index"] for tensor in recipe["inputs"]]
    outputs = recipe["outputs"]

    def group(*given: Tensor) -> list[Tensor]:
        known = dict(zip(inputs, given, strict=True))
        for op, args, kwargs, made in steps:
            result = op(*_filled(args, known), **{k: _filled(v, known) for k, v in kwargs.items()})
            results = [result] if isinstance(result, Tensor) else result
            known.update(zip(made, [one for one in results if one is not None], strict=True))
        return [known[index] for index in outputs]

    return group


def _look_up(name: str) -> Any:
    parts = re.fullmatch(r"aten\.(\w+)\.(\w+)", name, re.ASCII)
    packet = getattr(torch.ops.aten, parts[1], None) if parts else None
    if parts and parts[2] in getattr(packet, "overloads", list)():
        op = getattr(packet, parts[2])
        if family_of(op) != "opaque":
            return op
    raise ReadError(f"{name!r} is no elementwise, reducing or reshaping op of aten")


def _value(data: Any) -> Any:
    if isinstance(data, list):
        return [_value(item) for item in data]
    if not isinstance(data, dict):
        return _identifier(data) if isinstance(data, str) else data
    if set(data) == {"tensor"}:
        return _Slot(int(data["tensor"]))
    if set(data) in ({"float"}, {"torch"}, {"device"}):
        return from_json(data, {})
    raise ReadError("an op has an argument that was not stored as a plain value")


def _identifier(text: str) -> str:
    if not text.isidentifier():
        raise ReadError(f"{text!r} is no option of an op")
    return text


def _filled(value: Any, known: dict[int, Tensor]) -> Any:
    if isinstance(value, list):
        return [_filled(item, known) for item in value]
    return known[value.tensor] if isinstance(value, _Slot) else value


def random_inputs(recipe: dict[str, Any], device: torch.device) -> list[Tensor]:
    """Return inputs for a recipe. Floats are positive, to keep sqrt and log fast."""
    tensors = []
    free_bytes = psutil.virtual_memory().available // 4
    for given in recipe["inputs"]:
        shape = given["shape"]
        strides = given["strides"]
        dtype = _value({"torch": given["dtype"]})
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if (free_bytes := free_bytes - 4 * max(span, math.prod(shape))) < 0:
            raise ReadError("its tensors would not fit in this machine's free memory")
        values = torch.rand(max(span, 1), device=device) + 0.5
        tensors.append((values if dtype.is_floating_point else values > 1).to(dtype))
        tensors[-1] = tensors[-1].as_strided(shape, strides).detach()
    return tensors


def time_in_turns(recipe: dict[str, Any], device: torch.device) -> dict[str, float]:
    """Return the median seconds per call, eager and compiled, timed in alternation."""
    group = rebuild(recipe)
    inputs = random_inputs(recipe, device)
    # Both sides run the same straight line of ops, with none of the rebuilding in it.
    eager = make_fx(group)(*inputs).forward
    torch.compiler.reset()
    sides = {"eager": eager, "compiled": torch.compile(eager, fullgraph=True, dynamic=False)}

    def turn(side: Callable[..., Any], calls: int) -> float:
        def repeat() -> None:
            for _ in range(calls):
                side(*inputs)

        return seconds_of(repeat, device) / calls

    for side in sides.values():
        turn(side, 3)
    calls = math.ceil(_TURN_SECONDS / turn(eager, 1))
    taken: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(_TURNS):
        for name in sorted(sides, reverse=bool(number % 2)):
            taken[name].append(turn(sides[name], calls))
    return {name: statistics.median(seconds) for name, seconds in taken.items()}


def _benchmark(recipe: dict[str, Any], peaks: dict[str, Any]) -> dict[str, Any]:
    try:
        device = usable_device(peaks["device"])
        if device.type != torch.device(peaks["device"]).type:
            raise ReadError(f"it was profiled on {peaks['device']}, which this machine lacks")
        if device.type == "cpu":
            torch.set_num_threads(min(peaks["workers"], psutil.cpu_count() or 1))
        with torch.no_grad():
            return time_in_turns(recipe, device)
    except Exception as error:
        return {"failure": str(error).strip().partition("\n")[0] or type(error).__name__}


def main(job_file: str, results_file: str) -> None:
    job = json.loads(Path(job_file).read_text())
    for recipe in job["recipes"]:
        result = _benchmark(recipe, job["peaks"])
        with Path(results_file).open("a") as file:
            file.write(json.dumps(result) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
