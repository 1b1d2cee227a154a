"""Training loops for the speed benchmarks, each as a function that runs one step."""

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from benchmarks.harness import job_for
from benchmarks.timing import Step, pause, stepwise
from guardtrain.loops.lightning import Supervisor
from guardtrain.trainer import guarding, parallel
from guardtrain.trainer.clipping import MeasuredClipping
from guardtrain.trainer.device import device_type
from guardtrain.trainer.loader import loaders_for
from guardtrain.trainer.models.te_loading import load_te
from guardtrain.trainer.module import LlamaModule

_REAL_WORDS = "model.vocab_size=49152", "model.tie_embeddings=true", "trainer.precision=bf16"
SIZES = {
    "1M": (),
    "28M": (
        *_REAL_WORDS,
        "model.dim=384",
        "model.n_layers=6",
        "model.n_heads=6",
        "model.n_kv_heads=2",
        "model.ffn_dim=1024",
    ),
    "135M": (
        *_REAL_WORDS,
        "model.dim=576",
        "model.n_layers=30",
        "model.n_heads=9",
        "model.n_kv_heads=3",
        "model.ffn_dim=1536",
    ),
}
RANKS = int(os.environ.get("WORLD_SIZE", 1))


class _Pause(Callback):
    def on_train_batch_start(self, *_: Any) -> None:
        pause()


def bare_trainer(callbacks: Sequence[Callback], accelerator: str = "cpu", **options: Any) -> Trainer:
    """It clips gradients and pauses before each step, and neither logs, validates nor saves."""
    return Trainer(
        accelerator=accelerator,
        devices=RANKS,
        gradient_clip_val=1.0,
        max_steps=100_000,
        callbacks=[_Pause(), *callbacks],
        default_root_dir=tempfile.mkdtemp(),
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def trainer_step(callbacks: Sequence[Callback] | None, *overrides: str) -> Step:
    """The Llama under Lightning, with 8 x 128 tokens for each rank. `None` stands for the recipe's guards."""
    base = (
        "recipe=native_llama",
        "trainer.strategy=single",
        "trainer.precision=fp32",
        "trainer.max_steps=100000",
    )
    job = job_for(*base, f"trainer.devices={RANKS}", f"data.batch_size={8 * RANKS}", *overrides)
    config = job.config
    device = device_type(config.trainer)
    if config.model.backend == "te":
        load_te(device)
    module = LlamaModule(config)
    callbacks = guarding.guards(config, device, module) if callbacks is None else callbacks
    if callbacks and not isinstance(callbacks[0], Supervisor):  # as `guardtrain.trainer.run` sets it up
        callbacks = [Supervisor(), *callbacks, MeasuredClipping()]
    trainer = bare_trainer(callbacks, device, strategy=parallel.strategy_for(config.trainer))
    return stepwise(partial(trainer.fit, module, loaders_for(job)[0]))


def text_batches() -> list[torch.Tensor]:
    """A thousand batches of the trainer's own text, each of 8 x 129 tokens."""
    loader, _ = loaders_for(job_for("data.batch_size=8", "data.seq_len=128", "trainer.max_steps=1000"))
    return [batch for batch, _ in zip(loader, range(1000), strict=False)]
