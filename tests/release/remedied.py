"""Runs with a remedy in force, in the trainer and in each of the three loops, for later releases to open.

To write them, put the release first on the path, and name a new folder:

    PYTHONPATH=RELEASE/src:. python -m tests.release.remedied tests/release/format_1_remedied
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import guardtrain
from tests.release.write_fixtures import JOB, TEXT

SAVED_AT, STEPS = 4, 8
HEALED_JOB = (
    *JOB,
    *("recipe=incident_bf16_cast", "guards=heal", "trainer.precision=bf16", "output_dir=trainer"),
    "faults=[{target:activation,where:blocks.0,step:2,until:2,lasting:true}]",
)


class Fragile(nn.Linear):
    """It divides by a sum that bf16 rounds away, so it trains only in fp32."""

    def forward(self, x):
        y = super().forward(x)
        one, small = torch.ones_like(y), 2.0**-10
        return y * small / ((one + small) - one)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Fragile(2, 4), Fragile(4, 1)])

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.blocks[1](self.blocks[0](x).tanh())
        return {"loss": F.mse_loss(y.float(), x.sum(-1, keepdim=True))}


class Module(Net, L.LightningModule):
    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return optimizer_for(self)


def optimizer_for(model):
    return torch.optim.Adam(model.parameters(), 1e-2)


def batch(step):
    x = torch.randn(8, 2, generator=torch.Generator().manual_seed(step))
    return {"x": x * torch.nan if step == 2 else x}


def guards():
    return guardtrain.default_guards(guardtrain.Remedies(reach=2))


def lightning(steps, resume):
    module = Module()
    trainer = L.Trainer(
        accelerator="cpu",
        max_steps=steps,
        callbacks=guards(),
        default_root_dir="lightning",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = map(batch, range(SAVED_AT * resume, steps))
    trainer.fit(module, batches, ckpt_path="lightning/last.ckpt" if resume else None)
    trainer.save_checkpoint("lightning/last.ckpt")
    return module


def plain(steps, resume):
    model = Net()
    optimizer = optimizer_for(model)
    with guardtrain.GuardedLoop(
        model, optimizer, lambda b: model(**b)["loss"], "plain", guards=guards()
    ) as loop:
        parts = {"loop": loop, "model": model, "optimizer": optimizer}
        for name, state in torch.load("plain/last.pt").items() if resume else ():
            parts[name].load_state_dict(state)
        for step in range(loop.step, steps):
            if loop.forward_backward(batch(step)).ok:
                optimizer.step()
        torch.save({name: part.state_dict() for name, part in parts.items()}, "plain/last.pt")
    return model


def huggingface(steps, resume):
    model = Net()
    arguments = transformers.TrainingArguments(
        "huggingface",
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=1,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=lambda steps: batch(steps[0]),
        train_dataset=range(STEPS),
        optimizers=(optimizer_for(model), None),
    )
    guardtrain.guard_hf_trainer(trainer, guards()).train(resume_from_checkpoint=resume or None)
    return model


LOOPS = {loop.__name__: loop for loop in (lightning, plain, huggingface)}


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    Path("text.txt").write_text(TEXT)
    command = [sys.executable, "-m", "guardtrain", *HEALED_JOB]
    expected = {name: weights_of(loop(STEPS, resume=False)) for name, loop in LOOPS.items()}
    subprocess.run(command, check=True)
    expected["trainer"] = json.loads(Path("trainer/summary.json").read_text())["val_loss"]
    for name in expected:
        shutil.rmtree(name)
    for loop in LOOPS.values():
        loop(SAVED_AT, resume=False)
    subprocess.run([*command, f"trainer.stop_after_step={SAVED_AT - 1}"], check=True)
    shutil.rmtree("store")
    for unwanted in [
        Path("trainer/report.html"),
        *Path().rglob("*.lock"),
        *Path().rglob("training_args.bin"),
    ]:
        unwanted.unlink()
    for record in [*Path().rglob("events.jsonl"), *Path().rglob("incident.json")]:  # no path of this machine
        record.write_text(re.sub(r'("source": ")[^"]*/', r"\1", record.read_text()))
    Path("expected.json").write_text(json.dumps(expected))
