"""Adds rows to a W&B run that the user also logs to, without moving its step.

`run.log` cannot do that. A committed row advances the step, and W&B then drops the user's rows for
earlier steps. An uncommitted row is overwritten by the next. So this uses the client's private
interface to send the finished record that `run.log` would have led to.
"""

import time
from typing import Any


def append_row(run: Any, row: dict[str, Any]) -> None:
    """Add a row to the run's history and summary, under the last step that W&B has closed."""
    from wandb.proto.wandb_internal_pb2 import HistoryRecord
    from wandb.sdk.data_types.utils import history_dict_to_json
    from wandb.util import json_dumps_safer_history

    if run.settings.mode in ("shared", "disabled"):  # these modes have no step counter
        run.log(row)
        return
    # Not the open step: a resumed run continues after its last row, and would skip that one.
    step = max(run.step - 1, 0)
    values = run._serialize_custom_charts(dict(row))
    values = history_dict_to_json(run, values, step=step, ignore_copy_err=True)
    now = time.time()
    record = HistoryRecord(step={"num": step})
    automatic = {"_step": step, "_timestamp": now, "_runtime": now - run.start_time}
    for key, value in (values | automatic).items():
        record.item.add(key=key, value_json=json_dumps_safer_history(value))
    run._interface._publish_history(record)
    run.summary.update(values)
