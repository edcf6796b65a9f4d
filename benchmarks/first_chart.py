"""From starting a server's process to a chart of a million-point series in Chromium.

The browser is already running, with an empty cache. It opens the page once the port answers.
TensorBoard has its defaults, which include its Rust data server where that is installed.
A first round is not timed. It gives both tools compiled bytecode, as pip would have.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

POINTS, SPIKE_STEP, SPIKE = 1_000_000, 654_321, 50.0
LIMIT = 3
OURS, OURS_ON_EVENTS, TENSORBOARD = "tensorvitals", "tensorvitals, on the event file", "TensorBoard"

_PATIENCE_S = 60
_RELOAD_S = 0.5
# No name resolves but loopback, so neither page can reach anything outside.
_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_OUR_LINE = "() => document.querySelector('.curve-line')?.getAttribute('d')"
_ITS_CHART = "scalar-card line-chart"


class Timing(NamedTuple):
    first: float  # seconds to a chart with any data
    whole: float  # to one that reaches the last step
    has_spike: bool


def measure(rounds: int = 3) -> dict[str, list[Timing]]:
    from playwright.sync_api import sync_playwright

    names = [os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"]
    chromium = next(filter(None, map(shutil.which, names)), None)
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        run, events = _write(Path(name))
        browser = playwright.chromium.launch(executable_path=chromium, args=_ARGUMENTS)
        cases = {
            OURS: (_ours, run),
            OURS_ON_EVENTS: (_ours, events),
            TENSORBOARD: (_tensorboard, events),
        }
        timings: dict[str, list[Timing]] = {case: [] for case in cases}
        for _ in range(1 + rounds):
            for case, (time_it, folder) in cases.items():
                with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
                    timings[case].append(time_it(context.new_page(), folder))
        return {case: taken[1:] for case, taken in timings.items()}


def _write(folder: Path) -> tuple[Path, Path]:
    import tensorvitals as vitals

    values = np.linspace(3, 1, POINTS) + np.random.default_rng(0).random(POINTS) / 10
    values[SPIKE_STEP] = SPIKE
    with vitals.start(dir=folder / "runs", rules=(), system=False) as run:
        for value in values.tolist():
            run.log(loss=value)
    export = ["export", str(run.path), "--format", "tensorboard", "-o", str(folder / "events")]
    subprocess.run([sys.executable, "-m", "tensorvitals", *export], check=True, capture_output=True)
    return folder / "runs", folder / "events"


def _ours(page: Any, folder: Path) -> Timing:
    began = time.perf_counter()
    with _server(folder.parent, "tensorvitals", "ui", str(folder)) as (process, _):
        url = next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
        page.goto(f"{url}#view=metrics", wait_until="commit")
        line = page.wait_for_function(_OUR_LINE, timeout=_PATIENCE_S * 1000)
        _painted(page)
        seconds = time.perf_counter() - began
        x, down = np.array(re.findall(r"(-?[\d.]+) (-?[\d.]+)", line.json_value()), float).T
        page.locator(".curve-area").press("End")
        if f"step {POINTS - 1:,}" not in page.locator(".curve-readout").inner_text():
            raise RuntimeError("the first chart does not reach the last step")
    # The top of the line is at the spike's step, and far above the rest.
    is_there = abs(x[down.argmin()] / x[-1] - SPIKE_STEP / POINTS) < 1e-4
    return Timing(seconds, seconds, bool(is_there and np.sort(down)[1] > 0.9 * down.max()))


def _tensorboard(page: Any, folder: Path) -> Timing:
    """It shows what it has read so far, and by itself looks again only every 30 s, if at all.

    So while what it has read is not all, its reload button is pressed twice a second.
    """
    answers: list[Any] = []
    page.on("requestfinished", lambda sent: "/timeSeries" in sent.url and answers.append(sent))
    listings: list[Any] = []
    page.on(
        "requestfinished", lambda sent: "/plugins_listing" in sent.url and listings.append(sent)
    )
    began, first = time.perf_counter(), None
    with _server(
        folder.parent, "tensorboard.main", "--logdir", str(folder), "--host", "127.0.0.1"
    ) as (_, port):
        page.goto(f"http://127.0.0.1:{port}/", wait_until="commit")
        pressed = time.perf_counter()
        while (now := time.perf_counter()) < began + _PATIENCE_S:
            if (points := _its_points(answers)) and page.locator(_ITS_CHART).count():
                _painted(page)
                seconds = time.perf_counter() - began
                first = first or seconds
                if points[-1]["step"] == POINTS - 1:
                    return Timing(first, seconds, any(p["value"] == SPIKE for p in points))
            if now > pressed + _RELOAD_S and (points or _has_found_nothing(listings)):
                page.evaluate("document.querySelector('.reload-button')?.click()")
                pressed = time.perf_counter()
            page.wait_for_timeout(20)
    raise RuntimeError(f"TensorBoard drew no whole chart in {_PATIENCE_S} s")


def _its_points(requests: list[Any]) -> list[dict[str, float]]:
    """Its chart is a canvas, so the points are taken from the answer that it was drawn from."""
    for request in reversed(requests):
        for answer in request.response().json():
            if answer["tag"] == "loss":
                return next(iter(answer.get("runToSeries", {}).values()), [])
    return []


def _has_found_nothing(listings: list[Any]) -> bool:
    return bool(listings) and not listings[-1].response().json()["timeseries"]["enabled"]


def _painted(page: Any) -> None:
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")


@contextmanager
def _server(scratch: Path, module: str, *arguments: str) -> Iterator[tuple[Any, int]]:
    """Yield the process and its port, once that answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-u", "-m", module, *arguments, "--port", str(port)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    caching = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    with subprocess.Popen(
        command, env=os.environ | caching, start_new_session=True, **pipes
    ) as process:
        try:
            while not _answers(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(command)} ended with {process.returncode}")
                time.sleep(0.01)
            yield process, port
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # with TensorBoard's data server


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
