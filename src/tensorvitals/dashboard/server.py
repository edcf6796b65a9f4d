"""Listens on loopback, and serves one folder of runs."""

import errno
import os
import re
import secrets
import socket
from collections.abc import Collection
from pathlib import Path

import uvicorn

from tensorvitals.analysis.importers.mlflow_stores import is_database
from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.dashboard.app import create_app

FIRST_PORT = 6116
_PORTS_TO_TRY = 100


class Server:
    """The HTTP server. It listens once constructed, so its URL can be opened before `serve`."""

    def __init__(
        self,
        folder: Path,
        port: int | None = None,
        base_path: str = "",
        hosts: Collection[str] = (),
    ) -> None:
        if not re.fullmatch(r"[\w/.@~%-]*", base_path):
            raise UsageError(f"The base path is a URL's, such as /proxy/6116, not {base_path!r}.")
        folder = folder.expanduser()
        token = secrets.token_urlsafe(24)
        if not os.access(folder.parent if is_database(folder.parent) else folder, os.R_OK):
            raise ReadError(
                f"{folder} does not exist, or may not be read. Give the path of a folder of runs."
            )
        base_path = f"/{base_path.strip('/')}".rstrip("/")
        app = create_app(folder, token, hosts, base_path)
        self._socket = _listen(port)
        self.folder = folder.resolve()
        self.port = int(self._socket.getsockname()[1])
        self.path = f"{base_path}/?token={token}"
        self.url = f"http://127.0.0.1:{self.port}{self.path}"
        # The access log would hold the token.
        options = {"log_config": None, "log_level": "error", "access_log": False}
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(app, lifespan="off", ws="none", timeout_graceful_shutdown=1, **options)  # type: ignore[arg-type]
        )

    def serve(self) -> None:
        """Serve requests until `stop` is called."""
        with self._socket:
            self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def _listen(port: int | None) -> socket.socket:
    ports = [*range(FIRST_PORT, FIRST_PORT + _PORTS_TO_TRY), 0] if port is None else [port]
    for one in ports:
        try:
            return socket.create_server(("127.0.0.1", one))
        except OSError as error:
            if port is not None or error.errno != errno.EADDRINUSE:
                reason = os.strerror(error.errno or 0)
                raise UsageError(f"Cannot listen on port {one}: {reason}. Try another.") from error
    raise UsageError("No port is free.")
