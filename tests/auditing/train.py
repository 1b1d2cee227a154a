"""Scripts that know nothing of guardtrain: python train.py NAME."""

import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.auditing.parts import VOCABULARY, Block, Model, attend, cubing, entropy, text

RANK = int(os.environ.get("RANK", 0))


def saving_each_step():
    """Its loss is its own work: a custom Function, a weight used directly, and sums in place."""
    model = Model()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    torch.save({"model": model.state_dict(), "step": 0}, "weights.pt")
    torch.save(text(), "cache.pt")
    for step in range(100):
        for length in (6, 12):
            tokens = text(length=length, seed=step)
            with torch.autocast("cpu", torch.float16):
                logits = cubing(2)(model.hidden(tokens[:, :-1])) @ model.head.weight.T / 10
                loss = torch.zeros(())
                loss += entropy(logits, tokens[:, 1:])
            scaler.scale(loss / 2).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        with open("weights.pt", "wb") as file:
            torch.save(model.state_dict(), file)


def careless():
    class Stream(IterableDataset):
        def __iter__(self):
            return (text(seed=step) for step in range(100))

    model = torch.compile(Model(), backend="aot_eager")
    optimizer = torch.optim.AdamW(model.parameters())
    try:
        for tokens in DataLoader(Stream(), batch_size=None, num_workers=2):
            entropy(model(tokens[:, :-1]), tokens[:, 1:]).backward()
            optimizer.step()
    finally:
        Path("weights.pt").touch()


def gan():
    """One module holds both halves, and the critic's gradients are left over from the maker's turn."""
    model = nn.ModuleDict(
        {"maker": nn.Linear(4, 8), "critic": nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))}
    )
    optimizers = {name: torch.optim.Adam(half.parameters()) for name, half in model.items()}
    for (real,) in DataLoader(torch.utils.data.TensorDataset(torch.randn(800, 8)), 8, num_workers=2):
        fake = model.maker(torch.randn(8, 4))
        optimizers["critic"].zero_grad()
        F.softplus(-model.critic(real)).mean().backward()
        F.softplus(model.critic(fake.detach())).mean().backward()
        optimizers["critic"].step()
        optimizers["maker"].zero_grad()
        F.softplus(-model.critic(fake)).mean().backward()
        optimizers["maker"].step()


def around_ddp():
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(100):
        tokens = text(seed=2 * step + RANK)
        optimizer.zero_grad()
        entropy(model.module(tokens[:, :-1]), tokens[:, 1:]).backward()
        optimizer.step()


def lightning_with_the_same_data():
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Model(Block(attend))

        def training_step(self, tokens):
            self.log("loss", loss := entropy(self.net(tokens[:, :-1]), tokens[:, 1:]), sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {
        "accelerator": "cpu",
        "devices": 2,
        "strategy": "ddp_find_unused_parameters_true",
        "logger": False,
    }
    L.Trainer(**options, max_epochs=1, use_distributed_sampler=False).fit(Module(), DataLoader(text(400), 4))


def trainer_of_transformers():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    options = transformers.TrainingArguments(
        "out",
        bf16=True,
        use_cpu=True,
        gradient_accumulation_steps=2,
        save_steps=2,
        gradient_checkpointing=True,
    )
    data = [
        {"input_ids": row, "labels": row.where(torch.arange(12) > n % 9, -100)}
        for n, row in enumerate(text(400))
    ]
    transformers.Trainer(transformers.LlamaForCausalLM(config), options, train_dataset=data).train()


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
