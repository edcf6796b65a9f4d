"""No secret reaches a file, a terminal or a writer, and training data is its owner's alone."""

import dataclasses
import gzip
import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tensorvitals as vitals
from tensorvitals import cli
from tensorvitals.analysis.performance.timeline import merged_timeline
from tensorvitals.core.errors import WriterError
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import Fact
from tensorvitals.core.secrets import redact
from tensorvitals.core.utils import console
from tensorvitals.store import RunReader
from tensorvitals.store.format import jsonl
from tensorvitals.writers import Command, TensorBoard, Writer
from tensorvitals.writers.tensorboard.schema_pb2 import Summary

SECRET = "Zq81" + "xW7pL2"
URL = f"https://bob:{SECRET}@host.invalid/x"
RECORD = "Patient record 4711"


@pytest.fixture(autouse=True)
def no_remembered_secrets(monkeypatch):
    monkeypatch.setattr(redact, "_remembered", set())


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        cli.main(list(map(str, arguments)))
    return ended.value.code


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def files_with(text, folder):
    def content(path):
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()

    return [path for path in files_in(folder) if text.encode() in content(path)]


def is_private(path):
    return not stat.S_IMODE(path.stat().st_mode) & 0o077


def export_everything(run, folder):
    assert command("report", run, "--html", folder / "report.html") == 0
    assert command("report", run, "--json") == 0
    assert command("export", run, "--table", "findings", "-o", folder / "findings.csv") == 0
    assert command("export", run, "--format", "tensorboard", "-o", folder / "events") == 0


class Listener(Writer):
    def __init__(self):
        super().__init__()
        self.heard = []

    def write_finding(self, finding):
        self.heard.append(repr(finding))

    def write_media(self, media):
        self.heard.append(repr(media.data))


def test_no_file_message_or_writer_gets_a_secret(tmp_path, capsys):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    listener = Listener()
    run = vitals.watch(model, optimizer, dir=tmp_path, writers=[listener, TensorBoard()])

    def train():
        with run:
            run.profile(1)
            for _ in range(4):
                with torch.profiler.record_function(f"fetch {URL}"):
                    model(torch.ones(2)).sum().backward()
                optimizer.step()
            run.log(note=f"read {URL}", image=vitals.Image(np.ones((4, 4)), caption=URL))
            dispatcher = run._dispatcher
            dispatcher.add_fact(Fact("other", 0, {"stack": [f"get({URL!r})"]}))
            dispatcher.add_coverage([{"name": "", "signal": None, "reason": URL}])
            texts = {"message": URL, "advice": URL, "sample_ids": [URL, 1]}
            dispatcher.announce(Finding(kind="own", severity="error", step=1, where="", **texts))
            raise ConnectionError(URL)

    with pytest.raises(ConnectionError, match=SECRET):  # the user's own error is untouched
        train()
    export_everything(run.path, tmp_path)
    assert not files_with(SECRET, tmp_path)
    assert any(path.suffix == ".gz" for path in files_with("bob:***@host", tmp_path))
    assert sum("bob:***@host" in text for text in listener.heard) == 3
    shown = "".join([*listener.heard, *capsys.readouterr(), repr(run.findings)])
    assert SECRET not in shown


def test_warnings_and_errors_of_ours_are_masked(tmp_path):
    class Broken(Writer):
        def open(self, run):
            raise OSError(URL)

    with pytest.warns(console.VitalsWarning, match=r"bob:\*\*\*@"):
        vitals.start(dir=tmp_path, writers=[Broken()]).close()
    with pytest.raises(WriterError, match=r"bob:\*\*\*@"):
        vitals.start(dir=tmp_path, writers=[Broken(on_error="raise")]).close()


def test_error_output_of_a_command_is_masked_before_it_is_cut(tmp_path):
    code = "import sys; sys.exit('password=' + 'Zq81' * 100)"
    writer = Command([sys.executable, "-c", code], names="loss")
    run = vitals.start(dir=tmp_path, writers=[writer])
    with pytest.warns(console.VitalsWarning, match=r"\(password=\*\*\*\)"), run:
        run.log(loss=1.0)


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ({"hub": {"api_keys": [SECRET]}}, []),
        ({}, ["--api-key", SECRET]),
        ({}, [f"wandb.key={SECRET}"]),
    ],
)
def test_secret_setting_is_masked_where_an_error_repeats_it_bare(
    tmp_path, monkeypatch, config, arguments
):
    monkeypatch.setattr(sys, "argv", ["t.py", "--model", "ViTB16x224", *arguments])
    with pytest.raises(ValueError, match=SECRET), vitals.start(dir=tmp_path, config=config):
        raise ValueError(f"ViTB16x224 refused {SECRET}")
    assert not files_with(SECRET, tmp_path)
    assert files_with("ViTB16x224 refused ***", tmp_path)


def test_secrets_that_an_older_run_stored_are_masked_when_it_is_read(tmp_path, capsys):
    run = shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", tmp_path / "run")

    def change(pattern, fields):
        paths = list(run.rglob(pattern))
        assert paths
        for path in paths:
            lines = map(jsonl.decode, path.read_bytes().splitlines())
            path.write_bytes(b"".join(jsonl.encode(line | fields(line)) for line in lines))

    origin = {"config": {"db_pass": SECRET}, "command": ["t.py", "--pwd", SECRET]}
    change("manifest.json", lambda _: origin)
    change("attempt.json", lambda _: origin | {"state": "failed", "error": URL})
    change("findings.jsonl", lambda _: {"message": URL})
    gaps = [{"name": "", "signal": None, "reason": URL}]
    change("coverage.json", lambda _: {"payload": {"gaps": gaps}})
    change("media.jsonl", lambda line: {"data": {"text": URL}} if line["kind"] == "text" else {})
    event = {"name": f"fetch {URL}", "ph": "X", "ts": 0, "dur": 1, "pid": 0, "tid": 0}
    trace = gzip.compress(json.dumps({"traceEvents": [event]}).encode())
    change("profiles/*.json", lambda _: {"timeline_crc32": zlib.crc32(trace)})
    for path in run.rglob("*.trace.json.gz"):
        path.write_bytes(trace)
    assert b"fetch https://bob:***@" in merged_timeline(RunReader(run).profiles())
    export_everything(run, tmp_path / "out")
    assert len(files_with("bob:***@host", tmp_path / "out")) >= 3
    assert not files_with(SECRET, tmp_path / "out")
    assert SECRET not in "".join([*capsys.readouterr(), repr(vitals.load(run).manifest)])


def test_secrets_in_another_tools_log_are_masked_when_it_is_read(tmp_path):
    from tensorboardX import SummaryWriter
    from tensorboardX.summary import hparams

    with SummaryWriter(tmp_path / "log") as writer:
        writer.add_scalar("loss", 1.0, 0)
        writer.add_text("note", URL, 0)
        for summary in hparams({"db_pass": SECRET}, {}):
            writer.file_writer.add_summary(summary)
    export_everything(tmp_path / "log", tmp_path / "out")
    assert vitals.load(tmp_path / "log").config == {"db_pass": "***"}
    assert files_with("bob:***@host", tmp_path / "out")
    assert not files_with(SECRET, tmp_path / "out")


class Normalise(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=-1, keepdim=True)


@pytest.fixture(scope="module")
def shared_run():
    """A run with every kind of training data, recorded with a umask that hides nothing."""
    umask = os.umask(0)
    # Not under pytest's folder, which no other user may enter.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o777)
        model = nn.Sequential(Normalise(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"dir": folder / "runs", "name": "run", "writers": [TensorBoard()]}
        try:
            with vitals.watch(model, optimizer, **options) as run:
                run.dump_next()
                for step in range(4):
                    x = torch.ones(2, 4)
                    x[1] *= step != 3
                    model(x).sum().backward()
                    run.log(loss=1 / (step + 1), spread=vitals.Histogram(np.arange(9.0)))
                    run.log(text=RECORD, image=vitals.Image(np.eye(8), caption=RECORD))
                    run.log(values=[4711, 1], vectors=vitals.Embedding(np.eye(2), [RECORD, "b"]))
                    run.log_samples("val", text=[RECORD, "b"], label=[0, 1])
                    optimizer.step()
            export_everything(run.path, folder / "out")
        finally:
            os.umask(umask)
        yield run.path


def test_training_data_is_readable_by_its_owner_alone(shared_run):
    folder = shared_run.parents[1]
    with_record = files_with(RECORD, folder)
    assert {path.suffix for path in with_record} >= {".jsonl", ".html", ".tsv", ".export"}
    assert all(map(is_private, with_record))
    for part in ("media", "dumps", "samples", "projector"):
        files = [path for path in files_in(folder) if part in path.parts and path.stat().st_size]
        assert files
        assert all(map(is_private, files)), part
    for pattern in ("stats/*", "metrics/*", "manifest.json", "findings.*", "attempt.json"):
        files = list(folder.rglob(pattern))
        assert files
        assert not any(map(is_private, files)), pattern


def test_exports_without_training_data_stay_shareable(tmp_path):
    umask = os.umask(0o022)
    try:
        writer = TensorBoard()
        with vitals.start(dir=tmp_path, writers=[writer]) as run:
            run.log(loss=1.0, spread=vitals.Histogram(np.arange(9.0)))
            writer.add_summary(Summary(value=[{"tag": "a", "simple_value": 1}]), 0)
        export_everything(run.path, tmp_path)
        assert [path.name for path in files_in(tmp_path) if is_private(path)] == ["media.jsonl"]

        writer = TensorBoard(tmp_path / "ready")
        image = {"encoded_image_string": RECORD.encode()}
        with vitals.start(dir=tmp_path, writers=[writer]):
            writer.add_summary(Summary(value=[{"tag": "a", "image": image}]), 0)
        assert list(map(is_private, files_with(RECORD, tmp_path))) == [True]
    finally:
        os.umask(umask)


def test_another_user_gets_the_rest_and_is_told_what_is_private(shared_run):
    folder = shared_run.parents[1]
    run = shutil.copytree(shared_run, folder / "other" / "copy")
    run.parent.chmod(0o755)
    if os.getuid() != 0:
        for path in filter(is_private, files_in(run)):
            path.chmod(0)
    arguments = [sys.executable, Path(__file__).with_name("other_user.py"), shared_run, run]
    results = json.loads(subprocess.check_output(arguments, cwd=folder))
    codes = {name: code for name, (code, _) in results.items()}
    texts = {name: text for name, (_, text) in results.items()}
    assert {name: code for name, code in codes.items() if code} == {
        "check": 1,  # the NaN
        "samples": 2,
        "tensors": 2,
        "page": 2,
    }, texts
    for name in ("report", "events", "samples", "tensors", "text", "image", "page"):
        assert "No permission to read" in texts[name], name
    for name, text in texts.items():
        assert RECORD not in text
        assert "is damaged" not in text, name
        assert "Damaged" not in text, name
    report = json.loads(texts["json"])
    assert report["damaged"] == {}
    assert report["unreadable"] == ["dumps", "incidents", "media", "samples"]
    assert report["findings"][0]["kind"] == "nonfinite"
    assert json.loads(texts["pulse"])["copy"]["damage"] == {}
    assert sum(json.loads(texts["spread"])["items"][0]["counts"]) == 9
    assert "0.25" in texts["export"]
    assert files_in(folder / "other-out")
    assert not files_with(RECORD, folder / "other-out")


@dataclasses.dataclass
class Login:
    password: str
    scale: torch.Tensor


def test_secrets_in_param_groups_and_forward_arguments_are_not_stored(tmp_path):
    class Model(nn.Linear):
        def forward(self, x, options, login):
            h = super().forward(x) * options["scale"] * login.scale
            return h / h.norm(dim=-1, keepdim=True)

    model = Model(2, 2, bias=False)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "api_key": SECRET}], 0.1)
    options = {"api_key": SECRET, "scale": torch.ones(2)}
    with vitals.watch(model, optimizer, dir=tmp_path) as run:
        for x in (torch.ones(1, 2), torch.ones(1, 2), torch.zeros(1, 2)):
            model(x, options, login=Login(SECRET, torch.ones(2))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not files_with(SECRET, tmp_path)
    (index,) = tmp_path.rglob("incident.json")
    assert vitals.replay(index.parent, Model(2, 2, bias=False)).op == "div"
    assert "api_key" in next(run.path.rglob("manifest.json")).read_text()


def test_logged_names_and_labels_are_masked_and_stay_apart(tmp_path):
    first = f"acc/{URL}/{tmp_path.name}"
    second = first.replace(SECRET, SECRET[::-1])
    harmless = ["loss/token=5", "loss/token=6", "attn.key:0", "val/pad_token", "acc@k=10"]
    with vitals.start(dir=tmp_path, writers=[TensorBoard(tmp_path / "board")]) as run:
        run.log({first: 1.0, second: 2.0} | dict.fromkeys(harmless, 0.0))
        run.log({"acc": {first.removeprefix("acc/"): 3.0}, URL: "a note"})
        run.log(points=vitals.Embedding(np.eye(2), labels=["cat", URL]))
        assert [value for _, value in run.history(first)] == [1.0, 3.0]
        assert run.latest(second) == 2.0
    masked = first.replace(SECRET, "***")
    names = set(vitals.load(run.path).metrics()["name"].to_pylist())
    assert {name for name in names if not name.startswith("system/")} == {
        *(masked, f"{masked} (2)", *harmless)
    }
    assert files_with('"cat"', tmp_path)
    assert not files_with(SECRET, tmp_path)
    assert not files_with(SECRET[::-1], tmp_path)
