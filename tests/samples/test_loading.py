"""The Dataset and the stream, through real DataLoaders."""

import json
import operator
import shutil
import sys
import threading
from pathlib import Path

import forked
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks.launching import finish, start_torchrun
from torch.utils.data import DataLoader, Subset

import tensorvitals as vitals
from tensorvitals.samples import Writer, load

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),  # on few cores
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]

ROWS = 2503
ALL = list(range(ROWS))
get_id = operator.itemgetter("id")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path, ids = tmp_path_factory.mktemp("loading"), np.arange(ROWS)
    with Writer(path, shard_mb=0.03) as writer:
        x = np.repeat(ids, 12).reshape(ROWS, 3, 4).astype(np.float32)
        writer.add_batch(id=ids, x=x, label=ids * 10 // ROWS)
    return path


def ids_from(loader):
    ids = []
    for batch in loader:
        assert (batch["x"] == batch["id"].view(-1, 1, 1)).all()
        ids += batch["id"].tolist()
    return ids


def our_threads():
    return [one for one in threading.enumerate() if one.name.startswith("tensorvitals-samples")]


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_dataset_gives_the_rows_that_the_sampler_asks_for(store, context):
    order = np.random.default_rng(0).permutation(ROWS).tolist()
    dataset = load(store).dataset()
    assert dataset[-1]["id"] == ROWS - 1
    loader = DataLoader(dataset, 256, sampler=order, num_workers=2, multiprocessing_context=context)
    assert ids_from(loader) == order


def test_a_dataset_follows_its_view_fields_and_transform(store):
    view = load(store).where(("id", "<", 5)).sort("id", descending=True)
    assert list(view.dataset(transform=get_id)) == [4, 3, 2, 1, 0]
    assert Subset(view.dataset(["id"]), [3, 1]).__getitems__([1]) == [{"id": 3}]


def test_batches_have_the_float_dtypes_that_were_written(tmp_path):
    written = {
        "target": torch.tensor([0.1, 0.2]),
        "exact": torch.tensor([0.1, 0.2], dtype=torch.float64),
        "half": torch.tensor([[0.1], [0.2]]).half(),
        "brain": torch.tensor([[0.1], [0.2]]).bfloat16(),
    }
    with Writer(tmp_path) as writer:
        writer.add_batch(written)
    for source in (load(tmp_path).dataset(), load(tmp_path).stream(shuffle=False)):
        (batch,) = DataLoader(source, 2)
        for name, values in written.items():
            assert (batch[name].dtype, batch[name].tolist()) == (values.dtype, values.tolist())


def test_the_order_depends_on_the_seed_and_epoch_and_not_on_threads(store):
    def order(epoch=0, **options):
        stream = load(store).stream(fields=["id"], transform=get_id, buffer_mb=0.05, **options)
        stream.set_epoch(epoch)
        return list(stream)

    state = torch.get_rng_state(), np.random.get_state()[1].copy()
    orders = [order(shuffle=False), order(seed=1), order(seed=2), order(1, seed=1)]
    assert orders[0] == ALL
    assert orders[1] == order(seed=1, threads=5)
    assert len(set(map(tuple, orders))) == 4
    assert all(sorted(ids) == ALL for ids in orders)
    assert torch.equal(state[0], torch.get_rng_state())
    assert np.array_equal(state[1], np.random.get_state()[1])


def test_a_store_sorted_by_label_is_mixed_by_a_small_buffer(store):
    labels = [row["label"] for row in load(store).stream(fields=["label"], buffer_mb=0.01)]
    assert min(len(set(labels[at : at + 64])) for at in range(0, ROWS - 64, 64)) >= 7


@settings(max_examples=25)
@given(
    count=st.integers(0, 6) | st.integers(ROWS - 500, ROWS),
    ranks=st.integers(1, 5),
    even=st.sampled_from([None, "drop", "pad"]),
    options=st.fixed_dictionaries(
        {"shuffle": st.booleans(), "buffer_mb": st.sampled_from([0.03, 32])}
    ),
)
def test_ranks_share_out_any_number_of_rows(store, count, ranks, even, options):
    view = load(store).where(("id", "<", count))
    streams = [
        view.stream(fields=["id"], rank=rank, world_size=ranks, even=even, **options)
        for rank in range(ranks)
    ]
    shares = [list(map(get_id, stream)) for stream in streams]
    lengths, ids = list(map(len, shares)), [n for share in shares for n in share]
    assert lengths == list(map(len, streams))
    if even == "drop":
        assert lengths == [count // ranks] * ranks
        assert len(set(ids)) == len(ids)
    elif even == "pad":
        assert lengths == [-(-count // ranks)] * ranks
        assert set(ids) == set(range(count))
    else:
        assert sorted(ids) == list(range(count))
        assert max(lengths) - min(lengths) <= 1


def test_persistent_workers_of_two_ranks_get_each_row_once_in_each_epoch(store):
    epochs = [[], []]
    for rank in range(2):
        stream = load(store).stream(rank=rank, world_size=2, buffer_mb=0.02)
        loader = DataLoader(stream, 100, num_workers=3, persistent_workers=True)
        for epoch, ids in enumerate(epochs):
            stream.set_epoch(epoch)
            ids += ids_from(loader)
    assert sorted(epochs[0]) == sorted(epochs[1]) == ALL
    assert set(epochs[0][: ROWS // 2]) != set(epochs[1][: ROWS // 2])


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_of_a_real_job_find_their_rank(store, tmp_path, context):
    finish(start_torchrun(2, Path(__file__).with_name("streaming.py"), store, tmp_path, context))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert sorted(first + second) == ALL
    assert len(second) - len(first) == 1


def test_no_thread_outlives_an_epoch_a_break_or_an_error(store):
    stream = load(store).stream(buffer_mb=0.02)
    for _ in stream:
        assert our_threads()
        break
    assert not our_threads()
    assert len(list(stream)) == ROWS
    assert not our_threads()
    with pytest.raises(ZeroDivisionError):
        list(load(store).stream(transform=lambda row: 1 / 0))
    assert not our_threads()


@pytest.mark.parametrize("workers", [0, 1])
def test_damage_met_by_a_prefetch_thread_reaches_the_loop(store, tmp_path, workers):
    copy = shutil.copytree(store, tmp_path / "copy")
    (file := max(copy.glob("*.parquet"))).write_bytes(b"")
    batches = iter(DataLoader(load(copy).stream(), 64, num_workers=workers))
    with pytest.raises(vitals.Error, match=file.name):
        next(batches)
    assert not list(batches)
    assert not our_threads()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_script_that_ends_in_the_middle_of_an_epoch_exits_in_silence(store, workers):
    script = f"""
import sys, torch, tensorvitals as vitals
stream = vitals.samples.load(sys.argv[1]).stream(buffer_mb=0.02)
batches = iter(torch.utils.data.DataLoader(stream, 8, num_workers={workers}))
next(batches)
"""
    command = [sys.executable, "-W", "ignore:This DataLoader", "-c", script, store]
    done = forked.run(command)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "options",
    [{"rank": 2, "world_size": 2}, {"rank": 0}, {"even": True}, {"threads": 0}, {"seed": -1}],
)
def test_a_wrong_option_raises_at_the_call(store, options):
    with pytest.raises(vitals.Error, match=list(options)[-1]):
        load(store).stream(**options)
