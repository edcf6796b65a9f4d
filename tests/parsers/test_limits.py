"""Small files that ask for gigabytes or for hours, read in a process that can have neither."""

import gzip
import io
import json
import os
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from recorded import output_of, start
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from tensorvitals.core import read_limits
from tensorvitals.core.records import Media, MetricsRecord
from tensorvitals.store.format import jsonl, layout, media, profiles

CHILD = """
import json, resource, warnings
from pathlib import Path

resource.setrlimit(resource.RLIMIT_DATA, (400 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

import tensorvitals as vitals
from mutation import read_all
from tensorvitals.analysis.importers.mindspore import profiler
from tensorvitals.rules.watchpoints.config import from_toml
from tensorvitals.store import RunReader
from tensorvitals.writers.templates import Template

def read(path):
    if path.name == "control":
        bytearray(400 * 2**20)
    elif path.name == "store":
        vitals.samples.load(path)
    elif path.suffix == ".toml":
        from_toml(path)
    elif path.suffix == ".template":
        Template(path.read_text())
    elif path.name.startswith("timeline_summary"):
        profiler.read(path)
    else:
        read_all(path)
        for profile in RunReader(path).profiles() if path.name == "run" else ():
            profile.timeline()

told = {}
for case in Path(sys.argv[1]).iterdir():
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            read(*case.iterdir())
            told[case.name] = " ".join(str(warning.message) for warning in warned)
        except vitals.Error as error:
            told[case.name] = str(error)
        except Exception as error:
            told[case.name] = type(error).__name__
print(json.dumps(told))
"""

EVENTS, STEP = "events.out.tfevents.1.host", "dump/rank_0/Net/0/0"
ARRAY = f"{STEP}/Neg.Neg-op0.0.0.1.output.0.DefaultFormat.npy"
GRAPH = "dump/rank_0/graphs/ms_output_trace_code_graph_0.ir"
DEEP = "[" * 200_000 + "]" * 200_000
ROW = '{"step": 0, "loss": 1}\n'
ENTRY = '[[watchpoint]]\ncondition = "TensorOverflow"\n'


def checked(data):
    return data + struct.pack("<I", masked_crc32c(data))


def record(**fields):
    data = Event(wall_time=1.5e9, **fields).SerializeToString()
    return checked(struct.pack("<Q", len(data))) + checked(data)


def holding(step=0, **fields):
    return record(step=step, summary=Summary(value=[Summary.Value(tag="a", **fields)]))


NUMBER = holding(simple_value=1)


def tensor(*shape):
    dimensions = {"dim": [{"size": size} for size in shape]}
    return TensorProto(dtype="DT_FLOAT", float_val=[1], tensor_shape=dimensions)


def png(side):
    PIL.Image.new("RGBA", (1, 1)).save(file := io.BytesIO(), "PNG")
    data = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def pictures(*files):
    about = {"plugin_data": {"plugin_name": "images"}}
    return holding(metadata=about, tensor={"dtype": "DT_STRING", "string_val": [b"", b"", *files]})


def npy(shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header


def sparse(head, size):
    def write(path):
        path.write_bytes(head)
        os.truncate(path, size)

    return write


def run_with_picture(path):
    writer = start(path.parent, path.name, world_size=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(media, "png_bytes", lambda pixels: png(12_000))
        writer.add_media(Media(0, 1.0, "a", "image", {"pixels": np.zeros((1, 1, 1, 1), "u1")}))
        writer.close(last_step=0)


def run_with_timeline(claimed):
    def write(path):
        packed = profiles.pack(1, range(1), None, {}, [])
        timeline = gzip.compress(bytes(2**20))[:-4] + struct.pack("<I", claimed)
        document = jsonl.decode(packed.document) | {"timeline_crc32": zlib.crc32(timeline)}
        writer = start(path.parent, path.name, world_size=1)
        writer.add_profile(packed._replace(timeline=timeline, document=jsonl.encode(document)))
        writer.close(last_step=0)

    return write


def run_with_many_rows(path):
    writer = start(path.parent, path.name, world_size=1)
    writer.add_metrics(MetricsRecord(0, 1.0, ("loss",), (1.0,)))
    writer.close(last_step=0)
    [file] = path.rglob("metrics/*.parquet")
    # In Thrift's compact form: the file's one row, before its list of one row group.
    data, one_row = file.read_bytes(), b"\x16\x02\x19\x1c"
    length = int.from_bytes(data[-8:-4], "little")
    footer = data[-8 - length : -8].replace(one_row, b"\x16" + b"\x80" * 5 + one_row[1:], 1)
    data = data[: -8 - length] + footer + struct.pack("<I", len(footer)) + b"PAR1"
    file.unlink()
    file.with_name(layout.sealed_name((0, 0), (0, 0), 1, zlib.crc32(data))).write_bytes(data)


TUPLES = "".join(f"%{n + 1}(a) = MakeTuple(%{n}, %{n})\n" for n in range(60))
GOOD_ARRAY = {ARRAY: npy((1,)) + bytes(4)}
STATISTICS = 'Op Type,Op Name,IO,Slot,Shape\nNeg,Neg-op0,output,0,"({})"\n'
LONG_NAME = json.dumps({"a" * 100_000: dict.fromkeys(range(20_000), 1)})

# The file at fault comes first, and then the words that must be said of it.
REFUSED = {
    "huge log": ({"a.csv": sparse(b"step,loss\n" + b"0,1\n" * 9999, 2**33)}, read_limits.TEXT),
    "long cell": ({"a.csv": "step,loss\n" + "0,1\n" * 99 + "1" * 10**6}, "131072"),
    "deep document": ({"a.json": DEEP}, read_limits.NESTING),
    "deep line": ({"a.jsonl": f'{ROW}{ROW}{{"a": {DEEP}}}\n'}, read_limits.NESTING),
    "deep settings": (
        {"a.json": '{"log_history": [], "trial_params": ' + "[" * 700 + "]" * 700 + "}"},
        read_limits.NESTING,
    ),
    "deep summary": ({"timeline_summary_0.json": DEEP}, read_limits.NESTING),
    "long prefix": ({"a.json": f"[{LONG_NAME}]"}, read_limits.NAME),
    "claimed record": ({EVENTS: NUMBER + checked(struct.pack("<Q", 2**60))}, read_limits.RECORD),
    "long record": (
        {EVENTS: sparse(NUMBER + checked(struct.pack("<Q", 2**32)), 2**32 + len(NUMBER) + 16)},
        read_limits.RECORD,
    ),
    "repeated value": ({EVENTS: holding(tensor=tensor(2**20, 2**20))}, read_limits.UNPACKED),
    "many dimensions": ({EVENTS: holding(tensor=tensor(*[2**62] * 999))}, read_limits.DIMENSIONS),
    "large image": ({EVENTS: pictures(png(12_000))}, read_limits.PICTURE),
    "huge image": ({EVENTS: pictures(png(2**30))}, read_limits.PICTURE),
    "many images": ({EVENTS: pictures(*[png(4000)] * 99)}, read_limits.UNPACKED),
    "claimed header": ({ARRAY: b"\x93NUMPY\2\0\xff\xff\xff\xff"}, read_limits.ARRAY_HEADER),
    "deep header": ({ARRAY: npy("-" * 9000 + "1")}, "is damaged"),
    "claimed array": ({ARRAY: npy((2**20, 2**20))}, "takes 4,398,046,511,104"),
    "empty array": ({ARRAY: npy((0, 2**70))}, "is damaged"),
    "deep array": ({ARRAY: npy((1,) * 99) + bytes(4)}, read_limits.DIMENSIONS),
    "claimed raw array": (
        {f"{STEP}/a_output_0_shape_{2**40}_Float32_x.bin": b""},
        "it has 0 bytes",
    ),
    "empty raw array": ({f"{STEP}/a_output_0_shape_0_{2**70}_Float32_x.bin": b""}, "is damaged"),
    "deep statistics": (
        {f"{STEP}/statistic.csv": STATISTICS.format("9," * 999)},
        read_limits.DIMENSIONS,
    ),
    "long name": ({f"{STEP}/mapping.csv": "a" * 10**6} | GOOD_ARRAY, read_limits.NAME),
    "doubling tuples": ({GRAPH: f"%0(a) = Neg()\n{TUPLES}"} | GOOD_ARRAY, read_limits.EDGES),
    "huge watchpoints": ({"a.toml": sparse(ENTRY.encode(), 2**33)}, read_limits.SETTINGS),
    "deep watchpoints": ({"a.toml": f"{ENTRY}steps = {'[' * 9999}"}, read_limits.NESTING),
    "dotted key": ({"a.toml": f"a{'.a' * 99_999} = 1"}, read_limits.NESTING),
    "image of a run": ({"run": run_with_picture}, read_limits.PICTURE),
    "claimed rows": ({"run": run_with_many_rows}, read_limits.UNPACKED),
    "deep manifest": ({"store/_manifest.json": DEEP}, read_limits.NESTING),
    "claimed timeline": ({"run": run_with_timeline(2**32 - 1)}, read_limits.UNPACKED),
    "understated timeline": ({"run": run_with_timeline(9)}, "the 9 bytes that it claims"),
}
COLUMNS = ",".join(f"m{number}" for number in range(40_000))
ACCENTS = "\u0301" * 200_000 + "\u0316" * 200_000
RESTART = record(step=9, session_log=SessionLog(status=SessionLog.START))
# A reader whose time grows with the square of these would take minutes or hours.
TIRESOME = {
    "copied as text": ({EVENTS: (NUMBER + b"\r") * 60_000}, "has a wrong length"),
    "restarts": ({EVENTS: NUMBER * 100_000 + RESTART * 50_000}, ""),
    "open quote": ({"a.json": '["' + '\\"' * 200_000}, "ends in the middle"),
    "short rows": ({"a.csv": f"step,{COLUMNS},{COLUMNS}\n" + "0,1\n" * 60_000}, ""),
    "accents": ({"a.json": json.dumps([{"loss": 1, "a": ACCENTS}])}, ""),
    "line number": ({GRAPH: "%0(a) = Neg()\n# In file a:" + "1" * 300_000} | GOOD_ARRAY, ""),
}
OTHERS = {"control": ({"control": ""}, ""), "wide": ({"a.template": "{loss:9999999999}"}, "")}


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    for case, (files, _) in (REFUSED | TIRESOME | OTHERS).items():
        for name, contents in files.items():
            (path := root / case / name).parent.mkdir(parents=True, exist_ok=True)
            if callable(contents):
                contents(path)
            else:
                path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    # Each thread's stack and buffers would count against the cap.
    alone = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return json.loads(output_of(CHILD, root, env=alone))


@pytest.mark.slow
def test_each_is_refused_under_the_cap_with_its_file_and_its_limit(told):
    assert told["control"] == "MemoryError"
    assert read_limits.FIELD_WIDTH.excess in told["wide"]
    for case, (files, words) in REFUSED.items():
        assert getattr(words, "excess", words) in told[case], case
        assert f"{case}/{next(iter(files))}" in told[case], case
    for case, (_, words) in TIRESOME.items():
        assert words in told[case] if words else not told[case], case


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    stated = set(re.findall(r"^\| ([\d,]+ \w+)", page, re.MULTILINE))
    known = [one for one in vars(read_limits).values() if isinstance(one, read_limits.Limit)]
    assert {f"{limit.most:,} {limit.unit}" for limit in known} <= stated
