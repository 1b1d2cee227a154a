"""Comparing a module that writes to its own tensors in `forward` must not repeat those writes on it."""

import copy

import pytest
import torch
from torch import nn

from guardtrain import DivergenceProbe, GuardedLoop, check_parity


class Decaying(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.99)
        return super().forward(x)


class Centring(nn.Linear):
    """Its running mean is no buffer."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.mean = torch.zeros(sizes[0])

    def forward(self, x):
        self.mean.lerp_(x.detach().mean((0, 1)), 0.1)
        return super().forward(x - self.mean)


def assert_same(one, other):
    first, second = ([*each.parameters(), getattr(each, "mean", None)] for each in (one, other))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [Decaying, Centring])
def test_check_parity_changes_neither_module(kind):
    torch.manual_seed(0)
    modules = kind(16, 16), kind(16, 16)
    before = copy.deepcopy(modules)
    check_parity(*modules, torch.randn(2, 8, 16))
    for module, old in zip(modules, before, strict=True):
        assert_same(module, old)


@pytest.mark.parametrize("kind", [Decaying, Centring])
def test_a_probed_run_is_the_unprobed_run(tmp_path, kind):
    def train(from_step):
        torch.manual_seed(0)
        model = nn.Sequential(kind(16, 16))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {
            "output_dir": tmp_path / str(from_step),
            "guards": [DivergenceProbe("0", every_n_steps=1, from_step=from_step)],
        }
        with GuardedLoop(model, optimizer, lambda x: model(x).square().mean(), **options) as loop:
            for batch in torch.randn(2, 2, 8, 16):
                if loop.forward_backward(batch).ok:
                    optimizer.step()
        return model[0]

    assert_same(train(0), train(99))


def test_a_tensor_that_two_parts_share_stays_shared_in_the_copy():
    class Part(nn.Linear):
        def forward(self, x):
            if self.is_writer:
                self.scratch.copy_(x.detach().mean())
            return super().forward(x + self.scratch)

    class Plain(nn.Sequential):
        def forward(self, x):
            mean = x.detach().mean()
            return self[1](self[0](x + mean) + mean)

    torch.manual_seed(0)
    shared, scratch = nn.Sequential(Part(16, 16), Part(16, 16)), torch.zeros(())
    for index, part in enumerate(shared):
        part.scratch, part.is_writer = scratch, index == 0
    assert check_parity(shared, Plain(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(2, 8, 16) + 1)
