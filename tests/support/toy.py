"""A small LightningModule that knows nothing of guardtrain, and ways to train it."""

import copy
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import guardtrain
from guardtrain.numerics.shards import full, local, reshard


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)
        self.up = nn.Linear(width, 2 * width)
        self.drop = nn.Dropout(0.2)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.drop(F.gelu(self.up(self.norm(x)))))


class Toy(L.LightningModule):
    def __init__(
        self, optimizer="adam", scheduler=False, odd_parameters=False, checkpointing=None, as_dict=False
    ):
        super().__init__()
        torch.manual_seed(0)
        self.choice, self.scheduler, self.checkpointing, self.as_dict = (
            optimizer,
            scheduler,
            checkpointing,
            as_dict,
        )
        self.first = nn.Linear(8, 16)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.last = nn.Linear(16, 1)
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))
        if odd_parameters:
            self.first.bias.requires_grad_(False)
            self.unused = nn.Linear(2, 2)
            self.blocks[2].up.weight = self.blocks[0].up.weight

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = (
                block(x)
                if self.checkpointing is None
                else checkpoint(block, x, use_reentrant=self.checkpointing)
            )
        return self.last(x).squeeze(-1)

    def training_step(self, batch, batch_idx):
        x, y = (batch["in"]["x"], batch.pop("y")) if isinstance(batch, dict) else batch
        loss = F.mse_loss(self(x.mul_(2)).float(), y.float())  # it changes its batch in place, as some do
        self.log("loss", loss, batch_size=len(y))
        return {"loss": loss, "size": len(y)} if self.as_dict else loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self(batch[0]).float(), batch[1]))

    def configure_optimizers(self):
        optimizer = {
            "adam": lambda p: torch.optim.AdamW(p, 3e-3),
            "fused": lambda p: torch.optim.AdamW(p, 3e-3, fused=True),
            "sgd": lambda p: torch.optim.SGD(p, 3e-3, momentum=0.9),
        }[self.choice](self.parameters())
        if not self.scheduler:
            return optimizer
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97), "interval": "step"}
        ]


class ShardedToy(Toy):
    def configure_model(self):
        for unit in (*self.blocks, self):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])


def batches(count=200, seed=0, nested=False):
    generator = torch.Generator().manual_seed(seed)
    made = []
    for _ in range(count):
        x = torch.randn(32, 8, generator=generator)
        y = x.sum(-1).sin() + 0.5 * torch.randn(32, generator=generator)
        made.append({"in": {"x": x, "name": "text"}, "y": y} if nested else [x, y])
    return made


def fp8_state(model):
    """The scales and histories of TE's delayed scaling, which are neither parameters nor buffers."""
    states = (state for module in model.modules() for state in getattr(module, "fp8_meta", {}).values())
    return [each for s in states if hasattr(s, "amax_history") for each in (s.scale, s.amax_history)]


class LeaveOut(L.Callback):
    """The oracle for exact recovery: takes the given steps, then undoes them with deep copies."""

    def __init__(self, steps):
        self.steps, self.saved = set(steps), None

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step in self.steps and self.saved is None:
            reshard(module)
            tensors = [*module.parameters(), *module.buffers(), *fp8_state(module)]
            states = {p: copy.deepcopy(state) for p, state in trainer.optimizers[0].state.items()}
            self.saved = trainer.global_step, [(t, local(t).detach().clone()) for t in tensors], states

    def on_train_batch_end(self, trainer, module, *_):
        if self.saved and trainer.global_step > self.saved[0]:
            (_, tensors, states), self.saved = self.saved, None
            for tensor, value in tensors:
                local(tensor).data.copy_(value)
            trainer.optimizers[0].state.clear()
            trainer.optimizers[0].state.update(states)


@dataclass
class Outcome:
    module: L.LightningModule
    trainer: L.Trainer
    events: list
    halt: guardtrain.GuardHalt | None

    @property
    def state(self):
        reshard(self.module)
        return {name: full(tensor) for name, tensor in self.module.state_dict().items()}

    @property
    def summary(self):
        return json.loads(Path(self.trainer.log_dir, "summary.json").read_text())

    @property
    def actions(self):
        return [(event["step"], event["action"]) for event in self.events]

    @property
    def left_out(self):
        gone = [e for e in self.events if e["action"] in ("skip", "rollback")]
        return {
            s
            for e in gone
            for s in range(e["step"] if e["restored_step"] is None else e["restored_step"], e["step"] + 1)
        }


def fit(module, callbacks=(), data=None, val=None, ckpt_path=None, root=None, **options):
    defaults = {
        "accelerator": "cpu",
        "max_steps": 12,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "limit_val_batches": 0 if val is None else None,
    }
    trainer = L.Trainer(
        callbacks=list(callbacks), default_root_dir=root or tempfile.mkdtemp(), **defaults | options
    )
    torch.manual_seed(1)
    halt = None
    try:
        trainer.fit(
            module, Batches(batches() if data is None else data), val and Batches(val), ckpt_path=ckpt_path
        )
    except guardtrain.GuardHalt as error:
        halt = error
    trainer.strategy.barrier()
    return Outcome(module, trainer, read_lines(Path(trainer.log_dir) / "events.jsonl"), halt)


class Batches:
    """Lightning would take a plain list for a list of loaders."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return map(copy.deepcopy, self.items)

    def __len__(self):
        return len(self.items)


def read_lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return (
        [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]
        if path.exists()
        else []
    )


def assert_same(first, second, but="\0"):
    first, second = first.state, second.state
    assert first.keys() == second.keys()
    differing = [name for name in first if but not in name and not torch.equal(first[name], second[name])]
    assert not differing, differing
