"""What training jobs print, in the forms of the tools in the field."""

import subprocess
import sys

import pytest

from guardtrain.reports.log import read_log
from guardtrain.reports.log_columns import Picks
from tests.support.logs import points

LOSSES, NORMS = {10: 3.5, 20: 2.5, 30: "nan"}, {10: 0.5, 20: 0.5, 30: 0.5}


@pytest.fixture
def read(tmp_path):
    def read_text(text, **picks):
        (tmp_path / "train.log").write_bytes(text.encode())
        return points(read_log(tmp_path, Picks(**picks)))

    return read_text


def printed(form):
    return "".join(form.format(step=step, loss=float(loss)) for step, loss in LOSSES.items())


FORMS = {
    "Megatron": (
        " iteration {step:8}/  100 | elapsed time per iteration (ms): 8.4 | lm loss: {loss:.6E} | loss scale: 4096.0 |"
        " grad norm: 0.500 | number of nan iterations:   0 |\n"
        " validation loss at iteration {step} | lm loss value: {loss:.6E} | lm loss PPL: 1.2E+01 |\n",
        {"lm loss": LOSSES, "grad norm": NORMS, "val lm loss value": LOSSES},
    ),
    "torchtitan": (
        "[rank0]:[titan] 2030-01-01 10:00:01,200 - root - INFO - \x1b[31mstep: {step}  \x1b[32mloss: {loss:8.5f}"
        "  \x1b[38;2;180;60;0mgrad_norm:  0.5000  \x1b[34mtps: 6,100\x1b[39m\n",
        {"loss": LOSSES, "grad_norm": NORMS},
    ),
    "nanoGPT": (
        "step {step}: train loss 4.0000, val loss {loss:.4f}\niter {step}: loss {loss:.4f}, time 210.50ms, mfu 3%\n",
        {"loss": LOSSES, "val loss": LOSSES},
    ),
    "llm.c": (
        "step {step:4}/100 | loss {loss:.6f} (+nanz)| norm 0.5000 (-0.39z)| lr 3e-04 | 42.5 ms\nval loss {loss:.4f}\n",
        {"loss": LOSSES, "norm": NORMS, "val loss": LOSSES},
    ),
    "llm.c's file": ("s:{step} trl:{loss:.4f} lr:0.0003 norm:0.50\n", {"trl": LOSSES, "norm": NORMS}),
    "Trainer": (
        "\r 9%|#  | 9/100 [00:09<01:00]\r 10%|#  | {step}/100 [00:10<01:00,  4.7it/s]\r   \r"
        "{{'loss': '{loss}', 'epoch': '0.1'}}\n",
        {"loss": LOSSES},
    ),
    "OLMo": (
        "[step={step}/100,epoch=0]\n    optim/total_grad_norm=0.5000\n    train/CrossEntropyLoss={loss:.3f}\n",
        {"train/CrossEntropyLoss": LOSSES},
    ),
    "mmengine": (
        "2030/01/05 21:00:30 - mmengine - INFO - Epoch(train)  [1][{step}/60]  eta: 2:52:45  loss: {loss:.4f}\n",
        {"loss": LOSSES},
    ),
    "Keras": (
        "Epoch {step}/30\n1/9 [..] - loss: 9.0\b\b\b\r"
        "9/9 [==] - 6s 3ms/step - loss: {loss:.4f} - val_loss: {loss:.4f}\n",
        {"loss": LOSSES, "val_loss": LOSSES},
    ),
    "YOLO": (
        "  Epoch    GPU_mem   box_loss   Size\n  {step}/99      12.8G    {loss:.4f}    640: 100%|##| 46/46 [00:26]\n"
        "    all    311    608    0.302\n",
        {"box_loss": LOSSES},
    ),
    "home-made": (
        "Training step #{step}: the loss is tensor({loss:.4f}, device='cuda:0')\n",
        {"the loss is": LOSSES},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_of_the_field_among_other_lines(read, form):
    line, expected = FORMS[form]
    banner = '\0\0{\n  "aux_loss_coef": 0.01\n}\nsizes = [1, 2, 3]\n  loss_scale ...... 4096\nz_loss: 0.1\n'
    found = read(banner + printed(line) + "Saved. Best loss: 2.5\n")
    assert {name: found[name] for name in expected} == expected and "z_loss" not in found


@pytest.mark.parametrize("label", ["[rank{}]:", "{}:", "10:00:01 [GPU{}]", "Rank {} |"])
def test_ranks_that_print_in_bursts_are_one_run_and_the_worst_rank_shows(read, label):
    lines = [
        f"{label.format(rank)} step {step} loss {3 + (rank, step).count(1)}\n"
        for rank in (0, 1)
        for step in (1, 2, 3)
    ]
    assert read("".join(lines)) == {"loss": {1: 5.0, 2: 4.0, 3: 4.0}}


def test_a_count_within_the_epoch_goes_on_and_validation_takes_the_step_above_it(read):
    epoch = "Train: [0/2] Loss: {0} (9.0)\nTrain: [1/2] Loss: {0} (9.0)\nTest: [0/5] Loss: {0} (9.0)\n"
    assert read(epoch.format(3) + epoch.format(2)) == {
        "Loss": {0: 3.0, 1: 3.0, 2: 2.0, 3: 2.0},
        "val Loss": {1: 3.0, 3: 2.0},
    }


def test_validation_before_the_first_step_of_a_restart_is_not_put_at_the_end_of_the_run_before(read):
    run = "val loss 9\nstep 1 loss 8\nstep 2 loss 7\nval loss 5\nstep 3 loss 4\nstep 4 loss 3\n"
    found = read(run * 2)
    assert (found["val loss"], found["val loss after restart 1"]) == ({1: 9.0, 2: 5.0}, {2: 5.0})


def test_a_loss_of_any_name_can_be_picked(read):
    assert read(printed("update {step}: nll {loss}, ppl 7\n"), loss="nll") == {"nll": LOSSES}


def test_what_hugging_faces_trainer_really_prints(tmp_path):
    script = """
import time, torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x, labels):
        time.sleep(0.11)  # tqdm draws at most ten times a second
        return {"loss": super().forward(x).sum() * 0 + labels.mean()}
rows = [{"x": torch.ones(1), "labels": float(9 - i)} for i in range(6)]
options = dict(per_device_train_batch_size=1, logging_steps=2, save_strategy="no", use_cpu=True, num_train_epochs=1)
arguments = transformers.TrainingArguments("out", train_sampling_strategy="sequential", **options)
transformers.Trainer(Model(1, 1), arguments, train_dataset=rows).train()
"""
    with (tmp_path / "nohup.out").open("w") as output:
        subprocess.run(
            [sys.executable, "-u", "-c", script], cwd=tmp_path, stdout=output, stderr=output, check=True
        )
    assert points(read_log(tmp_path / "nohup.out"))["loss"] == {2: 8.5, 4: 6.5, 6: 4.5}


def test_several_fits_of_keras_whose_bar_shows_a_running_mean(read):
    def fit(*losses):
        lines = []
        for epoch, loss in enumerate(losses, 1):
            lines += [
                f"\nEpoch {epoch}/9\n",
                *(f"\r{i}/9 [=>.] - loss: {loss - 1 / 9 + 1 / i:.3f}" for i in range(1, 10)),
            ]
        return "".join(lines)

    assert read(fit(3, 2, 1) + fit(5, 4)) == {
        "loss": {9: 3.0, 18: 2.0, 27: 1.0},
        "loss after restart 1": {9: 5.0, 18: 4.0},
    }


def test_remarks_on_the_loss_are_no_values_of_it_but_a_closing_nan_is(read):
    lines = "".join(f"step {step} val loss 5,5 | loss np.float64({9 - step})\n" for step in range(1, 6))
    lines += "Epoch done at step 5, loss 8\nmin_loss inf\nstep 6 loss 3\nValueError: loss = nan\n"
    assert read(lines) == {
        "loss": {1: 8, 2: 7, 3: 6, 4: 5, 5: 4, 6: "nan"},
        "val loss": dict.fromkeys(range(1, 6), 5.5),
    }


def test_one_inflated_value_as_each_epoch_begins_is_no_running_mean(read):
    lines = (
        f"| epoch {epoch} | {batch}/ 30 batches | loss {(9 - epoch - batch / 30) * (1.5 if batch == 1 else 1):.2f}\n"
        for epoch in (1, 2)
        for batch in range(1, 31)
    )
    assert len(read("".join(lines))["loss"]) == 60
