"""Our Llama outside the trainer."""

import torch

from guardtrain.trainer.models import weights
from guardtrain.trainer.models.llama import Llama

TOKENS = torch.randint(256, (3, 49), generator=torch.Generator().manual_seed(0))


def build(config, source=None, device="meta", dtype=torch.float32):
    with torch.device(device):
        model = Llama(config, dtype)
    model.to_empty(device="cpu").tie()
    weights.fill(model, config, source or weights.random_weights(config, 0))
    return model


def relative(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def gradients(model):
    model(TOKENS[:, :-1], TOKENS[:, 1:]).mean().backward()
    return weights.to_native({name: p.grad for name, p in model.named_parameters()})
