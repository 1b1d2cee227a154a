"""One model trained in the same way by each of the four loops."""

import copy
import json
import os
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from lightning.fabric.strategies import ModelParallelStrategy as FabricModelParallel
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import guardtrain
from guardtrain.numerics import shards
from tests.support import toy

SIZE = 16


class Net(nn.Module):
    """It has dropout and batch norm, so that a replay must get the random streams and the buffers right."""

    def __init__(self, head="mse"):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(8, 16)
        self.blocks = nn.ModuleList(toy.Block() for _ in range(2))
        self.last = nn.Linear(16, 1)
        self.head, self.before_loss = head, None

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x).squeeze(-1).float()

    def loss(self, output, y):
        if self.before_loss:
            self.before_loss()
        if self.head == "mse":
            return F.mse_loss(output, y)
        # It raises on NaN, and draws random numbers after that.
        sampled = torch.distributions.Normal(output, 1.0, validate_args=True).rsample()
        return F.mse_loss(sampled, y)


class LeavingOut(torch.optim.AdamW):
    """The oracle for exact recovery: it takes no update at the given steps, and puts the buffers back."""

    def __init__(self, model, steps):
        super().__init__(model.parameters(), 3e-3)
        self.taken, self.left_out, self.buffers = 0, steps, model.buffers
        self.kept = copy.deepcopy(list(self.buffers()))

    def step(self, closure=None):
        loss = closure() if closure else None
        if self.taken in self.left_out:
            for buffer, kept in zip(self.buffers(), self.kept, strict=True):
                buffer.copy_(kept)
        else:
            super().step()
        self.taken, self.kept = self.taken + 1, copy.deepcopy(list(self.buffers()))
        return loss


@dataclass
class Run:
    """What to train, and afterwards what came of it."""

    guards: list | None = None
    """None for a run without guards."""
    steps: int = 12
    accumulate: int = 1
    parallel: str | None = None
    precision: str = "32-true"
    compile: bool = False
    leave_out: set | None = None
    save_at: int | None = None
    resume: bool = False
    model: nn.Module = field(default_factory=Net)
    root: Path = field(default_factory=lambda: Path(tempfile.mkdtemp()))
    halt: guardtrain.GuardHalt | None = None

    def under(self, loop):
        try:
            LOOPS[loop](self)
        except guardtrain.GuardHalt as halt:
            self.halt = halt
        if dist.is_initialized():
            dist.barrier()
        self.events = toy.read_lines(self.root / "events.jsonl")
        return self

    def batch(self, index):
        generator = torch.Generator().manual_seed(1000 * shards.rank() + index)
        x = torch.randn(SIZE, 8, generator=generator)
        return {"x": x, "y": x.sum(-1).sin() + 0.5 * torch.randn(SIZE, generator=generator)}

    def optimize(self, model):
        optimizer = (
            LeavingOut(model, self.leave_out)
            if self.leave_out
            else torch.optim.AdamW(model.parameters(), 3e-3)
        )
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)

    @property
    def state(self):
        shards.reshard(self.model)
        return {name: shards.full(tensor) for name, tensor in self.model.state_dict().items()}

    @property
    def summary(self):
        return json.loads((self.root / "summary.json").read_text())

    actions, left_out = toy.Outcome.actions, toy.Outcome.left_out


def _shard(model, mesh):
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh)
    return model


class LitNet(Net, L.LightningModule):
    def training_step(self, batch, batch_idx):
        return self.loss(self(batch["x"]), batch["y"])

    def configure_model(self):
        if self.run.parallel == "fsdp":
            _shard(self, self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer, scheduler = self.run.optimize(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["random"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        self.random = checkpoint["random"]

    def on_train_start(self):
        torch.set_rng_state(self.random) if self.run.resume else torch.manual_seed(1)


def _lightning(run):
    if not isinstance(model := run.model, LitNet):
        run.model = LitNet(model.head)
    run.model.run, run.model.before_loss = run, model.before_loss
    if run.compile:
        run.model.forward = torch.compile(run.model.forward, backend="aot_eager")
    strategies = {"ddp": DDPStrategy, "fsdp": lambda: ModelParallelStrategy(2, 1), None: lambda: "auto"}
    saver = L.pytorch.callbacks.ModelCheckpoint(run.root, "saved", every_n_train_steps=run.save_at)
    scaling = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))
    run.trainer = L.Trainer(
        accelerator="cpu",
        devices=shards.world_size(),
        strategy=strategies[run.parallel](),
        max_steps=run.steps,
        accumulate_grad_batches=run.accumulate,
        gradient_clip_val=1.0,
        callbacks=[*(run.guards or []), *([saver] if run.save_at else [])],
        default_root_dir=run.root,
        logger=False,
        enable_checkpointing=bool(run.save_at),
        enable_progress_bar=False,
        enable_model_summary=False,
        **({"plugins": scaling} if run.precision == "16-mixed" else {"precision": run.precision}),
    )
    path = run.root / "saved.ckpt" if run.resume else None
    start = torch.load(path)["global_step"] * run.accumulate if path else 0
    run.trainer.fit(run.model, map(run.batch, range(start, 10_000)), ckpt_path=path)


def _by_hand(run, model, optimizer, scheduler, loss_fn, own_backward, update, no_sync, **options):
    """The loop that a user would write, with the guards or without."""
    loop = nullcontext()
    if run.guards is not None:
        loop = guardtrain.GuardedLoop(model, optimizer, loss_fn, run.root, guards=run.guards, **options)
    parts, start = {"model": run.model, "optimizer": optimizer, "scheduler": scheduler, "loop": loop}, 0
    torch.manual_seed(1)
    with loop:
        if run.resume:
            saved = torch.load(run.root / "saved.pt")
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            start = loop.step
            torch.set_rng_state(saved["random"])
        for step in range(start, run.steps):
            batches = [run.batch(step * run.accumulate + i) for i in range(run.accumulate)]
            if run.guards is None:
                optimizer.zero_grad()
                for batch in batches:
                    with nullcontext() if batch is batches[-1] else no_sync():
                        own_backward(loss_fn(batch) / run.accumulate)
            if run.guards is None or loop.forward_backward(*batches).ok:
                update()
            scheduler.step()
            if step + 1 == run.save_at:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save(states | {"random": torch.get_rng_state()}, run.root / "saved.pt")


def _plain(run):
    model = _shard(run.model, init_device_mesh("cpu", (2,))) if run.parallel == "fsdp" else run.model
    optimizer, scheduler = run.optimize(model)
    model = DistributedDataParallel(model) if run.parallel == "ddp" else model
    no_sync = getattr(model, "no_sync", nullcontext)
    model = torch.compile(model, backend="aot_eager") if run.compile else model
    dtype = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}.get(run.precision)
    scaler = torch.amp.GradScaler("cpu", 256.0, enabled=run.precision == "16-mixed")

    def loss_fn(batch):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return run.model.loss(model(batch["x"]), batch["y"])

    def update():
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    _by_hand(
        run,
        model,
        optimizer,
        scheduler,
        loss_fn,
        lambda loss: scaler.scale(loss).backward(),
        update,
        no_sync,
        scaler=scaler,
    )


def _fabric(run):
    sharding = FabricModelParallel(lambda model, mesh: _shard(model, mesh["data_parallel"]), 2, 1)
    scaling = L.fabric.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))
    fabric = L.Fabric(
        accelerator="cpu",
        devices=shards.world_size(),
        strategy={"ddp": "ddp", "fsdp": sharding, None: "auto"}[run.parallel],
        **({"plugins": scaling} if run.precision == "16-mixed" else {"precision": run.precision}),
    )
    fabric.launch()
    model = fabric.setup_module(torch.compile(run.model, backend="aot_eager") if run.compile else run.model)
    optimizer, scheduler = run.optimize(run.model)
    optimizer = fabric.setup_optimizers(optimizer)

    def update():
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()

    _by_hand(
        run,
        model,
        optimizer,
        scheduler,
        lambda batch: run.model.loss(model(batch["x"]), batch["y"]),
        fabric.backward,
        update,
        lambda: fabric.no_backward_sync(model) if run.parallel == "ddp" else nullcontext(),
        backward=fabric.backward,
    )


class OwnTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(inputs["x"])
        loss = self.net.loss(output, inputs["y"])
        return (loss, (loss, output)) if return_outputs else loss


def tell_accelerate_of_the_ranks():
    os.environ |= {"RANK": str(shards.rank()), "MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}


def hf_trainer(run, **arguments):
    settings = transformers.TrainingArguments(
        str(run.root),
        use_cpu=True,
        seed=1,
        max_steps=run.steps,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=run.accumulate,
        bf16=run.precision == "bf16-mixed",
        torch_compile_backend="aot_eager" if run.compile else None,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        label_names=["y"],
        disable_tqdm=True,
        **{"save_strategy": "steps" if run.save_at else "no", "save_steps": run.save_at or 1} | arguments,
    )
    trainer = run.trainer = OwnTrainer(
        run.model,
        settings,
        data_collator=lambda indices: run.batch(indices[0] // shards.world_size()),
        train_dataset=range(1000),
        eval_dataset=range(3),
        optimizers=run.optimize(run.model),
    )
    trainer.net = run.model
    trainer.remove_callback(transformers.PrinterCallback)
    if run.precision == "16-mixed":  # accelerate makes a scaler for GPUs only
        accelerator = trainer.accelerator
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", 256.0), True
        accelerator.state._mixed_precision = "fp16"
    return trainer if run.guards is None else guardtrain.guard_hf_trainer(trainer, run.guards)


def _transformers(run):
    if dist.is_initialized():
        tell_accelerate_of_the_ranks()
    hf_trainer(run).train(resume_from_checkpoint=run.resume or None)


LOOPS = {"lightning": _lightning, "plain": _plain, "fabric": _fabric, "transformers": _transformers}
