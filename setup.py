"""Builds the C modules. Where that fails the package still installs, and does without them."""

import os
from pathlib import Path

from setuptools import Extension, setup


def extension(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=sorted(path.as_posix() for path in Path(folder).glob("*.c")),
        depends=sorted(path.as_posix() for path in Path(folder).glob("*.h")),
        define_macros=[("Py_LIMITED_API", "0x030A0000")],
        extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-Wall", "-Wextra"],
        py_limited_api=True,
        optional=not os.environ.get("TENSORVITALS_REQUIRE_KERNEL"),
    )


setup(
    ext_modules=[
        extension("tensorvitals.stats._kernel", "src/tensorvitals/stats/csrc"),
        extension("tensorvitals.session._sigterm", "src/tensorvitals/session"),
        extension("tensorvitals.debugging.tracing._fork", "src/tensorvitals/debugging/tracing"),
        extension("tensorvitals.store.write._exit_status", "src/tensorvitals/store/write"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
