"""A Llama block in plain PyTorch.

Q, K and V share one weight, and so do gate and up, in the order that TE uses. The mapping between the
backends is therefore a renaming.

Shape suffixes: B batch, T tokens, D model width, H heads, K head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.models.fused import swiglu
from guardtrain.trainer.models.layers import Linear, RMSNorm, at_least_fp32
from guardtrain.trainer.models.rope import Rope


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = [config.n_heads, config.n_kv_heads, config.n_kv_heads]
        self.dropout, self.window = config.attention_dropout, config.sliding_window
        self.rope = Rope(config)
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.qkv = Linear(config.dim, sum(config.qkv_sizes), config.qkv_bias)
        self.q_norm = RMSNorm(config.head_size, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_size, config.norm_eps) if config.qk_norm else nn.Identity()
        self.out = Linear(config.qkv_sizes[0], config.dim)

    def forward(self, x_BTD: Tensor) -> Tensor:
        qkv_BTHK = self.qkv(self.norm(x_BTD)).unflatten(-1, (sum(self.heads), -1))
        q_BTHK, k_BTHK, v_BTHK = qkv_BTHK.split(self.heads, dim=2)
        q_BTHK, k_BTHK = self._rotate(self.q_norm(q_BTHK)), self._rotate(self.k_norm(k_BTHK))
        # On a CPU, torch's attention takes 3 times as long in bf16, even with bf16 instructions.
        q_BHTK, k_BHTK, v_BHTK = (
            (at_least_fp32(t) if t.is_cpu else t).transpose(1, 2) for t in (q_BTHK, k_BTHK, v_BTHK)
        )
        length, sees_TT = x_BTD.shape[1], None
        if self.window and self.window < length:  # only then, since a mask rules out flash attention
            sees_TT = x_BTD.new_ones(length, length, dtype=torch.bool).tril().triu(1 - self.window)
        y_BHTK = F.scaled_dot_product_attention(
            q_BHTK,
            k_BHTK,
            v_BHTK,
            sees_TT,
            self.dropout * self.training,
            is_causal=sees_TT is None,
            enable_gqa=True,
        )
        return self.out(y_BHTK.to(x_BTD.dtype).transpose(1, 2).flatten(2))

    def _rotate(self, x_BTHK: Tensor) -> Tensor:
        cos_TK, sin_TK = self.rope.cos_sin(x_BTHK.shape[1], x_BTHK.device)
        wide = at_least_fp32(x_BTHK)
        swapped = wide.roll(wide.shape[-1] // 2, -1)
        return (wide * cos_TK[:, None] + swapped * sin_TK[:, None]).to(x_BTHK.dtype)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.gate_up = Linear(config.dim, 2 * config.ffn_dim)
        self.down = Linear(config.ffn_dim, config.dim)

    def forward(self, x_BTD: Tensor) -> Tensor:
        return self.down(swiglu(self.gate_up(self.norm(x_BTD))))


class NativeBlock(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.attention = Attention(config)
        self.mlp = MLP(config)

    def forward(self, x_BTD: Tensor) -> Tensor:
        x_BTD = x_BTD + F.dropout(self.attention(x_BTD), self.dropout, self.training)
        return x_BTD + F.dropout(self.mlp(x_BTD), self.dropout, self.training)
