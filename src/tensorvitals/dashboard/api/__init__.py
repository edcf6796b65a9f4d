"""The server's half of each view.

A module has `ROUTES`, from paths under /api/ that begin with its name to functions of a `Question`.
If its view belongs in the HTML report, it also has `offline`, which lists the questions to be
answered in that file.
"""

import importlib
from types import ModuleType

from tensorvitals.dashboard.request import Route

MODULES = (
    "compare",
    "graph",
    "layers",
    "media",
    "metrics",
    "overview",
    "profile",
    "runs",
    "samples",
    "tensors",
)
OFFLINE = ("overview", "layers", "metrics", "media")


def module(name: str) -> ModuleType:
    """Each is imported when it is first asked, so that the first chart waits for no other view."""
    return importlib.import_module(f"{__name__}.{name}")


def route(path: str) -> Route | None:
    name = path.partition("/")[0]
    return module(name).ROUTES.get(path) if name in MODULES else None


def all_routes() -> dict[str, Route]:
    return {path: route for name in MODULES for path, route in module(name).ROUTES.items()}
