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
    path: Annotated[Path, typer.Argument(help="A folder of runs or logs, or one.")] = Path(
        "vitals"
    ),
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="By default 6116, or the next that is free."),
    ] = None,
    base_path: Annotated[
        str, typer.Option(help="The path that a proxy serves it under, such as /proxy/6116.")
    ] = "",
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A proxy's host name, to answer besides localhost.")
    ] = None,
) -> None:
    """Serve the dashboard to this machine."""
    gc.set_threshold(50_000)  # looking for cycles among imports takes a tenth of the start
    from tensorvitals.dashboard.server import Server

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
