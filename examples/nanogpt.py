"""A character-level GPT in the style of nanoGPT, in a loop of its own. Three lines, marked, add the guards.

python examples/nanogpt.py input.txt
guardtrain report runs/nanogpt
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import guardtrain  # guards, line 1

WIDTH, HEADS, LAYERS, CONTEXT = 64, 4, 3, 64
BATCH_SIZE, MICRO_BATCHES, PEAK_RATE = 8, 2, 3e-3


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.ln_1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocab_size, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(LAYERS))
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocab_size, bias=False)
        self.lm_head.weight = self.wte.weight
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.h:
            x = block(x)
        return self.lm_head(self.ln_f(x))


def train(text: str, steps: int, output_dir: Path) -> GPT:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    vocabulary = {character: index for index, character in enumerate(sorted(set(text)))}
    data = torch.tensor([vocabulary[character] for character in text])
    model = GPT(len(vocabulary)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, betas=(0.9, 0.95), weight_decay=0.1)

    def get_batch() -> Tensor:
        starts = torch.randint(len(data) - CONTEXT, (BATCH_SIZE, 1))
        return data[starts + torch.arange(CONTEXT + 1)].to(device)

    def loss_fn(batch: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    with guardtrain.GuardedLoop(model, optimizer, loss_fn, output_dir) as loop:  # guards, line 2
        for step in range(steps):
            for group in optimizer.param_groups:
                group["lr"] = PEAK_RATE * min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / steps))
            micro_batches = [get_batch() for _ in range(MICRO_BATCHES)]
            if (result := loop.forward_backward(*micro_batches)).ok:  # guards, line 3
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            if step % 50 == 0:
                print(f"step {step}: loss {result.loss:.3f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small GPT on a text file, with guards.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/nanogpt"))
    options = parser.parse_args()
    trained = train(options.text.read_text(encoding="utf-8"), options.steps, options.output_dir)
    torch.save(trained.state_dict(), options.output_dir / "model.pt")
