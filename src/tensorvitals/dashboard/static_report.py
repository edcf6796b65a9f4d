"""Builds the HTML report: the dashboard's code and its API responses, in one file."""

import base64
import hashlib
import html
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorvitals.analysis.open_path import open_reader
from tensorvitals.core.errors import Error
from tensorvitals.core.records import PRIVATE_MEDIA_KINDS
from tensorvitals.core.utils import strict_json
from tensorvitals.dashboard import api, assets
from tensorvitals.dashboard.api import overview
from tensorvitals.dashboard.request import ApiRequest, OfflineRequest
from tensorvitals.dashboard.run_registry import RunRegistry
from tensorvitals.store import RunSource

_IMPORT = re.compile(r'\b(from |import |import\()"(\.[^"]+\.js)"')
# Every script is a data: URL, so even a lapse in escaping could not run one that is written inline.
_POLICY = (
    "default-src 'none'; script-src data: '{}'; style-src 'unsafe-inline'; img-src data: blob:"
)


class _SingleRunRegistry(RunRegistry):
    """Serves one run. The user chose it by path, so its links may lead anywhere."""

    def __init__(self, reader: RunSource, progress: str | None) -> None:
        super().__init__(reader.path)
        self.progress = progress
        self._reader = reader

    def stamp(self, name: str) -> str:
        return ""

    def open(self, name: str) -> RunSource:
        return self._reader


def holds_training_data(reader: RunSource) -> bool:
    """Return whether the page of a run may show logged images, text, embeddings or tensors."""
    return any(item.kind in PRIVATE_MEDIA_KINDS for item in reader.media())


def render(path: Path | RunSource, progress: str | None = None) -> str:
    """Return a run's overview, layer map and metrics as HTML that needs no other file."""
    reader = open_reader(path, warn=False)
    name = str(reader.manifest()["name"])
    answers = strict_json.dumps(list(_answers(reader, name, progress))).replace("<", "\\u003c")
    imports = strict_json.dumps({"imports": dict(_modules())})
    digest = base64.b64encode(hashlib.sha256(imports.encode()).digest()).decode()
    start = 'globalThis.ANSWERS = JSON.parse(document.getElementById("answers").textContent);'
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="content-security-policy" content="{_POLICY.format(f"sha256-{digest}")}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(name)} · tensorvitals</title>
<link rel="icon" href="{_data_url(assets.text(assets.STATIC / "icon.svg"), "image/svg+xml")}">
<style>{assets.text(assets.STATIC / "style.css")}</style>
<script type="application/json" id="answers">{answers}</script>
<script type="importmap">{imports}</script>
<script src="{_data_url(start)}"></script>
<script type="module" src="{_data_url('import "app.js";')}"></script>
</head>
<body><noscript>This report needs JavaScript.</noscript></body>
</html>
"""


def _answers(reader: RunSource, name: str, progress: str | None) -> Iterator[dict[str, Any]]:
    registry = _SingleRunRegistry(reader, progress)
    yield {"route": "runs/names", "asked": {}, "answer": {"names": [name]}}
    last: list[OfflineRequest] = [("runs/pulse", {})]  # reports damage that the others found
    listed = (one for name in api.OFFLINE for one in api.module(name).offline(reader))
    evidence = overview.offline_evidence(ApiRequest(registry, [("run", name)]))
    for route, parameters in [*listed, *evidence, *last]:
        asked = {key: str(value) for key, value in parameters.items() if value is not None}
        try:
            answer = api.all_routes()[route](ApiRequest(registry, [("run", name), *asked.items()]))
        except Error as error:
            yield {"route": route, "asked": asked, "error": str(error)}
        else:
            yield {"route": route, "asked": asked, "answer": answer}


def _modules() -> Iterator[tuple[str, str]]:
    """Yield each JavaScript module as a data: URL, which has no folder for relative imports."""
    for path in sorted(assets.STATIC.rglob("*.js")):
        name = path.relative_to(assets.STATIC).as_posix()

        def absolute(match: re.Match[str], folder: str = posixpath.dirname(name)) -> str:
            return f'{match[1]}"{posixpath.normpath(posixpath.join(folder, match[2]))}"'

        yield name, _data_url(_IMPORT.sub(absolute, assets.text(path)))


def _data_url(text: str, media_type: str = "text/javascript") -> str:
    return f"data:{media_type};charset=utf-8;base64,{base64.b64encode(text.encode()).decode()}"
