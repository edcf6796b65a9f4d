"""Runs a code block of the docs, offline."""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import doc_prelude as prelude
import duckdb
import torch

import tensorvitals as vitals
from tensorvitals.core.utils.console import VitalsWarning

PRELOADED = ["torch._dynamo", "tensorvitals.session.api", "tensorvitals.capture.watcher"]
LOCAL_PROGRAMS = ("tensorvitals", "jq", "python", "torchrun")
NEEDS_A_JOB = re.compile(r"tensorvitals dump|--request")
EXITS_WITH_1 = re.compile(r"tensorvitals (check|diff)")
ENVIRONMENT = {
    "PATH": os.pathsep.join(["bin", str(Path(sys.executable).parent), os.environ["PATH"]]),
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    # torchrun's options, so that it takes a free port on the loopback.
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_ENDPOINT": "127.0.0.1:0",
    "PET_LOCAL_ADDR": "127.0.0.1",
}


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str

    def has_any(self, texts):
        return any(text in self.code for text in texts)

    def compiled(self):
        code = re.sub(r"(?m)^( +)\.\.\.$", r"\1loss = train(model, optimizer, loader)", self.code)
        return compile("\n" * self.line + code, self.page, "exec")

    def commands(self):
        """Return each command, with the output that the docs show for it."""
        if self.language == "console":
            return re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", self.code)
        return [(line, "") for line in self.code.replace("\\\n", "").splitlines() if line]


def in_a_new_process(folder, function, *arguments):
    """Call the function in a new process, since examples leave runs and process groups open.

    A fork server imports torch once for all of them.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(offline, folder, function, *arguments).result()


def offline(folder, function, *arguments):
    def refuse_the_network(event, details):
        if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
            address = details if event == "socket.getaddrinfo" else details[1]
            if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "localhost"):
                refused.append(address)
                raise OSError("these tests are offline")

    refused = []
    sys.addaudithook(refuse_the_network)
    os.chdir(folder)
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    with warnings.catch_warnings(record=True) as caught:
        try:
            function(*arguments)
        finally:
            while run := vitals.current():
                run.close()
    warned = [str(one.message) for one in caught if issubclass(one.category, VitalsWarning)]
    assert not warned, warned
    assert not refused, refused


def run_python(block):
    given = prelude.prelude_for(block.code)

    class Names(dict):
        def __missing__(self, name):
            if name not in dir(given):
                raise KeyError(name)
            return getattr(given, name)

    exec(block.compiled(), Names(__name__="__main__"))


def run_sql(block):
    duckdb.connect(config={"autoinstall_known_extensions": False}).execute(block.code).fetchall()


def read_toml(block):
    if block.code.startswith("[tool.tensorvitals]"):
        Path("pyproject.toml").write_text(block.code)
        with vitals.start(dir="runs") as run:
            for step in range(50):
                run.log(loss=1 / (step + 1))
        subprocess.run([sys.executable, "-m", "tensorvitals", "check"], check=True)
        return
    Path("watchpoints.toml").write_text(block.code)
    assert len(vitals.rules.from_toml("watchpoints.toml")) == block.code.count("[[watchpoint]]")


def run_commands(block, needs_prelude=True):
    given = prelude.prelude_for(block.code) if needs_prelude else None
    job = given.run if NEEDS_A_JOB.search(block.code) else None
    for command, shown in block.commands():
        assert command.split()[0] in LOCAL_PROGRAMS, f"Can this reach the network? {command}"
        with tempfile.TemporaryFile("w+") as output:
            shell = ["bash", "-o", "pipefail", "-c", command]
            process = subprocess.Popen(shell, stdin=subprocess.PIPE, stdout=output, stderr=output)
            process.stdin.write(b"continue\n")  # for a debugger
            process.stdin.close()
            while job and process.poll() is None:
                prelude.train(given.model, given.optimizer, prelude.batches(1))
            status = process.wait()
            output.seek(0)
            printed = output.read()
        complaint = f"{command}\nexited with {status}, and printed:\n{printed}"
        assert status in (0, 1 if EXITS_WITH_1.match(command) else 0), complaint
        assert printed.strip(), complaint
        assert shown in printed, complaint
        assert "Traceback" not in printed, complaint


def follow_tutorial(script, blocks):
    """Run the tutorial's commands, apply its edits, and compare its excerpts with the script."""
    for block in blocks:
        source = script.read_text()
        if block.language == "python":
            excerpt = textwrap.indent(re.sub(r"  # .*", "", block.code), "    ")
            assert excerpt in source
        elif block.language == "diff":
            old, new = (line[1:] for line in block.code.splitlines())
            assert old in source
            script.write_text(source.replace(old, new))
        else:
            run_commands(block, needs_prelude=False)


RUNNERS = {
    "console": run_commands,
    "python": run_python,
    "sh": run_commands,
    "sql": run_sql,
    "toml": read_toml,
}
