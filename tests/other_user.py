"""Reads a run as another user, and prints each command's exit code and output as JSON.

Usage: other_user.py RUN_AS_OWNER RUN_AS_OTHER_USER
"""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

import tensorvitals
from tensorvitals import cli
from tensorvitals.core.utils import strict_json
from tensorvitals.dashboard import api
from tensorvitals.dashboard.request import ApiRequest
from tensorvitals.dashboard.run_registry import RunRegistry

NOBODY = 65534


def read(run):
    out = f"{run.parent}-out"
    results = {}
    for name, arguments in {
        "ls": ["ls", run.parent],
        "report": ["report", run],
        "json": ["report", run, "--json"],
        "html": ["report", run, "--html", f"{out}/report.html"],
        "check": ["check", run],
        "diff": ["diff", run, run],
        "export": ["export", run],
        "events": ["export", run, "--format", "tensorboard", "-o", f"{out}/events"],
        "samples": ["samples", run],
        "tensors": ["tensors", run, "--signal", "output", "--slice", "..."],
        "profile": ["profile", run],
    }.items():
        text = io.StringIO()
        with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
            try:
                cli.main(list(map(str, arguments)))
            except SystemExit as ended:
                results[name] = [ended.code, text.getvalue()]
    registry = RunRegistry(run.parent)
    for name, route, asked in [
        ("overview", "overview/report", {}),
        ("graph", "graph/parts", {}),
        ("text", "media/at", {"name": "text", "kind": "text"}),
        ("image", "media/at", {"name": "image", "kind": "image"}),
        ("spread", "media/at", {"name": "spread", "kind": "histogram"}),
        ("dumped", "tensors/list", {}),
        ("page", "samples/page", {"name": "val"}),
        ("table", "runs/table", {}),
        ("pulse", "runs/pulse", {}),
    ]:
        try:
            answer = ApiRequest(registry, [("run", run.name), *asked.items()]).answer(
                api.route(route)
            )
            results[name] = [0, strict_json.dumps(answer)]
        except tensorvitals.Error as error:
            results[name] = [2, str(error)]
    return results


if __name__ == "__main__":
    if os.getuid() == 0:
        # This imports what is needed, since Python may be installed where only root can read.
        read(Path(sys.argv[1]))
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    print(json.dumps(read(Path(sys.argv[2]))))
