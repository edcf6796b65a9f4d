"""The server's half of each view.

A module has `ROUTES`, from a path under /api/ to a function of a `Question`. If its view belongs in
the HTML report, it also has `offline`, which lists the questions to be answered in that file.
"""

from tensorvitals.dashboard.api import (
    compare,
    graph,
    layers,
    media,
    metrics,
    overview,
    runs,
    tensors,
)
from tensorvitals.dashboard.questions import Route

ROUTES: dict[str, Route] = {
    path: route
    for module in (runs, overview, layers, metrics, media, tensors, graph, compare)
    for path, route in module.ROUTES.items()
}
OFFLINE = (overview.offline, layers.offline, metrics.offline, media.offline)
