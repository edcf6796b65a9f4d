"""Turns a request under /api/ into a response."""

import logging
from pathlib import Path
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from tensorvitals.core.errors import Error, UsageError
from tensorvitals.core.secrets.redact import redact_text
from tensorvitals.core.utils import strict_json
from tensorvitals.dashboard import api
from tensorvitals.dashboard.request import ApiRequest, File
from tensorvitals.dashboard.run_registry import RunRegistry, UnknownRunError


class ApiDispatcher:
    """Calls a request's route, and converts its result or error to an HTTP response."""

    def __init__(self, folder: Path) -> None:
        self._registry = RunRegistry(folder)

    def __call__(self, request: Request) -> Response:
        if (route := api.route(request.path_params["route"])) is None:
            return _error("There is no such route.", 404)
        try:
            result = ApiRequest(self._registry, request.query_params.multi_items()).answer(route)
        except (Error, OSError) as error:
            return _error(str(error), _status_of(error))
        except Exception as error:
            logging.getLogger(__name__).exception("tensorvitals: %s failed", request.url.path)
            return _error(f"The server failed: {error!r}. See its terminal for details.", 500)
        return _file(result) if isinstance(result, File) else _json(result)


def _status_of(error: Exception) -> int:
    if isinstance(error, UnknownRunError):
        return 404
    return 400 if isinstance(error, UsageError) else 422


def _error(text: str, status: int) -> Response:
    return _json({"error": redact_text(text)}, status)


def _json(value: object, status: int = 200) -> Response:
    return Response(strict_json.dumps(value), status, media_type="application/json")


def _file(file: File) -> Response:
    headers = {}
    if file.name is not None:
        name = quote(file.name, safe="", errors="replace")
        headers["content-disposition"] = f"attachment; filename*=UTF-8''{name}"
    return Response(file.content, headers=headers, media_type=file.media_type)
