"""Authenticates requests. On a shared machine, other users can reach loopback too."""

import hmac
from collections.abc import Collection

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
STATIC = "/static/"  # needs no token, since it is the package's code and has no user data

_HEADERS = {
    # The charts write style attributes.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data: blob:; connect-src 'self'; base-uri 'none'; form-action 'none'"
    ),
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class AuthMiddleware:
    """Requires an allowed Host header and the token in the URL, and adds security headers.

    The token is not a cookie, because a browser would send that to every other port of the host.
    """

    def __init__(self, app: ASGIApp, token: str, hosts: Collection[str], base_path: str) -> None:
        self._app = app
        self._token = token.encode()
        self._base_path = base_path
        self._hosts = {*LOOPBACK, *(_without_port(host) for host in hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        # Some proxies take the base path off, and some leave it on.
        if self._base_path and scope["path"].startswith(self._base_path + "/"):
            scope = {**scope, "path": scope["path"].removeprefix(self._base_path)}
        answer = self._refusal(HTTPConnection(scope)) or self._app
        await answer(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        if _without_port(request.headers.get("host", "")) not in self._hosts:
            return PlainTextResponse(
                "This host name is not served. Behind a proxy, start the dashboard with "
                "--allow-host NAME.",
                status_code=403,
            )
        given = request.query_params.get("token", "").encode(errors="replace")
        if request.scope["path"].startswith(STATIC) or hmac.compare_digest(given, self._token):
            return None
        return PlainTextResponse(
            "The token is missing or wrong. Open the whole URL that `tensorvitals ui` printed.",
            status_code=403,
        )


def _without_port(host: str) -> str:
    """Strip the port from a Host header, since `ssh -L` may forward the page to any port."""
    name, _, port = host.lower().rpartition(":")
    return name if name and port.isdigit() else host.lower()
