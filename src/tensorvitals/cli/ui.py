import gc
import getpass
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tensorvitals.cli import output
from tensorvitals.cli.output import plain


def ui(
    path: Annotated[
        Path, typer.Argument(help="A run, a log, a folder of them, or - for a pipe.")
    ] = Path("vitals"),
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help="The port to listen on. By default 6116, or the next free one."
        ),
    ] = None,
    base_path: Annotated[
        str,
        typer.Option(help="The URL path that a proxy serves the page under, such as /proxy/6116."),
    ] = "",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(help="A proxy's host name, to accept besides localhost. Repeatable."),
    ] = None,
) -> None:
    """Serve the dashboard to this machine.

    Shows live and finished runs in a browser. The server only reads, listens on 127.0.0.1, and
    needs the token in the printed URL, which is new at each start. It also prints the ssh -L
    command for reaching it from another machine.

    \b
    Example:
      tensorvitals ui vitals --port 8000
    """
    gc.set_threshold(50_000)  # garbage collection during imports takes a tenth of the startup time
    from tensorvitals.analysis import standard_input
    from tensorvitals.dashboard.server import Server

    if path == standard_input.PATH:
        path = standard_input.follow()
    server = Server(path, port, base_path, allow_host or ())
    tunnel = f"ssh -L {server.port}:127.0.0.1:{server.port} {_user()}@{socket.gethostname()}"
    output.print_lines(
        [
            plain(f"Serving {server.folder} until Ctrl-C. Open"),
            plain(f"  {server.url}", "bold"),
            plain(f"From another machine, first run: {tunnel}", "dim"),
        ]
    )
    with suppress(KeyboardInterrupt):
        server.serve()


def _user() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # a container's user may have no name
        return str(os.getuid())
