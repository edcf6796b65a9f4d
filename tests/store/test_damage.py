"""Each file of the kept run is damaged in turn, and read in every way that a user can."""

import json
import re
import shutil
import threading
import urllib.error
import urllib.request
import warnings
import zlib
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
import torch
from fixtures.make_every_kind import DUMP, FAULT, KEPT
from training import Training

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.cli import main
from tensorvitals.core.utils import strict_json
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.dashboard import api
from tensorvitals.dashboard.server import Server
from tensorvitals.store import RunReader
from tensorvitals.store.format import jsonl

FILES = [
    path.relative_to(KEPT).as_posix()
    for path in sorted(KEPT.rglob("*"))
    if path.is_file() and path.stat().st_size
]
# The first of these that a file's path holds says what may be lost with it, of its own rank.
HOLDS = {
    "samples": "samples",
    "incidents": "replay",
    "manifest.json": "config",
    "attempt.json": "",
    "cost.json": "cost",
    "coverage.json": "coverage",
    "open-step": "stats",
    **{what: what for what in ("stats", "metrics", "timings", "histograms", "units")},
    **{what: what for what in ("events", "findings", "media", "dumps", "profiles")},
}


def kind_of(file):
    return re.sub(
        r"-from-|-\w{8}\b|\b[0-9a-f]{8,}|\d", "", re.sub(r"samples/.*/", "samples/", file)
    )


ONE_OF_EACH_KIND = sorted({kind_of(file): file for file in FILES}.values())


def harms(path, count):
    """Damage a file in each way in turn, and leave it as it was."""
    intact = path.read_bytes()
    generator = np.random.default_rng(zlib.crc32(path.name.encode()))
    try:
        for bit in generator.integers(8 * len(intact), size=count):
            path.write_bytes(flipped(intact, bit))
            yield f"bit {bit}"
        for size in [len(intact) // 2, 0][:count]:
            path.write_bytes(intact[:size])
            yield f"cut to {size}"
    finally:
        path.write_bytes(intact)


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << (bit % 8)
    return bytes(changed)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Path(shutil.copytree(KEPT, tmp_path_factory.mktemp("damaged") / "run"))


def readings(recording):
    """Yield a kind of content, a rank, and a call that returns some of its facts."""
    reader = RunReader(recording.path)
    yield "config", None, recording.config.items
    for rank in (0, 1):
        for table in ("stats", "timings", "histograms", "units"):
            yield table, rank, lambda t=table, r=rank: rows_of(getattr(recording, t)(ranks=r))
        of_rank = recording.metrics()
        of_rank = of_rank.filter(of_rank["rank"].to_numpy() == rank)
        yield "metrics", rank, lambda rows=of_rank: rows_of(rows)
        for what in ("cost", "coverage"):
            yield what, rank, lambda w=what, r=rank: reader.events(w, [r])
        yield (
            "events",
            rank,
            lambda r=rank: reader.events("fact", [r]) + reader.events("epoch", [r]),
        )
    for finding in reader.findings():
        yield "findings", finding.rank, lambda f=finding: [{**vars(f), "incident": None}]
    for item in recording.media():
        yield "media", item.rank, lambda i=item: [(i.step, i.name, listed(i.data))]
    for tensor in recording.tensors():
        yield "dumps", tensor.rank, lambda t=tensor: [(t, t.value().tolist())]
    for stored in reader.profiles():
        yield "profiles", stored.rank, lambda s=stored: [s.section("times"), s.timeline()]
    for name in recording.sample_names:
        for rank in (0, 1):
            rows = lambda n=name, r=rank: recording.samples(n).where(rank=r)  # noqa: E731
            yield "samples", rank, lambda rows=rows: map(listed, rows())
    yield "replay", None, lambda: [vitals.replay(recording.path / "incidents" / str(FAULT))]


def rows_of(table):
    return zip(*(column.to_pylist() for column in table.columns), strict=True)


def listed(mapping):
    return {key: np.asarray(value, object).tolist() for key, value in mapping.items()}


def read_everything(run):
    facts, messages = set(), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", VitalsWarning)
        for what, rank, read in readings(vitals.load(run)):
            try:
                facts |= {(what, rank, repr(fact)) for fact in read()}
            except vitals.Error as error:
                messages.append(str(error))
    return facts, messages + [str(warning.message) for warning in caught]


@pytest.fixture(scope="module")
def truth(run):
    facts, messages = read_everything(run)
    assert messages == []
    assert {what for what, _, _ in facts} == set(HOLDS.values()) - {""}
    return facts


def check_reading(run, truth, file, count):
    holds = next(what for part, what in HOLDS.items() if part in file)
    rank = int(file[5]) if file.startswith("rank-") else None
    for harm in harms(run / file, count):
        facts, messages = read_everything(run)
        assert facts <= truth, harm
        assert {fact[:2] for fact in truth - facts} <= {(holds, rank)}, harm
        assert messages or facts == truth, harm
        assert all(file in message for message in messages), harm
        assert list(build_report(run).damaged) == [file], harm


@pytest.mark.one_in(6)
@pytest.mark.parametrize("file", ONE_OF_EACH_KIND[::6])
def test_damaged_file_is_named_and_costs_only_what_it_held(run, truth, file):
    check_reading(run, truth, file, 1)


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES)
def test_the_same_for_every_file_and_more_harms(run, truth, file):
    check_reading(run, truth, file, 2 if file in ONE_OF_EACH_KIND else 1)


def commands(run, scratch):
    return {
        "ls": ["ls", run.parent],
        "report": ["report", run],
        "html": ["report", run, "--html", scratch / "report.html"],
        "check": ["check", run, "--json"],
        "diff": ["diff", KEPT, run, "--json"],
        "replay": ["replay", run],
        "tensors": ["tensors", run, "fc", "--slice", "...", "--node"],
        "profile": ["profile", run, "--timeline", scratch / "timeline.json", "--force"],
        "samples": ["samples", run, "--name", "val"],
        "sql": ["sql", "select rank, count(*), max(rms) from stats group by 1 order by 1", run],
        "export": ["export", run],
        "events": ["export", run, "--format", "tensorboard", "-o", scratch / "events", "--force"],
    }


@pytest.fixture
def call(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return stop.value.code, re.sub(r"\S+ KiB on disk", "", out), err

    return call


@pytest.fixture(scope="module")
def intact_answers():
    return {}


def alarms(findings):
    return {(f["kind"], f["step"]) for f in findings if f["severity"] != "note"}


@pytest.mark.slow
@pytest.mark.parametrize("file", ONE_OF_EACH_KIND)
def test_a_command_answers_as_before_or_names_the_file(run, call, intact_answers, file):
    calls = commands(run, run.parents[1])
    for name, arguments in calls.items():
        if name not in intact_answers:
            intact_answers[name] = call(*arguments)
            assert intact_answers[name][0] == (name == "check"), intact_answers[name]
    for harm in harms(run / file, 1):
        answers = {name: call(*arguments) for name, arguments in calls.items()}
        for name, (status, out, err) in answers.items():
            assert answers[name] == intact_answers[name] or file in out + err, (harm, name)
            assert status != 2 or name in ("replay", "tensors", "samples", "profile"), (harm, err)
        assert json.loads(answers["diff"][1])["verdict"] != "different", harm
        assert alarms(json.loads(answers["check"][1])["findings"]) <= {("nonfinite", FAULT)}, harm
        assert set(answers["export"][1].split()) <= set(intact_answers["export"][1].split()), harm


def questions():
    tensor = {"name": "fc", "signal": "output", "step": DUMP, "rank": 1}
    identity = "kind", "step", "rank", "where"
    asked = [
        *(
            ("overview/evidence", {key: getattr(finding, key) for key in identity})
            for finding in vitals.load(KEPT).findings
        ),
        *(one for name in api.OFFLINE for one in api.module(name).offline(RunReader(KEPT))),
        ("compare/map", {"signal": "output"}),
        ("media/at", {"name": "picture", "kind": "image", "rank": 1}),
        ("metrics/csv", {"name": "loss"}),
        *(("samples/page", {"name": name}) for name in ("val", "explanations")),
        ("samples/one", {"name": "val", "position": 0}),
        ("tensors/about", tensor),
        ("tensors/plane", tensor | {"at": "0,0", "rows": 0, "columns": 1}),
    ]
    rest = sorted(api.all_routes().keys() - {route for route, _ in asked})
    return [*asked, *((route, {}) for route in rest)]


@pytest.fixture
def ask(run):
    server = Server(run.parent, port=0)
    thread = threading.Thread(target=server.serve)
    thread.start()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, parameters):
        query = urlencode(dict.fromkeys(("run", "a", "b"), run.name) | parameters)
        try:
            response = opener.open(f"{server.url.replace('/?', f'/api/{route}?')}&{query}")
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    yield ask
    server.stop()
    thread.join()


@pytest.mark.slow
@pytest.mark.parametrize("file", ONE_OF_EACH_KIND)
def test_the_dashboard_never_fails_and_names_the_file(run, ask, file):
    for harm in harms(run / file, 1):
        for route, parameters in questions():
            status, text = ask(route, parameters)
            is_gone = status == 400 and file.endswith(".jsonl")  # with its line in a log
            assert status == 200 or file in text or is_gone, (harm, route, text)
        assert list(json.loads(ask("runs/pulse", {})[1])[run.name]["damage"]) == [file], harm


def test_no_flipped_bit_passes_for_a_newer_format_or_a_torn_record(run):
    live, log = (next(run.rglob(name)) for name in ("metrics/*.arrows", "dumps.jsonl"))
    manifest = run / "manifest.json"
    places = [
        (manifest, manifest.read_bytes().index(b'1, "name"'), 1, RunReader.manifest),
        (live, live.read_bytes().rindex(b"tensorvitals-record:"), 36, RunReader.last_step),
        (log, log.stat().st_size - 1, 1, RunReader.tensors),
    ]
    for path, start, length, read in places:
        intact = path.read_bytes()
        try:
            for bit in range(8 * start, 8 * (start + length), 1 if length == 1 else 7):
                path.write_bytes(flipped(intact, bit))
                read(reader := RunReader(run, warn=False))
                assert list(reader.damage) == [path.relative_to(run).as_posix()], bit
        finally:
            path.write_bytes(intact)


def test_diff_falls_back_on_statistics_where_a_dump_is_damaged(tmp_path):
    a, b = (
        Training(data=lambda t, shift=shift: torch.ones(6, 4) + shift * (t.index == 1))
        .record(2, dir=tmp_path, dump=1)
        .path
        for shift in (0, 1)
    )
    for dump in b.rglob("dumps/*.safetensors"):
        dump.write_bytes(b"")
    with pytest.warns(VitalsWarning, match="safetensors is damaged"):
        first = vitals.diff(a, b).first
    assert (first.step, first.name, first.signal) == (1, "", "input")


def test_incident_without_checksums_is_refused(tmp_path):
    incident = shutil.copytree(KEPT / "incidents" / str(FAULT), tmp_path / "incident")
    index = json.loads((incident / "incident.json").read_text())
    del index["checksums"], index["crc32"]
    (incident / "incident.json").write_text(json.dumps(index))
    with pytest.raises(vitals.Error, match="checksum does not match"):
        vitals.replay(incident)


@pytest.fixture
def newer(tmp_path):
    """A later format may change anything but the manifest's first fields."""
    run = Path(shutil.copytree(KEPT, tmp_path / "runs" / "newer"))
    (run / "manifest.json").write_text('{"format":"tensorvitals","format_version":2}')
    for path in run.rglob("attempt.json"):
        path.write_bytes(jsonl.encode({"process": {}}))
    return run


REFUSAL = r"manifest\.json has format 2.* only up to format 1\. Upgrade"


def test_newer_format_is_refused_by_every_function_and_left_as_it_is(newer):
    before = {path: path.stat().st_mtime_ns for path in newer.parent.rglob("*")}
    for refused in (
        lambda: vitals.load(newer),
        lambda: vitals.load(newer.parent),
        lambda: vitals.check(newer),
        lambda: vitals.diff(KEPT, newer),
        lambda: vitals.start(dir=newer.parent, resume=True),
        lambda: vitals.start(dir=newer.parent, name="newer", resume=True, step=5),
    ):
        with pytest.raises(vitals.Error, match=REFUSAL):
            refused()
    assert {path: path.stat().st_mtime_ns for path in newer.parent.rglob("*")} == before


def test_newer_format_is_refused_by_every_command_and_hides_no_other_run(newer, call, tmp_path):
    calls = commands(newer, tmp_path) | {"dump": ["dump", newer]}
    calls["request"] = ["profile", newer, "--request", "1"]
    shutil.copytree(KEPT, newer.with_name("older"))
    for name, arguments in calls.items():
        status, out, err = call(*arguments)
        assert re.search(REFUSAL, err), name
        assert (status, "killed" in out) == ((0, True) if name == "ls" else (2, False))


def test_newer_run_is_known_by_its_manifest_alone(newer):
    for rank in newer.glob("rank-*"):
        shutil.rmtree(rank)
    with pytest.raises(vitals.Error, match=REFUSAL):
        vitals.load(newer.parent)
    with pytest.raises(vitals.Error, match=REFUSAL):
        vitals.start(dir=newer.parent, name="newer", resume=True)


def test_newer_format_is_refused_by_the_dashboard(run, ask):
    intact = (run / "manifest.json").read_text()
    (run / "manifest.json").write_text(
        strict_json.dumps(json.loads(intact) | {"format_version": 2})
    )
    try:
        for route, parameters in questions():
            if route not in ("runs/names", "runs/pulse", "runs/scores"):
                assert re.search(REFUSAL, ask(route, parameters)[1]), route
    finally:
        (run / "manifest.json").write_text(intact)


def test_newer_incident_is_refused(tmp_path):
    (tmp_path / "incident.json").write_text('{"format_version": 2}')
    with pytest.raises(vitals.Error, match=r"incident\.json has format 2.*Upgrade"):
        vitals.replay(tmp_path)
