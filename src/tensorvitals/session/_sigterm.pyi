def take(pipe: int, /) -> None:
    """At SIGTERM, write a byte to `pipe` and then call the handler that is installed now."""

def let_go() -> None:
    """Make SIGTERM kill again, unless another handler has taken it since."""

def would_kill() -> bool:
    """Whether nobody handles SIGTERM. `signal.getsignal` does not know of C libraries' handlers."""
