"""The guards in a W&B run that the user's own code logs to."""

import subprocess
import sys

import pytest
import torch
import wandb

import guardtrain
from tests.support.wandb_file import WandbFile

USERS = {
    "by epoch": lambda epoch: wandb.log({"train/loss": -epoch}, step=epoch),
    "with no step": lambda epoch: wandb.log({"train/loss": -epoch}),
    "never": lambda epoch: None,
}


@pytest.mark.parametrize("user", USERS)
def test_the_users_rows_keep_their_steps_and_values(user, tmp_path):
    model, batch = torch.nn.Linear(4, 1), torch.ones(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with wandb.init(dir=tmp_path, mode="offline", settings=wandb.Settings(silent=True, console="off")):
        for epoch in range(3):
            with guardtrain.attach(model, optimizer, tmp_path / "run", log_every_n_steps=2):
                for _ in range(8):
                    optimizer.zero_grad()
                    model(batch).square().mean().backward()
                    optimizer.step()
            USERS[user](epoch)
    rows = WandbFile(tmp_path).history
    assert all("grad_norm/total" in row for row in rows)
    if user == "never":
        assert [row["trainer/global_step"] for row in rows] == [1, 3, 5, 7] * 3
    else:
        assert [(row["_step"], row["train/loss"]) for row in rows] == [(0, 0), (1, -1), (2, -2)]


SCRIPT = """
import sys, torch, wandb, guardtrain
torch.manual_seed(0)
wandb.init(mode="offline")
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
guardtrain.attach(model, optimizer, log_every_n_steps=2)
for step in range(4):
    optimizer.zero_grad()
    (model(torch.ones(8, 4)).square().mean() * (torch.nan if step == 3 else 1)).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("ending", ["", "wandb.finish()"])
def test_a_script_that_never_closes_the_guards_gets_their_rows_and_their_verdict(
    ending, tmp_path, monkeypatch
):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # or this process would hold its file open
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT + ending], cwd=tmp_path, capture_output=True, text=True
    )
    file = WandbFile(tmp_path)
    assert [row["trainer/global_step"] for row in file.history] == [1, 3] and "failed" not in done.stderr
    assert [file.summary[key] for key in ("status", "steps", "skips")] == ["finished", 4, 1]
    # The fault is in the script's own loss, which a replay of the model's call would not show.
    assert "such as the loss" in done.stderr and "Replay" not in done.stderr
