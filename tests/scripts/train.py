"""Somebody's script, which knows nothing of the guards. Its first argument says how it trains."""

import json
import math
import os
import sys

import torch
from torch import nn

RANK = int(os.environ.get("RANK", 0))
BAD_STEPS = json.loads(os.environ.get("BAD_STEPS", "[3]"))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), 0
        self.layers[1].register_forward_hook(self.spoil)

    def spoil(self, module, args, output):
        is_last_rank = int(os.environ.get("WORLD_SIZE", 1)) - 1 == RANK
        self.calls += 1
        return output * math.nan if is_last_rank and self.calls - 1 in BAD_STEPS else None

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}


def plain(*_, model=None, steps=6):
    model = model or Model()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4))["loss"].backward()
        optimizer.step()
    print("finite:", all(weight.isfinite().all() for weight in model.parameters()), flush=True)


def crashing():
    plain()
    raise KeyError("the script's own")


def long():
    plain(steps=99)


def ddp():
    torch.distributed.init_process_group("gloo")
    plain(model=nn.parallel.DistributedDataParallel(Model()))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def in_other_processes():
    for method in ("spawn", "fork"):
        torch.multiprocessing.start_processes(plain, start_method=method)


def with_trainers():
    import lightning
    import transformers

    class Module(lightning.LightningModule):
        def training_step(self, x):
            return self.model(x)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = Model()
    loader = torch.utils.data.DataLoader(torch.randn(48, 4), 8)
    lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False).fit(module, loader)

    settings = transformers.TrainingArguments("own", max_steps=6, use_cpu=True)
    transformers.Trainer(Model(), settings, train_dataset=[{"x": x} for x in torch.randn(48, 4)]).train()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
