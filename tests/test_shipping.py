"""What is committed, built and installed as a user would, in an environment with no dev tool."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import urllib.request
import venv
import zipfile
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
STATIC = "src/tensorvitals/dashboard/static/"
NO_COMPILER = {"CC": "no-such-compiler", "LDSHARED": "no-such-compiler"}
NO_KERNEL = "the native kernel is not available"
NOT_INHERITED = ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "TENSORVITALS_REQUIRE_KERNEL")

IMPORT_EVERY_MODULE = """
import importlib, pathlib, tensorvitals
home = pathlib.Path(tensorvitals.__file__).parent
for file in home.rglob("[!_]*.py"):
    try:
        importlib.import_module(".".join(file.relative_to(home.parent).with_suffix("").parts))
    except (ImportError, tensorvitals.Error):
        print(file.relative_to(home))
"""


def call(*command, cwd, **variables):
    process = subprocess.run(
        command, cwd=cwd, env=environ(**variables), capture_output=True, text=True, timeout=900
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def environ(**variables):
    return {key: value for key, value in os.environ.items() if key not in NOT_INHERITED} | variables


class Environment:
    def __init__(self, home):
        venv.create(home, with_pip=True)
        self.home, self.python, self.command = home, home / "bin/python", home / "bin/tensorvitals"

    def pip(self, *arguments, **variables):
        return call(self.python, "-m", "pip", *arguments, cwd=self.home, **variables)

    def install(self, source, **variables):
        self.pip("uninstall", "--yes", "tensorvitals")
        # The cache would keep a wheel from another case.
        self.pip("install", "--no-cache-dir", source, **variables)

    def short_demo(self, folder):
        """Return what it said. Every batch of this text has the empty line that brings a NaN."""
        folder.mkdir(exist_ok=True)
        (folder / "text").write_text("\n\n".join(f"Line {number}." for number in range(80)))
        return call(self.command, "demo", "--text", "text", "--steps", "10", cwd=folder).stderr

    @contextmanager
    def dashboard(self, folder):
        """Yield a function from a path to what is served there."""
        command = [self.command, "ui", "--port", "0"]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with subprocess.Popen(
            command, cwd=folder, env=environ(), stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                url = urlsplit(next(line for line in server.stdout if "http://" in line).strip())

                def get(path):
                    with direct.open(url._replace(path=path).geturl(), timeout=60) as response:
                        return response.read().decode()

                yield get
            finally:
                server.terminate()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    call("git", "clone", CHECKOUT, folder, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def committed(clone):
    return set(call("git", "ls-files", cwd=clone).stdout.splitlines())


@pytest.fixture(scope="module")
def sources(clone, tmp_path_factory):
    """Each way to install. The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", folder, clone, cwd=folder)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


@pytest.fixture(scope="module")
def environment(sources, tmp_path_factory):
    """Holds the declared dependencies, with the torch that the other tests run on."""
    made = Environment(tmp_path_factory.mktemp("environment"))
    torch = importlib.metadata.version("torch").partition("+")[0]
    made.pip("install", "--no-compile", f"torch=={torch}", sources["wheel"])
    yield made
    shutil.rmtree(made.home)


@pytest.fixture(scope="module")
def demos():
    """The folder of the demo that each kind of installation has run."""
    return {}


def run_demo(source, has_compiler, sources, environment, demos, folder):
    environment.install(sources[source], **({} if has_compiler else NO_COMPILER))
    said = environment.short_demo(folder)
    assert said.count(NO_KERNEL) == (0 if has_compiler or source == "wheel" else 1)
    demos[source, has_compiler] = folder
    return said


def needed_to_run(committed):
    left_out = (".c", ".h", ".d.ts")
    return {name for name in committed if name.startswith("src/") and not name.endswith(left_out)}


def test_the_wheel_holds_the_package_its_c_modules_and_no_more(sources, committed):
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        names = {name for name in wheel.namelist() if not name.endswith("/")}
    metadata = {name for name in names if ".dist-info/" in name}
    package = {name.removeprefix("src/") for name in needed_to_run(committed)}
    modules = "stats/_kernel session/_sigterm debugging/tracing/_fork store/write/_exit_status"
    compiled = {f"tensorvitals/{module}.abi3.so" for module in modules.split()}
    assert names - metadata == package | compiled
    assert "LICENSE" in {PurePosixPath(name).name for name in metadata}
    assert "-cp310-abi3-" in sources["wheel"].name


def test_the_sdist_holds_what_a_build_needs_and_no_more(sources, committed):
    with tarfile.open(sources["sdist"]) as sdist:
        names = {member.name.partition("/")[2] for member in sdist if member.isfile()}
    generated = {"PKG-INFO", "setup.cfg", *(name for name in names if ".egg-info/" in name)}
    in_c = {name for name in committed if name.startswith("src/") and name.endswith((".c", ".h"))}
    project = {"LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"}
    assert names - generated == needed_to_run(committed) | in_c | project


@pytest.mark.parametrize(
    ("source", "has_compiler"),
    [("wheel", False), ("sdist", True), ("git", True), ("sdist", False), ("git", False)],
    ids=lambda one: {True: "compiler", False: "no compiler"}.get(one),
)
def test_demo_report_and_dashboard_work_once_installed(
    source, has_compiler, sources, environment, demos, clone, committed, tmp_path
):
    said = run_demo(source, has_compiler, sources, environment, demos, tmp_path)
    assert "scores.softmax(dim=-1)" in said
    assert "Next: tensorvitals replay" in said

    assert "born in blocks.0.attn" in call(environment.command, "report", cwd=tmp_path).stdout
    call(environment.command, "report", "--html", "report.html", cwd=tmp_path)
    assert "blocks.0.attn" in (tmp_path / "report.html").read_text(encoding="utf-8")

    with environment.dashboard(tmp_path) as get:
        page = get("/")
        assert page == (clone / STATIC / "index.html").read_text(encoding="utf-8")
        for name in needed_to_run(committed) - {f"{STATIC}index.html"}:
            if name.startswith(STATIC):
                served = get(f"/static/{name.removeprefix(STATIC)}")
                # A style sheet's imports are served in their place.
                parts = re.split(r"@import .*?;", (clone / name).read_text(encoding="utf-8"))
                assert all(part in served for part in parts), name
        assert [run["name"] for run in json.loads(get("/api/runs/table"))] == ["demo"]


def test_an_install_with_no_compiler_records_the_same_tensors(
    sources, environment, demos, tmp_path
):
    for source in ("wheel", "sdist"):
        if (source, False) not in demos:
            run_demo(source, False, sources, environment, demos, tmp_path / source)
    query = "select * from stats order by all"
    kernel, reference = (
        json.loads(call(environment.command, "sql", query, "--json", cwd=folder).stdout)
        for folder in (demos["wheel", False], demos["sdist", False])
    )
    assert len(kernel) > 100
    for ours, theirs in zip(kernel, reference, strict=True):
        sums = [name for name in ("mean", "std", "rms", "abs_mean") if type(ours[name]) is float]
        close = {name: pytest.approx(ours[name], rel=1e-3, abs=1e-6) for name in sums}
        assert theirs == ours | close


def test_only_the_modules_of_an_extra_need_more_than_is_declared(sources, environment, tmp_path):
    environment.install(sources["wheel"])
    failed = call(environment.python, "-c", IMPORT_EVERY_MODULE, cwd=tmp_path).stdout.split()
    need_the_triton_of_a_cuda_torch = {"stats/device/kernels.py", "stats/device/launcher.py"}
    assert set(failed) - need_the_triton_of_a_cuda_torch == {
        "integrations/lightning.py",
        "integrations/transformers.py",
    }
