"""What the trainer trains, as a LightningModule."""

from collections.abc import Mapping

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from guardtrain.errors import InputError
from guardtrain.numerics import rng, shards
from guardtrain.trainer import parallel
from guardtrain.trainer.config import RunConfig
from guardtrain.trainer.models import weights
from guardtrain.trainer.models.hf import pretrained_weights
from guardtrain.trainer.models.llama import Llama
from guardtrain.trainer.optimizer import build_optimizer
from guardtrain.trainer.schedule import Schedule
from guardtrain.trainer.sources import validation_values


def compute_dtype(run: RunConfig) -> torch.dtype:
    return torch.bfloat16 if run.trainer.precision == "bf16" else torch.float32


class TrainingModule(LightningModule):
    """A language model whose `forward` gives the logits or, given targets, the loss of each token.

    The learning rate and the random streams are functions of the step, so a resumed run has them exactly.
    """

    run: RunConfig
    reduces_once = False
    """Whether FSDP keeps whole gradients until a step's last micro-batch."""
    needs_first_values = True
    """False if a checkpoint is about to set all weights. Drawing them takes minutes in a large model."""
    _is_placed = False

    def __init__(self) -> None:
        super().__init__()
        self.token_losses: dict[int, Tensor] = {}
        """Of this step's first passes, by micro-batch. `DocumentFinder` reads and clears them."""

    def named_blocks(self) -> dict[str, nn.Module]:
        """The parts that are sharded, compiled and probed one by one."""
        raise NotImplementedError

    def place(self, device: torch.device) -> None:
        """Put the weights, which may be sharded by now, on `device` with their first values."""
        raise NotImplementedError

    def configure_model(self) -> None:
        if self._is_placed:
            return
        self._is_placed = True
        settings = self.run.compile
        device, blocks = self.trainer.strategy.root_device, list(self.named_blocks().values())
        if self.run.trainer.strategy == "fsdp":
            parallel.shard(self, blocks, compute_dtype(self.run), self.run, device)
            self.reduces_once = all(shards.gather(self.reduces_once))  # ranks that differed would hang
        elif (
            settings.asks_for_cuda_graphs
            and device.type == "cuda"
            and self.run.trainer.accumulate_grad_batches > 1
        ):
            raise InputError(
                "CUDA graphs would overwrite the gradients of earlier micro-batches. Set trainer.strategy=fsdp, or "
                "compile.mode=default."
            )
        self.place(device)
        heads = [self.get_submodule("head")] if settings.head else []
        parallel.compile_parts([*(blocks if settings.blocks else ()), *heads], settings)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = build_optimizer(self.run.optimizer, self, self.named_blocks().values())
        self.schedule = Schedule(self.run.schedule, self.run.trainer.max_steps, optimizer)
        return optimizer

    def on_train_batch_start(self, batch: Tensor, batch_idx: int) -> None:
        self.schedule.apply(self.global_step)
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            key = f"{self.run.seed}/{self.global_step}/{self.global_rank}"
            rng.seed(key, self.device, only_torch=not self.run.model.own_key)

    def _losses(self, batch: Tensor) -> Tensor:
        if self.run.compile.asks_for_cuda_graphs:
            # Or torch takes each compiled block for a new pass, and frees what the block before has returned.
            torch.compiler.cudagraph_mark_step_begin()
        return self(batch[:, :-1], batch[:, 1:])

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        losses_BT = self._losses(batch)
        self.token_losses.setdefault(batch_idx % self.run.trainer.accumulate_grad_batches, losses_BT.detach())
        return losses_BT.mean()

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        loss = self._losses(batch).mean()
        for name, value in validation_values(self.run, batch_idx, loss).items():
            self.log(name, value, batch_size=len(batch), sync_dist=True)

    def on_validation_end(self) -> None:
        if self.schedule_awaits(self.global_step) and not self.trainer.sanity_checking:
            self.schedule.losses[self.global_step] = float(self.trainer.callback_metrics["val/loss"])

    def schedule_awaits(self, steps_taken: int) -> bool:
        """Whether it needs this validation. The extra one of a run that stops early must not count."""
        return self.schedule.follows_validation and steps_taken % self.run.trainer.val_every_n_steps == 0


class LlamaModule(Llama, TrainingModule):
    """Built on the meta device, so that no rank ever holds all the weights."""

    def __init__(self, run: RunConfig, initial_weights: weights.Source | None = None) -> None:
        self.run = run
        with torch.device("meta"):
            super().__init__(run.model, compute_dtype(run))
        self._initial_weights = initial_weights or self._read_weights()

    def _read_weights(self) -> weights.Source:
        model = self.config
        if not model.pretrained:
            return weights.random_weights(model, self.run.seed)
        names = weights.to_native({name: torch.empty(0) for name, _ in self.named_parameters()})
        return pretrained_weights(model.pretrained, model.tie_embeddings, names)

    def named_blocks(self) -> dict[str, nn.Module]:
        return {f"blocks.{index}": block for index, block in enumerate(self.blocks)}

    def place(self, device: torch.device) -> None:
        self.to_empty(device=device)
        self.tie()
        if self.needs_first_values:
            weights.fill(self, self.config, self._initial_weights)
        if self.fp8:
            self.fp8.create_state(self)

    def translate_weights(self, saved: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Lets a bundle from either backend be replayed on this one."""
        if all(name in saved for name, _ in self.named_parameters()):
            return saved
        native = weights.to_native(saved)
        return weights.to_te(native) if self.config.backend == "te" else native
