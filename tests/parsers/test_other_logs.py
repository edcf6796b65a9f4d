"""Console output and the stores of W&B and MLflow: no mutant gets past our errors."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mutation import folder_of, mutants, on_disk, only_our_complaints, read_all
from tracker_files import MLFLOW_FILES, database_with, wandb_file

from tensorvitals.analysis.importers.console import reader

CONSOLE = [
    b"step 0: train loss 4.3, val loss 4.4\niter 0: loss 4.3, time 4ms\niter 9: loss nan\n",
    b"\r 5%|# | 10/60 [00:10<00:20, 2it/s]{'loss': 2.1, 'epoch': 0.5}\n"
    b"\r 9%|# | 20/60 [00:10<00:20, 2it/s]{'loss': '1.1', 'epoch': 1.0}\n{'eval_loss': 2.5}\n",
    b"[rank0] 2025/03/01 10:00:00 Epoch(train) [1][10/20] loss: 1.4 (1.5)\n"
    b"[rank1] Epoch(val) [1][5/5] loss: 2.0\n[rank0] Epoch(train) [2][10/20] loss: 1,400.5\n",
    b"Epoch 1/2\n9/9 [=====] - 3s - loss: 0.5\nEpoch 2/2\n9/9 [=====] - 3s - loss: 0.4",
    b"| time/ | |\n|  total_timesteps | 5 |\n|  loss | 1 |\n---\n[step=9]\n  time/loss=2\n",
]


def read_or_refuse(files):
    with folder_of(files) as folder:
        for path in (folder, folder / next(iter(files))):
            with only_our_complaints():
                read_all(path)


@on_disk
@given(mutants(*CONSOLE))
def test_spoilt_console_output_is_read_or_refused(data):
    read_or_refuse({"a.out": data})


@pytest.mark.slow
@on_disk
@given(st.data())
def test_a_spoilt_wandb_file_is_read_or_refused(data):
    rows = [{"_step": step, "_timestamp": 1.7e9, "a": {"loss": 1.5}} for step in range(3)]
    read_or_refuse({"run-a.wandb": data.draw(mutants(wandb_file(rows)))})


@pytest.mark.slow
@on_disk
@given(st.data(), st.sampled_from(list(MLFLOW_FILES)))
def test_a_spoilt_file_store_is_read_or_refused(data, name):
    read_or_refuse(MLFLOW_FILES | {name: data.draw(mutants(MLFLOW_FILES[name]))})


@on_disk
@given(mutants(database_with({"a" * 32: ("first", 2.5)})))
def test_a_spoilt_database_is_read_or_refused(data):
    read_or_refuse({"mlflow.db": data})


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", [*" 1a.[(|=:\"'-/,", "1,", "1/", "a=1 ", "1%|", "\x1b[", "a(", "1 "]
)
def test_long_lines_of_one_piece_do_not_stall_the_console_reader(piece):
    lines = [start + piece * (19_000 // len(piece)) + " 1\n" for start in ("", "step 1 loss ")]
    reader.read("".join(lines) * 5 + piece * 10**6)


@pytest.mark.slow
def test_a_block_with_very_many_names_does_not_stall_the_console_reader():
    assert reader.read("".join(f"  name{number}=1.5\n" for number in range(30_000))) is None
