"""An ordinary training script that knows nothing of the guards. One of its samples is bad."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.rand(960, 8)
x[400, 0] = -1.0
y = x.sum(1, keepdim=True)


class Features(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.sqrt()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.hidden, self.head = Features(), nn.Linear(8, 32), nn.Linear(32, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.hidden(self.features(x)).relu())


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

for inputs, targets in zip(x.split(32), y.split(32), strict=True):
    loss = nn.functional.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss: {loss.item():.2f}")
