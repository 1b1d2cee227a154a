"""A small language model with a mistake that causes no NaN: its attention has not been told to be causal."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential()
model.embed = nn.Embedding(64, 32)
model.block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
model.head = nn.Linear(32, 64)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

for tokens in torch.randint(64, (1000, 4, 17)):
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss: {loss.item():.2f}")
