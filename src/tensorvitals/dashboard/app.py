"""Maps URLs to the page's files and to the routes in `api`."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from tensorvitals.dashboard import assets
from tensorvitals.dashboard.auth import AuthMiddleware

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def create_app(folder: Path, token: str, hosts: Collection[str], base_path: str) -> ASGIApp:
    found = (path for path in assets.STATIC.rglob("*") if path.suffix in _TYPES)
    files = {path.relative_to(assets.STATIC).as_posix(): path for path in found}
    # The browser loads the page while NumPy and Arrow are being imported.
    loader = ThreadPoolExecutor(1)
    dispatcher = loader.submit(_load_dispatcher, folder)
    loader.shutdown(wait=False)

    async def page(request: Request) -> Response:
        return Response(assets.text(assets.STATIC / "index.html"), media_type="text/html")

    # Starlette's `StaticFiles` is slower: it switches to a thread several times for each file.
    async def static(request: Request) -> Response:
        if (path := files.get(request.path_params["name"])) is None:
            return PlainTextResponse("There is no such file.", 404)
        return Response(assets.text(path), media_type=_TYPES[path.suffix])

    routes = [
        Route("/", page),
        Route("/api/{route:path}", lambda request: dispatcher.result()(request)),
        Route("/static/{name:path}", static),
    ]
    return AuthMiddleware(Router(routes, redirect_slashes=False), token, hosts, base_path)


def _load_dispatcher(folder: Path) -> Callable[[Request], Response]:
    from tensorvitals.dashboard.dispatch import ApiDispatcher

    return ApiDispatcher(folder)
