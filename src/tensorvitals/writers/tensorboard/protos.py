"""Loads tensorboardX's protobuf classes without importing the rest of that package.

An ordinary import of any of its modules imports torch, which takes seconds, and which reading an
event file must not need. So the generated modules are executed on their own, with an `__import__`
that resolves their siblings, and `sys.modules` is left untouched.
"""

import builtins
import functools
import importlib.util
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_PACKAGE = "tensorboardX.proto"


@functools.cache
def _load(name: str) -> Any:
    package = importlib.util.find_spec("tensorboardX")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'tensorboardX'", name="tensorboardX")
    path = Path(package.origin).parent / "proto" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(f"{_PACKAGE}.{name}", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    spec.loader.exec_module(module)
    return module


def _import(name: str, scope: Any = None, own: Any = None, names: Any = (), level: int = 0) -> Any:
    if name == _PACKAGE:
        return SimpleNamespace(**{sibling: _load(sibling) for sibling in names})
    return __import__(name, scope, own, names, level)


Event = _load("event_pb2").Event
SessionLog = _load("event_pb2").SessionLog
Summary = _load("summary_pb2").Summary
GraphDef = _load("graph_pb2").GraphDef
HParamsData = _load("plugin_hparams_pb2").HParamsPluginData
PRCurveData = _load("plugin_pr_curve_pb2").PrCurvePluginData


def as_text(text: str) -> str:
    """Escape lone surrogates, which protobuf rejects and a name made from a path may contain."""
    return text.encode(errors="backslashreplace").decode()
