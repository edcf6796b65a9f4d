"""Gives each printed line its step, from the best count that the output has."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tensorvitals.analysis.importers.console.lines import COUNTER, Count, Line

Steps = dict[int, int]  # by the line's index

_MAX_STEP = 2**53


def find_steps(lines: Sequence[Line], main: str) -> tuple[Steps, str]:
    """Return the step of each line with values, and in words where the steps come from.

    `main` is the metric whose lines are counted if nothing else is.
    """
    epochs = _epochs(lines)
    rows = [index for index, line in enumerate(lines) if main in line.values]
    steps, source = _printed_steps(lines, epochs)
    if not steps:
        by_epoch = {index: int(epoch) for index, epoch in epochs.items() if isinstance(epoch, int)}
        places = [(lines[index].rank, by_epoch.get(index)) for index in rows]
        # Several lines for an epoch are fine if they redraw one line, or are a resumed run's.
        is_one_each = len(set(places)) > len(rows) / 2 or all(lines[row].is_bar for row in rows)
        if is_one_each and by_epoch.keys() >= set(rows[1:]) and rows[-1] in by_epoch:
            steps, source = by_epoch, "the epoch"
        elif found := _steps_from_other_lines(lines, rows):
            steps, source = found
        else:
            steps, source = _numbered(lines, rows), f"the number of the line with {main}"
    return _fill(lines, steps), source


def _epochs(lines: Sequence[Line]) -> dict[int, float]:
    """Return each line's own epoch, or else that of the last heading such as "Epoch 3/10"."""
    epochs = {}
    heading = None
    for index, line in enumerate(lines):
        if not line.values and line.epoch is not None:
            heading = line.epoch
        if (epoch := heading if line.epoch is None else line.epoch) is not None:
            epochs[index] = epoch
    return epochs


def _printed_steps(lines: Sequence[Line], epochs: dict[int, float]) -> tuple[Steps, str]:
    """Return the steps of the lines that print one beside their values."""
    groups: dict[tuple[bool, str], dict[int, Count]] = defaultdict(dict)
    for index, line in enumerate(lines):
        if line.values and line.count is not None:
            groups[line.is_validation, line.count.name][index] = line.count
    steps: Steps = {}
    sources = []
    # Training comes first, and its largest group first, since the others are compared with it.
    for (is_validation, name), counts in sorted(
        groups.items(), key=lambda g: (g[0][0], -len(g[1]))
    ):
        own = {index: count.number for index, count in counts.items()}
        source = name if name == COUNTER else f'"{name}"'
        if not is_validation and (continued := _continue_over_epochs(counts, epochs)):
            own = continued
            source = f"{source}, continued over the epochs"
        if _goes_forward(lines, own) and (not is_validation or _keeps_up(counts, steps)):
            steps |= own
            sources.append(source)
    return steps, sources[0] if sources else ""


def _continue_over_epochs(counts: dict[int, Count], epochs: dict[int, float]) -> Steps | None:
    """Return steps that go on over the epochs, or None if the count does not restart in each."""
    first_count = next(iter(counts.values()))
    if all(isinstance(epochs.get(index), int) for index in counts):
        numbers = {index: int(epochs[index]) for index in counts}
    elif first_count.name == COUNTER:  # a new progress bar for each epoch
        restarts = [after.number < before.number for before, after in pairwise(counts.values())]
        numbers = dict(zip(counts, np.cumsum([0, *restarts]).tolist(), strict=True))
    else:
        return None
    firsts: dict[int, int] = {}
    lasts: dict[int, int] = {}
    totals: dict[int, int | None] = {}
    for index, count in counts.items():
        firsts.setdefault(numbers[index], count.number)
        lasts[numbers[index]] = max(count.number, lasts.get(numbers[index], 0))
        totals[numbers[index]] = count.total
    order = sorted(firsts)
    # A count that goes on may repeat its last value in the next epoch, but then it gets further.
    restarts = [firsts[b] < lasts[a] or lasts[b] <= lasts[a] for a, b in pairwise(order)]
    if sum(restarts) <= len(restarts) / 2:
        return None
    longest = max(lasts.values()) + (min(firsts.values()) == 0)
    lengths = {epoch: max(totals[epoch] or longest, lasts[epoch]) for epoch in order}
    starts = {order[0]: max(order[0] - 1, 0) * lengths[order[0]]}
    for before, after in pairwise(order):
        starts[after] = starts[before] + (after - before) * lengths[before]
    steps = {index: starts[numbers[index]] + count.number for index, count in counts.items()}
    return steps if max(steps.values()) < _MAX_STEP else None


def _goes_forward(lines: Sequence[Line], steps: Steps) -> bool:
    """Return whether a count can be the step, unlike a batch size or an episode's length."""
    ordered = sorted(steps, key=lambda index: lines[index].rank)
    changes = [steps[b] - steps[a] for a, b in pairwise(ordered) if lines[a].rank == lines[b].rank]
    forward = sum(change > 0 for change in changes)
    back = sum(change < 0 for change in changes)
    return len(changes) < 2 or forward > 2 * back


def _keeps_up(counts: dict[int, Count], training: Steps) -> bool:
    """Return whether validation lines give the training's step, and do not count their batches."""
    at = sorted(training)
    bounds = [0, *(training[index] for index in at), _MAX_STEP]
    misfits = 0
    for index, count in counts.items():
        place = bisect.bisect(at, index)
        misfits += (
            count.name == COUNTER or not bounds[place] - 1 <= count.number <= bounds[place + 1] + 1
        )
    return misfits <= len(counts) / 4


def _steps_from_other_lines(lines: Sequence[Line], rows: list[int]) -> tuple[Steps, str] | None:
    """Return steps from a progress bar or a heading such as "step 10", if one fits the `rows`."""
    marks = {i: line.count for i, line in enumerate(lines) if line.count and not line.values}
    if not marks:
        return None
    at = np.array(list(marks))
    # Other bars count the batches of an evaluation, or the shards of a checkpoint.
    nearest = (marks[index] for index in at[np.maximum(np.searchsorted(at, rows) - 1, 0)])
    (name, total), _ = Counter((count.name, count.total) for count in nearest).most_common(1)[0]
    at = np.array([i for i, count in marks.items() if (count.name, count.total) == (name, total)])
    numbers = np.array([marks[index].number for index in at])
    after = np.searchsorted(at, np.arange(len(lines)))
    # A fast bar is out of date before a printed line, and is redrawn after it.
    before = numbers[np.maximum(after - 1, 0)]
    choices = [before, numbers[np.minimum(after, len(at) - 1)]] if name == COUNTER else [before]
    rows = [row for row in rows if lines[row].rank == lines[rows[0]].rank]
    epochs = np.array([lines[row].epoch or 0 for row in rows], float)
    is_resumed = np.diff(epochs) < 0
    choices = [steps for steps in choices if ((np.diff(steps[rows]) > 0) | is_resumed).all()]
    if not choices:  # buffered output reaches the file long after its bar
        return None
    best = min(choices, key=lambda steps: _misfit(steps[rows], epochs))
    if best is not before:  # the bar that gives their step is yet to come
        for line in lines[at[-1] :]:
            line.values = {}
    return dict(enumerate(best.tolist())), "the progress bar" if name == COUNTER else f'"{name}"'


def _misfit(steps: np.ndarray, epochs: np.ndarray) -> tuple[int, float]:
    """Return how irregular steps are, and how far they are from proportional to the epochs."""
    error = abs(steps * epochs[-1] - epochs * steps[-1]).mean()
    return len(set(np.diff(steps[:-1]).tolist())), float(error)


def _numbered(lines: Sequence[Line], rows: list[int]) -> Steps:
    seen: Counter[int] = Counter()
    steps = {}
    for index in rows:
        steps[index] = seen[lines[index].rank]
        seen[lines[index].rank] += 1
    return steps


def _fill(lines: Sequence[Line], steps: Steps) -> Steps:
    """Give the other lines the last step before them, except those in the midst of an evaluation.

    The last line of an evaluation that counts its batches has the result, as a mean if it has one.
    """
    filled = {}
    current = 0
    for index, line in enumerate(lines):
        current = steps.get(index, current)
        count = line.count
        if line.is_validation and count and (index not in steps or count.name == COUNTER):
            if count.total is not None and count.number < count.total - 1:
                continue
            for name, value in line.values.items():
                line.values[name] = (
                    value if value.mean is None else value._replace(number=value.mean)
                )
        if line.values:
            filled[index] = current
    return filled
