"""Says in one line what each probe's signal shows at the end of a run."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tensorvitals.analysis.selection import where_label
from tensorvitals.core import records
from tensorvitals.core.records import SeriesKey
from tensorvitals.store.format import schemas

_LAST_SAMPLES = 3  # of each signal, which are averaged
_ADAM_WARM_UP = 16  # steps; a second moment of a few gradients gives large ratios
_COVERED_BY_ANOTHER = (records.ROUTER_ENTROPY, records.EMBEDDING_SIMILARITY)
# These exist in most runs, and are shown only from this magnitude.
_NOTABLE_FROM = {records.ADAM_RATIO: 2.3, records.LOG_Z: 20.0, records.CLIPPED: 1e-9}


def summarize_probes(rows: pa.RecordBatch) -> Iterator[tuple[SeriesKey, str]]:
    """Yield a series and a phrase for each signal in these rows, which are all of probes."""
    if not rows.num_rows:
        return
    step, mean, count = (schemas.to_numpy(rows[name]) for name in ("step", "mean", "count"))
    signals = rows["signal"].dictionary.to_pylist()
    keys = schemas.series_keys(rows)
    for signal in sorted(set(signals).difference(_COVERED_BY_ANOTHER)):
        own = np.flatnonzero(where_label(rows["signal"], signal.__eq__) & np.isfinite(mean))
        if signal == records.ADAM_RATIO:
            own = own[step[own] >= _ADAM_WARM_UP]
        steps = np.unique(step[own])
        if not len(steps):
            continue
        if signal != records.CLIPPED:
            own = own[step[own] >= steps[-_LAST_SAMPLES:][0]]
        _, firsts, group = np.unique(keys[own], return_index=True, return_inverse=True)
        means = np.bincount(group, mean[own] * count[own]) / np.bincount(group, count[own])
        if np.abs(means).max() >= _NOTABLE_FROM.get(signal, 0):
            levels = dict(zip(schemas.series_at(rows, own[firsts]), means.tolist(), strict=True))
            yield _describe(signal, levels, len(steps))


def _describe(signal: str, levels: dict[SeriesKey, float], steps: int) -> tuple[SeriesKey, str]:
    top = max(levels, key=levels.__getitem__)
    level = levels[top]
    if signal == records.CLIPPED:
        return top, f"gradients were clipped in {level:.0%} of the last {steps:,} sampled steps"
    if signal == records.NOISE_SCALE:
        return top, f"the gradient noise scale ends at {level:.2g} times the batch"
    if signal == records.EMBEDDING_RANK:
        low = min(levels, key=levels.__getitem__)
        return low, f"the effective rank of its embeddings ends at {levels[low]:.3g}"
    slot = f"[{top.slot}]" if any(series.slot for series in levels) else ""
    phrase = f"{signal}{slot} ends at {level:.3g}"
    if len(levels) > 1:
        phrase += f", the highest of {len(levels):,} (lowest {min(levels.values()):.3g})"
    return top, phrase
