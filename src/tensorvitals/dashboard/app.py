"""Maps URLs to the page's files and to the routes in `api`."""

import logging
import mimetypes
from collections.abc import Collection
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from tensorvitals import strict_json
from tensorvitals.dashboard import api, assets
from tensorvitals.dashboard.guard import Guard
from tensorvitals.dashboard.library import Library, UnknownRunError
from tensorvitals.dashboard.questions import File, Question
from tensorvitals.errors import Error, UsageError

_FRESH = {"cache-control": "no-store"}


def create_app(library: Library, token: str, hosts: Collection[str], base_path: str) -> ASGIApp:
    # Windows may have another type on record, with which a browser refuses a module.
    mimetypes.add_type("text/javascript", ".js")
    plotly_js = assets.plotly_js()

    def answer(request: Request) -> Response:
        if (route := api.ROUTES.get(request.path_params["route"])) is None:
            return _json({"error": "There is no such route."}, 404)
        try:
            result = route(Question(library, request.query_params.multi_items()))
        except (Error, OSError) as error:
            return _json({"error": str(error)}, _status_of(error))
        except Exception as error:
            logging.getLogger(__name__).exception("tensorvitals: %s failed", request.url.path)
            return _json({"error": f"The server failed: {error!r}. Its terminal has more."}, 500)
        return _file(result) if isinstance(result, File) else _json(result)

    files = {
        path.relative_to(assets.STATIC).as_posix(): path for path in assets.STATIC.rglob("*.*")
    }

    # `StaticFiles` goes to a thread several times for each, and the page has some sixty.
    async def static(request: Request) -> Response:
        if (path := files.get(request.path_params["name"])) is None:
            return _json({"error": "There is no such file."}, 404)
        return Response(path.read_bytes(), 200, _FRESH, mimetypes.guess_type(path)[0])

    routes = [
        Route("/", lambda _: FileResponse(assets.STATIC / "index.html", headers=_FRESH)),
        Route("/api/{route:path}", answer),
        Route("/static/plotly.min.js", lambda _: FileResponse(plotly_js)),
        Route("/static/{name:path}", static),
    ]
    return Guard(Starlette(routes=routes), token, hosts, base_path)


def _status_of(error: Exception) -> int:
    if isinstance(error, UnknownRunError):
        return 404
    return 400 if isinstance(error, UsageError) else 422


def _json(value: object, status: int = 200) -> Response:
    return Response(strict_json.dumps(value), status, _FRESH, "application/json")


def _file(file: File) -> Response:
    headers = dict(_FRESH)
    if file.name is not None:
        name = quote(file.name, safe="", errors="replace")
        headers["content-disposition"] = f"attachment; filename*=UTF-8''{name}"
    return Response(file.content, headers=headers, media_type=file.media_type)
