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
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with wandb.init(dir=tmp_path, mode="offline", settings=wandb.Settings(silent=True, console="off")):
        for epoch in range(3):
            with guardtrain.attach(model, optimizer, tmp_path / "run", log_every_n_steps=2):
                for _ in range(8):
                    optimizer.zero_grad()
                    model(torch.randn(8, 4)).square().mean().backward()
                    optimizer.step()
            USERS[user](epoch)
    rows = WandbFile(tmp_path).history
    assert all("grad_norm/total" in row for row in rows)
    if user == "never":
        assert [row["trainer/global_step"] for row in rows] == [1, 3, 5, 7] * 3
    else:
        assert [(row["_step"], row["train/loss"]) for row in rows] == [(0, 0), (1, -1), (2, -2)]


def test_a_script_that_neither_logs_nor_finishes_gets_the_guards_rows_at_its_exit(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # or this process would hold its file open
    code = (
        "import wandb; from guardtrain.records.views import views_for; wandb.init(mode='offline')\n"
        "(view,) = views_for(None); view.metrics({'a': 1}, 4); view.metrics({'a': 2}, 9)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert [(row["trainer/global_step"], row["a"]) for row in WandbFile(tmp_path).history] == [(4, 1), (9, 2)]
