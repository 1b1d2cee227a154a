"""Writes what users store with a release, at a tiny size, so that later releases can be tried on it.

Run it with that release first on the path, and an empty folder:

    PYTHONPATH=RELEASE/src:. python -m tests.release.write_fixtures tests/release/format_1
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
import yaml
from torch import nn

import guardtrain

TEXT = "A run that was stored once opens in every later release.\n" * 40
JOB = (
    "recipe=native_llama",
    *("model.dim=8", "model.n_layers=1", "model.n_heads=2", "model.n_kv_heads=1", "model.ffn_dim=8"),
    *("data.path=text.txt", "data.cache_dir=store", "data.seq_len=8", "data.batch_size=2"),
    *("trainer.max_steps=8", "trainer.val_batches=1", "trainer.accelerator=cpu", "trainer.precision=fp32"),
    *("wandb.mode=disabled", "faults=[{target:weight,where:blocks.0,step:2}]", "output_dir=run"),
)


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch), batch.sum(-1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def fit_regression(steps, bad_step, ckpt_path=None):
    trainer = L.Trainer(
        accelerator="cpu",
        max_steps=steps,
        callbacks=[
            guardtrain.Fault(target="batch", step=bad_step),
            *guardtrain.default_guards(guardtrain.Recovery(max_skips=1), guardtrain.DivergenceProbe("net.0")),
        ],
        default_root_dir="library",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.linspace(-1, 1, 160).reshape(80, 2)
    trainer.fit(Regression(), torch.utils.data.DataLoader(data, batch_size=4), ckpt_path=ckpt_path)
    return trainer


def interface():
    """The public names with their arguments, and every command's flags and config key."""
    import inspect
    import re

    from guardtrain.cli.commands import COMMANDS

    def arguments(name):
        parameters = inspect.signature(getattr(guardtrain, name)).parameters.values()
        return [[parameter.name, parameter.kind.name] for parameter in parameters]

    def flags(command):
        usage = subprocess.check_output([sys.executable, "-m", "guardtrain", command, "--help"], text=True)
        return sorted(set(re.findall(r"--[a-z][a-z-]+", usage)))

    root = Path(guardtrain.__file__).parents[2]
    return {
        "names": {name: arguments(name) for name in guardtrain.__all__},
        "commands": {command: flags(command) for command in COMMANDS},
        "groups": sorted(f"{p.parent.name}={p.stem}" for p in root.glob("conf/*/*.yaml")),
        "recipes": sorted(path.stem for path in root.glob("recipes/*.yaml")),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    Path("text.txt").write_text(TEXT)
    subprocess.run([sys.executable, "-m", "guardtrain", *JOB, "trainer.stop_after_step=3"], check=True)
    shutil.copytree("run", "whole")
    subprocess.run([sys.executable, "-m", "guardtrain", *JOB, "output_dir=whole"], check=True)
    expected = {"val_loss": json.loads(Path("whole/summary.json").read_text())["val_loss"]}
    shutil.rmtree("whole")
    fit_regression(steps=6, bad_step=3).save_checkpoint("library/last.ckpt")
    for unwanted in [Path("run/report.html"), *Path().rglob("*.lock")]:
        unwanted.unlink()
    Path("expected.yaml").write_text(yaml.safe_dump(expected | interface(), default_flow_style=None))
