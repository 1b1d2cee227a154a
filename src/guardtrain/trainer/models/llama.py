"""The Llama shell around either kind of block. It knows nothing of parallelism.

Shape suffixes: B batch, T tokens, N tokens of all sequences, D model width, V vocabulary.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from guardtrain.compat import pytorch
from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.models.layers import Linear, RMSNorm
from guardtrain.trainer.models.loss import capped, token_losses
from guardtrain.trainer.models.native import NativeBlock

_recompute = partial(checkpoint, use_reentrant=False)


def build_block(config: ModelConfig) -> nn.Module:
    """A block with its weights unset. A TE block needs `load_te` first."""
    if config.backend == "native":
        return NativeBlock(config)
    from guardtrain.trainer.models.te import TEBlock

    return TEBlock(config)


class Head(nn.Module):
    """From the last hidden state to logits or, given targets, to the loss of each token."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.cap = config.logit_cap
        self.chunked = config.loss_chunk_tokens is not None
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.out = Linear(config.dim, config.vocab_size)

    def forward(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return capped(self.out(self.norm(x)), self.cap)
        if self.chunked and torch.is_grad_enabled():
            return _recompute(self._losses, x, targets)  # or every chunk's logits would wait for backward
        return self._losses(x, targets)

    def _losses(self, x: Tensor, targets: Tensor) -> Tensor:
        logits_NV = self.out(self.norm(x)).flatten(0, -2)
        is_ours_alone = not pytorch.has_forward_hooks(self.out)
        return token_losses(logits_NV, targets.flatten(), self.cap, is_ours_alone).view_as(targets)


class Llama(nn.Module):
    """Its weights are unset until `models.weights.fill` sets them."""

    def __init__(self, config: ModelConfig, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.compute_dtype = config, compute_dtype
        self.embed = nn.Embedding(config.vocab_size, config.dim)
        self.blocks = nn.ModuleList(map(self.new_block, range(config.n_layers)))
        self.head = Head(config)
        self.tie()
        self.fp8 = None
        if config.fp8:
            from guardtrain.trainer.models.te import Fp8

            self.fp8 = Fp8(config.fp8)

    def new_block(self, index: int) -> nn.Module:
        return build_block(self.config.of_layer(index))

    def run_block(self, block: nn.Module, x_BTD: Tensor, recompute: Callable[..., Tensor] | None) -> Tensor:
        return recompute(block, x_BTD) if recompute else block(x_BTD)

    def tie(self) -> None:
        if self.config.tie_embeddings:
            self.head.out.weight = self.embed.weight

    def forward(self, tokens_BT: Tensor, targets_BT: Tensor | None = None) -> Tensor:
        """The logits or, given targets, the loss of each token."""
        x_BTD = self.embed(tokens_BT).to(self.compute_dtype)
        # Validation stays out of FP8, or it would move the delayed scales that training uses.
        fp8 = self.fp8 if self.training else None
        recompute = fp8.checkpoint if fp8 else _recompute
        with fp8.context() if fp8 else nullcontext():
            for block in self.blocks:
                saving = self.config.activation_checkpointing and torch.is_grad_enabled()
                x_BTD = self.run_block(block, x_BTD, recompute if saving else None)
        size = self.config.loss_chunk_tokens
        if targets_BT is None or size is None:
            return self.head(x_BTD, targets_BT)
        chunks = zip(x_BTD.flatten(0, 1).split(size), targets_BT.flatten().split(size), strict=True)
        return torch.cat([self.head(*chunk) for chunk in chunks]).view_as(targets_BT)
