"""The API routes, one module for each view of the dashboard.

A module has `ROUTES`, which maps paths under /api/ to functions of an `ApiRequest`. Each path
begins with the module's name. If the view is part of the HTML report, the module also has
`offline`, which lists the requests whose responses are embedded in that file.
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
    """Import a view's module on first use, so that the first chart waits for no other view."""
    return importlib.import_module(f"{__name__}.{name}")


def route(path: str) -> Route | None:
    name = path.partition("/")[0]
    return module(name).ROUTES.get(path) if name in MODULES else None


def all_routes() -> dict[str, Route]:
    return {path: route for name in MODULES for path, route in module(name).ROUTES.items()}
