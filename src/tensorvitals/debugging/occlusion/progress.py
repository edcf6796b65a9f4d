"""A progress bar on stderr, if that is a terminal."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator

# Takes the images that are done, and the evaluations of the model since the last report.
Report = Callable[[int, int], None]


@contextlib.contextmanager
def reporting(images: int, is_wanted: bool) -> Iterator[Report]:
    """Yield a function that updates the progress bar, or does nothing if there is no bar."""
    if not (is_wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda done, evaluations: None
        return
    state = random.getstate()  # rich draws from it when imported
    from rich import console, progress

    random.setstate(state)
    bar = progress.Progress(
        "Explaining",
        progress.BarColumn(),
        "{task.completed:.0f}/{task.total} images, {task.fields[evaluations]:,} evaluations",
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    task = bar.add_task("", total=images, evaluations=0)

    def report(done: int, evaluations: int) -> None:
        bar.update(
            task, completed=done, evaluations=bar.tasks[0].fields["evaluations"] + evaluations
        )

    with bar:
        yield report
