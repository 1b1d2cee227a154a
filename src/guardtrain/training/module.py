"""The Llama as a LightningModule."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from guardtrain.models import weights
from guardtrain.models.hf import pretrained_weights
from guardtrain.models.llama import Llama
from guardtrain.numerics import shards
from guardtrain.training import parallel
from guardtrain.training.config import RunConfig
from guardtrain.training.objects import instantiate


def lr_factor(step: int, config: RunConfig) -> float:
    """A linear warm-up, then a cosine decay that ends at the last step."""
    last, schedule = config.trainer.max_steps - 1, config.schedule
    warmup = round(schedule.warmup_fraction * config.trainer.max_steps)
    if step < warmup:
        return (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * min(1, (step - warmup) / max(last - warmup, 1)))) / 2
    return schedule.final_lr_fraction + (1 - schedule.final_lr_fraction) * cosine


class LlamaModule(Llama, LightningModule):
    """Built on the meta device. The learning rate and the random streams are functions of the step, so
    a resumed run has them exactly, with no state to save."""

    reduces_once = False
    """Whether FSDP keeps whole gradients until a step's last micro-batch."""

    def __init__(self, run: RunConfig, initial_weights: weights.Source | None = None) -> None:
        with torch.device("meta"):
            super().__init__(run.model, torch.bfloat16 if run.trainer.precision == "bf16" else torch.float32)
        self.run = run
        pretrained = run.model.pretrained
        self._initial_weights = initial_weights or (
            pretrained_weights(pretrained) if pretrained else weights.random_weights(run.model, run.seed)
        )

    def configure_model(self) -> None:
        if not self.embed.weight.is_meta:
            return
        device = self.trainer.strategy.root_device
        parallel.compile_parts(self, self.run.compile)
        if self.run.trainer.strategy == "fsdp":
            parallel.shard(self, self.run.trainer, device)
            self.reduces_once = all(shards.gather(self.reduces_once))  # ranks that differed would hang
        self.to_empty(device=device)
        self.tie()
        weights.fill(self, self.config, self._initial_weights)
        if self.fp8:
            self.fp8.create_state(self)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        matrices = {"params": [p for p in self.parameters() if p.ndim > 1]}
        gains: dict[str, Any] = {"params": [p for p in self.parameters() if p.ndim <= 1]}
        if "weight_decay" in self.run.optimizer:
            gains["weight_decay"] = 0.0
        spec = {key: tuple(v) if isinstance(v, list) else v for key, v in self.run.optimizer.items()}
        optimizer = instantiate("optimizer", spec, [matrices, gains])
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        return optimizer

    def on_train_batch_start(self, batch: Tensor, batch_idx: int) -> None:
        step = self.global_step
        for group, peak in zip(self.trainer.optimizers[0].param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * lr_factor(step, self.run)
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            seed = int.from_bytes(
                hashlib.sha256(f"{self.run.seed}/{step}/{self.global_rank}".encode()).digest()[:7]
            )
            torch.default_generator.manual_seed(seed)
            if self.device.type != "cpu":
                torch.get_device_module(self.device).manual_seed(seed)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self(batch[:, :-1], batch[:, 1:]).mean()

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        loss = self(batch[:, :-1], batch[:, 1:]).mean()
        self.log("val/loss", loss, batch_size=len(batch), sync_dist=True)

    def translate_weights(self, saved: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Lets a bundle from either backend be replayed on this one."""
        if all(name in saved for name, _ in self.named_parameters()):
            return saved
        native = weights.to_native(saved)
        return weights.to_te(native) if self.config.backend == "te" else native
