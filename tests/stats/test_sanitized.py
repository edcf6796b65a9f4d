"""The kernel under AddressSanitizer and UBSan, with every instruction set that the CPU has."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "src" / "tensorvitals" / "stats" / "csrc"
FLAGS = ["-O2", "-g1", "-std=gnu11", "-shared", "-fPIC", "-DPy_LIMITED_API=0x030A0000"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]

pytestmark = pytest.mark.slow


def runtime(name):
    asked = ["gcc", f"-print-file-name={name}"]
    found = shutil.which("gcc") and subprocess.check_output(asked, text=True).strip()
    if not found or not Path(found).is_absolute():
        pytest.skip(f"there is no gcc with {name}")
    return found


def test_the_kernel_is_clean_and_an_overread_would_be_caught(tmp_path):
    environment = os.environ | {
        # Python was not linked with either, and ASan must find C++'s `throw` when it starts.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:symbolize=0:quarantine_size_mb=16",
        "PYTHONMALLOC": "malloc",  # so that each bytearray has its own fence
        "OMP_WAIT_POLICY": "passive",
    }
    library, include = tmp_path / "_kernel.so", sysconfig.get_paths()["include"]
    build = ["gcc", *FLAGS, *SANITIZERS, f"-I{include}", *SOURCES.glob("*.c"), "-o", library]
    subprocess.run(build, check=True)
    assert b"__ubsan_handle_add_overflow_abort" in library.read_bytes()

    checks = [sys.executable, Path(__file__).with_name("sanitized_checks.py"), library]
    done = subprocess.run(checks, env=environment, capture_output=True, text=True, timeout=900)

    assert done.returncode == 0, done.stderr
    overreads = json.loads(done.stdout)
    assert "portable, 37" in overreads
    for case, report in overreads.items():
        assert "ERROR: AddressSanitizer" in report, case
        assert str(library) in report, case
