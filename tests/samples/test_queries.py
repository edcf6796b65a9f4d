"""Categories, pages, filters and sorting: their answers against pandas, and what they read."""

import math
import operator
import os

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorvitals as vitals
from tensorvitals.samples import Writer, load

ROWS = 600
SIGNS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_random = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": np.arange(ROWS),
        "step": np.arange(ROWS) // 70,
        "label": _random.integers(-2, 5, ROWS),
        "name": _random.choice(["cat", "Cat", "", "élan", "zebra"], ROWS).tolist(),
        "hard": _random.random(ROWS) < 0.2,
        "loss": _random.standard_normal(ROWS).round(1),
    }
)


@pytest.fixture(scope="module", params=[None, ["label"]], ids=["all indexed", "one indexed"])
def samples(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("queries")
    with Writer(path, index=request.param, shard_mb=0.005) as writer:
        writer.add_batch(dict(FRAME.items()))
    assert len(list(path.glob("*.parquet"))) > 3
    return load(path)


@st.composite
def conditions(draw):
    field = draw(st.sampled_from(list(FRAME)))
    absent = "dog" if field == "name" else 2.55
    values = st.sampled_from([absent, *FRAME[field].drop_duplicates().tolist()])
    sign = draw(st.sampled_from([*SIGNS, "in", "not in"]))
    return field, sign, draw(values if sign in SIGNS else st.lists(values, max_size=12))


@pytest.mark.one_in(2)
@settings(max_examples=60)
@given(
    filters=st.lists(conditions(), max_size=2),
    sorts=st.lists(st.tuples(st.sampled_from(list(FRAME)), st.booleans()), max_size=2),
    number=st.integers(0, 4),
    size=st.integers(1, 150),
    by=st.sampled_from(["id", "step", "label", "name", "hard"]),
)
def test_any_query_agrees_with_pandas(samples, filters, sorts, number, size, by):
    frame = FRAME
    for field, descending in sorts:
        samples = samples.sort(field, descending)
        frame = frame.sort_values(field, ascending=not descending, kind="stable")
    for field, sign, value in filters:
        samples = samples.where((field, sign, value))
        if sign in SIGNS:
            frame = frame[getattr(operator, SIGNS[sign])(frame[field], value)]
        else:
            frame = frame[frame[field].isin(value) == (sign == "in")]
    assert samples.page(number, size) == frame[number * size :][:size].to_dict("records")
    assert len(samples) == len(frame)
    assert samples.column("id").tolist() == frame["id"].tolist()
    assert list(samples.categories(by).items()) == list(frame.groupby(by).size().items())
    assert samples.confusion("label", "name") == frame.groupby(["label", "name"]).size().to_dict()


def test_the_pages_of_the_categories_hold_every_row_once(samples):
    ids = []
    for label, count in samples.categories("label").items():
        category, pages = samples.where(label=label), math.ceil(count / 7)
        ids += [row["id"] for number in range(pages) for row in category.page(number, 7, ["id"])]
        assert category.page(pages, 7) == []
    assert ids == FRAME.sort_values("label", kind="stable")["id"].tolist()


def test_rows_are_taken_in_the_order_asked(samples):
    assert samples.take([599, 0, -2, 0], "id") == [{"id": n} for n in (599, 0, 598, 0)]
    assert list(samples) == FRAME.to_dict("records")
    for position in (ROWS, -ROWS - 1):
        with pytest.raises(IndexError, match=f"no row {position}"):
            samples[position]


@pytest.mark.parametrize(
    ("index", "fields"), [(None, ["label", "name", "hard"]), (["loss", "name"], ["name"])]
)
def test_the_fields_to_group_by_are_the_discrete_ones_of_the_index(tmp_path, index, fields):
    with Writer(tmp_path, index=index) as writer:
        writer.add(label=1, name="a", hard=True, loss=0.5, essay="long " * 100, x=[1], raw=b"")
    assert load(tmp_path).category_fields == fields


def test_nan_is_the_worst_and_none_comes_last(tmp_path):
    with Writer(tmp_path, {"id": "int8", "loss": "float32", "tag": "string"}) as writer:
        losses = [0.1, None, math.nan, math.inf, -1]
        writer.add_batch(id=range(5), loss=losses, tag=["b", None, "a", "b", None])
    samples = load(tmp_path)
    for view, ids in [
        (samples.sort("loss"), [4, 0, 3, 2, 1]),
        (samples.sort("loss", descending=True), [2, 3, 0, 4, 1]),
        (samples.where(("loss", ">", 5)), [2, 3]),
        (samples.where(("loss", "<", 5)), [0, 4]),
        (samples.where(loss=0.1), [0]),
        (samples.where(loss=math.nan), [2]),
        (samples.where(tag=None), [1, 4]),
        (samples.where(("tag", "!=", "b")), [1, 2, 4]),
    ]:
        assert view.column("id").tolist() == ids
    assert list(samples.categories("tag").items()) == [("a", 1), ("b", 2), (None, 2)]


@pytest.mark.parametrize(
    "column",
    [np.array([2**53 + 1, 2**53, 1]), np.float32([2**24, 2]), np.uint8([0, 255]), np.bool_([0, 1])],
    ids=lambda column: column.dtype.name,
)
@pytest.mark.parametrize("index", [None, []])
def test_numbers_of_another_type_are_compared_exactly(tmp_path, column, index):
    with Writer(tmp_path, index=index) as writer:
        writer.add_batch(x=column)
    for value in (2.0**53, 2**24 + 1, 2**70, 1e300, -1, 0.5):
        for sign, name in SIGNS.items():
            expected = [x for x in column.tolist() if getattr(operator, name)(x, value)]
            assert [row["x"] for row in load(tmp_path).where(("x", sign, value))] == expected


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda s: s.where(lable=1), "no field 'lable'.*'label'"),
        (lambda s: s.where(label="1"), "'label' is int64"),
        (lambda s: s.where("loss > 2"), "A condition is like"),
        (lambda s: s.where(("loss", "=", 2)), "operator '='"),
        (lambda s: s.where(("name", "in", "cat")), "takes a list"),
        (lambda s: s.categories("loss"), "Cannot group by 'loss'"),
        (lambda s: s.sort(["loss"]), "no field"),
        (lambda s: s.page(-1), "number takes a whole number from 0, but got -1"),
        (lambda s: s.take(1), "take"),
        (lambda s: s[:2], "take"),
    ],
)
def test_a_wrong_question_says_what_is_wrong(samples, ask, message):
    with pytest.raises(vitals.Error, match=message):
        ask(samples)


LARGE = 100_000


@pytest.fixture
def reads(monkeypatch):
    """The file, start and end of everything that the store reads from its shards."""
    seen, pread = [], os.pread

    def spy(descriptor, size, start):
        seen.append((os.fstat(descriptor).st_ino, start, start + size))
        return pread(descriptor, size, start)

    monkeypatch.setattr(os, "pread", spy)
    return seen


def write_blobs(path, count, size, **options):
    random = np.random.default_rng(0)
    blobs = [random.bytes(size) for _ in range(count)]
    with Writer(path, **options) as writer:
        ids = np.arange(count)
        writer.add_batch(id=ids, blob=blobs, label=ids % 5, loss=ids * 7 % count / count)
    return blobs


@pytest.mark.parametrize("index", [None, []])
def test_queries_work_with_the_large_values_of_all_other_rows_destroyed(tmp_path, index):
    blobs = write_blobs(tmp_path, 40, LARGE, shard_mb=1, index=index)
    wanted = sorted(range(3, 40, 5), key=lambda n: -(n * 7 % 40))[2:4]
    for file in tmp_path.glob("*.parquet"):
        data, parquet = bytearray(file.read_bytes()), pq.ParquetFile(file)
        with parquet:
            for group, n in enumerate(parquet.read(["id"])["id"].to_pylist()):
                start = parquet.metadata.row_group(group).column(1).data_page_offset
                if n not in wanted:  # checksums cover blocks of 4 KiB, which columns may share
                    data[start + 4096 : start + LARGE - 4096] = bytes(LARGE - 8192)
        file.write_bytes(data)
    samples = load(tmp_path)
    assert samples.categories("label") == dict.fromkeys(range(5), 8)
    assert len(samples.confusion("label", "id")) == 40
    assert len(samples.where(("loss", ">=", 0.5))) == 20
    page = samples.where(label=3).sort("loss", descending=True).page(1, 2)
    assert [row["blob"] for row in page] == [blobs[n] for n in wanted]
    for other in set(range(40)) - set(wanted):
        with pytest.raises(vitals.Error, match="damaged"):
            samples[other]


def test_a_page_of_smaller_values_reads_only_their_row_groups(tmp_path, reads):
    blobs = write_blobs(tmp_path, 4000, 3000)
    worst = load(tmp_path).where(label=3).sort("loss", descending=True)
    ids = [row["id"] for row in worst.page(0, 3, ["id"])]
    reads.clear()
    assert [row["blob"] for row in worst.page(0, 3)] == [blobs[n] for n in ids]
    assert 3 * 3000 < sum(end - start for _, start, end in reads) < 3 * 170_000


def test_counts_open_no_shard_and_a_category_page_only_its_own(tmp_path, reads):
    write_blobs(tmp_path, 1000, 1000, shard_mb=0.1)
    samples = load(tmp_path)
    assert samples.categories("label") == dict.fromkeys(range(5), 200)
    assert len(samples.where(label=2)) == 200
    assert not reads
    assert [row["id"] for row in samples.where(label=2).page(99, 2)] == [992, 997]
    assert len({file for file, _, _ in reads}) == 1
