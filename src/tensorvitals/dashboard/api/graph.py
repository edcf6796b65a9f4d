"""The model's module tree, and the module that the alarm points at."""

from tensorvitals.analysis.graph.tree import outline
from tensorvitals.dashboard.request import ApiRequest, Route


def parts(request: ApiRequest) -> dict[str, object]:
    reader = request.reader()
    saved = sorted({tensor.name for tensor in reader.tensors()})
    return {**vars(outline(reader)), "saved": saved, "imported": bool(reader.imported_from)}


ROUTES: dict[str, Route] = {"graph/parts": parts}
