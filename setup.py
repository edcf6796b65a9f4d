"""Builds the kernel. Where that fails the package still installs, and uses its torch reference."""

import os
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/tensorvitals/stats/csrc")

kernel = Extension(
    "tensorvitals.stats._kernel",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-Wall", "-Wextra"],
    py_limited_api=True,
    optional=not os.environ.get("TENSORVITALS_REQUIRE_KERNEL"),
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp310"}})
