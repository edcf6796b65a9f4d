"""`Popen` and `run` for a Python command, in a process that has imported torch already.

Importing torch takes seconds, so a server does it once, and forks for each command. The process is
a child of the caller, with its own folder, environment, streams, signals, exit handlers and exit
status. It imports tensorvitals by itself. Use `subprocess` to test start-up, imports or memory use.
"""

import atexit
import contextlib
import ctypes
import functools
import importlib
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import types
import warnings
from pathlib import Path

from heap_tuning import freeze_heap, use_huge_pages

_PR_SET_CHILD_SUBREAPER = 36


class _ForkedPopen(subprocess.Popen):
    """Takes `[sys.executable, "-W", filter, ...]`, then `-c`, `-m` or a script, and arguments."""

    preloaded = ()  # more modules for the server to import

    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
        assert (args[0], preexec_fn, pass_fds) == (sys.executable, None, ())
        pipes = rest[3:9]
        ends = (pipes[0], pipes[3], pipes[5])
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        request = {
            "arguments": list(map(os.fspath, args[1:])),
            "folder": str(Path(cwd or "").absolute()),
            "environment": dict(os.environ if env is None else env),
        }
        server = _server(self.preloaded)
        with _adopting_orphans():
            socket.send_fds(server, [json.dumps(request).encode()], streams)
            self.pid = int(server.recv(32))
        # If it were not our child, `wait` would make up a status of 0. This raises.
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        self._child_created = True
        self._close_pipe_fds(*pipes)


Popen = _ForkedPopen if sys.platform == "linux" else subprocess.Popen


def run(command, *, input=None, timeout=300, preloaded=(), **options):
    """Run a command to its end, and capture its output as text.

    The `preloaded` modules are imported beside torch, once for all commands that name the same.
    """
    popen = type("Popen", (Popen,), {"preloaded": preloaded})
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with popen(command, text=True, **pipes, **options) as process:
        try:
            output = process.communicate(input, timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, *output)


def output_of(command, **options):
    """Run a command that must succeed, and return what it printed."""
    process = run(command, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


@functools.cache
def _server(preloaded):
    """Start the server, which ends when the returned socket is closed."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, __file__, *preloaded]
        server = subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL, cwd="/")
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


@contextlib.contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) == 0
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def _serve():
    """Fork an orphan for each request. Only these return, with the request and their streams."""
    with socket.socket(fileno=os.dup(0)) as client:
        while True:
            request, streams, _, _ = socket.recv_fds(client, 2**20, 3)
            if not request:
                os._exit(0)
            pid_reader, pid_writer = os.pipe()
            if not (parent := os.fork()):
                if pid := os.fork():
                    os.write(pid_writer, b"%d" % pid)
                    os._exit(0)
                os.close(pid_reader)
                os.close(pid_writer)
                return json.loads(request), streams
            os.waitpid(parent, 0)
            pid = os.read(pid_reader, 32)
            for descriptor in (*streams, pid_reader, pid_writer):
                os.close(descriptor)
            client.send(pid)


def _enter(folder, environment, streams):
    """Give this process what a new interpreter would have of its own."""
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdout.reconfigure(write_through=bool(environment.get("PYTHONUNBUFFERED")))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.path[1:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    np.random.seed()
    torch.default_generator.seed()
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))


def _execute(first, *arguments):
    """Do what `python` does with these arguments."""
    if first == "-W":
        warnings.filterwarnings(*arguments[0].split(":"))
        _execute(*arguments[1:])
    elif first == "-m":
        sys.argv = list(arguments)
        sys.path[0] = str(Path.cwd())
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        main = types.ModuleType("__main__")
        if first == "-c":
            sys.argv = [first, *arguments[1:]]
            sys.path[0] = ""
            code = compile(arguments[0], "<string>", "exec")
        else:
            sys.argv = [first, *arguments]
            script = Path(first).absolute()
            main.__file__ = str(script)
            sys.path[0] = str(script.parent)
            code = compile(script.read_bytes(), script, "exec")
        sys.modules["__main__"] = main
        exec(code, vars(main))


if __name__ == "__main__":
    import numpy as np
    import torch
    import torch._dynamo  # which every optimizer imports

    preloaded = sys.argv[1:]
    for name in preloaded:
        importlib.import_module(name)
    if preloaded:
        freeze_heap()
    else:
        use_huge_pages()
    request, streams = _serve()
    _enter(request["folder"], request["environment"], streams)
    _execute(*request["arguments"])
    if preloaded:  # freeing all those modules would take a second
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)
