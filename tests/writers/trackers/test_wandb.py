import json
import math
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


class Log:
    """What W&B's offline client has stored: records in a LevelDB log, with blocks of 32 KiB."""

    def __init__(self, path):
        from wandb.proto.wandb_internal_pb2 import Record

        data, at, pending, self._records = path.read_bytes(), 7, b"", []
        while (at := at if -at % 32768 >= 7 else at + -at % 32768) + 7 <= len(data):
            size, kind = struct.unpack_from("<HB", data, at + 4)
            pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # a whole record, or the end of one
                self._records.append(Record.FromString(pending))
                pending = b""
        self.files = path.resolve().parent / "files"
        self.run, self.exit_code = self.all("run")[0], self.all("exit")[0].exit_code
        self.rows = [_as_dict(history.item) for history in self.all("history")]
        self.config = _as_dict(item for config in self.all("config") for item in config.update)

    def all(self, kind):
        return [getattr(record, kind) for record in self._records if record.HasField(kind)]

    def series(self, key):
        return [(row["vitals/step"], row[key]) for row in self.rows if key in row]

    def last(self, key):
        return self.series(key)[-1][1]


def _as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def logs():
    found = map(Log, Path("wandb").glob("offline-run-*/*.wandb"))
    return sorted(found, key=lambda log: log.run.start_time.ToNanoseconds())


def test_a_run_is_made_filled_resumed_and_finished(play):
    play("Wandb", "refusals", "own")
    first, resumed, second = logs()
    assert (first.run.display_name, first.exit_code) == ("first", 0)
    assert first.config.items() >= {"optimizer": {"lr": 0.1}, "api_key": "***"}.items()
    assert first.series("loss")[:2] == [(0, 1), (5, 2)]
    assert math.isnan(first.last("loss"))
    assert (first.series("late"), first.series("vitals/epoch")) == ([(2, 3)], [(5, 1)])
    assert [first.last(key) for key in ("_step_", "a×b", "big")] == [4, 4, math.inf]
    assert {m.name: m.step_metric for m in first.all("metric")}["late"] == "vitals/step"

    picture = Image.open(first.files / first.last("val/pictures.filenames")[1])
    assert (np.asarray(picture)[0, 0, 0], first.last("val/pictures.captions")) == (90, ["two"] * 2)
    assert first.files in (first.files / first.last("../grey.path")).resolve().parents
    assert "&lt;b&gt;hello" in (first.files / first.last("words.path")).read_text()
    assert (sum(first.last("spread.values")), len(first.last("spread.bins"))) == (1000, 501)
    curve, space = (
        json.loads((first.files / first.last(f"{key}.path")).read_text())["data"]
        for key in ("curve_table", "space")
    )
    assert (curve[1], space[1]) == ([1, 1, 0.5], ["c", [0, 1]])
    saved = {file.path for record in first.all("files") for file in record.files}
    assert saved >= {"tensors/array_step6.npy", "graphs/model_step6.json"}
    assert np.load(first.files / "tensors/array_step6.npy").shape == (2, 3)
    assert [(a.title, a.level) for a in first.all("alert")] == [("nonfinite at step 7", "ERROR")]

    assert first.run.run_id == resumed.run.run_id != second.run.run_id
    assert resumed.series("resumed") == [(8, 1)]
    # Only the first run has images and text.
    assert first.files.parent.stat().st_mode & 0o777 == 0o700
    assert second.files.parent.stat().st_mode == second.files.stat().st_mode
    assert (second.series("x"), second.exit_code) == ([(0, 1), (1, 2)], 1)


@pytest.mark.slow
def test_a_given_run_stays_open_and_a_brief_script_loses_nothing(play):
    play("Wandb", "given", "brief")
    given, brief = logs()
    assert given.series("ours") == [(3, 1)]
    assert given.rows[-1]["theirs"] == 2
    assert (brief.series("x"), brief.exit_code) == ([(0, 1)], 0)


@pytest.mark.parametrize("scene", ["shared", pytest.param("found", marks=pytest.mark.slow)])
def test_the_users_run_keeps_all_their_rows_at_their_steps_and_all_of_ours(play, scene):
    play("Wandb", scene)
    [log] = logs()
    theirs = [(row["_step"], row["theirs"]) for row in log.rows if "theirs" in row]
    assert theirs == [(0, 0), (3, 3), (6, 6), (9, 9), (10, 10)]
    assert log.series("ours") == [(step, step / 2) for step in range(12)]
    steps = [row["_step"] for row in log.rows]
    assert steps == sorted(steps)
    assert math.isnan(log.last("loss"))
    picture = Image.open(log.files / log.last("val/pictures")["filenames"][1])
    assert np.asarray(picture)[0, 0, 0] == 90
    assert (log.files / log.last("curve_table")["path"]).is_file()


def test_a_later_init_of_the_users_is_not_handed_our_run(play):
    play("Wandb", "theirs_starts_later")
    ours, theirs = logs()
    assert (ours.series("ours"), len(ours.rows)) == ([(0, 1)], 1)
    assert [row["theirs"] for row in theirs.rows] == [0]
