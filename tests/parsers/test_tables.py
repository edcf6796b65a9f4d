"""CSV and JSON logs: what real writers write comes back, and no mutant gets past our errors."""

import csv
import io
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mutation import folder_of, mutants, on_disk, only_our_complaints, read_all, spoil_json

import tensorvitals as vitals
from tensorvitals.analysis.importers import cells
from tensorvitals.core import read_limits
from tensorvitals.core.utils import strict_json

# The ending keeps a name from being that of a step, a time or a number.
names = st.text('abcXYZ09/_.,;" é损', max_size=8).map(lambda text: f"m{text}q")
logs = st.lists(names, min_size=1, max_size=4, unique=True).flatmap(
    lambda columns: st.dictionaries(
        st.integers(0, 2**52),
        st.fixed_dictionaries(dict.fromkeys(columns, st.floats())),
        min_size=1,
        max_size=6,
    )
)


def rows_of(log, **axes):
    return [{"global_step": step, **axes, **values} for step, values in sorted(log.items())]


def as_csv(log, **dialect):
    rows = rows_of(log)
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


WRITERS = {
    "a.csv": as_csv,
    "a.tsv": lambda log: as_csv(log, delimiter="\t", quoting=csv.QUOTE_ALL),
    "a.jsonl": lambda log: "".join(json.dumps(row) + "\n" for row in rows_of(log)),
    "a.json": lambda log: json.dumps(rows_of(log), indent=1, ensure_ascii=False),
    "stats.json": lambda log: json.dumps(rows_of(log, epoch_num=1)),
    "trainer_state.json": lambda log: json.dumps({"log_history": rows_of(log, epoch=0.5)}),
}


@on_disk
@given(logs, st.sampled_from(list(WRITERS)), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_what_pythons_writers_wrote_comes_back_exactly(log, name, encoding):
    with folder_of({name: WRITERS[name](log).encode(encoding)}) as folder:
        rows = vitals.load(folder / name).metrics().to_pylist()
    assert sorted((row["step"], row["name"], repr(row["value"])) for row in rows) == sorted(
        (step, name, repr(value)) for step in log for name, value in log[step].items()
    )


@given(st.floats(-1e15, 1e15), st.integers(1, 6), st.sampled_from([",.", ".,", " ,", "'."]))
def test_a_number_is_read_with_the_marks_of_any_country(value, digits, marks):
    text = f"{value:,.{digits}f}".translate(str.maketrans(",.", marks))
    assert cells.parse_number(text, marks[1]) == float(f"{value:.{digits}f}")


@given(
    st.text('[]{}"\\a', max_size=6),
    st.sampled_from([99, 100, 101]),
    st.randoms(use_true_random=True),
)
def test_only_brackets_outside_strings_count_as_nesting(text, depth, random):
    value = text * 30
    for _ in range(depth):
        value = random.choice([[text, value], {text: value}])
    if depth > 100:
        with pytest.raises(read_limits.LimitError):
            strict_json.loads(json.dumps(value))
    else:
        assert strict_json.loads(json.dumps(value)) == value


TABLES = [
    b"step,epoch,time,loss,val_loss\n0,0,1.7e9,2.5,\n5,0,1.8e9,1.5,nan\n9,1,1.9e9,0.5,2\n",
    b'sep=;\n# title\nEpoch;Batch;Date;"a loss"\n1;0;2025-03-01 10:00;2,5\n1;1;;1.000,5\n2;0;;3%\n',
    b"step,name,value,rank,time\n0,loss,1,0,1\n0,loss,2,1,2\n1,lr,tensor(0.1),0,3\n",
    b"  epoch  loss\n  0.5  2.5\n  1.5  1.5\n  2.5  1\n",
    b'{"step": 0, "train": {"loss": 2.5}, "time": 1}\n{"step": 1, "loss": nan, "time": 2}\n',
]
ROWS = [{"epoch": step / 2, "step": step, "loss": 1 / step, "time": step} for step in (1, 2, 3)]
DOCUMENTS = [
    {"log_history": ROWS, "max_steps": 3, "trial_params": {"lr": 0.1}},
    [{"epoch_num": number, "global_step": 9 * number, "cost": math.nan} for number in (1, 2)],
    {"loss": [2, 1], "val_loss": [3, 2], "epoch": [0, 1]},
    [{"step": step, "name": "loss", "value": 1, "rank": step} for step in (0, 1)],
    ROWS,
]
ENCODED = [json.dumps(document).encode() for document in DOCUMENTS]


@pytest.mark.parametrize(
    "spoilt",
    [mutants(*TABLES), mutants(*ENCODED), mutants(*ENCODED, change=spoil_json)],
    ids=["tables", "JSON as text", "JSON as values"],
)
@on_disk
@given(data=st.data())
def test_a_spoilt_log_is_read_or_refused(spoilt, data):
    with folder_of({"a.log": data.draw(spoilt)}) as folder:
        for path in (folder, folder / "a.log"):
            with only_our_complaints():
                read_all(path)
