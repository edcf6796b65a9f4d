"""Loaders that repeat samples by mistake, and those that do so on purpose."""

import itertools
import pickle

import pytest
import torch
from audit.state_kit import slow_after, verdict
from faults import kit
from torch.utils import data

import tensorvitals as vitals
from tensorvitals.analysis.checklist import checklist
from tensorvitals.capture.data.fingerprints import sample_fingerprints
from tensorvitals.capture.data.recurrence import count_recurrences
from tensorvitals.core.records import Fact
from tensorvitals.rules import RepeatedSamples
from tensorvitals.store import RunReader
from tensorvitals.torch_internals import loaders

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


def seeded(seed):
    return torch.Generator().manual_seed(seed)


SAMPLES = torch.randn(256, 16, generator=seeded(0))


class Stream(data.IterableDataset):
    def __init__(self, samples_of):
        self.samples_of = samples_of

    def __iter__(self):
        worker = data.get_worker_info()
        return iter(self.samples_of(worker.id if worker else 0))


class SizedStream(Stream):
    def __len__(self):
        return len(self.samples_of(0))


class Noisy(data.Dataset):
    """Each worker gets a copy of the generator, and so draws the same noise."""

    def __init__(self):
        self.generator = seeded(1)

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return SAMPLES[index], torch.randn(16, generator=self.generator)


class Augmented(Noisy):
    def __init__(self, is_shared):
        self.generator = seeded(1) if is_shared else None

    def __getitem__(self, index):
        return SAMPLES[index] + torch.randn(16, generator=self.generator)


class Endless(data.IterableDataset):
    def __iter__(self):
        generator = seeded(0)
        while True:
            yield torch.randn(16, generator=generator)


def train(tmp_path, batches, kind="repeated_samples", **options):
    model = kit.Net(lambda m, *inputs: m.fc(sum(inputs)), fc=torch.nn.Linear(16, 4))
    optimizer = kit.sgd(model, 0.01)
    with vitals.watch(model, optimizer, dir=tmp_path, **options) as run:
        for batch in batches:
            optimizer.zero_grad()
            model(*batch if isinstance(batch, list) else [batch]).square().mean().backward()
            optimizer.step()
    return verdict(run, kind)


def epochs(loader, count=2, steps=None, before=lambda epoch: None):
    for epoch in range(count):
        before(epoch)
        yield from itertools.islice(loader, steps)


def loader(dataset=SAMPLES[:32], **options):
    return data.DataLoader(dataset, 8, **options)


def distributed_epochs(sets_epoch):
    sampler = data.DistributedSampler(SAMPLES[:64], num_replicas=2, rank=0)
    return epochs(
        loader(SAMPLES, sampler=sampler), before=lambda epoch: sampler.set_epoch(epoch * sets_epoch)
    )


IN_ONE_PROCESS = {
    "set_epoch is not called": (lambda: distributed_epochs(False), "warning"),
    "set_epoch is called": (lambda: distributed_epochs(True), None),
    "seeded in each epoch": (
        lambda: epochs(loader(shuffle=True), before=lambda epoch: torch.manual_seed(0)),
        "warning",
    ),
    "shuffled epochs": (lambda: epochs(loader(shuffle=True), 3), None),
    "a shuffled epoch is cycled": (
        lambda: itertools.islice(itertools.cycle(loader(shuffle=True)), 14),
        "note",
    ),
    "an unshuffled epoch is cycled": (
        lambda: itertools.islice(itertools.cycle(loader()), 14),
        None,
    ),
    "other data follows a shuffled epoch": (
        lambda: itertools.chain(loader(shuffle=True), SAMPLES[:80].split(8)),
        None,
    ),
    "unshuffled epochs": (lambda: epochs(loader(), 3), None),
    "an endless stream restarts": (lambda: epochs(loader(Endless()), 3, 5), "warning"),
    "a trial, then the training": (lambda: epochs(loader(Endless()), 2, 5), None),
    "a stream is built for each epoch": (
        lambda: (x for _ in range(3) for x in itertools.islice(loader(Endless()), 5)),
        "warning",
    ),
    "a finite stream restarts": (lambda: epochs(loader(Stream(lambda _: SAMPLES[:32]))), None),
    "a stream is stopped exactly at its end": (
        lambda: epochs(loader(Stream(lambda _: SAMPLES[:32])), 4, 4),
        "note",
    ),
    "a trainer stops at a stream's length": (
        lambda: epochs(loader(SizedStream(lambda _: SAMPLES[:32])), 3, 4),
        None,
    ),
    "the batch's place is an input": (
        lambda: (
            [x, torch.full_like(x, at / 8)]
            for _ in range(2)
            for at, x in enumerate(loader(SAMPLES[:64], shuffle=True))
        ),
        None,
    ),
    "a trial on the first batches": (lambda: epochs(loader(SAMPLES), 3, 4), "note"),
    "indices share samples": (lambda: loader(SAMPLES[:16].repeat(4, 1), shuffle=True), "note"),
    "each batch is used twice": (lambda: (x for x in loader(SAMPLES[:64]) for _ in "ab"), None),
}
WITH_WORKERS = {
    "one stream": (lambda: loader(Stream(lambda _: SAMPLES[:48]), num_workers=2), "warning"),
    "a split stream": (lambda: loader(Stream(lambda w: SAMPLES[w:96:2]), num_workers=2), None),
    "one seed for the noise": (lambda: loader(Noisy(), num_workers=2), "warning"),
    "one seed for added noise": (
        lambda: loader(Augmented(True), shuffle=True, generator=seeded(0), num_workers=2),
        "warning",
    ),
    "a seed for each worker": (lambda: loader(Augmented(False), shuffle=True, num_workers=2), None),
    "rows continue from batch to batch": (
        lambda: loader(SAMPLES.view(32, 8, 16).cumsum(0).flatten(0, 1), num_workers=2),
        None,
    ),
    "a sampler repeats batches": (
        lambda: data.DataLoader(
            SAMPLES,
            batch_sampler=[range(i // 2 * 8, i // 2 * 8 + 8) for i in range(12)],
            num_workers=2,
        ),
        None,
    ),
}


@pytest.mark.parametrize("name", slow_after(2, IN_ONE_PROCESS))
def test_repeated_epochs_are_told_from_ordinary_ones(tmp_path, name):
    batches, severity = IN_ONE_PROCESS[name]
    assert train(tmp_path, batches())[0] == severity


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_WORKERS)
def test_workers_that_repeat_each_other_are_found(tmp_path, name):
    batches, severity = WITH_WORKERS[name]
    assert train(tmp_path, batches())[0] == severity


def first_batches(source):
    return (next(iter(source)) for _ in range(25))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batches", "severity"),
    [
        (lambda: first_batches(loader()), "warning"),
        (lambda: first_batches(loader(Endless())), "warning"),
        (lambda: first_batches(loader(shuffle=True)), None),
        (lambda: first_batches(loader(SAMPLES[:8])), "note"),
        (lambda: [next(iter(loader()))] * 25, "note"),
    ],
    ids=["in order", "a stream", "shuffled", "the only batch", "one batch on purpose"],
)
def test_a_loader_that_is_started_for_each_step_must_shuffle(tmp_path, batches, severity):
    assert train(tmp_path, batches(), "repeated_batch")[0] == severity


@pytest.mark.slow
def test_deferred_reads_find_the_same(tmp_path):
    assert train(tmp_path, epochs(loader(Endless()), 3, 5), defer=True)[0] == "warning"
    batches = WITH_WORKERS["one seed for added noise"][0]()
    assert "same random numbers" in train(tmp_path, batches, defer=True)[1]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "status"), [(0, "not applicable"), (2, "passed")])
def test_the_checklist_counts_rows_and_passes_only_what_could_fail(tmp_path, workers, status):
    model = kit.Net(lambda m, x, offsets: m.fc(x), fc=torch.nn.Linear(16, 4))
    optimizer = kit.sgd(model, 0.01)
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        for x in loader(SAMPLES[:48], num_workers=workers):
            optimizer.zero_grad()
            model(x, torch.arange(64)).square().mean().backward()
            optimizer.step()
    checks = {check.kind: check for check in checklist(RunReader(run.path), run.findings)}
    assert checks["repeated_samples"].status == status
    assert ("first 48 samples" in checks["repeated_samples"].details[0]) == bool(workers)
    for kind in ("gradient_misscaled", "state_not_loaded", "bad_schedule"):
        assert checks[kind].status == "not applicable"


@pytest.mark.slow
def test_a_trial_after_a_load_may_repeat_the_order_of_the_one_before(tmp_path):
    model = torch.nn.Linear(16, 4)
    optimizer = kit.sgd(model, 0.01)
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        for _ in range(3):
            model.load_state_dict(model.state_dict())
            for x in loader(shuffle=True, generator=seeded(0)):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
    assert verdict(run, "repeated_samples") == (None, None)


@pytest.mark.slow
def test_the_wrappers_change_no_batch_and_are_removed(tmp_path):
    def wrapped():
        owners = torch.nn.Module, torch.optim.Optimizer
        return [loaders.Iterator.__next__, *(owner.load_state_dict for owner in owners)]

    def draw():
        torch.manual_seed(0)
        source = pickle.loads(pickle.dumps(loader(shuffle=True)))
        return torch.cat([*epochs(source), torch.rand(1, 16)])

    originals = wrapped()
    model = torch.nn.Linear(16, 4)
    expected = draw()
    with vitals.watch(model, dir=tmp_path):
        assert not set(wrapped()) & set(originals)
        assert torch.equal(draw(), expected)
        load = pickle.dumps(model.load_state_dict)
    assert wrapped() == originals
    assert b"tensorvitals" not in load


def shuffled(count, seed):
    return torch.randperm(count, generator=seeded(seed)).tolist()


STREAMS = {
    "each shuffles all of the data": (lambda w: shuffled(2000, w), True),
    "each shuffles a buffer": (
        lambda w: [i // 64 * 64 + j for i in range(0, 512, 64) for j in shuffled(64, w + i)],
        True,
    ),
    "few possible values": (
        lambda w: torch.randint(50, (512,), generator=seeded(w)).tolist(),
        False,
    ),
    "with replacement": (
        lambda w: torch.randint(2000, (512,), generator=seeded(w)).tolist(),
        False,
    ),
    "a constant prompt": (lambda w: [0] * 512, False),
    "groups of one prompt": (lambda w: [i // 4 * 4 + w for i in range(512)], False),
    "a cycle that is split": (lambda w: [i % 601 for i in range(w, 2048, 4)], False),
}


@pytest.mark.parametrize("name", STREAMS)
def test_shuffled_copies_of_a_stream_are_told_from_chance(name):
    stream_of, is_faulty = STREAMS[name]
    streams = [stream_of(worker) for worker in range(4)]
    batches = [stream[at : at + 8] for at in range(0, 512, 8) for stream in streams]
    found = []
    for seen in (8, 16, 32, 64, 128, 256):
        counts = count_recurrences(batches[:seen], 4) | {"name": "x", "is_continuous": True}
        info = {"workers": 4, "is_stream": True, "order": None, "batches": None}
        facts = {"since": 0, "batches": seen, "loader": info, "inputs": [counts]}
        found += RepeatedSamples().notice(Fact("sample_recurrence", seen, facts))
    assert bool(found) == is_faulty


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_fingerprint_follows_the_sample_and_not_its_row(dtype):
    batch = torch.eye(40).to(dtype).view(40, 5, 8)
    fingerprints = sample_fingerprints(batch, 0)
    assert len(fingerprints.unique()) == 40
    assert torch.equal(sample_fingerprints(batch.flip(0).transpose(0, 1), 1), fingerprints.flip(0))


def test_the_private_parts_of_a_loader_s_iterator_are_as_expected():
    source = loader()
    iterator = iter(source)
    next(iterator)
    assert isinstance(iterator, loaders.Iterator)
    assert (loaders.batches_given(iterator), loaders.workers_of(iterator)) == (1, 0)
    assert loaders.dataset_of(iterator) is source.dataset
    assert loaders.index_sampler_of(iterator) is source.batch_sampler
