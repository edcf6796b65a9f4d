"""Writers that are killed. Row n holds n, and 1,000 bytes that are each n % 256."""

import itertools
import os
import signal
import sys
from pathlib import Path

from tensorvitals.samples import Writer

ROWS = 10  # in each commit


def write(path, commits, tell):
    with Writer(path, shard_mb=0.025) as writer:
        for commit in commits:
            ids = range(commit * ROWS, (commit + 1) * ROWS)
            writer.add_batch(id=ids, data=[bytes([n % 256]) * 1000 for n in ids])
            writer.commit()
            tell(ids.stop)


def die_at(moment, path):
    """Moments are just before each file of the store is opened, renamed or removed."""
    moments = itertools.count()

    def hook(event, arguments):
        is_ours = event in ("open", "os.rename", "os.remove") and str(path) in str(arguments[0])
        if is_ours and next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    told = path.with_suffix(".told").open("wb", buffering=0)
    sys.addaudithook(hook)
    write(path, range(4), lambda rows: told.write(b"%d\n" % rows))
    os._exit(0)


def die_at_every_moment(folder):
    for moment in itertools.count():
        if not (child := os.fork()):
            die_at(moment, folder / str(moment))
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)


if __name__ == "__main__":
    how, path = sys.argv[1], Path(sys.argv[2])
    if how == "every-moment":
        die_at_every_moment(path)
    else:
        write(path, itertools.count(), lambda rows: print(rows, flush=True))
