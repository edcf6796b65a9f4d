"""Console output in the layouts of well-known training scripts. The numbers are made up."""

import json
import math
import subprocess
import sys

import pytest

import tensorvitals as vitals
from tensorvitals.analysis.importers.console import reader
from tensorvitals.analysis.open_path import open_reader
from tensorvitals.core.errors import ReadError

LOSS = {1: 4.25, 2: 3.5, 3: 2.75, 4: 2.125, 5: 1.5, 6: 1.25}
STAMP = "2025-03-01 10:00:07,250"


def each(template):
    """Fill a template in for six steps, as two epochs of 30 batches."""
    return "".join(
        template(n=10 * i, x=x, epoch=(i + 2) // 3, batch=10 * ((i - 1) % 3 + 1)) + "\n"
        for i, x in LOSS.items()
    )


def printed(training, after_epoch="", start=""):
    def template(**fields):
        evaluation = after_epoch if fields["batch"] == 30 else ""
        return (training + "\n" + evaluation).format(
            **fields, v=fields["x"] + 1, part=round(fields["n"] / 30, 2), stale=fields["n"] - 3
        )

    return start + each(template)


def bar(count):
    return f"\r 50%|█████     | {count} [00:10<00:20,  2.00it/s]"


SOURCE = """import torch
val_loss_every = 125
loss = 0
for step in range(100):
    val_loss = 0
    # step 5 loss 9.0
    log(step=1, loss=0.5)
    loss = 1
"""
EVALUATION = bar("4/8") + bar("8/8") + "\n{{'eval_loss': {v}, 'eval_f1': 0.5, 'epoch': {part}}}"
# The output, and the names of its training and validation loss.
LAYOUTS = {
    "nanoGPT": (
        printed(
            "iter {n}: loss {x}, time 40.58ms, mfu -100.00%",
            "step {n}: train loss 9.0, val loss {v}\nsaving checkpoint to out",
            "tokens per iteration will be: 16,384\nnumber of parameters: 10.65M\n",
        ),
        "loss",
        "val loss",
    ),
    "modded-nanogpt": (
        printed(
            "step:{n}/60 train_loss:{x} train_time:{n}ms step_avg:nanms",
            "step:{n}/60 val_loss:{v} train_time:{n}ms step_avg:90.00ms",
            SOURCE,
        ),
        "train_loss",
        "val_loss",
    ),
    "fairseq": (
        printed(
            "2025-03-01 10:00:07 | INFO | train_inner | epoch 00{epoch}: {batch} / 31 "
            "loss={x}, nll_loss=9, wps=12.5, num_updates={n}, lr=1e-05, gnorm=0.9, wall=7",
            "2025-03-01 10:00:07 | INFO | valid | epoch 00{epoch} | valid on 'valid' subset | "
            "loss {v} | nll_loss 8 | num_updates {n}\n"
            "2025-03-01 10:00:07 | INFO | train | epoch 00{epoch} | loss 9.9 | nll_loss 9 | "
            "wps 1234.5 | num_updates {n} | lr 1e-05 | gnorm 0.9 | wall 7",
        ),
        "loss",
        "val/loss",
    ),
    "fairseq as JSON": (
        printed(
            f"[{STAMP}][train_inner][INFO] - "
            '{{"epoch": {epoch}, "update": {part}, "loss": "{x}", "num_updates": "{n}"}}',
            f"[{STAMP}][valid][INFO] - "
            '{{"epoch": {epoch}, "valid_loss": "{v}", "valid_num_updates": "{n}"}}',
        ),
        "loss",
        "valid_loss",
    ),
    "Trainer": (
        printed(
            bar("{n}/60") + "{{'loss': {x}, 'learning_rate': 5e-05, 'epoch': {part}}}",
            EVALUATION,
            "Loading checkpoint shards:" + bar("2/2") + "\n  Num Epochs = 2\n  Total steps = 60\n",
        ),
        "loss",
        "eval_loss",
    ),
    "Trainer with quotes and a fast bar": (
        printed(
            bar("{stale}/60") + "\r   \r{{'loss': '{x}', 'epoch': '{part}'}}\n" + bar("{n}/60"),
            EVALUATION + "\n" + bar("{n}/60"),
        ),
        "loss",
        "eval_loss",
    ),
    "mmengine": (
        printed(
            "03/01 10:00:07 - mmengine - INFO - Epoch(train)  [{epoch}][{batch:3}/30]  "
            "lr: 1e-03  eta: 1 day, 2:10:00  time: 0.21  loss: {x}  loss_cls: 0.5",
            "03/01 10:00:07 - mmengine - INFO - Epoch(val) [{epoch}][ 5/10]    eta: 0:00:01  "
            "time: 0.1\n03/01 10:00:07 - mmengine - INFO - Epoch(val) [{epoch}][10/10] loss: {v}",
            "model = dict(\n    loss=dict(loss_weight=1.0),\n    loss_weight=0.4)\n",
        ),
        "loss",
        "val/loss",
    ),
    "mmengine by iteration": (
        printed(
            "2025/03/01 10:00:07 - mmengine - INFO - Iter(train) [  {n}/8000]  loss: {x}",
            "2025/03/01 10:00:07 - mmengine - INFO - Iter(val) [500/500]  loss: {v}",
        ),
        "loss",
        "val/loss",
    ),
    "Megatron": (
        printed(
            "3:  [2025-03-01 10:00:07] iteration {n:8}/     500 | elapsed time per iteration (ms): "
            "812.5 | lm loss: {x:E} | loss scale: 1.0 | number of nan iterations:   0 |",
            "3:  validation loss at iteration {n} | lm loss value: {v:E} | lm loss PPL: 7.5E+01 | ",
        ),
        "lm loss",
        "val/lm loss",
    ),
    "torchtitan": (
        printed(
            "\n".join(
                f"[rank{rank}]:[titan] {STAMP} - INFO - \x1b[31mstep: {{n:2}}  "
                "\x1b[32mloss:  {x}  \x1b[38;2;180;60;0mmemory:  9.50GiB(12.00%)  tps: 5,120"
                for rank in (1, 0)
            ),
            f"[rank0]:[titan] {STAMP} - root - INFO - validate step: {{n}}  loss:  {{v}}",
        ),
        "loss",
        "val/loss",
    ),
    "llm.c": (
        printed(
            "step {n:4}/60 | loss {x} (+nanz)| norm 1.5 (-0.31z)| 300.1 ms | 40.1% bf16 MFU",
            "val loss {v}",
        ),
        "loss",
        "val loss",
    ),
    "OLMo": (
        printed(
            f"{STAMP}\tnode:0\tolmo.train:966\tINFO\t[step={{n}}/60,epoch=0]\n"
            "    train/CrossEntropyLoss={x}\n    throughput/total_tokens=4,194,304"
        ),
        "train/CrossEntropyLoss",
        None,
    ),
    "Stable-Baselines3": (
        printed(
            "-----------\n| time/              |      |\n|    iterations      | 3    |\n"
            "|    total_timesteps | {n}  |\n| train/             |      |\n"
            "|    loss            | {x} |\n-----------"
        ),
        "train/loss",
        None,
    ),
    "timm": (
        printed(
            "Train: {epoch} [  {batch}/30 ( 33%)]  Loss: {x} (9.00)  Time: 0.5s, 20.1/s  LR: 1e-4",
            "Test: [   0/48]  Loss:   7.000 ( 7.000)\nTest: [  48/48]  Loss:   8.000 ( {v})",
        ),
        "Loss",
        "test/Loss",
    ),
    "Swin": (
        printed("[swin] (main.py 221): INFO Train: [{epoch}/300][{batch}/30]\tloss {x} (9.0)"),
        "loss",
        None,
    ),
    "DeiT": (
        printed(
            "Epoch: [{epoch}]  [ {batch}/30]  eta: 0:10:01  lr: 0.1  loss: {x} (9.0)  max mem: 12",
            "Averaged stats: lr: 0.0001  loss: 9.5 (9.0)\nTest:  [32/33]  loss: 7.0 ({v})\n"
            "* Acc@1 72.0 Acc@5 91.0 loss {v}",
        ),
        "loss",
        "test/loss",
    ),
    "Lightning": (
        printed(
            "\rEpoch {epoch}: 50%|██  | {batch}/30 [00:01<00:02, 9.1it/s, v_num=0, loss=9]"
            "\rEpoch {epoch}: 50%|██  | {batch}/30 [00:01<00:02, 9.1it/s, v_num=0, loss={x}]",
            "\rValidation DataLoader 0: 50%|██ | 2/4 [00:01<00:02, 9.1it/s]\x1b[A"
            "\rEpoch {epoch}: 100%|██| 30/30 [00:01<00:00, 9it/s, v_num=0, loss={x}, val_loss={v}]",
        ),
        "loss",
        "val_loss",
    ),
    "Keras": (
        printed(
            "Epoch {epoch}/2\n{batch}/30 [=====>....] - ETA: 3s - loss: {x} - accuracy: 0.5\b\b\b",
            "30/30 [==========] - 3s 5ms/step - loss: {x} - accuracy: 0.5 - val_loss: {v}",
        )
        + "7/7 [==========] - 0s 2ms/step - loss: 9.0 - accuracy: 0.5\n",
        "loss",
        "val_loss",
    ),
    "PyTorch's examples": (
        printed(
            "Train Epoch: {epoch} [{batch}/30 (33%)]\tLoss: {x}",
            "\nTest set: Average loss: {v}, Accuracy: 9800/10000 (98%)",
        ),
        "Loss",
        "test/Average loss",
    ),
    "a table": (
        printed("  Epoch  GPU_mem  box_loss  Size\n  {n}/60  2.5G  {x}  640:" + bar("8/8")),
        "box_loss",
        None,
    ),
    "Trainer on two nodes": (
        printed(bar("{n}/60") + "\n{{'loss': {x}, 'grad_norm': 1.5, 'epoch': {part}}}" * 2),
        "loss",
        None,
    ),
    "sentences": (
        printed("Average loss at step {n}: {x}", "Val loss is {v}"),
        "Average loss",
        "Val loss",
    ),
    "a heading": (
        printed("mode=train step={n} loss=tensor({x}, device='cuda:0')", "Validation\nloss: {v}"),
        "loss",
        "val/loss",
    ),
}


def series(log, name):
    points = log.points.take(log.points.code == log.names.index(name))
    return list(zip(points.step.tolist(), points.value.tolist(), strict=True))


def read(text):
    return reader.read(text.replace("\r", "\n"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_and_validation_values_get_their_own_names_and_steps(tmp_path, layout):
    text, training, validation = LAYOUTS[layout]
    (tmp_path / "train.log").write_bytes(text.encode())
    recording = vitals.load(tmp_path)
    expected = {training: [(10 * i, x) for i, x in LOSS.items()]}
    expected |= {validation: [(30, 3.75), (60, 2.25)]} if validation else {}
    rows = recording.metrics().to_pylist()
    found = {
        name: [(r["step"], r["value"]) for r in rows if r["name"] == name] for name in expected
    }
    assert found == expected


@pytest.mark.slow
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("Lightning",)])
def test_a_log_that_is_cut_anywhere_has_no_wrong_loss(layout):
    text, training, _ = LAYOUTS[layout]
    right = {(10 * i, x) for i, x in LOSS.items()}
    for end in range(len(text) * 3 // 4, len(text)):
        assert set(series(read(text[:end]), training)) <= right, text[:end][-200:]


def test_a_growing_log_is_followed_without_its_half_written_value(tmp_path):
    path = tmp_path / "train.out"
    path.write_text("step 1 loss 2.5\nstep 2 loss 2.25\nstep 3 loss 1")
    opened = open_reader(path)
    assert opened.rows("metrics")["value"].to_pylist() == [2.5, 2.25]
    with path.open("a") as file:
        file.write("2.5e-1\n")
    assert opened.current().rows("metrics")["value"].to_pylist() == [2.5, 2.25, 1.25]


def test_a_last_line_with_no_end_is_read_if_it_has_all_its_digits():
    text = "\n".join(f"step {step} loss {1 / step:.4f}" for step in range(1, 17))
    assert series(read(text), "loss")[-1] == (16, 0.0625)
    assert series(read(text[:-1]), "loss")[-1] == (15, 0.0667)


def test_json_decides_the_format_only_if_most_lines_are_json(tmp_path):
    path = tmp_path / "log.txt"
    path.write_text('{"seed": 1}\n{"lr": 0.1}\n' + each("step {n} loss {x}".format))
    assert open_reader(path).imported_from == "console output"
    path.write_text("Starting\n" + each('{{"step": {n}, "loss": {x}}}'.format))
    assert open_reader(path, warn=False).imported_from == "JSON Lines"


def test_nan_and_inf_are_values():
    words = ["1.5", "nan", "-inf", "NaN", "INF"]
    log = read("".join(f"step {i} loss {word} lr 0.1\n" for i, word in enumerate(words)))
    assert repr([x for _, x in series(log, "loss")]) == repr(list(map(float, words)))
    assert not any(math.isnan(x) for _, x in series(log, "lr"))


def test_a_nan_that_stopped_the_script_is_kept():
    log = read(each("step {n} loss: {x}".format) + "Loss is nan, stopping training\n")
    assert repr(series(log, "Loss")) == "[(60, nan)]"


def test_an_evaluation_that_repeats_its_value_is_kept():
    log = read(each("Epoch {n}/60\n1/1 [======] - loss: {x} - val_loss: nan".format))
    assert len(series(log, "val_loss")) == 6


def test_lists_and_numbered_names_give_no_value():
    log = read(each("step {n} loss {x} | lr=[0.1, 0.2] | top 1: 0.5 | wd=[0.3]".format))
    assert log.names == ["loss", "wd"]


def test_ranks_that_differ_stay_apart():
    log = read(each("[rank0] step {n} loss {x}\n[rank1] step {n} loss 9".format))
    assert log.points.value[log.points.rank == 0].tolist() == list(LOSS.values())
    assert log.points.value[log.points.rank == 1].tolist() == [9] * 6


def test_an_ambiguous_number_is_left_out_and_listed():
    log = read("step 1 loss 2.5 time 900ms\nstep 2 loss 2,125 time 1.1s\nstep 3 loss 2 time 1s\n")
    assert series(log, "loss") == [(1, 2.5), (3, 2)]
    assert log.names == ["loss"]
    assert log.remarks.keys() == {"loss", "time"}


def test_a_bar_that_was_flushed_before_the_values_gives_no_steps():
    log = read(each(bar("{n}/60").format) + each("{{'loss': {x}, 'epoch': 0.{n}}}".format))
    assert series(log, "loss") == list(enumerate(LOSS.values()))
    assert "number of the line" in log.step_source


def test_secrets_do_not_become_names_or_values():
    line = (
        "step {n} loss: {x} | api_key=918273645 | token=s3cr3tword acc=0.5 | password: hunter2 f1 1"
    )
    log = read(each(line.format))
    assert log.names == ["loss", "acc", "f1"]
    assert read(each("step {n} loss: {x} password: 1234.5".format)).names == ["loss"]


@pytest.mark.parametrize(
    "text",
    [
        SOURCE,
        "The loss was 2.5 at step 10, and the loss was 1.5 at step 20.\nWe trained for 3 epochs.\n",
        "epoch: 10\nlr: 0.1\n" + each("head{n}:\n  loss_weight: {x}".format),
        "rows = [\n" + each('    {{"step": {n}, "loss": {x}}},'.format) + "]\n",
        each('10.0.0.{n} - - [01/Mar/2025:10:00:07] "GET /loss HTTP/1.1" 200 {n}'.format),
        "sizes = [\n    1,\n]\n" + SOURCE,
    ],
    ids=["source", "prose", "config", "data in source", "server log", "numbers in source"],
)
def test_text_that_is_no_log_is_refused(tmp_path, text):
    (tmp_path / "notes.txt").write_text(text)
    with pytest.raises(ReadError, match="not a training log"):
        vitals.load(tmp_path / "notes.txt")


def test_a_pipe_is_read_and_the_report_says_what_was_taken():
    command = [sys.executable, "-m", "tensorvitals", "report", "-", "--json"]
    done = subprocess.run(
        command, input=LAYOUTS["llm.c"][0], capture_output=True, text=True, check=True
    )
    report = json.loads(done.stdout)
    assert report["read_as"] == 'Read loss, val loss, norm. The step is "step".'
    assert report["last_step"] == 60


def test_a_bare_number_before_a_named_value_is_the_step(tmp_path):
    (tmp_path / "log.txt").write_text(printed("{n} train {x}", "{n} val {v}"))
    recording = vitals.load(tmp_path / "log.txt")
    training = recording.metrics("train").to_pydict()
    assert training["step"] == [10, 20, 30, 40, 50, 60]
    assert training["value"] == list(LOSS.values())
    assert recording.metrics("val")["step"].to_pylist() == [30, 60]
