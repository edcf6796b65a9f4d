"""The dashboard inside a notebook, served by a thread of the kernel."""

import html
import os
import threading
from collections.abc import Iterable
from pathlib import Path

from tensorvitals.core.errors import UsageError
from tensorvitals.dashboard.server import Server


class Dashboard:
    """A running dashboard, which `vitals.ui` returns. A notebook shows it in a frame."""

    def __init__(self, server: Server, height: int) -> None:
        self._server = server
        self._height = height
        self._thread = threading.Thread(target=server.serve, name="tensorvitals-ui", daemon=True)
        self._thread.start()

    @property
    def url(self) -> str:
        """The address to open in a browser, including the access token."""
        return self._server.url

    def close(self) -> None:
        """Stop the server, and wait until it has stopped."""
        self._server.stop()
        self._thread.join()

    def __repr__(self) -> str:
        return f"<tensorvitals dashboard at {self.url}>"

    def _repr_html_(self) -> str:
        # Under a base path, the notebook's own server is the proxy.
        source = self.url if self._server.path.startswith("/?") else self._server.path
        style = f"width:100%;height:{self._height}px;border:0"
        return f'<iframe title="tensorvitals" src="{html.escape(source)}" style="{style}"></iframe>'


def ui(
    path: str | os.PathLike[str] = "vitals",
    *,
    port: int | None = None,
    base_path: str = "",
    allow_host: str | Iterable[str] = (),
    height: int = 720,
) -> Dashboard:
    """Serve the dashboard from a background thread, as `tensorvitals ui` does.

    The server only reads, listens on 127.0.0.1, and requires the random token in its URL.

    Args:
        path: A run folder, another tool's log, or a folder of those.
        port: The port. None takes the first free one from 6116, and 0 any free one.
        base_path: The URL prefix under which a proxy serves the page, such as "/proxy/6116".
        allow_host: Host names to accept besides localhost, such as a proxy's.
        height: The height of the notebook's frame, in pixels.

    Returns:
        The running dashboard. A notebook displays it; elsewhere, open its `url`. Call its `close()`
            to stop the server.

    Raises:
        vitals.Error: The path cannot be read, the port is in use, or an argument is invalid.

    Example:
        ```python
        dashboard = vitals.ui("vitals")
        print(dashboard.url)
        dashboard.close()
        ```
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must be a folder of runs, such as `run.path`, not {path!r}.")
    if port is not None and not (isinstance(port, int) and 0 <= port < 2**16):
        raise UsageError(f"port takes a number from 0 to 65535, but got {port!r}.")
    if not isinstance(height, int) or height < 1:
        raise UsageError(f"height takes a number of pixels, but got {height!r}.")
    hosts = [allow_host] if isinstance(allow_host, str) else list(allow_host)
    return Dashboard(Server(Path(path), port, base_path, hosts), height)
