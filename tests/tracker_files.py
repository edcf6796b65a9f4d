"""Small files in the formats of W&B and MLflow, made without starting either."""

import json
import sqlite3
import struct
import tempfile
import zlib
from contextlib import closing
from pathlib import Path

MLFLOW_FILES = {
    "1/meta.yaml": b"name: one\n",
    "1/abc/meta.yaml": b"lifecycle_stage: active\nrun_name: first\n",
    "1/abc/params/lr": b"0.1",
    "1/abc/metrics/acc": b"1700000000000 0.25 0\n1700000001000 0.5 0\n",
    "1/abc/metrics/train/loss": b"1700000000000 2.5 0\n1700000001000 nan 10\n1700000002000 1.5 2",
}


def wandb_file(rows):
    from wandb.proto.wandb_internal_pb2 import Record

    data = b":W&B\xe1\xbe\x00"
    for row in rows:
        record = Record()
        for name, value in row.items():
            record.history.item.add(nested_key=[name], value_json=json.dumps(value))
        rest = record.SerializeToString()
        is_first = True
        while rest:
            if (room := -len(data) % 2**15 or 2**15) < 7:
                data += bytes(room)
                continue
            part, rest = rest[: room - 7], rest[room - 7 :]
            kind = (2 if is_first else 3) if rest else (1 if is_first else 4)
            data += struct.pack("<IHB", zlib.crc32(bytes([kind]) + part), len(part), kind) + part
            is_first = False
    return data


def database_with(runs):
    """Return a database's bytes. `runs` maps each id to the run's name and its loss at step 3."""
    with tempfile.TemporaryDirectory() as folder:
        with closing(sqlite3.connect(path := Path(folder, "a.db"))) as connection, connection:
            connection.executescript(
                """
                pragma page_size = 512;
                create table experiments (experiment_id, lifecycle_stage);
                create table runs (run_uuid, name, experiment_id, lifecycle_stage, start_time);
                create table metrics (run_uuid, key, timestamp, step, value, is_nan);
                create table params (run_uuid, key, value);
                insert into experiments values (0, 'active');
                """
            )
            for start, (id, (name, loss)) in enumerate(runs.items()):
                connection.execute(
                    "insert into runs values (?, ?, 0, 'active', ?)", (id, name, start)
                )
                connection.execute("insert into metrics values (?, 'loss', 1, 3, ?, 0)", (id, loss))
        return path.read_bytes()
