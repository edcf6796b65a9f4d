"""`tensorvitals audit` runs a real script, prints a checklist, and leaves checkpoints alone."""

import subprocess
import sys

import forked
import pytest

import tensorvitals as vitals
from tensorvitals.analysis.example import latest_example
from tensorvitals.analysis.open_path import open_reader
from tensorvitals.analysis.report import build_report
from tensorvitals.core.checks import CHECKS

SCRIPT = """
import atexit, os, shutil, sys
import torch, torch.nn.functional as F
from torch import nn

itos = list("_^$abcdefghijklm")
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 8)
        self.head = nn.Linear(8, 16)
    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids)[:, None] / 3
        x = F.scaled_dot_product_attention(x, x, x, is_causal="--leak" not in sys.argv)
        return self.head(x[:, 0])

torch.manual_seed(int(os.environ.get("RANK", 0)))
model = Model()
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
BEFORE
try:
    for step in range(10**6):
        ids = torch.randint(3, 16, (6, 12))
        ids[:, 0], ids[:, 8], ids[:, 9:] = 1, 2, 0
        labels = ids.masked_fill((ids == 0) | (torch.arange(12) < 3), -100)
        logits = model(ids, (ids != 0).long())
        F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        EACH_STEP
finally:
    open("finally.txt", "w").close()
"""


@pytest.fixture
def audit(tmp_path):
    def run(*arguments, before="", each_step="", launcher=(), script=SCRIPT, is_fresh=False):
        script = script.replace("BEFORE", before).replace("EACH_STEP", each_step)
        (tmp_path / "train.py").write_text(script)
        command = [sys.executable, *launcher, "-m", "tensorvitals", "audit", "train.py", *arguments]
        if is_fresh:
            return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return forked.run(command, cwd=tmp_path)

    return run


def statuses(output):
    rows = (line.split() for line in output.splitlines())
    return {row[1]: row[0] for row in rows if len(row) > 1 and row[1] in CHECKS}


def test_a_healthy_script_passes_and_its_checkpoint_is_untouched(audit, tmp_path):
    (tmp_path / "best").write_bytes(b"a week of training")
    process = audit(
        before="atexit.register(lambda: open('exit.txt', 'w'))",
        each_step="torch.save(model.state_dict(), 'best'); torch.save({}, f'{step}.pt')",
        is_fresh=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best", "train.py", "vitals"]
    assert (tmp_path / "best").read_bytes() == b"a week of training"
    found = statuses(process.stdout)
    assert found.keys() == CHECKS.keys()
    assert (found["future_leak"], found["precision_loss"]) == ("passed", "n/a")
    assert "the model computes in float32" in process.stdout
    example = [line.split() for line in process.stdout.splitlines()[2:5]]
    assert [row[:2] for row in example] == [
        ["masked", "0-2"],
        ["supervised", "3-8"],
        ["padded", "9-11"],
    ]
    assert (example[0][2][0], example[1][2][-1], example[2][2]) == ("^", "$", "___")
    report = build_report(tmp_path / "vitals")
    assert (report.state, report.last_step) == ("finished", 11)
    assert [check.status for check in report.checks if check.kind == "future_leak"] == ["passed"]
    assert "pieces" not in latest_example(open_reader(tmp_path / "vitals"))


@pytest.mark.slow
def test_the_examples_tokens_are_stored_on_request(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.replace("BEFORE", "").replace("EACH_STEP", ""))
    command = [sys.executable, "-m", "tensorvitals", "audit", "--keep-example", "train.py"]
    assert forked.run(command, cwd=tmp_path).returncode == 0
    pieces = latest_example(open_reader(tmp_path / "vitals"))["pieces"]
    assert (pieces[0], pieces[-1]) == ("^", "_")


def test_a_leak_fails_even_if_a_save_stops_the_script_in_its_first_step(audit, tmp_path):
    (tmp_path / "model.pkl").write_bytes(b"a week of training")
    process = audit("--leak", each_step="open('model.pkl', 'wb')")
    assert process.returncode == 1, process.stdout + process.stderr
    assert statuses(process.stdout)["future_leak"] == "failed"
    assert "stopped before it saved to" in process.stdout
    assert (tmp_path / "model.pkl").read_bytes() == b"a week of training"


@pytest.mark.slow
@pytest.mark.parametrize(
    "each_step",
    [
        "open('new.tmp', 'w').close(); os.replace('new.tmp', 'out/model.pt')",
        "torch.save({}, 'new.tmp'); os.replace('new.tmp', 'out/model.pt')",
        "os.remove('out/model.pt')",
        "os.rename('out/model.pt', 'out/old')",
        "shutil.rmtree('out')",
        "shutil.copy('train.py', 'out/model.pt')",
        "os.makedirs('out/checkpoint-1')",
        "os.rename('out', 'old')",
        "open('out/latest', 'w')",
        "import io; torch.save({}, io.BytesIO()); open('out/uploaded', 'w')",
        "from safetensors.torch import save_file; save_file({}, 'out/model.pt')",
        "torch.jit.script(nn.Linear(1, 1)).save('out/model.pt')",
    ],
)
def test_no_way_of_saving_changes_a_checkpoint(each_step, audit, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.pt").write_bytes(b"a week of training")
    process = audit(each_step=each_step)
    assert process.returncode == 0, process.stdout + process.stderr
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [b"a week of training"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "told"),
    [
        ("shutil.rmtree('out')", "another output folder"),
        ("1 / 0", "ZeroDivision"),
        ("torch.multiprocessing.spawn(print)", "other processes"),
        ("import subprocess; subprocess.run('true', env={'LOCAL_RANK': '1'})", "other processes"),
        ("sys.exit()", "no training"),
    ],
)
def test_a_script_that_does_not_reach_training_exits_with_2(before, told, audit, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.pt").touch()
    process = audit(before=before)
    assert process.returncode == 2
    assert told in process.stderr
    assert (tmp_path / "out/model.pt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kv_cache/out/model.pt", "cache/best", "hf/config.json"])
def test_a_checkpoint_is_recognized_in_any_folder_and_by_its_content(name, audit, tmp_path):
    file = tmp_path / name
    file.parent.mkdir(parents=True)
    content = b"{}" if file.suffix else b"PK\3\4 a week of training"
    file.write_bytes(content)
    (file.parent / "train.bin").touch()
    maps_data = f"open('{file.parent}/train.bin', 'r+b')"
    process = audit(before=maps_data, each_step=f"open('{name}', 'wb')")
    assert process.returncode == 0, process.stdout + process.stderr
    assert file.read_bytes() == content


@pytest.mark.slow
def test_a_script_that_watches_itself_is_audited_too(audit, tmp_path):
    watch = "import tensorvitals; tensorvitals.watch(model, optimizer, audit=False, dir='own')"
    process = audit("--leak", before=watch)
    assert process.returncode == 1, process.stdout + process.stderr
    assert vitals.load(tmp_path / "own").findings[0].kind == "future_leak"


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--leak"]], ids=["healthy", "leak"])
def test_under_torchrun_one_checklist_is_printed(arguments, audit):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    process = audit(*arguments, launcher=launcher)
    assert process.returncode == len(arguments), process.stdout + process.stderr
    assert process.stdout.count("Audit of") == 1
    assert statuses(process.stdout)["future_leak"] == ("failed" if arguments else "passed")


CHILD = """
import multiprocessing, sys, torch
from torch import nn

def train(steps):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(steps):
        model(torch.randn(3, 2)).square().mean().backward()
        optimizer.step()

def save(has_begun):
    torch.save({}, "prepared.pt")
    has_begun.wait()
    has_begun.wait()
    torch.save({}, "new.pt")
    torch.save({}, "old.pt")
    open("old.pt", "wb")

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    barrier = context.Barrier(2)
    saves = sys.argv[2] == "saves"
    child = context.Process(target=save if saves else train, args=(barrier if saves else 10**9,))
    child.start()
    if saves:
        barrier.wait()
        train(4)
        barrier.wait()
    child.join()
    torch.save({}, "final.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("job", ["saves", "trains"])
def test_a_child_process_neither_saves_nor_trains_to_the_end(method, job, audit, tmp_path):
    (tmp_path / "old.pt").write_bytes(b"a week of training")
    process = audit(method, job, script=CHILD)
    assert process.returncode == {"saves": 0, "trains": 2}[job], process.stdout + process.stderr
    assert ("trains in other processes" in process.stderr) == (job == "trains")
    expected = {"old.pt", "prepared.pt"} if job == "saves" else {"old.pt"}
    assert {path.name for path in tmp_path.glob("*.pt")} == expected
    assert (tmp_path / "old.pt").read_bytes() == b"a week of training"


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--leak"]], ids=["healthy", "leak"])
def test_under_fsdp2_the_experiments_run_on_gathered_weights(arguments, audit):
    shard = (
        "from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard; "
        "policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32); "
        "fully_shard(model.head, mp_policy=policy); fully_shard(model, mp_policy=policy)"
    )
    script = SCRIPT.replace("model = nn.parallel.DistributedDataParallel(model)", shard)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    process = audit(*arguments, script=script, launcher=launcher)
    assert process.returncode == len(arguments), process.stdout + process.stderr
    found = statuses(process.stdout)
    assert found["future_leak"] == ("failed" if arguments else "passed"), process.stdout
    assert found["precision_loss"] == "passed", process.stdout
